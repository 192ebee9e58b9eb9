"""Writing a learner into Lightning's checkpoint, and reading it back."""

import copy
import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pgf_lightning.checkpoints import migrations, schema
from pgf_lightning.checkpoints.objects import describe_settings, store_module
from pgf_lightning.model.architecture import Architecture, resolve, standardization
from pgf_lightning.model.learner import Learner
from pgf_lightning.tables.memory import TableMemory

# Under other values of these, the stored numbers would describe another model. Left open, the first five follow it.
_RESOLVED = ("hidden", "activation", "subspace", "covariance", "standardize")
_BINDING = (*_RESOLVED, "likelihood", "noise_variance", "rank", "members", "prior", "prior_variance")


def make_header(learner: Learner, tables: TableMemory) -> dict[str, Any]:
    settings = describe_settings(learner.settings)
    if learner.state:
        resolved = learner.state.architecture._replace(num_samples=learner.filter.num_samples)
        settings |= schema.dump(resolved, schema.ARCHITECTURE)
    header = {"format": schema.FORMAT, "settings": settings, "tables": schema.dump_tables(tables)}
    return header if (network := learner.settings.network) is None else header | {"network": store_module(network)}


def read_header(checkpoint: Mapping[str, Any], learner: Learner) -> tuple[Architecture | None, TableMemory]:
    """Raises unless it suits the learner's settings. A model that had seen no rows has no architecture."""
    header, own = (
        migrations.current_header(checkpoint, learner.likelihood.classifies),
        describe_settings(learner.settings),
    )
    stored = header["settings"]
    for name in _BINDING:
        if own[name] != stored[name] and not (name in _RESOLVED and own[name] in (None, "auto")):
            raise ValueError(
                f"the checkpoint was trained with {name}={stored[name]!r}, which cannot change to {own[name]!r}"
            )
    if learner.settings.network is not None and "network" not in header:
        raise ValueError("the checkpoint was trained with the built-in MLP, so it cannot take a network")
    architecture = Architecture(**schema.load(stored, schema.ARCHITECTURE)) if "prior_gains" in stored else None
    return architecture, schema.load_tables(header["tables"])


def to_tensors(learner: Learner) -> dict[str, Tensor]:
    tensors = {} if (network := learner.settings.network) is None else network.state_dict(prefix="network.")
    return {**tensors, **(schema.dump_state(learner.state) if learner.state else {})}


def from_tensors(tensors: Mapping[str, Tensor], like: Learner, architecture: Architecture | None) -> Learner:
    """A new learner with the settings of `like`. Without a header's `architecture`, those decide it."""
    learner = Learner(replace(like.settings, network=copy.deepcopy(like.settings.network)))
    weights = {name.removeprefix("network."): t for name, t in tensors.items() if name.startswith("network.")}
    if (network := learner.settings.network) is not None:
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"the network is not the one that was stored: {error}") from error
    if own := {name: tensor for name, tensor in tensors.items() if not name.startswith("network.")}:
        try:
            _restore(learner, migrations.current_state(own), architecture)
        except KeyError as error:
            raise ValueError(f"the stored state lacks {error}") from error
    return learner


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError) as error:
            raise ValueError(f"{path} is damaged, or is not a pgf_lightning checkpoint") from error
    migrations.header_of(checkpoint, str(path))
    return checkpoint


def _restore(learner: Learner, stored: Mapping[str, Tensor], architecture: Architecture | None) -> None:
    settings, inputs, num_outputs = learner.settings, schema.load_scale(stored, "inputs."), int(stored["num_outputs"])
    if architecture is None:
        example = inputs.example(standardization(settings))
        architecture = resolve(settings, example, num_outputs, learner.likelihood.classifies)
    config = learner.assembly.filter_for(architecture, inputs, num_outputs)
    if (size := stored["prior.mean"].shape[1]) != (own := config.subspace.network.num_weights):
        raise ValueError(f"the stored belief covers {size:,} weights, but this model learns {own:,}")
    learner.state = schema.load_state(stored, architecture, config.structure)
