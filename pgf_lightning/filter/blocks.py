"""Cutting rows into blocks, each of which has one linearisation point, one noise and one process noise.

Where a block begins depends only on the count of rows so far. A block that arrives in parts is absorbed part by
part, and once more as a whole when it is complete. So however rows are batched, the same bits come out.
"""

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.drift import Drift
from pgf_lightning.filter.drift_tuning import DriftTuning
from pgf_lightning.filter.innovation import Innovation
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.sites import added
from pgf_lightning.filter.state import FilterState, OpenBlock, StepInfo
from pgf_lightning.filter.update import Replay, Setup, follows_noise, update
from pgf_lightning.likelihoods import LocationLikelihood, Units

_REPLAY_PROCESS_NOISE = 0.15  # Of the noise's usual amount. It then remembers about a quarter of a pass.
_FIRST_ADDED_ROWS, _MOST_ADDED_ROWS = 16, 4096


def absorb(
    config: Filter,
    state: FilterState,
    x: Tensor,
    y: Tensor,
    units: Units,
    replay: Replay | None = None,
    closes: bool = False,
) -> tuple[FilterState, list[StepInfo]]:
    """Absorb checked rows: the network's inputs x (n, ...), and targets y (n, T) in the data's units.

    With `closes`, the last row ends its block, which saves absorbing that twice.
    """
    infos, done, count = [], 0, y.shape[0]
    while done < count:
        start = state.block_start
        held = state.updates - start.updates
        room = max(_block_length(config, start, units) - held, 1)
        rows = Rows(x, y) if count <= room and not done else Rows(x[done : done + room], y[done : done + room])
        whole = Rows.join([state.block.rows, rows]) if state.block else rows
        if count - done < room and not closes:
            state, new = update(_setup(config, start, units, replay), state, *rows)
            state = FilterState(*state[:-1], OpenBlock(start, whole if held else Rows.join([rows])))
        else:
            state, new = _complete(config, start, whole, units, replay)
            new = _without_first(new, held)
        infos += new
        done += room
    return state, infos


def close_block(config: Filter, state: FilterState, units: Units, replay: Replay | None = None) -> FilterState:
    """End the block that is under way, before anything but a row changes the state."""
    return _complete(config, *state.block, units, replay)[0] if state.block else state


def redo_block(config: Filter, state: FilterState, units: Units, replay: Replay | None = None) -> FilterState:
    """The state that the open block's rows give when they arrive together. It differs only by round-off."""
    return absorb(config, state.block.start, *state.block.rows, units, replay)[0] if state.block else state


def forget(config: Filter, state: FilterState, base: Belief | None, share: float) -> FilterState:
    """Forget a share of what has been learnt since `base`, or since the prior. Replay and drift both do."""
    if share >= 1:
        return state._replace(belief=base.flush() if base else config.structure.start(state.prior))
    return state._replace(belief=state.belief.forget(base or Belief.of(state.prior), share))


def learn_noise(
    config: Filter, state: FilterState, parts: list[Innovation], replay: Replay | None, counts: Tensor | None
) -> NoiseBelief:
    """From a block's innovations, or those of them that `counts` (M, n, T) marks."""
    assert isinstance(config.likelihood, LocationLikelihood)
    residuals, variances = parts[0] if len(parts) == 1 else (torch.cat(each, 1) for each in zip(*parts, strict=True))
    rows = residuals.shape[1] if counts is None else counts.sum(1, dtype=residuals.dtype)
    if replay:
        noise = state.noise.predict(rows, replay.rows, _REPLAY_PROCESS_NOISE * replay.power**2)
    else:
        noise = state.noise.predict(rows, None if config.drifts else state.updates - state.replayed)
    return noise.update(residuals, variances, config.likelihood.log_evidence, counts)


def process_noise(config: Filter, state: FilterState) -> Tensor | float:
    """The one in use: if it tunes itself, (M, 1)."""
    if config.process_noise != "auto":
        return config.process_noise
    return (state.tuning or DriftTuning.of(state.prior.mean)).log_process_noise.exp()


def _adds_rows(config: Filter, state: FilterState, units: Units) -> bool:
    """Whether complete blocks take a Newton step, as an additive model's do until replay has anchored it."""
    is_ready = isinstance(state.belief.held, Information) and not state.anchor and not config.drifts
    return is_ready and (config.takes_newton_steps or units.response is not None)


def _block_length(config: Filter, start: FilterState, units: Units) -> int:
    seen = start.updates - start.replayed
    if _adds_rows(config, start, units):
        return min(max(seen, _FIRST_ADDED_ROWS), _MOST_ADDED_ROWS)
    return config.block_rows if start.anchor else config.block_length(seen)


def _setup(config: Filter, start: FilterState, units: Units, replay: Replay | None, complete: bool = False) -> Setup:
    drifts = config.process_noise and not replay
    drift = Drift.of(start.belief.mean, start.prior, process_noise(config, start)) if drifts else None
    tunes = complete and config.process_noise == "auto" and not replay
    return Setup(config, units, start.point, drift, replay, tunes)


def _complete(
    config: Filter, start: FilterState, rows: Rows, units: Units, replay: Replay | None
) -> tuple[FilterState, list[StepInfo]]:
    if _adds_rows(config, start, units):
        return added(config, start, rows, units), [StepInfo((), rows.y, units, start.noise)]
    setup = _setup(config, start, units, replay, complete=True)
    if setup.tunes and not start.tuning:
        start = start._replace(tuning=DriftTuning.of(start.prior.mean))
    state, infos = update(setup, start, *rows)
    if setup.tunes and start.tuning and state.tuning:
        state = state._replace(tuning=state.tuning.step(start.tuning, start.updates))
    belief = state.belief.flush_if_due(config.subspace.dimension) if config.is_linearised else state.belief.flush()
    state = state._replace(belief=belief, noise=_learnt_noise(config, state, infos, replay))
    if config.forgetting and not replay:
        interval = config.forgetting_interval
        if due := state.updates // interval - start.updates // interval:
            state = forget(config, state, None, 1 - (1 - config.forgetting) ** (due * interval))
    return state, infos


def _learnt_noise(config: Filter, state: FilterState, infos: list[StepInfo], replay: Replay | None) -> NoiseBelief:
    if not follows_noise(config, state):
        return state.noise
    noise, units = state.noise, infos[0].units
    parts = [Innovation.of(info.forecast, info.y, info.units) for info in infos]
    if replay:
        parts = [part.left_out(noise.median[:, None]) for part in parts]
    counts = None if units.stuck is None else units.is_fresh(torch.cat([info.y for info in infos]))
    if len(parts) > 1 or infos[0].noise is not noise:  # Rows from before a noise was raised no longer speak for it.
        same = ((info.noise.mean == noise.mean) & (info.noise.variance == noise.variance) for info in infos)
        same_noise = [each[:, None].expand(-1, info.size, -1) for each, info in zip(same, infos, strict=True)]
        counts = torch.cat(same_noise, 1) & (True if counts is None else counts)
    return learn_noise(config, state, parts, replay, counts)


def _without_first(infos: list[StepInfo], count: int) -> list[StepInfo]:
    kept = []
    for info in infos:
        if count < info.size:
            kept.append(info.part(count, info.size) if count > 0 else info)
        count -= info.size
    return kept
