"""One member's belief before any row. Inputs and targets are taken to be standardised."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pgf_lightning.filter.covariances import Prior
from pgf_lightning.model.layout import Layout
from pgf_lightning.model.settings import Settings
from pgf_lightning.networks import MLP, AdditiveMLP, ModuleNetwork, Network

_BIAS_VARIANCE = 16.0


def member_prior(
    settings: Settings, network: Network, gains: Sequence[float], constant: Tensor, layout: Layout | None, member: int
) -> Prior:
    """`constant` marks the inputs that have not varied. When they do, that adds doubt but moves nothing."""
    seed = settings.seed + member
    if isinstance(network, ModuleNetwork):
        mean, variance = _module_prior(network, *gains)
    elif layout:
        assert isinstance(network, AdditiveMLP)
        mean, variance = _additive_prior(network, layout, gains, seed)
        network.layers(mean)[0][..., :-1][..., layout.by_input(constant)[network.seen].cpu()] = 0
    else:
        assert isinstance(network, MLP)
        mean, variance = _unit_prior(network, seed) if settings.prior == "unit" else fan_in_prior(network, gains, seed)
        network.layers(mean)[0][..., :-1][..., constant.cpu()] = 0
    if settings.prior == "dropconnect":
        variance = (settings.prior_variance or 1.0) * mean.square().clamp(min=1e-12)
    elif settings.prior_variance is not None:
        variance = torch.full_like(variance, settings.prior_variance)
    if member and isinstance(network, ModuleNetwork):  # Or all members would start at the module's weights.
        mean = mean + variance.sqrt() * _draw(network, seed)
    return Prior(mean, variance)


def fan_in_prior(network: MLP, gains: Sequence[float], seed: int) -> Prior:
    """With n = inputs + 1 of a layer: variances are variance_gain / n, and means are drawn from N(0, gain² / n).

    Drawn means break the symmetry between hidden units. A linear model has none to break.
    """
    hidden_gain, output_gain, variance_gain = gains
    fan_in = _per_layer(network, [fan_in for _, fan_in in network.shapes])
    depth = len(network.shapes) - 1
    gain = _per_layer(network, [*[hidden_gain] * depth, output_gain if depth else 0.0])
    prior = Prior(_draw(network, seed) * gain / fan_in.sqrt(), variance_gain / fan_in[None])
    if network.skip:
        inputs = network.shapes[0][1]
        network.layers(prior.mean)[-1][..., -inputs:] = 0
        network.layers(prior.variance)[-1][..., -inputs:] = 1 / inputs
    return prior


def _additive_prior(network: AdditiveMLP, layout: Layout, gains: Sequence[float], seed: int) -> Prior:
    """The hidden layers have the prior that they would have alone, and the terms that of the additive model."""
    hidden = [units for units, _ in network.shapes[:-1]]
    alone = MLP(len(network.seen), hidden, network.num_outputs)
    zeros = torch.zeros(1, network.num_weights, dtype=torch.float64)
    prior = Prior(zeros, zeros + 1)
    for part, source in zip(prior, fan_in_prior(alone, gains, seed), strict=True):
        for layer, values in zip(network.layers(part), alone.layers(source), strict=True):
            width = values.shape[2] - (layer.shape != values.shape)  # The output's bias is no hidden weight.
            layer[..., :width] = values[..., :width]
    last = network.layers(prior.variance)[-1]
    last[..., hidden[-1] : hidden[-1] + len(layout.variances)] = layout.variances.cpu()
    last[..., -1] = _BIAS_VARIANCE
    return prior


def _unit_prior(network: MLP, seed: int) -> Prior:
    """The paper's prior: means drawn from N(0, 1), biases' means 0, and all variances 1."""
    mean = _draw(network, seed)
    for layer in network.layers(mean):
        layer[..., -1] = 0
    return Prior(mean, torch.ones_like(mean))


def _module_prior(network: ModuleNetwork, variance_gain: float) -> Prior:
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


def _draw(network: Network, seed: int) -> Tensor:
    return torch.randn(1, network.num_weights, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def _per_layer(network: MLP, values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64).repeat_interleave(torch.tensor(network.layer_sizes))
