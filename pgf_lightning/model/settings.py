"""The model's settings. `ProgressiveNet`, the estimators and the command line all take them from here."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Concatenate, Literal, get_args, get_origin

import numpy as np
from torch import nn

from pgf_lightning._utils.checks import check_choice, check_positive, check_range
from pgf_lightning.filter import Sampler, StepRule
from pgf_lightning.filter.config import check_numbers
from pgf_lightning.filter.structure import CovarianceForm
from pgf_lightning.likelihoods import LIKELIHOODS, Likelihood, LikelihoodName
from pgf_lightning.networks import ActivationName, check_module

MAX_ADDITIVE_OUTPUTS = 8  # Each has its own additive model, so more cost too much.
SubspaceName = Literal["activations", "outputs", "weights"]


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The keyword arguments of `ProgressiveNet`, `PGFRegressor` and `PGFClassifier`.

    Args:
        hidden: Units in each hidden layer of the built-in MLP. `[]` is a linear model. By default `[50]`,
            or fewer units where there are more than 60 inputs and outputs.
        activation: Of the built-in MLP. By default gelu in the `outputs` subspace, and relu in the others.
        network: Your own module in place of the MLP. It is copied, and its weights are the prior mean.
            Only parameters with `requires_grad` are learnt.
        additive: Whether to put an additive model beside a narrow hidden layer, which suits tables. It needs the
            `outputs` subspace, the built-in MLP with its usual prior and scaling, a full covariance and no drift.
        warp: Whether an additive model also learns a warp of real targets, noise that varies, and the residuals'
            shape. By default it does, unless `likelihood` or `noise_variance` is given.
        likelihood: A name, or a `Likelihood`. By default gaussian, or what suits a table's classes.
        noise_variance: In the targets' own units: one number, or one for each target. By default it is learnt.
        subspace: What the filter works on for each row: the network's linearised `outputs`, its first layer's
            `activations` and later weights, or all `weights`. `auto` is `activations` where that is affordable.
        covariance: How much of the weights' covariance to keep. `auto` keeps as much as is affordable.
        rank: How many directions `low_rank` keeps.
        members: Independent filters from different prior draws, run as one batch and predicted as a mixture.
            By default one, and two for an additive model.
        num_samples: Samples in each progression step. By default about 20 for each dimension of the subspace.
        sampler: The paper's optimised `lcd` points, `random` ones, or your own `Sampler`.
        step_size: A fixed share of the likelihood for each progression step, or your own `StepRule`. By default
            it adapts.
        max_steps_per_row: A row that needs more progression steps is absorbed in part, and reported.
        prior: `fan_in` narrows with a layer's inputs, and `unit` is the paper's. `dropconnect` suits a trained
            `network`: it gives each weight θ the variance `prior_variance` · θ².
        prior_variance: One prior variance for every weight, in place of the usual ones.
        learn_prior: Whether replay also learns how much each input, unit and layer matters (ARD).
        standardize: Whether to scale inputs and targets. By default only for the built-in MLP.
            `range` is the paper's scaling: inputs to [−1, 1], and targets as they are.
        process_noise: Variance added to every weight after each row, to follow drift, but never past the prior's.
            `auto` tunes itself. By default it is 0, and `auto` for a table that is not shuffled.
        forgetting: The share of all that was learnt to forget after each row, to follow drift.
        memory: How many rows to keep at most, within 32 MB, so that scales, outliers and the fit can be revised.
            With 0, the first 128 rows set the scales for good, and no row is set aside.
        seed: Sets the prior's means and the samples' orientations.
    """

    hidden: Sequence[int] | None = None
    activation: ActivationName | None = None
    network: nn.Module | None = None
    additive: bool = False
    warp: bool | None = None
    likelihood: LikelihoodName | Likelihood | None = None
    noise_variance: float | Sequence[float] | None = None
    subspace: Literal["auto", SubspaceName] = "auto"
    covariance: Literal["auto", CovarianceForm] = "auto"
    rank: int = 32
    members: int | None = None
    num_samples: int | None = None
    sampler: Literal["lcd", "random"] | Sampler = "lcd"
    step_size: float | StepRule | None = None
    max_steps_per_row: int = 200
    prior: Literal["fan_in", "unit", "dropconnect"] = "fan_in"
    prior_variance: float | None = None
    learn_prior: bool = True
    standardize: bool | Literal["range"] | None = None
    process_noise: float | Literal["auto"] | None = None
    forgetting: float = 0.0
    memory: int = 4096
    seed: int = 0


