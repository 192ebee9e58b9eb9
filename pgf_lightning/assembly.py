"""From settings and the data's widths to a filter and its prior. The defaults and size limits live here."""

import math
from collections.abc import Sequence

import psutil
import torch
from torch import Tensor, nn

from pgf_lightning.allocator import reuse_freed_memory
from pgf_lightning.filter.covariances import Prior, Structure
from pgf_lightning.filter.judging import Noise
from pgf_lightning.filter.members import join_members
from pgf_lightning.filter.noise import NoiseBelief
from pgf_lightning.filter.progression import StepRule
from pgf_lightning.filter.samples import SampleSet, random_samples, with_gaussian_radii
from pgf_lightning.filter.subspaces import ActivationSpace, OutputSpace, Subspace, WeightSpace
from pgf_lightning.filter.update import Filter
from pgf_lightning.likelihoods import Gaussian, LocationLikelihood
from pgf_lightning.networks import MLP, ModuleNetwork, Network
from pgf_lightning.priors import fan_in_prior, module_prior, redrawn, unit_prior
from pgf_lightning.sample_cache import cached_lcd_samples
from pgf_lightning.settings import Settings

MAX_DENSE_WEIGHTS = 20_000
MAX_SAMPLED_DIMENSION = 2_000
_COMFORTABLE_WEIGHTS = 3_000  # The default layer narrows to stay near this. A row's cost grows with its square.
_AFFORDABLE_WEIGHTS = 8_000  # `auto` keeps the full covariance up to here: half a gigabyte.
_COVARIANCE_COPIES = 5  # Held at once while replaying.
_AFFORDABLE_DIMENSION = 256  # `auto` samples activations up to here. The cost grows with its cube.
_SMALL_DIMENSION = 16  # Up to here samples stay float64: it costs nothing, and resolves tiny variances.

# The gains of the fan-in prior's hidden means, output means and variances, by (linearised, classifies).
# Logits range further than standardised targets. A sampled network averages over its output weights, so it
# learns its hidden units only where those weights' means stand clear of zero.
_GAINS = {
    (False, False): (1.0, 3.0, 2.8),
    (False, True): (2.0, 8.0, 20.0),
    (True, False): (1.5, 1.0, 4.0),
    (True, True): (3.0, 1.0, 30.0),
}


def build_filter(
    settings: Settings, module: nn.Module | None, example: Tensor, num_outputs: int, sample_set: type[SampleSet]
) -> Filter:
    """`example` is one row of inputs, (1, ...), on the device to use."""
    reuse_freed_memory()
    if module is None:
        subspace = _mlp_subspace(settings, example, num_outputs)
    else:
        subspace = _module_subspace(settings, module, example)
    structure = _structure(settings, subspace.network)
    _check_size(structure, settings.members, example.device)
    likelihood = settings.likelihood
    closed_form = isinstance(subspace, OutputSpace) and type(likelihood) is Gaussian
    return Filter(
        subspace,
        structure,
        likelihood,
        samples=None if closed_form else sample_set(_samples(settings, subspace).to(example.device)),
        rule=StepRule(settings.step_size, settings.max_steps_per_row),
        learns_noise=settings.noise_variance is None and getattr(likelihood, "has_noise_level", False),
        process_noise=settings.process_noise,
        forgetting=settings.forgetting,
        seed=settings.seed,
    )


def build_prior(settings: Settings, subspace: Subspace, constant: Tensor, members: range) -> Prior:
    """`constant` marks the inputs that have not varied. When they do, that adds doubt but moves nothing."""
    mean, variance = join_members([_member_prior(settings, subspace, constant.cpu(), member) for member in members])
    return Prior(mean.to(constant.device), variance.to(constant.device))


