"""A learner's state as a flat dict of tensors, which is what `state_dict()` returns."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import COVARIANCES, FullBelief, LayerBelief, Prior
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.records import FilterState
from pgf_lightning.learner import Learner, State
from pgf_lightning.replay import Fit
from pgf_lightning.scaling import Scale
from pgf_lightning.tally import Tally

_Record = TypeVar("_Record")


def to_tensors(learner: Learner) -> dict[str, Tensor]:
    tensors = learner.module.state_dict(prefix="network.") if learner.module is not None else {}
    return {**tensors, **(_pack(learner.state, learner.fit) if learner.state else {})}


def from_tensors(tensors: Mapping[str, Tensor], like: Learner) -> Learner:
    """A new learner with the settings and the network's design of `like`."""
    learner = Learner(like.settings, copy.deepcopy(like.module))
    network = {name.removeprefix("network."): t for name, t in tensors.items() if name.startswith("network.")}
    if learner.module is not None:
        try:
            learner.module.load_state_dict(network)
        except RuntimeError as error:
            raise ValueError(f"the network is not the one that was stored: {error}") from error
    if len(tensors) > len(network):
        learner.state, learner.fit = _unpack(tensors)
        stored, own = learner.state.filter.belief.mean.shape[1], learner.filter.subspace.network.num_weights
        if stored != own:
            raise ValueError(f"the stored belief covers {stored:,} weights, but this model learns {own:,}")
    return learner


def _pack(state: State, fit: Fit | None) -> dict[str, Tensor]:
    values = {
        **_named_belief("belief", state.filter.belief),
        **_named("prior", state.filter.prior),
        **_named("inputs", state.inputs),
        **_named("targets", state.targets),
        **_named("tally", state.tally),
        "noise": torch.tensor(state.filter.noise, dtype=torch.float64),
        "updates": state.filter.updates,
        "surprises": state.filter.surprises,
        "num_outputs": state.num_outputs,
    }
    if state.warmup:
        values["warmup.x"], values["warmup.y"] = state.warmup
    if fit:
        values["fit.counts"] = fit.first_row, fit.size, fit.absorbed, fit.rows_id, fit.order_id
        values["fit.gated"] = sorted(fit.gated)
        if fit.base:
            values |= _named_belief("fit.base", fit.base)
    return {name: _as_tensor(value) for name, value in values.items()}


def _unpack(tensors: Mapping[str, Tensor]) -> tuple[State, Fit | None]:
    try:
        state = State(
            FilterState(
                _belief("belief", tensors),
                _record(Prior, "prior", tensors),
                tuple(tuple(NoiseBelief(*pair) for pair in member) for member in tensors["noise"].tolist()),
                tuple(tensors["surprises"].tolist()),
                int(tensors["updates"]),
            ),
            _record(Scale, "inputs", tensors),
            _record(Scale, "targets", tensors),
            int(tensors["num_outputs"]),
            (tensors["warmup.x"], tensors["warmup.y"]) if "warmup.x" in tensors else None,
            _record(Tally, "tally", tensors),
        )
        if "fit.counts" not in tensors:
            return state, None
        first_row, size, absorbed, rows_id, order_id = tensors["fit.counts"].tolist()
        base = _belief("fit.base", tensors) if any(name.startswith("fit.base.") for name in tensors) else None
        return state, Fit(first_row, base, size, absorbed, rows_id, order_id, frozenset(tensors["fit.gated"].tolist()))
    except KeyError as error:
        raise ValueError(f"the stored state lacks {error}") from error


def _named_belief(prefix: str, belief: Belief) -> dict[str, Any]:
    if isinstance(belief, LayerBelief):
        blocks = (_named(f"{prefix}.layer.{index}", block) for index, block in enumerate(belief.blocks))
        return {name: value for block in blocks for name, value in block.items()}
    return next(_named(f"{prefix}.{form}", belief) for form, cls in COVARIANCES.items() if type(belief) is cls)


def _belief(prefix: str, tensors: Mapping[str, Tensor]) -> Belief:
    if layers := sum(name.startswith(f"{prefix}.layer.") and name.endswith(".mean") for name in tensors):
        return LayerBelief([_record(FullBelief, f"{prefix}.layer.{index}", tensors) for index in range(layers)])
    form = next((form for form in COVARIANCES if f"{prefix}.{form}.mean" in tensors), "full")
    return cast(Belief, _record(COVARIANCES[form], f"{prefix}.{form}", tensors))


def _named(prefix: str, record: Any) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in record._asdict().items()}


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.clone()  # States share their tensors, and must never see them change.
    return torch.tensor(value, dtype={float: torch.float64, bool: torch.bool}.get(type(value), torch.int64))


def _record(cls: type[_Record], prefix: str, tensors: Mapping[str, Tensor]) -> _Record:
    values: list[Any] = []
    for name, kind in cls.__annotations__.items():
        tensor = tensors[f"{prefix}.{name}"]
        values.append(tensor.clone() if kind is Tensor else tuple(tensor.tolist()) if tensor.ndim else tensor.item())
    return cls(*values)
