"""Weighing an additive model's members by how well each predicts the rows that it leaves out."""

import math

import torch
from torch import Tensor

from pgf_lightning.filter.covariances import Information
from pgf_lightning.filter.sites import chunk_rows
from pgf_lightning.likelihoods.discrete import ClassLikelihood
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.state import ModelState

_STEPS = 100  # Of expectation maximisation.
_PSEUDO_ROWS = 4.0  # For each member, so that none is dropped on little evidence.
_SCORED_VALUES = 1024  # Rows times outputs.


def stacked(log_probs: Tensor) -> Tensor:
    """The weights (M,) of the mixture under which rows of these log probabilities (M, n) are likeliest."""
    counts = torch.ones_like(log_probs[:, :1])
    for _ in range(_STEPS):
        counts = (log_probs + counts.log()).softmax(0).sum(1, keepdim=True) + _PSEUDO_ROWS
    return counts[:, 0] / counts.sum()


def with_weights_for_labels(assembly: Assembly, state: ModelState) -> ModelState:
    """One Newton step takes a row out of the belief."""
    config, after = assembly.filter(state), state.filter
    x, y = state.admitted(state.memory.rows.part(0, _SCORED_VALUES // state.num_outputs))
    if not (config.takes_newton_steps and len(y)):
        return state
    network, likelihood, held = config.subspace.network, config.likelihood, Information.of(after.belief.held)
    assert isinstance(likelihood, ClassLikelihood)
    logits, parts = network.extrapolate(after.point, after.belief.mean, x), []
    for part in x.split(chunk_rows(config, len(logits))):
        whitened = held.whiten(network.linearize(after.point, part)[1]).unflatten(1, (len(part), -1))
        parts.append(whitened @ whitened.mT)
    covariance, (slopes, roots) = torch.cat(parts, 1), likelihood.newton_terms(logits, y)
    remaining = torch.eye(state.num_outputs).to(x) - 0.98 * covariance @ roots.mT @ roots
    covariance = torch.linalg.solve(remaining, covariance)
    logits = logits - (covariance @ slopes[..., None])[..., 0]
    # The probit approximation. What all classes' logits share does not matter.
    spread = covariance.diagonal(0, 2, 3) - covariance.mean(3) * (state.num_outputs > y.shape[1])
    logits = logits / (1 + math.pi / 8 * spread.clamp(min=0).mean(2, keepdim=True)).sqrt()
    log_probs = likelihood.log_prob(logits.flatten(0, 1)[:, None], y.repeat(len(logits), 1), assembly.units(state))
    weights = stacked(assembly.of_all_members(log_probs.view(len(logits), -1).cpu())).to(x)
    return state._replace(encoding=state.encoding._replace(member_weights=weights))