def _member_prior(settings: Settings, subspace: Subspace, constant: Tensor, member: int) -> Prior:
    network, seed = subspace.network, settings.seed + member
    classifies = settings.likelihood.classifies
    if isinstance(network, ModuleNetwork):
        prior = module_prior(network, 10.0 if classifies else 1.0)
    else:
        assert isinstance(network, MLP)
        if settings.prior == "dropconnect":
            raise ValueError('prior="dropconnect" needs trained weights. Pass them as network=')
        if settings.prior == "unit":
            prior = unit_prior(network, seed)
        else:
            prior = fan_in_prior(network, *_GAINS[isinstance(subspace, OutputSpace), classifies], seed)
        if settings.standardize is not False:
            network.layers(prior.mean)[0][..., :-1][..., constant] = 0
    if settings.prior == "dropconnect":
        prior = Prior(prior.mean, (settings.prior_variance or 1.0) * prior.mean.square().clamp(min=1e-12))
    elif settings.prior_variance is not None:
        prior = Prior(prior.mean, torch.full_like(prior.variance, settings.prior_variance))
    return redrawn(prior, network, seed) if member and isinstance(network, ModuleNetwork) else prior


def first_noise(settings: Settings, units: list[float]) -> Noise:
    """`units` holds the targets' spreads."""
    likelihood, known = settings.likelihood, settings.noise_variance
    if not isinstance(likelihood, LocationLikelihood):
        return ()
    if known is None:
        return (NoiseBelief() if likelihood.has_noise_level else NoiseBelief(variance=0.0),) * len(units)
    variances = known if isinstance(known, Sequence) else [known] * len(units)
    if len(variances) != len(units):
        raise ValueError(f"noise_variance has {len(variances)} entries, but y has {len(units)} columns")
    return tuple(NoiseBelief(math.log(v) - 2 * math.log(unit), 0.0) for v, unit in zip(variances, units, strict=True))


def learns_prior(settings: Settings, rule: Filter) -> bool:
    """The evidence needs a linearised MLP, a noise level, and a full covariance that drift has not blurred."""
    return (
        settings.learn_prior
        and rule.structure.name == "full"
        and getattr(rule.subspace.network, "skip", False)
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
    if settings.subspace == "weights":
        return WeightSpace(network)
    activations = ActivationSpace(network)
    affordable = activations.dimension <= _AFFORDABLE_DIMENSION and _structure(settings, network).name == "full"
    if settings.subspace == "activations" or (settings.subspace == "auto" and affordable):
        return activations
    return OutputSpace(MLP(example.shape[1], hidden, num_outputs, settings.activation or "gelu", skip=True))


def _module_subspace(settings: Settings, module: nn.Module, example: Tensor) -> Subspace:
    network = ModuleNetwork(module.to(example.device), example)
    _check_size(_structure(settings, network), settings.members, example.device)  # Before the costly checks.
    if settings.subspace == "weights":
        return WeightSpace(network)
    network.check_differentiable()
    return OutputSpace(network)


def _structure(settings: Settings, network: Network) -> Structure:
    name = settings.covariance
    if name == "auto":
        too_large = network.num_weights > _AFFORDABLE_WEIGHTS and settings.subspace in ("auto", "outputs")
        name = "low_rank" if too_large else "full"
    return Structure(name, network.layer_sizes, min(settings.rank, network.num_weights))


def _check_size(structure: Structure, members: int, device: torch.device) -> None:
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    size, room = 8e-9 * members * structure.num_values, 1e-9 * memory / _COVARIANCE_COPIES
    if size > room or max(structure.dense_sizes, default=0) > MAX_DENSE_WEIGHTS:
        thinner = 'covariance="low_rank"' if structure.dense_sizes else "a lower rank"
        raise ValueError(
            f"the network has {sum(structure.layer_sizes):,} weights, whose covariance would take {size:,.1f} GB"
            f"{f' for {members} members' if members > 1 else ''}. The limit is {room:.1f} GB on this machine, and "
            f"{MAX_DENSE_WEIGHTS:,} weights in a full block. Use {thinner}, fewer units or members, "
            "or freeze layers with requires_grad=False"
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
    if settings.sampler == "random":
        half = random_samples(dimension, count, settings.seed)
    else:
        half = cached_lcd_samples(dimension, count)
        half = half if dimension == 1 else with_gaussian_radii(half)
    return half if dimension <= _SMALL_DIMENSION else half.float()
