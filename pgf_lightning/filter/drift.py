"""Following a world that changes: gradually by the predict step, and abruptly by detecting a shift."""

from collections.abc import Sequence
from operator import truediv

from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.innovation import Innovation
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.state import FilterState

SHIFT_RUN = 8  # This many surprising rows in a run are no accident.


def predict_step(config: Filter, state: FilterState) -> FilterState:
    """Let time pass until the next row."""
    if config.process_noise:
        state = state._replace(belief=state.belief.widen(config.process_noise))
    if config.forgetting:
        interval = min(max(round(0.1 / config.forgetting), 1), 50)  # It costs O(D³), so save it up.
        if state.updates % interval == 0:
            return forget(config, state, None, 1 - (1 - config.forgetting) ** interval)
    return state


def forget(config: Filter, state: FilterState, base: Belief | None, share: float) -> FilterState:
    """Forget a share of what has been learnt since `base`, or since the prior. Replay and drift both do."""
    if share >= 1:
        return state._replace(belief=base.flush() if base else config.structure.start(state.prior))
    return state._replace(belief=state.belief.forget(base or state.prior, share))


def follow_shifts(
    config: Filter,
    before: FilterState,
    after: FilterState,
    innovations: Sequence[Innovation],
    target_std: Sequence[float],
) -> FilterState:
    """Count each member's run of surprises. Where it is a shift, free the output biases, and the rest in proportion."""
    noise, runs, added = list(after.noise), [], after.prior.variance * 0
    for member, (jumps, _, levels, _, gated, surprising) in enumerate(innovations):
        runs.append(before.surprise_runs[member] + 1 if surprising else 0)
        # A belief that has learnt "no noise at all" is refuted by a single row.
        collapsed = config.learns_noise and any(level.collapsed for level in before.noise[member])
        if (surprising and not gated and collapsed) or runs[member] >= SHIFT_RUN:
            runs[member] = 0
            added[member] = after.prior.variance[member] * 0.25 * min(1.0, max(jump**2 for jump in jumps))
            for index, jump in zip(config.subspace.network.output_biases, jumps, strict=False):
                added[member, index] += jump**2
            if config.learns_noise:
                noise[member] = tuple(map(NoiseBelief.restart, levels, map(truediv, jumps, target_std)))
    belief = after.belief.widen(added) if added.any() else after.belief
    return after._replace(belief=belief, noise=tuple(noise), surprise_runs=tuple(runs))
