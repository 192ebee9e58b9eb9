"""Writing a learner into Lightning's checkpoint, and reading it back."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from pgf_lightning.checkpoints import migrations, schema
from pgf_lightning.checkpoints.objects import describe_settings, store_module
from pgf_lightning.model.architecture import Architecture
from pgf_lightning.model.learner import Learner
from pgf_lightning.tables.known import KnownTables

# Under other values of these, the stored numbers would describe another model.
_BINDING = ("likelihood", "noise_variance", "rank", "members", "prior", "prior_variance")
_FOLLOWING = ("hidden", "activation", "subspace", "covariance", "standardize")  # Left open, they follow the stored one.


def make_header(learner: Learner, tables: KnownTables) -> dict[str, Any]:
    resolved = schema.dump(learner.state.architecture, schema.ARCHITECTURE) if learner.state else {}
    settings = describe_settings(learner.settings) | resolved
    header = {"format": schema.FORMAT, "settings": settings, "tables": schema.dump_tables(tables)}
    return header if (network := learner.settings.network) is None else header | {"network": store_module(network)}


def open_checkpoint(checkpoint: dict[str, Any], learner: Learner) -> KnownTables:
    """Migrate its `state_dict` in place, and return its tables. Raises unless it suits the learner's settings."""
    header = migrations.header_of(checkpoint)
    if learner.settings.network is not None and "network" not in header:
        raise ValueError("the checkpoint was trained with the built-in MLP, so it cannot take a network")
    tables = migrations.tables_of(header)
    checkpoint["state_dict"] = _migrated(checkpoint["state_dict"], header["settings"], learner, tables)
    return schema.load_tables(tables)


def to_tensors(learner: Learner) -> dict[str, Tensor]:
    tensors = {} if (network := learner.settings.network) is None else network.state_dict(prefix="network.")
    return {**tensors, **(schema.dump_state(learner.state) if learner.state else {})}


def from_tensors(tensors: Mapping[str, Tensor], like: Learner) -> tuple[Learner, list[str]]:
    """A new learner with the settings and the network's design of `like`, and the names that it has no use for.

    Raises a KeyError for a name that is missing.
    """
    learner = Learner(replace(like.settings, network=copy.deepcopy(like.settings.network)))
    tensors = _migrated(tensors, describe_settings(like.settings), like)
    weights = {name.removeprefix("network."): t for name, t in tensors.items() if name.startswith("network.")}
    if "format" not in tensors and (len(tensors) > len(weights) or like.state):
        raise KeyError("format")
    if (network := learner.settings.network) is not None:
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"the network is not the one that was stored: {error}") from error
    if len(tensors) > len(weights):
        _restore(learner, tensors)
    return learner, sorted(tensors.keys() - to_tensors(learner).keys())


def check_binding(stored: Mapping[str, Any], own: Mapping[str, Any], holder: str) -> None:
    """Raise unless a belief that was learnt under the `stored` settings means the same under one's `own`."""
    for name in (*_FOLLOWING, *_BINDING):
        if own[name] != (value := stored[name]) and not (name in _FOLLOWING and own[name] in (None, "auto")):
            raise ValueError(f"{holder} was trained with {name}={value!r}, which cannot change to {own[name]!r}")


def _migrated(
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    learner: Learner,
    tables: Mapping[str, Any] | None = None,
) -> dict[str, Tensor]:
    """Raises unless the settings under which they were stored suit the learner."""
    tensors = migrations.migrate(tensors, settings, learner.likelihood.classifies, tables)
    stored = {**settings, **(schema.from_json(tensors["architecture"]) if "architecture" in tensors else {})}
    check_binding(stored, describe_settings(learner.settings), "the checkpoint")
    return tensors


def _restore(learner: Learner, stored: Mapping[str, Tensor]) -> None:
    architecture = Architecture(**schema.load(schema.from_json(stored["architecture"]), schema.ARCHITECTURE))
    architecture = architecture._replace(num_samples=learner.settings.num_samples or architecture.num_samples)
    encoding = schema.load_encoding(stored)
    if encoding.features:
        learner.declare(encoding.features.kinds)
    config = learner.assembly.filter_for(architecture, encoding, int(stored["num_outputs"]))
    if (size := stored["prior.mean"].shape[1]) != (own := config.subspace.network.num_weights):
        raise ValueError(f"the stored belief covers {size:,} weights, but this model learns {own:,}")
    learner.state = schema.load_state(stored, architecture, config.structure)
    learner.redo_block()
