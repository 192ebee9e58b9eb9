"""Replay in information form, for a linearised network with a full covariance.

With P₀ the precision from before the fit, a block of b of the n rows takes one Newton step:

    P ← (1 − b / n) P + (b / n) P₀ + Jᵀ R⁻¹ J
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState, StepInfo
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.blocks import learn_noise
from pgf_lightning.filter.covariances import Information, Prior
from pgf_lightning.filter.innovation import Innovation
from pgf_lightning.filter.progression import Progress
from pgf_lightning.filter.sites import Sites, chunk_rows, sites
from pgf_lightning.filter.state import Anchor
from pgf_lightning.filter.update import Replay
from pgf_lightning.linalg import diagonal, plus_symmetric
from pgf_lightning.model.ard import learnt_prior, on_another_prior
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.calibration import calibrated
from pgf_lightning.model.relevance import relevant_prior
from pgf_lightning.model.state import ModelState
from pgf_lightning.networks import AdditiveMLP

_SITE_STEP = 0.5  # Other likelihoods are not quadratic, and a whole Newton step overshoots.
_NOISE_STEPS, _NOISE_TOLERANCE = 4, 0.2  # Of MacKay's rule, and in the log of the noise.


def absorb(
    assembly: Assembly, state: ModelState, rows: Rows, replay: Replay, learns_prior: bool
) -> tuple[ModelState, StepInfo]:
    """Let a block of rows replace its share of what the fit has learnt."""
    state, rows = in_information_form(state), state.admitted(rows)
    config, units, after, base = assembly.filter(state), assembly.units(state), state.filter, _base(state)
    mean, held, prior = after.belief.mean, Information.of(after.belief.held), after.prior
    share = replay.power * rows.size / replay.rows
    if not rows.size:
        return state, StepInfo((), rows.y, units, after.noise)

    precision, gradient, kept = held.precision, share * _pull(mean, base, prior), 1 - share
    innovations, steps = list[Innovation](), list[Progress]()
    for each in _sites(assembly, state, [rows], config.learns_noise and not state.encoding.response):
        precision, kept = plus_symmetric(precision, each.root, each.root, replay.power, kept), 1.0
        gradient.add_(each.gradient, alpha=replay.power)
        if each.innovation:
            # Leverage is judged without the share that is forgotten, or scarce rows get too little noise.
            innovations.append(each.innovation.left_out(after.noise.median[:, None] * max(1 - share, 0.5)))
        steps += each.progress
    held = Information(_add_start(precision, base, prior, share))
    if learns_prior:
        held, prior = on_another_prior(held, prior, _next_prior(assembly, state, replay.rows))
        gradient += _pull(mean, None, prior) - _pull(mean, None, after.prior)

    counts = None if units.stuck is None else units.is_fresh(rows.y)
    noise = learn_noise(config, after, innovations, replay, counts) if innovations else after.noise
    belief, updates, replayed = Belief(mean + held.solve(gradient), held), after.updates, after.replayed
    result = FilterState(belief, prior, noise, updates + rows.size, replayed + rows.size, after.tuning)
    return state._replace(filter=result), StepInfo((), rows.y, units, after.noise, tuple(steps))


def anchored(assembly: Assembly, state: ModelState, batches: Iterable[Rows]) -> ModelState:
    """End a replay: fix the linearisation at its mean, and solve that linear model for all the fit's rows.

    Replay's own precision mixes Jacobians from earlier means, which makes the intervals too wide. But they also damp
    its steps, which diverge without them. So the anchor keeps it for the next pass.
    """
    state = in_information_form(state)
    config, units, after, base = assembly.filter(state), assembly.units(state), state.filter, _base(state)
    point, running = after.belief.mean, Information.of(after.belief.held).precision
    count = 0

    def counted(batches: Iterable[Rows]) -> Iterator[Rows]:
        nonlocal count
        for rows in map(state.admitted, batches):
            count += rows.size if units.stuck is None else int(units.is_fresh(rows.y).sum())
            yield rows

    data, gradient, misfit = torch.zeros_like(running), torch.zeros_like(point), torch.zeros_like(point[:, :1])
    for each in _sites(assembly, state, counted(batches), for_noise=False):
        data, gradient, misfit = (
            plus_symmetric(data, each.root, each.root),
            gradient + each.gradient,
            misfit + each.misfit,
        )

    noise, pull, weight = after.noise, _pull(point, base, after.prior), torch.ones_like(gradient[:, :1])
    targets = count * noise.mean.shape[1]
    for _ in range(_NOISE_STEPS):
        held = Information(_add_start(data * weight[..., None], base, after.prior, 1.0))
        move = held.solve(weight * gradient + pull) * (1 if config.has_closed_form else _SITE_STEP)
        if not (config.has_closed_form and config.learns_noise and count):
            break
        squares = misfit + (move * ((move[:, None] @ data)[:, 0] - 2 * gradient)).sum(1, keepdim=True)
        determined = weight * (held.matrix * data).sum((1, 2))[:, None]
        leverage = (determined / targets).clamp(max=1 - 1 / max(targets, 2))
        noise = after.noise.scaled(squares / targets / fitted_share(leverage), targets * (1 - leverage))
        better = (after.noise.mean - noise.mean).amin(1, keepdim=True).exp()
        is_off = (better / weight).log().abs() > _NOISE_TOLERANCE
        if not is_off.any():
            break
        weight = better.where(is_off, weight)
    after = after._replace(belief=Belief(point + move, held), noise=noise, anchor=Anchor(point, running))
    return calibrated(assembly, state._replace(filter=after))


def fitted_share(leverage: Tensor) -> Tensor:
    """What is left of the noise in the residuals, where the rows determine `leverage` weights for each target.

    A linear model would leave 1 − leverage. Here the linearisation point was fitted to the same rows too.
    """
    return (1 - leverage) ** 1.5


def reweighted(state: FilterState, base: Belief | None, weight: float) -> Belief:
    """As if each row since `base` had counted so many times. At an anchor that is exact."""
    mean, precision = state.belief.mean, Information.of(state.belief.flush().held).precision
    held = Information(_add_start(precision * weight, base, state.prior, 1 - weight))
    return Belief(mean + held.solve((1 - weight) * _pull(mean, base, state.prior)), held)


def _next_prior(assembly: Assembly, state: ModelState, rows: int) -> Prior:
    config, after = assembly.filter(state), state.filter
    if isinstance(network := config.subspace.network, AdditiveMLP) and state.encoding.layout:
        return relevant_prior(network, state.encoding.layout, after, rows)
    return learnt_prior(config, after, assembly.initial_prior(state), rows)


def _sites(assembly: Assembly, state: ModelState, batches: Iterable[Rows], for_noise: bool) -> Iterator[Sites]:
    config, units = assembly.filter(state), assembly.units(state)
    size = chunk_rows(config, len(assembly.members))
    for rows in batches:
        for start in range(0, rows.size, size):
            yield sites(config, state.filter, rows.part(start, start + size), units, for_noise)


def _base(state: ModelState) -> Belief | None:
    return state.fit.base if state.fit else None


def _pull(mean: Tensor, base: Belief | None, prior: Prior) -> Tensor:
    """The gradient at `mean` of the log density from before the fit."""
    if base:
        return ((base.mean - mean)[:, None] @ Information.of(base.held).precision)[:, 0]
    return (prior.mean - mean) / prior.variance


def _add_start(precision: Tensor, base: Belief | None, prior: Prior, share: float) -> Tensor:
    """Add a share of the precision from before the fit, in place."""
    if base:
        return precision.add_(Information.of(base.held).precision, alpha=share)
    diagonal(precision).add_(prior.variance.reciprocal(), alpha=share)
    return precision


def in_information_form(state: ModelState) -> ModelState:
    def inverted(belief: Belief) -> Belief:
        return Belief(belief.mean, Information.of(belief.flush().held))

    anchor, base = state.filter.anchor, _base(state)
    noise = (anchor and anchor.noise) or state.filter.noise
    belief = (
        Belief(anchor.point, Information(anchor.precision))
        if anchor and anchor.precision is not None
        else inverted(state.filter.belief)
    )
    return state._replace(filter=state.filter._replace(belief=belief, noise=noise, anchor=None)).with_fit(
        base=base and inverted(base)
    )
