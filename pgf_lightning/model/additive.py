"""The additive model by itself, which has a closed form. It picks the targets' warp, and lays out the network."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pgf_lightning._utils.rows import Rows
from pgf_lightning.distributions.warped import ResidualShape, Warp
from pgf_lightning.filter.covariances import Information
from pgf_lightning.likelihoods.response import NoiseProfile, Response
from pgf_lightning.model.encoding import Encoding
from pgf_lightning.model.features import Feature
from pgf_lightning.model.layout import Evening, Layout, Ramps
from pgf_lightning.model.relevance import Kind, stepped
from pgf_lightning.model.scaling import Scale

_MOST_RAMPS, _ROWS_PER_RAMP = 16, 20  # For a feature.
_ALL_RAMPS = 300, 800  # For all features and outputs, from few rows to many.
_STEPS = 5  # Of MacKay's rule.
_START = {Kind.FIXED: 0.1, Kind.LINE: 0.1, Kind.RAMPS: 0.01, Kind.LEVELS: 0.1}
_LEAST_NOISE = 1e-6
_SEEN_COLUMNS, _SEEN_CURVES = 24, 6  # The hidden layer takes the strongest columns, and also some curves' effects.
_ROWS_PER_CURVE = 120
_FEW_LEVELS, _ROWS_PER_LEVEL = 15, 80  # It takes few or well-filled levels one by one, and others as their effect.
_SEEN_LEVELS = 100
_USEFUL_RAMPS = 0.5  # Weights that the rows must determine among a feature's ramps, for those to be kept.
_POWERS = (0.5, 1e-9)  # The root and, in the limit, the logarithm.
_WARP_LEAD = 0.01  # Nats for each row.
_SCORED_ROWS = 2048
_AMPLE_ROWS = 4096


class _Terms(NamedTuple):
    """The additive model's design: P terms in G groups, for n rows."""

    values: Tensor  # (n, P), centred.
    gram: Tensor
    columns: Tensor  # (P,): the table's.
    groups: Tensor  # (P,)
    kinds: Tensor  # (G,)


class _Fit(NamedTuple):
    weights: Tensor  # (P, K)
    variances: Tensor  # (P,): the prior's.
    determined: Tensor  # (P,): how far the rows fix each weight, from 0 to 1.
    belief: Information
    noise: float


