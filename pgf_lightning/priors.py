"""One member's belief before any row. Inputs and targets are taken to be standardised."""

import torch
from torch import Tensor

from pgf_lightning.filter.covariances import Prior
from pgf_lightning.networks import MLP, ModuleNetwork


def fan_in_prior(network: MLP, hidden_gain: float, output_gain: float, variance_gain: float, seed: int) -> Prior:
    """With n = inputs + 1 of a layer: variances are variance_gain / n, and means are drawn from N(0, gain² / n).

    Drawn means break the symmetry between hidden units. A linear model has none to break.
    """
    fan_in = _per_layer(network, [fan_in for _, fan_in in network.shapes])
    depth = len(network.shapes) - 1
    gain = _per_layer(network, [*[hidden_gain] * depth, output_gain if depth else 0.0])
    prior = Prior(_draw(network, seed) * gain / fan_in.sqrt(), variance_gain / fan_in[None])
    if network.skip:
        inputs = network.shapes[0][1]
        network.layers(prior.mean)[-1][..., -inputs:] = 0
        network.layers(prior.variance)[-1][..., -inputs:] = 1 / inputs
    return prior


def unit_prior(network: MLP, seed: int) -> Prior:
    """The paper's prior: means drawn from N(0, 1), biases' means 0, and all variances 1."""
    mean = _draw(network, seed)
    for layer in network.layers(mean):
        layer[..., -1] = 0
    return Prior(mean, torch.ones_like(mean))


def module_prior(network: ModuleNetwork, variance_gain: float) -> Prior:
    """The module's current weights, with variance gain / (inputs + 1) in layers that have a weight matrix.

    Any other parameter, such as a physical constant, is uncertain by its own size, and by at least 1.
    """
    variances = []
    for name, parameter in network.parameters.items():
        owner = network.module.get_submodule(name.rpartition(".")[0])
        matrices = [p for p in (parameter, *owner.parameters(recurse=False)) if p.ndim > 1]
        values = parameter.detach().flatten().double()
        fan_in = matrices[0][0].numel() + 1 if matrices else None
        variances.append(torch.full_like(values, variance_gain / fan_in) if fan_in else values.square().clamp(min=1))
    return Prior(network.weights.double().cpu()[None], torch.cat(variances).cpu()[None])


def redrawn(prior: Prior, network: ModuleNetwork, seed: int) -> Prior:
    """With a draw from the prior as its mean, so that a further member starts somewhere else."""
    return Prior(prior.mean + prior.variance.sqrt() * _draw(network, seed), prior.variance)


def _draw(network: MLP | ModuleNetwork, seed: int) -> Tensor:
    return torch.randn(1, network.num_weights, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def _per_layer(network: MLP, values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).repeat_interleave(torch.tensor(network.layer_sizes))
