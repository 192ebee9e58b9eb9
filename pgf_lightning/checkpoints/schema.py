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
from pgf_lightning.distributions.warped import ResidualShape, Warp
from pgf_lightning.filter import FilterState
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Covariance, Dense, Diagonal, Information, LowRank, Prior
from pgf_lightning.filter.drift_tuning import DriftTuning
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.state import Anchor, OpenBlock
from pgf_lightning.filter.structure import Structure
from pgf_lightning.likelihoods.response import NoiseProfile, Response
from pgf_lightning.model.architecture import Architecture
from pgf_lightning.model.encoding import Encoding
from pgf_lightning.model.features import Feature, Features
from pgf_lightning.model.gate import Bounds, Gate
from pgf_lightning.model.layout import Evening, Layout, Ramps
from pgf_lightning.model.memory import Memory, Schedule
from pgf_lightning.model.scaling import Scale
from pgf_lightning.model.state import Counters, Fit, ModelState, PastFit
from pgf_lightning.tables.known import KnownTables, WholeTables
from pgf_lightning.tables.ledger import Ledger

FORMAT = 2
HEADER = "pgf_lightning"

Fields = Mapping[str, str]


def _unchanged(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# As JSON in the state_dict, which so describes itself. The header repeats it among the settings.
ARCHITECTURE = _unchanged("subspace covariance standardize prior_gains hidden activation skip num_samples")

# In the header.
_SCHEMA = _unchanged("left_out names delimiter key")
_COLUMN = _unchanged("name kind categories optional votes")
_FEATURE = _unchanged("column role key fill")
_SPELLING = _unchanged("decimal dayfirst na_values")

# In the state_dict: tensors, and then counts, which are stored as tensors too.
_PRIOR = _unchanged("mean variance")
_PENDING = {"pending_gains": "gains", "pending_change": "change", "pending_scale": "scale", "pending_variance": "added"}
_LOW_RANK = {"diagonal": "ceiling", "factor": "factor"}
_TUNING = _unchanged("log_process_noise information trace")
_SCALE = _unchanged("center std")
_BOUNDS = _unchanged("center reach limit")
_LAYOUT = _unchanged("effects groups kinds variances")
_EVENING = _unchanged("features knots scores center")
_RAMPS = _unchanged("features low width center")
_WARP = _unchanged("power shift low high floor")
_PROFILE = _unchanged("inputs level coefficients")
_SHAPE = _unchanged("quantiles gain")
_ANCHOR = _unchanged("point precision")
_ROWS = _unchanged("x y")
_COUNTERS = _unchanged("rows capped gated outliers")
_FIT = _unchanged("first_row size absorbed rows_id order_id skips_replay")
_PAST_FIT = _unchanged("rows_id order_id absorbed")
_SCHEDULE = _unchanged("review_at rescale_at reviewed_at revised_at routine_at disputes")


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
    fit, past = state.fit, state.past_fits
    stored = {
        "format": FORMAT,
        "architecture": to_json(dump(state.architecture, ARCHITECTURE)),
        "num_outputs": state.num_outputs,
        **_dump_filter(state.filter),
        **_dump_encoding(state.encoding),
        **_dump_memory(state.gathered().memory),
        **dump(state.counters, _COUNTERS, "counters."),
        **(dump(state.grown_prior, _PRIOR, "grown_prior.") if state.grown_prior else {}),
        **(dump(fit, _FIT, "fit.") if fit else {}),
        **(dump(fit.waiting, _ROWS, "fit.waiting.") if fit and fit.waiting else {}),
        **(_dump_belief(fit.base, "fit.base.") if fit and fit.base else {}),
        "past_fits": [list(dump(each, _PAST_FIT).values()) for each in past] or None,
    }
    # States share their tensors, and must never see them change.
    return {
        name: value.clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.int64)
        for name, value in stored.items()
        if value is not None
    }


def load_state(stored: Mapping[str, Tensor], architecture: Architecture, structure: Structure) -> ModelState:
    """Raises a KeyError for what is missing. An open block's rows have yet to be absorbed, by `redo_block`."""
    stored, fit, past = {name: tensor.clone() for name, tensor in stored.items()}, None, list[PastFit]()
    if "fit.size" in stored:
        base = _load_belief(stored, structure, "fit.base.") if "fit.base.mean" in stored else None
        fit = Fit(base=base, waiting=_load_rows(stored, "fit.waiting."), **_load_counts(stored, _FIT, "fit."))
    for counts in stored["past_fits"].tolist() if "past_fits" in stored else ():
        past.append(PastFit(**dict(zip(_PAST_FIT.values(), counts, strict=True))))
    after = _load_filter(stored, structure)
    return ModelState(
        filter=after,
        architecture=architecture,
        encoding=load_encoding(stored),
        num_outputs=int(stored["num_outputs"]),
        memory=_load_memory(stored, structure, after.belief),
        fit=fit,
        past_fits=tuple(past),
        counters=Counters(**_load_counts(stored, _COUNTERS, "counters.")),
        grown_prior=Prior(**load(stored, _PRIOR, "grown_prior.")) if "grown_prior.mean" in stored else None,
    )