def laid_out(encoding: Encoding, rows: Rows, outputs: int, classifies: bool, warps: bool) -> Encoding:
    """With a layout and, if it `warps`, a response. Both are taken from these rows."""
    x, y = rows.without(encoding.gate.excludes(rows))
    z = encoding.inputs.standardize(encoding.expanded(x))
    features = encoding.features.inputs if encoding.features else [Feature(at, "value") for at in range(z.shape[1])]
    # Ramps along a date would take the place of its cycles, which alone carry on into the future.
    dates = {at for at, kind in enumerate(encoding.features.kinds if encoding.features else ()) if kind == "date"}
    numbers = [at for at, feature in enumerate(features) if feature.role == "value" and feature.column not in dates]
    evening = Evening.of(z, numbers, classifies)
    w = evening(z)
    all_ramps = min(max(len(y) // 6, _ALL_RAMPS[0]), _ALL_RAMPS[1])
    count = min(_MOST_RAMPS, len(y) // _ROWS_PER_RAMP, all_ramps // (outputs * max(len(numbers), 1)))
    ramps = Ramps.of(w, numbers, max(count, 1))
    terms = _terms(features, ramps, w)

    warp = _best_warp(terms, w, y) if warps else None
    targets = functional.one_hot(y[:, 0].long(), outputs).to(y) if classifies and outputs > y.shape[1] else y
    targets = warp(targets) if warp else targets
    scale = Scale.of(targets) if warp else Scale(targets.mean(0), targets.std(0))
    fit = _fitted(terms, (targets - scale.center) / scale.unit)
    # A logit moves further than a standardised share does. Among few rows the sum starts out tight, or it would fit
    # what the hidden layer has yet to find.
    gain = (1 / scale.std.square().mean().clamp(min=0.05)).item() if classifies else min(len(y) / _AMPLE_ROWS, 1.0)
    layout, kept = _layout(features, evening, ramps, terms, fit, gain)
    if not warp:
        return encoding._replace(layout=layout)
    inputs, seen = layout(z), torch.tensor(layout.seen, dtype=torch.int64, device=z.device)
    profile = NoiseProfile.flat(
        seen, _level(inputs, functional.pad(fit.weights[kept], (0, 0, layout.effects.shape[1], 0)))
    )
    response = Response(warp, scale.center, scale.unit, profile, ResidualShape.gaussian(scale.center))
    return encoding._replace(layout=layout, response=response)


def _terms(features: list[Feature], ramps: Ramps, w: Tensor) -> _Terms:
    """A column's ramps, its levels and its other features each make a group. What has not varied keeps its prior."""
    names = [(features[place].column, Kind.RAMPS) for place in ramps.features.tolist()]
    for feature, varies in zip(features, (w.std(0) > 0).tolist(), strict=True):
        kind = Kind.LEVELS if feature.role in ("category", "unseen") else Kind.LINE
        names.append((feature.column, kind if varies or feature.role == "unseen" else Kind.FIXED))
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    values = torch.cat([ramps(w), w - w.mean(0)], 1)
    lists = [column for column, _ in names], [numbers[name] for name in names], [kind for _, kind in numbers]
    return _Terms(values, values.T @ values, *map(ramps.features.new_tensor, lists))


def _fitted(terms: _Terms, targets: Tensor) -> _Fit:
    """To standardised targets (n, K), which share the prior and the noise."""
    targets = targets - targets.mean(0)
    variances = targets.new_tensor([_START[kind] for kind in terms.kinds.tolist()])[terms.groups]
    moments, noise = terms.values.T @ targets, 0.3
    for _ in range(_STEPS):
        belief = Information((terms.gram / noise + variances.reciprocal().diag())[None])
        weights, uncertainty = belief.matrix[0] @ moments / noise, belief.variance
        fit = _Fit(weights, variances, (1 - uncertainty[0] / variances).clamp(min=0), belief, noise)
        squares = (targets - terms.values @ weights).square().mean(1).sum()
        noise = max(float(squares / (len(targets) - fit.determined.sum()).clamp(min=1)), _LEAST_NOISE)
        variances = stepped(terms.groups, terms.kinds, variances[None], weights.square().mean(1)[None], uncertainty)[0]
    return fit


def _best_warp(terms: _Terms, w: Tensor, y: Tensor) -> Warp:
    """For each target that is never negative: none, the root or the logarithm, by leave-one-out density."""
    (low, high), ones = y.aminmax(dim=0), torch.ones_like(y[0])
    plain = Warp(ones, ones, 0 * ones, 0 * ones, (0 * ones).masked_fill(low < 0, -torch.inf))
    if not (can_bend := (low >= 0) & (high > low)).any():
        return plain
    shift = y.masked_fill(y <= 0, torch.nan).nanquantile(0.25, dim=0).where(low <= 0, 0)
    bent = [_chosen(can_bend, Warp(power * ones, shift, low / 2, high, plain.floor), plain) for power in _POWERS]
    best, score = plain, _left_out_density(terms, w, y, plain) + _WARP_LEAD
    for warp in bent:
        own = _left_out_density(terms, w, y, warp)
        best, score = _chosen(own > score, warp, best), own.maximum(score)
    return best


def _chosen(where: Tensor, warp: Warp, other: Warp) -> Warp:
    return Warp(*(own.where(where, others) for own, others in zip(warp, other, strict=True)))


def _left_out_density(terms: _Terms, w: Tensor, y: Tensor, warp: Warp) -> Tensor:
    """(T,), up to a constant. The noise may vary with the level, or that alone would call for a warp."""
    scale = Scale.of(warp(y))
    targets, rows = (warp(y) - scale.center) / scale.unit, slice(None, None, len(y) // _SCORED_ROWS + 1)
    fit, values = _fitted(terms, targets), terms.values[rows]
    leverage = (fit.belief.whiten(values[None])[0].square().sum(1, keepdim=True) / fit.noise).clamp(max=0.9)
    squares = (targets[rows] - targets.mean(0) - values @ fit.weights).square() / (1 - leverage)
    profile, level = NoiseProfile.flat(terms.groups[:0], _level(values, fit.weights)).fitted(values, squares)
    noise = level.clamp(min=_LEAST_NOISE) * profile(values)
    return ((warp.slope(y[rows]) / scale.unit).log() - (noise.log() + squares / noise) / 2).mean(0)


def _level(x: Tensor, weights: Tensor) -> Tensor:
    """Weights and a bias under which x gives predictions of mean 0 and variance 1."""
    std, mean = torch.std_mean(x @ weights, dim=0)
    return torch.cat([weights, -mean[None]]) / std.clamp(min=1e-9)


def _layout(
    features: list[Feature], evening: Evening, ramps: Ramps, terms: _Terms, fit: _Fit, gain: float
) -> tuple[Layout, Tensor]:
    """Also returns which of the terms it keeps."""
    kinds = terms.kinds[terms.groups]
    determined = fit.determined.new_zeros(len(terms.kinds)).index_add_(0, terms.groups, fit.determined)[terms.groups]
    kept = (kinds != Kind.RAMPS) | (determined > _USEFUL_RAMPS)
    ramps = Ramps(*(part[kept[: len(part)]] for part in ramps))

    # The variance of each column's effect, for each output.
    within = terms.gram * (terms.columns[:, None] == terms.columns) / len(terms.values)
    weights = fit.weights * kept[:, None]
    sizes = weights.new_zeros(int(terms.columns.max()) + 1, weights.shape[1])
    sizes.index_add_(0, terms.columns, weights * (within @ weights))
    strongest = sizes.sum(1).argsort(descending=True, stable=True)[:_SEEN_COLUMNS].tolist()

    levels = Counter(feature.column for feature in features if feature.role == "category")
    curves = set(terms.columns[kept & (kinds == Kind.RAMPS)].tolist())
    pooled = _pooled_columns(strongest, levels, len(terms.values))
    summed = list(pooled)
    summed += [column for column in strongest if column in curves][
        : min(_SEEN_CURVES, len(terms.values) // _ROWS_PER_CURVE)
    ]
    size, output = sizes[summed].max(1)
    effects = weights[:, output] * (terms.columns[:, None] == terms.columns.new_tensor(summed)) / (size + 1e-300).sqrt()
    direct = [
        len(summed) + len(ramps.features) + place
        for place, feature in enumerate(features)
        if feature.column in strongest and _is_direct(feature, feature.column not in pooled)
    ]
    seen = (*range(len(summed)), *direct)
    variances = fit.variances.where(kinds != Kind.FIXED, 1.0)
    variances = (gain * variances).where((kinds == Kind.LINE) | (kinds == Kind.RAMPS), max(gain, 1) * variances)
    # The hidden layer may take over a column's effect. An unseen category must stay as uncertain as it is here.
    is_idle = terms.gram.diagonal() == 0
    groups, kinds = (
        terms.groups.masked_fill(is_idle, len(terms.kinds)),
        functional.pad(terms.kinds, (0, 1), value=Kind.FIXED),
    )
    return Layout(evening, ramps, effects[kept], seen, groups[kept], kinds, variances[kept]), kept


def _pooled_columns(strongest: list[int], levels: Counter[int], rows: int) -> list[int]:
    """Those whose categories reach the hidden layer as one effect, which can't tell levels of a like effect apart."""
    pooled, room = [], _SEEN_LEVELS
    for column in strongest:
        if levels[column] <= max(min(max(_FEW_LEVELS, rows // _ROWS_PER_LEVEL), room), 2):
            room -= levels[column]
        else:
            pooled.append(column)
    return pooled


def _is_direct(feature: Feature, takes_levels: bool) -> bool:
    return feature.role in ("value", "sine", "cosine") or (feature.role == "category" and takes_levels)