def values_of(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(Settings)}


def checked(given: Settings) -> Settings:
    """A copy that holds plain values, and a `Likelihood` in place of a name. Raises a ValueError if one is wrong."""
    settings = Settings(**{name: plain(value) for name, value in values_of(given).items()})
    for field in fields(Settings):
        _check_literal(field.name, getattr(settings, field.name), field.type)
    if settings.warp is None:
        settings.warp = settings.likelihood is None
    if not isinstance(settings.likelihood, Likelihood):
        settings.likelihood = LIKELIHOODS[settings.likelihood or "gaussian"]()
    check_numbers(settings)
    settings.members = member_count(settings)
    check_range("members", settings.members, "[", 1, 1000, "]", whole=True)
    check_range("memory", settings.memory, "[", 0, 10**7, "]", whole=True)
    for name in ("learn_prior", "additive", "warp"):
        check_choice(name, getattr(settings, name), [True, False])
    if settings.prior_variance is not None:
        check_positive(prior_variance=settings.prior_variance)
    if settings.step_size is not None and not callable(settings.step_size):
        check_range("step_size", settings.step_size, "[", 1 / settings.max_steps_per_row, 1, "]")
    _check_network(settings)
    return settings


def suits_additive(settings: Settings) -> bool:
    """Whether the settings ask for an additive model, and for nothing that rules it out."""
    return (
        settings.additive
        and settings.network is None
        and settings.hidden != []
        and settings.subspace in ("auto", "outputs")
        and settings.covariance in ("auto", "full")
        and settings.prior == "fan_in"
        and settings.standardize in (None, True)
        and not (settings.process_noise or settings.forgetting)
        and (getattr(settings.likelihood, "num_classes", None) or 0) <= MAX_ADDITIVE_OUTPUTS
    )


def member_count(settings: Settings) -> int:
    return 1 + suits_additive(settings) if settings.members is None else settings.members


def plain(value: Any) -> Any:
    """NumPy values and tuples, as grid searches make them, would break a weights-only checkpoint."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def arguments_of[**Arguments](
    source: Callable[Arguments, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Arguments], None]]:
    """Show `source`'s arguments as those of an `__init__(self, **settings)`: to help(), editors and LightningCLI."""

    def decorate(init: Any) -> Any:
        own, borrowed = inspect.signature(init), inspect.signature(source)
        init.__signature__ = borrowed.replace(parameters=[own.parameters["self"], *borrowed.parameters.values()])
        init.__doc__ = source.__doc__
        return init

    return decorate


def _check_literal(name: str, value: Any, annotation: Any) -> None:
    """Where the annotation lists choices, the value must be one of them, or of a type listed beside them."""
    options = [annotation] if get_origin(annotation) is Literal else get_args(annotation)
    choices = [choice for option in options if get_origin(option) is Literal for choice in get_args(option)]
    types = tuple(get_origin(option) or option for option in options if get_origin(option) is not Literal)
    if choices and not isinstance(value, types + (int,) * (float in types)):
        check_choice(name, value, choices + [True, False] * (bool in types))


def _check_network(settings: Settings) -> None:
    hidden = settings.hidden
    if hidden is not None and not (isinstance(hidden, list) and all(type(n) is int and n > 0 for n in hidden)):
        raise ValueError(f"hidden must be a list of positive whole numbers, such as [50], not {hidden!r}")
    if settings.network is None:
        return
    if hidden is not None or settings.activation is not None or settings.prior == "unit":
        raise ValueError(
            "hidden, activation and the unit prior describe the built-in MLP. Leave them unset with network="
        )
    if settings.subspace == "activations":
        raise ValueError('subspace="activations" needs the built-in MLP. With network=, use "outputs" or "weights"')
    check_module(settings.network)
