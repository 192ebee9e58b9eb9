"""Choosing the rows to label: greedily, each on top of all possible labels of the earlier ones."""

from collections.abc import Callable
from itertools import repeat
from typing import Any, Protocol

import torch
from torch import Tensor

from pgf_lightning._utils.checks import check_choice, check_range
from pgf_lightning._utils.chunking import in_chunks
from pgf_lightning._utils.rows import as_inputs
from pgf_lightning.active.lookahead import ClassLookahead, VarianceLookahead
from pgf_lightning.distributions import BernoulliPrediction, CategoricalPrediction, Prediction
from pgf_lightning.model.features import Features
from pgf_lightning.model.scaling import Scale

METHODS = ("expected", "epig", "bald", "random")
_FUNCTIONS = 1_536
_TARGET_VALUES = 2_000  # Rows × classes. A larger target set is stood for by a sample of it.
_SHORTLIST_VALUES = 1_000  # Later picks come from this many: the best at first, and as many others.
_CHUNK_VALUES = 512
_TOO_CLOSE = 0.08  # Of the typical distance between rows.


class Queryable(Protocol):
    def predict(self, x: Any) -> Prediction: ...

    def condition(self, x: Any, y: Any) -> Queryable: ...

    def sample_functions(self, count: int, *, seed: int | None, balanced: bool) -> Callable[[Any], Tensor]: ...


def query_scores(
    model: Queryable, context: Any, method: str, targets: Any, seed: int, features: Features | None = None
) -> Tensor:
    """What each row's label would be worth by itself."""
    check_choice("method", method, METHODS[:-1])
    context, targets = _checked(context, targets, gaps=features is not None)
    return _Scorer(model, targets, method, torch.Generator().manual_seed(seed)).scores(context)


def query(
    model: Queryable, context: Any, n: int, method: str, targets: Any, seed: int, features: Features | None = None
) -> Tensor:
    """The indices of the n rows to label, the best first. With `features`, the rows are a table's cells."""
    check_choice("method", method, METHODS)
    context, targets = _checked(context, targets, gaps=features is not None)
    check_range("n", n, "[", 1, len(context), "]", whole=True)
    generator, spacing = torch.Generator().manual_seed(seed), _Spacing(features(context) if features else context)
    if method == "random":
        chances = torch.rand(len(context), generator=generator, dtype=torch.float64)
        return torch.tensor([spacing.take(chances) for _ in range(n)])

    scorer = _Scorer(model, targets, method, generator)
    first = scorer.scores(context)
    picks, committed = [spacing.take(first)], 0
    while len(picks) < n:
        scorer.pick(context[picks[-1:]])
        if scorer.lookahead.worn_out:  # Commit to one labelling of the picks, and draw afresh.
            rows, committed = context[picks[committed:]], len(picks)
            model = model.condition(rows, scorer.labels(rows))
            scorer = _Scorer(model, targets, method, generator)
        shortlist = _shortlist(first, spacing.open_rows(), max(_SHORTLIST_VALUES // scorer.width, 50), generator)
        scores = torch.full_like(first, -torch.inf).index_put_((shortlist,), scorer.scores(context[shortlist]))
        picks.append(spacing.take(scores))
    return torch.tensor(picks)


class _Scorer:
    """One draw of functions, and the look-ahead over them."""

    def __init__(self, model: Queryable, targets: Tensor, method: str, generator: torch.Generator) -> None:
        self.model, self.generator, example = model, generator, model.predict(targets[:1])
        self.binary = isinstance(example, BernoulliPrediction) and len(example.batch_shape) == 1
        self.classifies = self.binary or isinstance(example, CategoricalPrediction)
        self.width = 2 if self.binary else example.mean.numel()
        seed = int(torch.randint(2**31, (), generator=generator))
        self.functions = model.sample_functions(_FUNCTIONS, seed=seed, balanced=True)
        limit = max(_TARGET_VALUES // self.width, 50)
        if len(targets) > limit:
            targets = targets[torch.randperm(len(targets), generator=generator)[:limit]]
        self.targets = targets
        self.drawn = values, noise = self._draw(self.targets)
        self.lookahead: ClassLookahead | VarianceLookahead = (
            ClassLookahead(values, method, generator) if self.classifies else VarianceLookahead(values, noise, method)
        )

    def scores(self, rows: Tensor) -> Tensor:
        size = max(_CHUNK_VALUES // self.width, 1)
        if rows is not self.targets:
            return in_chunks(lambda chunk: [self.lookahead.scores(*self._draw(chunk))], rows, size)[0].cpu()
        values, noise = self.drawn
        noises: Any = repeat(noise) if noise is None else noise.split(size)
        return torch.cat(list(map(self.lookahead.scores, values.split(size, 1), noises, strict=False))).cpu()

    def pick(self, row: Tensor) -> None:
        self.lookahead.pick(*self._draw(row))

    def labels(self, rows: Tensor) -> Tensor:
        """Labels that the first function could give."""
        return torch.multinomial(self._draw(rows)[0][0].cpu(), 1, generator=self.generator)

    def _draw(self, rows: Tensor) -> tuple[Tensor, Any]:
        if self.classifies:  # In float32 from the first chunk on, which halves the memory.
            return in_chunks(self._probabilities, rows, _CHUNK_VALUES // 2, axis=2)[0].mT, None
        values = self.functions(rows).reshape(_FUNCTIONS, len(rows), -1)
        return values, self.model.predict(rows).noise_variance.reshape(len(rows), -1).clamp(min=1e-300)

    def _probabilities(self, rows: Tensor) -> list[Tensor]:
        """(S, classes, rows): ahead of the rows, the classes are copied in long runs."""
        values = self.functions(rows).float()
        return [torch.stack([1 - values, values], 1) if self.binary else values.mT]


class _Spacing:
    """Keeps picks apart. With noisy labels a row's twin can score best, but nobody wants to be asked twice."""

    def __init__(self, context: Tensor) -> None:
        self.points = Scale.of(context[:: len(context) // 10_000 + 1]).standardize(context).flatten(1).cpu()
        self.radius = _TOO_CLOSE * (2 * self.points.clamp(-10, 10).var(0, correction=0).sum()).sqrt().item()
        self.distances = torch.full((len(context),), torch.inf, dtype=torch.float64)  # To the nearest pick.

    def open_rows(self) -> Tensor:
        """Those far enough from all picks, or failing that the farthest. Picks are at distance −1."""
        farthest = self.distances.max().item()
        return self.distances >= (self.radius if farthest >= self.radius else farthest / 2)

    def take(self, scores: Tensor) -> int:
        pick = int(scores.masked_fill(~self.open_rows(), -torch.inf).argmax())
        self.distances = self.distances.minimum((self.points - self.points[pick]).norm(dim=1))
        self.distances[pick] = -1
        return pick


def _shortlist(scores: Tensor, open_rows: Tensor, size: int, generator: torch.Generator) -> Tensor:
    rows = open_rows.nonzero()[:, 0]
    best, others = rows[scores[rows].argsort(descending=True, stable=True)].tensor_split([size // 2])
    return torch.cat([best, others[torch.randperm(len(others), generator=generator)[: size // 2]]])


def _checked(context: Any, targets: Any, gaps: bool) -> tuple[Tensor, Tensor]:
    context = as_inputs(context, gaps=gaps)
    targets = context if targets is None else as_inputs(targets, context.shape[1:], gaps)
    if not (len(context) and len(targets)):
        raise ValueError("the context and the targets must each have at least one row")
    return context, targets
