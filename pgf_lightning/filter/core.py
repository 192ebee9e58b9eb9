"""The filter's public functions. They check their arguments and scale nothing."""

from typing import Any

import torch

from pgf_lightning._utils.precision import full_precision
from pgf_lightning._utils.rows import as_inputs, as_rows, as_tensor
from pgf_lightning.distributions import Prediction
from pgf_lightning.filter.blocks import absorb
from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.predictor import Predictor
from pgf_lightning.filter.state import FilterState, StepInfo
from pgf_lightning.likelihoods import Categorical, Units


def init(config: Filter, mean: Any, covariance: Any = 1.0) -> FilterState:
    """Returns the state before any row, to pass to `step` and `predict`.

    Args:
        config: The filter.
        mean: The prior mean of the weights: (D,), or (M, D) for M members. Draw it, so that hidden units differ.
        covariance: One variance for all weights, variances shaped like `mean`, or a matrix (..., D, D).

    Raises:
        ValueError: If the shapes don't fit the network, or the covariance is not positive definite.

    Examples:
        >>> from pgf_lightning.filter import OutputSpace
        >>> from pgf_lightning.networks import MLP
        >>> line = Filter(OutputSpace(MLP(1, [], 1)), noise_variance=1.0)
        >>> state = init(line, mean=[0.0, 0.0], covariance=1.0)  # A slope and a bias.
        >>> state, info = step(line, state, x=[1.0], y=3.0)
        >>> print(predict(line, state, [[1.0], [0.0]]).mean.numpy().round(3))
        [2. 1.]
    """
    belief = config.structure.belief_from(mean, covariance, config.device)
    noise = config.initial_noise(len(belief.mean), _units(config).target_std)
    return FilterState(belief, Prior(belief.mean, belief.variance), noise)


@torch.no_grad()
def step(config: Filter, state: FilterState, x: Any, y: Any) -> tuple[FilterState, StepInfo]:
    """Absorb one row.

    Args:
        config: The filter.
        state: From `init` or the last step. It is left as it was.
        x: The row's inputs, without an axis of rows: (inputs,) for an `MLP`.
        y: Its target, or its targets (T,).

    Returns:
        The next state, and what the step did.

    Raises:
        ValueError: If the row is not finite, has the wrong shape, or is impossible under the likelihood.
    """
    state, (info,) = scan(config, state, as_tensor(x, "x")[None], as_tensor(y, "y")[None])
    return state, info


@torch.no_grad()
def scan(config: Filter, state: FilterState, x: Any, y: Any) -> tuple[FilterState, list[StepInfo]]:
    """Absorb rows x (n, ...) and y (n,) or (n, T) in order: the result of `step` on each, but far faster.

    Returns:
        The next state, and what was done with each run of rows.

    Raises:
        ValueError: As `step` does.
    """
    units, network = _units(config), config.subspace.network
    x, y = as_rows(x, y, network.input_shape, units.scale.shape)
    config.likelihood.check(y, network.num_outputs)
    with full_precision(units.scale.device):
        return absorb(config, state, x.to(config.device), y.to(config.device), units)


def predict(config: Filter, state: FilterState, x: Any) -> Prediction:
    """The distribution of the targets of rows x (n, ...), noise included.

    Returns:
        A distribution of batch shape (n,), or (n, T) for several targets. Members are mixed.

    Raises:
        ValueError: If the rows are not finite, or have the wrong shape.
    """
    return Predictor(config, state, _units(config)).predict(as_inputs(x, config.subspace.network.input_shape))


def _units(config: Filter) -> Units:
    """Those in which the network's outputs are the data's own."""
    likelihood, outputs = config.likelihood, config.subspace.network.num_outputs
    targets = 1 if isinstance(likelihood, Categorical) else outputs // likelihood.outputs_per_target
    ones = torch.ones(targets, dtype=torch.float64, device=config.device)
    return Units.of(0 * ones, ones, ones)
