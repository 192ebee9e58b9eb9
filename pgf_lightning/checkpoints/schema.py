"""The current format: which stored name holds what.

Each table below maps stored names to today's fields. Rename a field freely, and change the right side with it.
A change to a left side, or to what it means, needs a new `FORMAT` and a migration, once that format is released.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState
from pgf_lightning.filter.covariances import DiagonalBelief, FullBelief, LayerBelief, LowRankBelief, Structure
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.model.architecture import Architecture
from pgf_lightning.model.scaling import Scale
from pgf_lightning.model.state import Counters, Fit, ModelState
from pgf_lightning.tables.memory import TableMemory

FORMAT = 2
HEADER = "pgf_lightning"

Fields = Mapping[str, str]


def _unchanged(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# As JSON in the state_dict, which so describes itself. The header repeats it among the settings.
ARCHITECTURE = _unchanged("subspace covariance standardize prior_gains hidden activation skip num_samples")

# In the header.
_SCHEMA = _unchanged("left_out names delimiter marks_surprises")
_COLUMN = _unchanged("name kind categories periods fill flagged")
_SPELLING = _unchanged("decimal dayfirst na_values")

# In the state_dict: tensors, and then counts, which are stored as tensors too.
_DIAGONAL = _unchanged("mean variance")
_FULL = {"mean": "mean", "dense": "dense", "pending_left": "gains", "pending_right": "changes"}
_LOW_RANK = {"mean": "mean", "diagonal": "ceiling", "factor": "factor", "pending_factor": "recent"}
_SCALE = _unchanged("center std warmup_left")
_ROWS = _unchanged("x y")
_COUNTERS = _unchanged("rows capped gated outliers outlying_run")
_FIT = _unchanged("first_row size absorbed rows_id order_id")


def dump(record: Any, fields: Fields, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: getattr(record, field) for name, field in fields.items()}


def load(stored: Mapping[str, Any], fields: Fields, prefix: str = "") -> dict[str, Any]:
    """The arguments that make the record again."""
    return {field: stored[prefix + name] for name, field in fields.items()}


def to_json(values: Mapping[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


def from_json(tensor: Tensor) -> dict[str, Any]:
    return json.loads(bytes(tensor.tolist()))


def dump_state(state: ModelState) -> dict[str, Tensor]:
    noise = [[(level.mean, level.variance) for level in member] for member in state.filter.noise]
    tensors = {
        **_dump_belief(state.filter.belief, "belief."),
        **dump(state.filter.prior, _DIAGONAL, "prior."),
        "architecture": to_json(dump(state.architecture, ARCHITECTURE)),
        "log_noise": torch.tensor(noise, dtype=torch.float64),
        **dump(state.inputs, _SCALE, "inputs."),
        **dump(state.targets, _SCALE, "targets."),
        **(dump(state.warmup, _ROWS, "warmup.") if state.warmup else {}),
        **(_dump_belief(state.fit.base, "fit.base.") if state.fit and state.fit.base else {}),
    }
    counts = {
        "format": FORMAT,
        "num_outputs": state.num_outputs,
        "updates": state.filter.updates,
        "surprise_runs": state.filter.surprise_runs,
        **dump(state.counters, _COUNTERS, "counters."),
        **(dump(state.fit, _FIT, "fit.") | {"fit.gated": sorted(state.fit.gated)} if state.fit else {}),
    }
    # States share their tensors, and must never see them change.
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    return copies | {name: torch.tensor(count, dtype=torch.int64) for name, count in counts.items()}


def load_state(stored: Mapping[str, Tensor], architecture: Architecture, structure: Structure) -> ModelState:
    """Raises a KeyError for what is missing."""

    def counts(fields: Fields, prefix: str) -> dict[str, Any]:
        return {field: tuple(t.tolist()) if t.ndim else t.item() for field, t in load(stored, fields, prefix).items()}

    stored, fit = {name: tensor.clone() for name, tensor in stored.items()}, None
    if "fit.size" in stored:
        has_base = any(name.startswith("fit.base.") for name in stored)
        base = _load_belief(stored, structure, "fit.base.") if has_base else None
        fit = Fit(base=base, gated=frozenset(stored["fit.gated"].tolist()), **counts(_FIT, "fit."))
    return ModelState(
        filter=FilterState(
            belief=_load_belief(stored, structure, "belief."),
            prior=DiagonalBelief(**load(stored, _DIAGONAL, "prior.")),
            noise=tuple(tuple(NoiseBelief(mean=m, variance=v) for m, v in row) for row in stored["log_noise"].tolist()),
            surprise_runs=tuple(stored["surprise_runs"].tolist()),
            updates=int(stored["updates"]),
        ),
        architecture=architecture,
        inputs=load_scale(stored, "inputs."),
        targets=load_scale(stored, "targets."),
        num_outputs=int(stored["num_outputs"]),
        fit=fit,
        counters=Counters(**counts(_COUNTERS, "counters.")),
        warmup=Rows(**load(stored, _ROWS, "warmup.")) if "warmup.x" in stored else None,
    )


def load_scale(stored: Mapping[str, Tensor], prefix: str) -> Scale:
    return Scale(**load(stored, _SCALE, prefix), final=not stored[f"{prefix}warmup_left"].any())


def dump_tables(tables: TableMemory) -> dict[str, Any]:
    schema = tables.schema and {
        **dump(tables.schema, _SCHEMA),
        "inputs": [dump(column, _COLUMN) for column in tables.schema.inputs],
        "targets": [dump(column, _COLUMN) for column in tables.schema.targets],
        "spelling": dump(tables.schema.spelling, _SPELLING),
    }
    return {"schema": schema, "absorbed": tables.absorbed}


def load_tables(stored: Mapping[str, Any]) -> TableMemory:
    if schema := stored["schema"]:
        from pgf_lightning.tables.schema import Column, Schema, Spelling  # pandas loads slowly.

        inputs, targets = ([Column(**load(each, _COLUMN)) for each in schema[part]] for part in ("inputs", "targets"))
        spelling = Spelling(**load(schema["spelling"], _SPELLING))
        schema = Schema(inputs=inputs, targets=targets, spelling=spelling, **load(schema, _SCHEMA))
    return TableMemory(schema, stored["absorbed"])


def _dump_belief(belief: Any, prefix: str) -> dict[str, Tensor]:
    if isinstance(belief, LayerBelief):
        blocks = (_dump_belief(block, f"{prefix}{index}.") for index, block in enumerate(belief.blocks))
        return {name: tensor for block in blocks for name, tensor in block.items()}
    if isinstance(belief, FullBelief):
        return dump(belief, _FULL, prefix) | {f"{prefix}pending_variance": belief.mean.new_tensor(belief.added)}
    return dump(belief, _LOW_RANK if isinstance(belief, LowRankBelief) else _DIAGONAL, prefix)


def _load_belief(stored: Mapping[str, Tensor], structure: Structure, prefix: str) -> Any:
    def full(prefix: str) -> FullBelief:
        return FullBelief(**load(stored, _FULL, prefix), added=stored[f"{prefix}pending_variance"].item())

    if structure.name == "layer":
        return LayerBelief([full(f"{prefix}{index}.") for index in range(len(structure.layer_sizes))])
    if structure.name == "low_rank":
        return LowRankBelief(**load(stored, _LOW_RANK, prefix))
    return full(prefix) if structure.name == "full" else DiagonalBelief(**load(stored, _DIAGONAL, prefix))