def load_encoding(stored: Mapping[str, Tensor]) -> Encoding:
    features = _load_features(from_json(stored["features"])) if "features" in stored else None
    inputs, targets = (Scale(**load(stored, _SCALE, prefix)) for prefix in ("inputs.", "targets."))
    bounds = [Bounds(**load(stored, _BOUNDS, prefix)) for prefix in ("gate.inputs.", "gate.targets.")]
    gate, rows = Gate(bounds[0], bounds[1], stored.get("gate.stuck")), int(stored["scale_rows"])
    correlation, weights = stored.get("noise_correlation"), stored.get("member_weights")
    return Encoding(
        features, inputs, targets, gate, rows, _load_layout(stored), _load_response(stored), correlation, weights
    )


def dump_tables(tables: KnownTables) -> dict[str, Any]:
    schema = tables.schema and {
        **dump(tables.schema, _SCHEMA),
        "inputs": [dump(column, _COLUMN) for column in tables.schema.inputs],
        "targets": [dump(column, _COLUMN) for column in tables.schema.targets],
        "spelling": dump(tables.schema.spelling, _SPELLING),
    }
    digests, learnt_at = map(torch.tensor, tables.ledger.entries)
    earlier = tables.earlier and {
        "fingerprints": tables.earlier.fingerprints,
        "features": tables.earlier.features and _dump_features(tables.earlier.features),
    }
    return {"schema": schema, "digests": digests, "learnt_at": learnt_at, "earlier": earlier}


def load_tables(stored: Mapping[str, Any]) -> KnownTables:
    if schema := stored["schema"]:
        from pgf_lightning.tables.schema import Column, Schema, Spelling  # pandas loads slowly.

        inputs, targets = ([Column(**load(each, _COLUMN)) for each in schema[part]] for part in ("inputs", "targets"))
        spelling = Spelling(**load(schema["spelling"], _SPELLING))
        schema = Schema(inputs=inputs, targets=targets, spelling=spelling, **load(schema, _SCHEMA))
    if earlier := stored["earlier"]:
        earlier = WholeTables(earlier["fingerprints"], earlier["features"] and _load_features(earlier["features"]))
    return KnownTables(schema, Ledger(((stored["digests"].cpu().numpy(), stored["learnt_at"].cpu().numpy()),)), earlier)


def _dump_filter(state: FilterState) -> dict[str, Any]:
    """Of an open block, it holds the filter at the start and the rows since then. The rest follows from those."""
    start = state.block_start
    return {
        **_dump_belief(start.belief, "belief."),
        **dump(start.prior, _PRIOR, "prior."),
        "log_noise": torch.stack([start.noise.mean, start.noise.variance], 2),
        "updates": start.updates,
        "replayed": start.replayed,
        **(dump(start.tuning, _TUNING, "drift.") | {"drift.rows": start.tuning.rows} if start.tuning else {}),
        **(dump(start.anchor, _ANCHOR, "anchor.") if start.anchor else {}),
        "anchor.log_noise": torch.stack(start.anchor.noise) if start.anchor and start.anchor.noise else None,
        **(dump(state.block.rows, _ROWS, "block.") if state.block else {}),
    }


def _load_filter(stored: Mapping[str, Tensor], structure: Structure) -> FilterState:
    has_tuning = "drift.rows" in stored
    kept = (
        stored.get("anchor.precision"),
        NoiseBelief(*stored["anchor.log_noise"]) if "anchor.log_noise" in stored else None,
    )
    start = FilterState(
        belief=_load_belief(stored, structure, "belief."),
        prior=Prior(**load(stored, _PRIOR, "prior.")),
        noise=NoiseBelief(*(part.contiguous() for part in stored["log_noise"].unbind(2))),
        updates=int(stored["updates"]),
        replayed=int(stored["replayed"]),
        tuning=DriftTuning(**load(stored, _TUNING, "drift."), rows=int(stored["drift.rows"])) if has_tuning else None,
        anchor=Anchor(stored["anchor.point"], *kept) if "anchor.point" in stored else None,
    )
    return start._replace(block=OpenBlock(start, block)) if (block := _load_rows(stored, "block.")) else start


