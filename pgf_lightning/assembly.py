"""From settings and the data's widths to a filter and its prior. The defaults and size limits live here."""

import math

import psutil
import torch
from torch import Tensor, nn

from pgf_lightning.filter.belief import Prior
from pgf_lightning.filter.progression import StepRule
from pgf_lightning.filter.samples import random_samples
from pgf_lightning.filter.subspaces import ActivationSpace, OutputSpace, Subspace, WeightSpace
from pgf_lightning.filter.update import Filter
from pgf_lightning.likelihoods import Gaussian
from pgf_lightning.networks import MLP, ModuleNetwork
from pgf_lightning.priors import fan_in_prior, module_prior, unit_prior
from pgf_lightning.sample_cache import cached_lcd_samples
from pgf_lightning.settings import Settings

MAX_WEIGHTS = 20_000
MAX_SAMPLED_DIMENSION = 2_000
_COMFORTABLE_WEIGHTS = 3_000  # The default layer narrows to stay near this. A row's cost grows with its square.
_COVARIANCE_COPIES = 5  # Held at once while replaying.
_AFFORDABLE_DIMENSION = 256  # `auto` samples activations up to here. The cost grows with its cube.
_SMALL_DIMENSION = 16  # Up to here samples stay float64: it costs nothing, and resolves tiny variances.

# The gains of the fan-in prior's hidden means and variances, by (linearised, classifies). Logits range
# further than standardised targets, and a sampled network loses more to a wide prior than a linearised one.
_GAINS = {
    (False, False): (1.0, 1.7),
    (False, True): (2.0, 20.0),
    (True, False): (1.5, 4.0),
    (True, True): (3.0, 30.0),
}


def build_filter(settings: Settings, module: nn.Module | None, example: Tensor, num_outputs: int) -> Filter:
    """`example` is one row of inputs, (1, ...), on the device to use."""
    if module is None:
        subspace = _mlp_subspace(settings, example, num_outputs)
    else:
        subspace = _module_subspace(settings, module, example)
    likelihood = settings.likelihood
    closed_form = isinstance(subspace, OutputSpace) and type(likelihood) is Gaussian
    return Filter(
        subspace,
        likelihood,
        samples=None if closed_form else _samples(settings, subspace).to(example.device),
        rule=StepRule(settings.step_size, settings.max_steps_per_row),
        learns_noise=settings.noise_variance is None and getattr(likelihood, "has_noise_level", False),
        process_noise=settings.process_noise,
        forgetting=settings.forgetting,
        seed=settings.seed,
    )


def build_prior(settings: Settings, subspace: Subspace, constant: Tensor) -> Prior:
    """`constant` marks the inputs that have not varied. When they do, that adds doubt but moves nothing."""
    network = subspace.network
    classifies = settings.likelihood.classifies
    if isinstance(network, ModuleNetwork):
        prior = module_prior(network, 10.0 if classifies else 1.0)
    else:
        assert isinstance(network, MLP)
        if settings.prior == "dropconnect":
            raise ValueError('prior="dropconnect" needs trained weights. Pass them as network=')
        if settings.prior == "unit":
            prior = unit_prior(network, settings.seed)
        else:
            prior = fan_in_prior(network, *_GAINS[isinstance(subspace, OutputSpace), classifies], settings.seed)
        if settings.standardize is not False:
            network.layers(prior.mean)[0][:, :-1][:, constant.cpu()] = 0
    if settings.prior == "dropconnect":
        prior = Prior(prior.mean, (settings.prior_variance or 1.0) * prior.mean.square().clamp(min=1e-12))
    elif settings.prior_variance is not None:
        prior = Prior(prior.mean, torch.full_like(prior.variance, settings.prior_variance))
    return Prior(prior.mean.to(constant.device), prior.variance.to(constant.device))


def learns_prior(settings: Settings, subspace: Subspace) -> bool:
    """The evidence needs a linearised MLP, a noise level, and a belief that drift has not blurred."""
    return (
        settings.learn_prior
        and isinstance(subspace, OutputSpace)
        and getattr(subspace.network, "skip", False)
        and getattr(settings.likelihood, "has_noise_level", False)
        and not (settings.prior_variance or settings.process_noise or settings.forgetting)
    )


def _mlp_subspace(settings: Settings, example: Tensor, num_outputs: int) -> Subspace:
    if example.ndim != 2:
        raise ValueError(
            f"the built-in MLP takes x of shape (n, columns), but a row has shape {tuple(example.shape[1:])}. "
            "Flatten the rows, or pass network="
        )
    hidden = settings.hidden
    if hidden is None:
        hidden = [min(max(_COMFORTABLE_WEIGHTS // (example.shape[1] + num_outputs), 8), 50)]
    network = MLP(example.shape[1], hidden, num_outputs, settings.activation or "relu")
    _check_size(network.num_weights, example.device)
    if settings.subspace == "weights":
        return WeightSpace(network)
    activations = ActivationSpace(network)
    if settings.subspace == "activations" or (
        settings.subspace == "auto" and activations.dimension <= _AFFORDABLE_DIMENSION
    ):
        return activations
    return OutputSpace(MLP(example.shape[1], hidden, num_outputs, settings.activation or "gelu", skip=True))


def _module_subspace(settings: Settings, module: nn.Module, example: Tensor) -> Subspace:
    _check_size(sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad), example.device)
    network = ModuleNetwork(module.to(example.device), example)
    if settings.subspace == "weights":
        return WeightSpace(network)
    network.check_differentiable()
    return OutputSpace(network)


def _check_size(num_weights: int, device: torch.device) -> None:
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    limit = min(MAX_WEIGHTS, math.isqrt(memory // (8 * _COVARIANCE_COPIES)))
    if num_weights > limit:
        raise ValueError(
            f"the network has {num_weights:,} weights, whose covariance would take {8e-9 * num_weights**2:,.1f} GB. "
            f"The limit on this machine is {limit:,}. Use fewer units, or freeze layers with requires_grad=False"
        )


def _samples(settings: Settings, subspace: Subspace) -> Tensor:
    dimension = subspace.dimension
    if dimension > MAX_SAMPLED_DIMENSION:
        raise ValueError(
            f"this subspace has {dimension:,} dimensions, and sampling is limited to {MAX_SAMPLED_DIMENSION:,}. "
            'Use subspace="outputs" or a smaller network'
        )
    per_dimension = 50 if isinstance(subspace, WeightSpace) else 20
    count = settings.num_samples or min(256 * math.ceil(per_dimension * dimension / 256), 25_000)
    if count < 2 * dimension + 2:
        raise ValueError(
            f"num_samples={count} cannot span {dimension} dimensions. "
            f"Use at least {2 * dimension + 2}, and preferably {per_dimension * dimension}"
        )
    count += count % 2
    half = (
        cached_lcd_samples(dimension, count)
        if settings.sampler == "lcd"
        else random_samples(dimension, count, settings.seed)
    )
    return half if dimension <= _SMALL_DIMENSION else half.float()
