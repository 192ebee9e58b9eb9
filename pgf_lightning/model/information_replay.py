"""Replay in information form, for a linearised network with a full covariance.

With P₀ the precision from before the fit, a block of b of the n rows takes one Newton step:

    P ← (1 − b / n) P + (b / n) P₀ + Jᵀ R⁻¹ J
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import StepInfo
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.blocks import learn_noise
from pgf_lightning.filter.covariances import Information, Prior
from pgf_lightning.filter.gate import Innovation
from pgf_lightning.filter.progression import Progress
from pgf_lightning.filter.sites import Sites, chunk_rows, sites
from pgf_lightning.filter.update import Replay
from pgf_lightning.linalg import diagonal, plus_symmetric
from pgf_lightning.model.ard import learnt_prior, on_another_prior
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.online import replayed_rows
from pgf_lightning.model.state import ModelState


def absorb(
    assembly: Assembly, state: ModelState, rows: Rows, replay: Replay, learns_prior: bool
) -> tuple[ModelState, StepInfo]:
    """Let a block of rows replace its share of what the fit has learnt."""
    state = _in_information_form(state)
    config, after, base = assembly.filter(state), state.filter, state.fit and state.fit.base
    mean, held, prior = after.belief.mean, Information.of(after.belief.held), after.prior
    share = replay.power * rows.size / replay.rows

    precision, gradient, kept = held.precision, torch.zeros_like(mean), 1 - share
    innovations, steps = list[Innovation](), list[Progress]()
    for each in _sites(assembly, state, [rows], config.learns_noise):
        precision, kept = plus_symmetric(precision, each.root, each.root, replay.power, kept), 1.0
        gradient.add_(each.gradient, alpha=replay.power)
        if each.innovation and config.learns_noise:
            # Leverage is judged without the share that is forgotten, or scarce rows get too little noise.
            innovations.append(each.innovation.left_out(after.noise.median[:, None] * max(1 - share, 0.5)))
        steps += each.progress
    precision = precision * kept if precision is held.precision else precision  # Every row was set aside.
    if base:
        gradient += share * ((base.mean - mean)[:, None] @ Information.of(base.held).precision)[:, 0]
    else:
        gradient += share * (prior.mean - mean) / prior.variance
    held = Information(_add_start(precision, base, prior, share))
    if learns_prior:
        initial = assembly.initial_prior(config, state.architecture, state.inputs)
        held, prior = on_another_prior(held, prior, learnt_prior(config, after, initial, replay.rows))
        gradient += (prior.mean - mean) / prior.variance - (after.prior.mean - mean) / after.prior.variance

    info = StepInfo((), rows.y, assembly.units(state), after.noise, tuple(steps))
    noise = learn_noise(config, after, innovations, replay) if innovations else after.noise
    belief = Belief(mean + held.solve(gradient), held)
    after = after._replace(belief=belief, prior=prior, noise=noise)
    after = after._replace(updates=after.updates + rows.size, replayed=after.replayed + rows.size)
    return state._replace(filter=after), info


def with_fresh_precision(assembly: Assembly, state: ModelState, batches: Iterable[Rows]) -> ModelState:
    """Linearise all the fit's rows at the mean. Jacobians from earlier means make the intervals too wide.

    They also damp replay's steps, which diverge without them. So the fit keeps its running precision.
    """
    after, base = state.filter, state.fit and state.fit.base
    running = Information.of(after.belief.held).precision
    precision = _add_start(torch.zeros_like(running), base, after.prior, 1.0)
    for each in _sites(assembly, state, batches, for_noise=False):
        precision = plus_symmetric(precision, each.root, each.root)
    after = after._replace(belief=Belief(after.belief.mean, Information(precision)))
    return state._replace(filter=after).with_fit(running_precision=running)


def _sites(assembly: Assembly, state: ModelState, batches: Iterable[Rows], for_noise: bool) -> Iterator[Sites]:
    config, units = assembly.filter(state), assembly.units(state)
    size = chunk_rows(config, len(assembly.members))
    for rows in batches:
        for start in range(0, rows.size, size):
            part, gate = replayed_rows(state, rows.part(start, start + size))
            if part.size:
                marks = torch.tensor(gate, device=part.y.device) if any(gate) else None
                yield sites(config, state.filter, part, units, marks, for_noise)


def _add_start(precision: Tensor, base: Belief | None, prior: Prior, share: float) -> Tensor:
    """Add a share of the precision from before the fit, in place."""
    if base:
        return precision.add_(Information.of(base.held).precision, alpha=share)
    diagonal(precision).add_(prior.variance.reciprocal(), alpha=share)
    return precision


def _in_information_form(state: ModelState) -> ModelState:
    def inverted(belief: Belief) -> Belief:
        return Belief(belief.mean, Information.of(belief.flush().held))

    belief, fit = state.filter.belief, state.fit
    assert fit is not None
    belief = (
        inverted(belief) if fit.running_precision is None else Belief(belief.mean, Information(fit.running_precision))
    )
    after = state.filter._replace(belief=belief)
    return state._replace(filter=after).with_fit(base=fit.base and inverted(fit.base), running_precision=None)
