"""The format version, and the settings that give a stored belief its meaning."""

import pickle
from pathlib import Path
from typing import Any

import torch

from pgf_lightning.checkpoints.objects import describe_settings, store_module
from pgf_lightning.learner import Learner
from pgf_lightning.table_memory import TableMemory

HEADER = "pgf_lightning"
FORMAT_VERSION = 1

# Under other values of these, the stored numbers would describe another model.
_BINDING = (
    "hidden",
    "activation",
    "likelihood",
    "noise_variance",
    "subspace",
    "covariance",
    "rank",
    "members",
    "prior",
    "prior_variance",
    "standardize",
)


def make_header(learner: Learner, tables: TableMemory) -> dict[str, Any]:
    header = {
        "format": FORMAT_VERSION,
        "settings": describe_settings(learner.settings),
        "tables": tables.to_dict(),
    }
    if learner.module is not None:
        header["network"] = store_module(learner.module)
    return header


def check_settings(header: dict[str, Any], learner: Learner) -> None:
    """Raise unless the checkpoint was made with the learner's settings."""
    settings = describe_settings(learner.settings)
    for name in _BINDING:
        if (stored := header["settings"][name]) != settings[name]:
            raise ValueError(
                f"the checkpoint was trained with {name}={stored!r}, which cannot change to {settings[name]!r}"
            )
    if learner.module is not None and "network" not in header:
        raise ValueError("the checkpoint was trained with the built-in MLP, so it cannot take a network")


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError) as error:
            raise ValueError(f"{path} is damaged, or is not a pgf_lightning checkpoint") from error
    header_of(checkpoint, str(path))
    return checkpoint


def header_of(checkpoint: Any, name: str = "this") -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or HEADER not in checkpoint:
        raise ValueError(f"{name} is not a pgf_lightning checkpoint")
    if (version := checkpoint[HEADER]["format"]) > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade pgf_lightning"
        )
    return checkpoint[HEADER]
