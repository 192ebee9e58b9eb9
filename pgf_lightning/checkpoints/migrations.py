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
    r"^tally\.": "counters.",
    r"^noise$": "log_noise",
}
# They steered the warm-up and the outlier tests, whose work the memory has taken over.
_OBSOLETE_IN_2 = re.compile(r"\.(settling|remote_run)$|^(surprises|fit\.gated|(inputs|targets)\.settled)$")
_BLOCK_IN_1 = ("mean", "settled", "gains", "changes", "added")


def header_of(checkpoint: Any, name: str = "this") -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or HEADER not in checkpoint:
        raise ValueError(f"{name} is not a pgf_lightning checkpoint")
    _refuse_newer(checkpoint[HEADER]["format"])
    return checkpoint[HEADER]


def tables_of(header: Mapping[str, Any]) -> dict[str, Any]:
    if header["format"] > 1:
        return header["tables"]
    schema, features, nothing = header["tables"]["schema"], None, torch.zeros(0, dtype=torch.int64)
    if schema:
        features = _features_of_1(schema["inputs"])
        columns = {
            part: [each | {"optional": False, "votes": None} for each in schema[part]] for part in ("inputs", "targets")
        }
        left_out = {name: reason for name, reason in schema["left_out"].items() if reason != "empty"}
        schema = schema | columns | {"key": None, "left_out": left_out}
    earlier = {"fingerprints": [tuple(table) for table in header["tables"]["absorbed"]], "features": features}
    return {"schema": schema, "digests": nothing, "learnt_at": nothing, "earlier": earlier}


def migrate(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], classifies: bool, tables: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    """A `state_dict` that was stored under these settings. Only the likelihood's class knows if it `classifies`."""
    _refuse_newer(int(tensors.get("format", 1)))
    if "format" in tensors or "updates" not in tensors:  # It is current, or the model had seen no rows.
        return dict(tensors)
    architecture = _resolved_in_1(tensors, settings, classifies)
    migrated = {"format": torch.tensor(2), "architecture": to_json(architecture)}
    for name, tensor in tensors.items():
        if _OBSOLETE_IN_2.search(name) and not name.startswith("network."):
            continue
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
    counts = ("fit.first_row", "fit.size", "fit.absorbed", "fit.rows_id", "fit.order_id", "fit.skips_replay")
    if "fit.counts" in migrated:
        migrated |= dict(zip(counts, [*migrated.pop("fit.counts"), torch.tensor(0)], strict=True))
    features = tables["earlier"]["features"] if tables else None
    migrated |= {"features": to_json(features)} if features else {}
    migrated |= _gate_of_1(migrated, features, bool(architecture["standardize"]))
    return migrated | _memory_of_1(migrated, keeps_warmup=not features)


def _features_of_1(columns: list[dict[str, Any]]) -> dict[str, Any]:
    from pgf_lightning.tables.schema import category_code  # pandas loads slowly.

    items = []
    for index, column in enumerate(columns):
        own = [("value", 0.0)] * (column["kind"] in ("number", "date"))
        own += [(wave, period) for period in column["periods"] for wave in ("sine", "cosine")]
        own += [("category", category_code(category)) for category in column["categories"]]
        fills = list(column["fill"])
        if len(column["categories"]) == 2:
            own[0], fills = ("baseline", own[0][1]), [0.0, *fills]
        own, fills = own + [("gap", 0.0)] * column["flagged"], fills + [0.0] * column["flagged"]
        items += [(index, role, key, fill) for (role, key), fill in zip(own, fills, strict=True)]
    named = [
        dict(zip(("column", "role", "key", "fill"), item, strict=True)) for item in (*items, (0, "surprise", 0.0, 0.0))
    ]
    return {"kinds": [column["kind"] for column in columns], "items": named, "all_levels": None}


def _gate_of_1(
    tensors: Mapping[str, Tensor], features: Mapping[str, Any] | None, standardized: bool
) -> dict[str, Tensor]:
    """Bounds as wide as that format's outlier tests were."""
    center, std = tensors["inputs.center"], tensors["inputs.std"]
    if features:  # A column has the bounds of its value, if it has one.
        inputs = [item for item in features["items"] if item["role"] != "baseline"]
        places = {item["column"]: place for place, item in enumerate(inputs) if item["role"] == "value"}
        index = [places.get(column, -1) for column in range(len(features["kinds"]))]
        center, std = center[index], torch.cat([std, std.new_tensor([math.inf])])[index]
    gate: dict[str, Tensor] = {}
    for name, (center, std, sds, is_judged) in {  # noqa: B020
        "inputs": (center, std, 50, standardized),
        "targets": (tensors["targets.center"], tensors["targets.std"], 9, tensors["log_noise"].numel()),
    }.items():
        limit = sds * std if is_judged else torch.full_like(std, math.inf)
        gate |= {
            f"gate.{name}.center": center,
            f"gate.{name}.reach": 3.5 * std.nan_to_num(posinf=0),
            f"gate.{name}.limit": limit,
        }
    return gate


def _memory_of_1(tensors: dict[str, Tensor], keeps_warmup: bool) -> dict[str, Tensor]:
    """It is empty, but for the rows of a warm-up. A table's were no longer cells, and cannot be kept."""
    seen, rows = int(tensors["counters.rows"]), [tensors.pop(f"warmup.{part}", None) for part in "xy"]
    x, y = rows[0], rows[1]
    if x is None or y is None or not keeps_warmup:
        x, y = (tensors[name].new_empty(0, *tensors[name].shape) for name in ("gate.inputs.center", "targets.center"))
    counts = {"first": seen - len(x), "has_base": seen > len(x), "review_at": seen + 1, "rescale_at": seen + 1}
    counts |= {"reviewed_at": seen, "revised_at": seen, "routine_at": seen, "disputes": 0}
    memory = {"x": x, "y": y, "numbers": torch.arange(len(x)), "errors": y.new_full([len(x)], -1.0)}
    memory |= {name: torch.tensor(int(count)) for name, count in counts.items()}
    return {f"memory.{name}": value for name, value in memory.items()} | {
        "scale_rows": torch.tensor(len(x) or max(seen, 128))
    }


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
