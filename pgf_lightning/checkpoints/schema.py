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
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Covariance, Dense, Diagonal, Information, LowRank, Prior
from pgf_lightning.filter.drift_tuning import DriftTuning
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.state import OpenBlock
from pgf_lightning.filter.structure import Structure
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
_PRIOR = _unchanged("mean variance")
_PENDING = {"pending_gains": "gains", "pending_change": "change", "pending_scale": "scale", "pending_variance": "added"}
_LOW_RANK = {"diagonal": "ceiling", "factor": "factor"}
_TUNING = _unchanged("log_process_noise information trace")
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
    """Of an open block, it holds the filter at the start and the rows since then. The rest follows from those."""
    start, fit = state.filter.block_start, state.fit
    tensors = {
        **_dump_belief(start.belief, "belief."),
        **dump(start.prior, _PRIOR, "prior."),
        "architecture": to_json(dump(state.architecture, ARCHITECTURE)),
        "log_noise": torch.stack([start.noise.mean, start.noise.variance], 2),
        "surprise_runs": start.surprise_runs,
        **(dump(start.tuning, _TUNING, "drift.") if start.tuning else {}),
        **(dump(state.filter.block.rows, _ROWS, "block.") if state.filter.block else {}),
        **(dump(fit.waiting, _ROWS, "fit.waiting.") if fit and fit.waiting else {}),
        **({"fit.precision": fit.running_precision} if fit and fit.running_precision is not None else {}),
        **dump(state.inputs, _SCALE, "inputs."),
        **dump(state.targets, _SCALE, "targets."),
        **(dump(state.warmup, _ROWS, "warmup.") if state.warmup else {}),
        **(_dump_belief(state.fit.base, "fit.base.") if state.fit and state.fit.base else {}),
    }
    counts = {
        "format": FORMAT,
        "num_outputs": state.num_outputs,
        "updates": start.updates,
        "replayed": start.replayed,
        **({"drift.rows": start.tuning.rows} if start.tuning else {}),
        **dump(state.counters, _COUNTERS, "counters."),
        **(dump(state.fit, _FIT, "fit.") | {"fit.gated": sorted(state.fit.gated)} if state.fit else {}),
    }
    # States share their tensors, and must never see them change.
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    return copies | {name: torch.tensor(count, dtype=torch.int64) for name, count in counts.items()}


def load_state(stored: Mapping[str, Tensor], architecture: Architecture, structure: Structure) -> ModelState:
    """Raises a KeyError for what is missing. An open block's rows have yet to be absorbed, by `redo_block`."""

    def counts(fields: Fields, prefix: str) -> dict[str, Any]:
        return {field: tuple(t.tolist()) if t.ndim else t.item() for field, t in load(stored, fields, prefix).items()}

    def rows(prefix: str) -> Rows | None:
        return Rows(**load(stored, _ROWS, prefix)) if f"{prefix}x" in stored else None

    stored, fit = {name: tensor.clone() for name, tensor in stored.items()}, None
    if "fit.size" in stored:
        has_base = any(name.startswith("fit.base.") for name in stored)
        base = _load_belief(stored, structure, "fit.base.") if has_base else None
        gated = frozenset(stored["fit.gated"].tolist())
        fit = Fit(
            base=base,
            gated=gated,
            waiting=rows("fit.waiting."),
            running_precision=stored.get("fit.precision"),
            **counts(_FIT, "fit."),
        )
    start = FilterState(
        belief=_load_belief(stored, structure, "belief."),
        prior=Prior(**load(stored, _PRIOR, "prior.")),
        noise=NoiseBelief(*(part.contiguous() for part in stored["log_noise"].unbind(2))),
        surprise_runs=stored["surprise_runs"],
        updates=int(stored["updates"]),
        replayed=int(stored["replayed"]),
        tuning=DriftTuning(**load(stored, _TUNING, "drift."), rows=int(stored["drift.rows"]))
        if "drift.rows" in stored
        else None,
    )
    return ModelState(
        filter=start._replace(block=OpenBlock(start, block)) if (block := rows("block.")) else start,
        architecture=architecture,
        inputs=load_scale(stored, "inputs."),
        targets=load_scale(stored, "targets."),
        num_outputs=int(stored["num_outputs"]),
        fit=fit,
        counters=Counters(**counts(_COUNTERS, "counters.")),
        warmup=rows("warmup."),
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


def _dump_belief(belief: Belief, prefix: str) -> dict[str, Tensor]:
    held, tensors = belief.held, {"mean": belief.mean, **dump(belief, _PENDING)}
    if isinstance(held, Dense):
        tensors |= {f"dense.{index}": block for index, block in enumerate(held.blocks)}
    elif isinstance(held, Information):
        tensors["precision"] = held.precision
    else:
        tensors |= dump(held, _LOW_RANK) if isinstance(held, LowRank) else {"variance": held.variance}
    return {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}


def _load_belief(stored: Mapping[str, Tensor], structure: Structure, prefix: str) -> Belief:
    held: Covariance
    if f"{prefix}precision" in stored:
        held = Information(stored[f"{prefix}precision"])
    elif sizes := structure.dense_sizes:
        held = Dense([stored[f"{prefix}dense.{index}"] for index in range(len(sizes))])
    elif structure.name == "low_rank":
        held = LowRank(**load(stored, _LOW_RANK, prefix), rank=structure.rank)
    else:
        held = Diagonal(stored[f"{prefix}variance"])
    return Belief(
        stored[f"{prefix}mean"], held, **{field: stored.get(prefix + name) for name, field in _PENDING.items()}
    )
