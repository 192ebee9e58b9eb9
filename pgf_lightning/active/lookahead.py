"""What a label would be worth, for every candidate and every possible label at once.

S functions drawn from the posterior stand for it. A hypothetical label only reweights them, so no
posterior is ever updated, and the cost does not depend on the number of weights.
Shapes: c candidates, t target rows, and W classes or targets.
"""

from functools import partial

import torch
from torch import Tensor
from torch.special import entr

_LABELLINGS = 24  # Of the rows picked so far. All of them while they are this few, and a sample after that.
_WORN_OUT = 40.0  # The effective number of functions below which reweighting can no longer be trusted.


class ClassLookahead:
    """Functions give class probabilities (S, rows, W).

    With P their matrix, Pᵀ diag(w) P holds the joint probability of every pair of labels.
    """

    def __init__(self, targets: Tensor, method: str, generator: torch.Generator) -> None:
        self.method, self.generator = method, generator
        self.targets = targets.float().mT.contiguous()  # Classes first, for fast reductions.
        # One row for each labelling of the picks: the joint probability of it and of each function.
        self.weights = self.targets.new_full((1, len(targets)), 1 / len(targets))
        self.marginals = self.targets.mean(0, keepdim=True)  # The targets' probabilities, under each labelling.

    def scores(self, candidates: Tensor, noise: Tensor | None) -> Tensor:
        """The gain of each candidate, on top of the picks, averaged over their labellings."""
        chances = self.weights.sum(1)
        gains = map(
            partial(self._gains, candidates.float()), self.weights / chances[:, None], self.marginals, strict=True
        )
        return (chances @ torch.stack(list(gains))).double()

    def pick(self, candidate: Tensor, noise: Tensor | None) -> None:
        weights = (self.weights[:, None] * candidate[:, 0].T.float()).flatten(0, 1)
        chances = weights.sum(1)
        if len(weights) > _LABELLINGS:
            drawn, counts = torch.multinomial(chances.cpu(), _LABELLINGS, True, generator=self.generator).unique(
                return_counts=True
            )
            weights = weights[drawn] * (counts.to(weights) / _LABELLINGS / chances[drawn])[:, None]
        self.weights = weights[weights.sum(1) > 1e-9]
        self.marginals = torch.tensordot(self.weights / self.weights.sum(1, keepdim=True), self.targets, 1)

    @property
    def worn_out(self) -> bool:
        chances = self.weights.sum(1)
        return bool(chances @ (self.weights / chances[:, None]).square().sum(1).reciprocal() < _WORN_OUT)

    def _gains(self, candidates: Tensor, weights: Tensor, before: Tensor) -> Tensor:
        labels = torch.tensordot(weights, candidates.mT, 1).T
        if self.method == "bald":
            return entr(labels).sum(1) - weights @ entr(candidates).sum(2)
        count, classes = candidates.shape[1:]
        # The first class's share is what the others leave. With two classes, that saves three quarters.
        inner = (weights[:, None] * candidates[..., 1:].flatten(1)).T @ self.targets[:, 1:].flatten(1)
        inner = inner.view(count, classes - 1, classes - 1, -1)
        others = torch.cat([labels[:, 1:, None, None] - inner.sum(2, keepdim=True), inner], 2)
        joint = torch.cat([before - others.sum(1, keepdim=True), others], 1).clamp_(min=0)
        if self.method == "epig":
            return entr(labels).sum(1) + entr(before).sum(0).mean() - entr(joint).sum((1, 2)).mean(1)
        accuracy = joint.amax(2).sum(1).mean(1) - before.amax(0).mean()
        # Where no single label would change any prediction, the label that is least settled comes first.
        return accuracy + 1e-4 * (torch.tensordot(weights, candidates.mT.square(), 1).sum(0) - labels.square().sum(1))


class VarianceLookahead:
    """Functions give expected targets (S, rows, W), which are treated as jointly Gaussian.

    Then the fall in variance does not depend on the label, and a pick is a rank-W update.
    """

    worn_out = False

    def __init__(self, targets: Tensor, noise: Tensor, method: str) -> None:
        self.method, self.targets, self.noise = method, _deviations(targets), noise
        self.scale = (self.targets.square().sum(2) + noise).mean(0) if targets.shape[2] > 1 else 1.0
        self._picks: list[tuple[Tensor, Tensor]] = []

    def scores(self, candidates: Tensor, noise: Tensor) -> Tensor:
        deviations, root = self._observed(candidates, noise)
        if self.method == "bald":
            return (root.diagonal(dim1=1, dim2=2).log() - noise.log() / 2).sum(1)
        whitened = torch.linalg.solve_triangular(root, deviations, upper=False)
        explained = (whitened @ self.targets.flatten(0, 1).T).square().sum(1).view(len(root), *self.noise.shape)
        if self.method == "epig":
            return -0.5 * (-explained / (self.targets.square().sum(2) + self.noise)).log1p().mean((1, 2))
        return (explained / self.scale).mean((1, 2))

    def pick(self, candidate: Tensor, noise: Tensor) -> None:
        deviations = self._observed(candidate, noise)[0][0] / noise[0, :, None].sqrt()
        # Conditioning shrinks the deviations along these directions, by 1 / √(1 + signal-to-noise).
        _, strengths, directions = torch.linalg.svd(deviations, full_matrices=False)
        self._picks.append((directions, (1 - (1 + strengths.square()).rsqrt())[:, None] * directions))
        self.targets = _shrunk(self.targets, self._picks[-1:])

    def _observed(self, candidates: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The deviations that the picks leave, and a root of each candidate's covariance with its noise."""
        deviations = _shrunk(_deviations(candidates), self._picks)
        return deviations, torch.linalg.cholesky(deviations @ deviations.mT + noise.diag_embed())


def _deviations(values: Tensor) -> Tensor:
    """(rows, W, S), whose products are covariances."""
    return ((values - values.mean(0)) / len(values) ** 0.5).permute(1, 2, 0).contiguous()


def _shrunk(deviations: Tensor, picks: list[tuple[Tensor, Tensor]]) -> Tensor:
    for directions, removed in picks:
        deviations = deviations - deviations @ directions.T @ removed
    return deviations
