"""Bringing what earlier releases stored to the current format.

A migration turns plain data into plain data. It spells out its format's names and defaults, and never reads
today's, which may have changed.
"""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pgf_lightning.checkpoints.schema import FORMAT, HEADER, to_json

_RENAMED_IN_2 = {
    r"^(belief|fit\.base)\.(full|layer|diagonal|low_rank)\.": r"\1.",
    r"\.ceiling$": ".diagonal",
    r"\.spread$": ".std",
    r"\.settling$": ".warmup_left",
    r"\.remote_run$": ".outlying_run",
    r"^tally\.": "counters.",
    r"^noise$": "log_noise",
    r"^surprises$": "surprise_runs",
}
_BLOCK_IN_1 = ("mean", "settled", "gains", "changes", "added")


def header_of(checkpoint: Any, name: str = "this") -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or HEADER not in checkpoint:
        raise ValueError(f"{name} is not a pgf_lightning checkpoint")
    _refuse_newer(checkpoint[HEADER]["format"])
    return checkpoint[HEADER]


def migrate(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], classifies: bool) -> dict[str, Tensor]:
    """A `state_dict` that was stored under these settings. Only the likelihood's class knows if it `classifies`."""
    _refuse_newer(int(tensors.get("format", 1)))
    if "format" in tensors or "updates" not in tensors:  # It is current, or the model had seen no rows.
        return dict(tensors)
    migrated = {"format": torch.tensor(2), "architecture": to_json(_resolved_in_1(tensors, settings, classifies))}
    for name, tensor in tensors.items():
        for old, new in () if name.startswith("network.") else _RENAMED_IN_2.items():
            name = re.sub(old, new, name)
        migrated[name] = tensor
    for prefix in ("belief.", "fit.base."):
        _fold_blocks_of_1(migrated, prefix)
        if (recent := migrated.pop(f"{prefix}recent", None)) is not None:
            migrated[f"{prefix}factor"] = torch.cat([migrated[f"{prefix}factor"], recent], 1)
    if not migrated["log_noise"].numel():
        migrated["log_noise"] = migrated["log_noise"].reshape(len(migrated["prior.mean"]), 0, 2)
    migrated["replayed"] = (migrated["updates"] - migrated["counters.rows"]).clamp(min=0)
    counts = ("fit.first_row", "fit.size", "fit.absorbed", "fit.rows_id", "fit.order_id")
    return migrated | dict(zip(counts, migrated.get("fit.counts", ()), strict=False))


def _fold_blocks_of_1(tensors: dict[str, Tensor], prefix: str) -> None:
    """Each dense block had its own mean, and updates that were yet to be added."""
    starts = [name.removesuffix("settled") for name in tensors if name.startswith(prefix) and name.endswith("settled")]
    means = []
    for index, start in enumerate(sorted(starts, key=lambda start: (len(start), start))):
        mean, dense, left, right, added = (tensors.pop(start + name) for name in _BLOCK_IN_1)
        means.append(mean)
        tensors[f"{prefix}dense.{index}"] = dense.baddbmm(left.mT, right) + added * torch.ones_like(mean).diag_embed()
    if means:
        tensors[f"{prefix}mean"] = torch.cat(means, 1)


def _refuse_newer(version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"the checkpoint has format {version}, and this release reads up to {FORMAT}. Upgrade pgf_lightning"
        )


def _resolved_in_1(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], classifies: bool) -> dict[str, Any]:
    """Format 1 left the automatic settings open. This is what they meant."""
    outputs, built_in = int(tensors["num_outputs"]), not any(name.startswith("network.") for name in tensors)
    covariance = next(name.split(".")[1] for name in tensors if name.startswith("belief."))
    subspace, hidden, activation = settings["subspace"], settings["hidden"], settings["activation"]
    if built_in and hidden is None:
        hidden = [min(max(3000 // (len(tensors["inputs.center"]) + outputs), 8), 50)]
    widths = [*(hidden or []), outputs]
    activations = widths[0] + sum(units * (inputs + 1) for inputs, units in pairwise(widths))
    if subspace == "auto":
        subspace = "activations" if built_in and activations <= 256 and covariance == "full" else "outputs"
    linearised = subspace == "outputs"
    if built_in:
        activation = activation or ("gelu" if linearised else "relu")
        gains = [[[1.0, 3.0, 2.8], [2.0, 8.0, 20.0]], [[1.5, 1.0, 4.0], [3.0, 1.0, 30.0]]][linearised][classifies]
    wanted = {"activations": 20 * activations, "outputs": 20 * outputs, "weights": 50 * tensors["prior.mean"].shape[1]}
    return {
        "subspace": subspace,
        "covariance": covariance,
        "standardize": built_in if settings["standardize"] is None else settings["standardize"],
        "prior_gains": gains if built_in else [10.0 if classifies else 1.0],
        "hidden": hidden,
        "activation": activation,
        "skip": built_in and linearised,
        "num_samples": settings["num_samples"] or min(256 * math.ceil(wanted[subspace] / 256), 25_000),
    }