def _dump_encoding(encoding: Encoding) -> dict[str, Any]:
    return {
        "features": to_json(_dump_features(encoding.features)) if encoding.features else None,
        **dump(encoding.inputs, _SCALE, "inputs."),
        **dump(encoding.targets, _SCALE, "targets."),
        **dump(encoding.gate.inputs, _BOUNDS, "gate.inputs."),
        **dump(encoding.gate.targets, _BOUNDS, "gate.targets."),
        "gate.stuck": encoding.gate.stuck,
        "scale_rows": encoding.rows,
        "noise_correlation": encoding.noise_correlation,
        "member_weights": encoding.member_weights,
        **(_dump_layout(encoding.layout) if encoding.layout else {}),
        **(_dump_response(encoding.response) if encoding.response else {}),
    }


def _dump_layout(layout: Layout) -> dict[str, Any]:
    parts = dump(layout.evening, _EVENING, "layout.evening.") | dump(layout.ramps, _RAMPS, "layout.ramps.")
    return parts | dump(layout, _LAYOUT, "layout.") | {"layout.seen": layout.seen}


def _load_layout(stored: Mapping[str, Tensor]) -> Layout | None:
    if "layout.seen" not in stored:
        return None
    return Layout(
        evening=Evening(**load(stored, _EVENING, "layout.evening.")),
        ramps=Ramps(**load(stored, _RAMPS, "layout.ramps.")),
        seen=tuple(stored["layout.seen"].tolist()),
        **load(stored, _LAYOUT, "layout."),
    )


def _dump_response(response: Response) -> dict[str, Any]:
    return {
        **dump(response.warp, _WARP, "response.warp."),
        **dump(response.profile, _PROFILE, "response.profile."),
        **dump(response.shape, _SHAPE, "response.shape."),
        **dump(response, _SCALE, "response."),
    }


def _load_response(stored: Mapping[str, Tensor]) -> Response | None:
    if "response.center" not in stored:
        return None
    return Response(
        warp=Warp(**load(stored, _WARP, "response.warp.")),
        profile=NoiseProfile(**load(stored, _PROFILE, "response.profile.")),
        shape=ResidualShape(**load(stored, _SHAPE, "response.shape.")),
        **load(stored, _SCALE, "response."),
    )


def _dump_features(features: Features) -> dict[str, Any]:
    items = [dump(feature, _FEATURE) for feature in features.items]
    return {"kinds": list(features.kinds), "items": items, "all_levels": features.all_levels}


def _load_features(stored: Mapping[str, Any]) -> Features:
    items = tuple(Feature(**load(item, _FEATURE)) for item in stored["items"])
    return Features(tuple(stored["kinds"]), items, stored["all_levels"])


def _dump_memory(memory: Memory) -> dict[str, Any]:
    """The base of an empty memory is the belief itself, and is not stored twice."""
    return {
        **dump(memory.rows, _ROWS, "memory."),
        **dump(memory.schedule, _SCHEDULE, "memory."),
        "memory.numbers": torch.from_numpy(memory.numbers),
        "memory.errors": torch.from_numpy(memory.errors).nan_to_num(-1.0),
        "memory.first": memory.first,
        "memory.has_base": memory.base is not None,
        **(_dump_belief(memory.base, "memory.base.") if memory.base and memory.rows.size else {}),
    }


def _load_memory(stored: Mapping[str, Tensor], structure: Structure, belief: Belief) -> Memory:
    rows, base = Rows(**load(stored, _ROWS, "memory.")), None
    if stored["memory.has_base"]:
        base = _load_belief(stored, structure, "memory.base.") if rows.size else belief
    numbers, errors = (stored[f"memory.{name}"].cpu().numpy() for name in ("numbers", "errors"))
    errors[errors < 0] = torch.nan
    return Memory(
        rows, numbers, errors, Schedule(**_load_counts(stored, _SCHEDULE, "memory.")), int(stored["memory.first"]), base
    )


def _load_counts(stored: Mapping[str, Tensor], fields: Fields, prefix: str) -> dict[str, Any]:
    return {field: tuple(t.tolist()) if t.ndim else t.item() for field, t in load(stored, fields, prefix).items()}


def _load_rows(stored: Mapping[str, Tensor], prefix: str) -> Rows | None:
    return Rows(**load(stored, _ROWS, prefix)) if f"{prefix}x" in stored else None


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
