"""The model's options, checked once. `ProgressiveNet` documents them."""

import math
import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from pgf_lightning.filter.covariances import COVARIANCES
from pgf_lightning.likelihoods import LIKELIHOODS, Likelihood
from pgf_lightning.networks import ACTIVATIONS

MAX_SAMPLES = 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds only plain values and the likelihood, so that a checkpoint can store it."""

    hidden: Sequence[int] | None = None
    activation: str | None = None
    likelihood: Any = "gaussian"
    noise_variance: float | Sequence[float] | None = None
    subspace: str = "auto"
    covariance: str = "auto"
    rank: int = 32
    members: int = 1
    num_samples: int | None = None
    sampler: str = "lcd"
    step_size: float | None = None
    max_steps_per_row: int = 200
    prior: str = "fan_in"
    prior_variance: float | None = None
    learn_prior: bool = True
    standardize: bool | str | None = None
    process_noise: float = 0.0
    forgetting: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, plain(getattr(self, field.name)))
        if not isinstance(self.likelihood, Likelihood):
            check_choice("likelihood", self.likelihood, LIKELIHOODS)
            object.__setattr__(self, "likelihood", LIKELIHOODS[self.likelihood]())
        if self.hidden is not None and not (
            isinstance(self.hidden, list) and all(type(units) is int and units > 0 for units in self.hidden)
        ):
            raise ValueError(f"hidden must be a list of positive whole numbers, such as [50], not {self.hidden!r}")
        check_choice("activation", self.activation, [*ACTIVATIONS, None])
        check_choice("subspace", self.subspace, ["auto", "activations", "outputs", "weights"])
        check_choice("covariance", self.covariance, ["auto", *COVARIANCES])
        if self.covariance == "low_rank" and self.subspace not in ("auto", "outputs"):
            raise ValueError(f'covariance="low_rank" needs subspace="outputs", not "{self.subspace}"')
        check_range("rank", self.rank, "[", 1, 1000, "]", whole=True)
        check_range("members", self.members, "[", 1, 1000, "]", whole=True)
        check_choice("sampler", self.sampler, ["lcd", "random"])
        check_choice("prior", self.prior, ["fan_in", "unit", "dropconnect"])
        check_choice("standardize", self.standardize, [True, False, "range", None])
        check_choice("learn_prior", self.learn_prior, [True, False])
        check_range("process_noise", self.process_noise, "[", 0, math.inf, ")")
        check_range("forgetting", self.forgetting, "[", 0, 1, ")")
        check_range("max_steps_per_row", self.max_steps_per_row, "[", 1, math.inf, ")", whole=True)
        check_range("seed", self.seed, "[", 0, 2**32, ")", whole=True)
        if self.num_samples is not None:
            check_range("num_samples", self.num_samples, "[", 4, MAX_SAMPLES, "]", whole=True)
        if self.step_size is not None:
            check_range("step_size", self.step_size, "[", 1 / self.max_steps_per_row, 1, "]")
        if self.prior_variance is not None:
            check_range("prior_variance", self.prior_variance, "(", 0, math.inf, ")")
        if self.noise_variance is not None:
            if not getattr(self.likelihood, "has_noise_level", False):
                raise ValueError(f"noise_variance does not apply to a {type(self.likelihood).__name__} likelihood")
            for variance in self.noise_variance if isinstance(self.noise_variance, list) else [self.noise_variance]:
                check_range("noise_variance", variance, "(", 0, math.inf, ")")

    def check_fit_for_own_network(self) -> None:
        if self.hidden is not None or self.activation is not None or self.prior == "unit":
            raise ValueError(
                "hidden, activation and the unit prior describe the built-in MLP. Leave them unset with network="
            )
        if self.subspace == "activations":
            raise ValueError('subspace="activations" needs the built-in MLP. With network=, use "outputs" or "weights"')


def plain(value: Any) -> Any:
    """NumPy values and tuples, as grid searches make them, would break a weights-only checkpoint."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_range(name: str, value: Any, left: str, low: float, high: float, right: str, whole: bool = False) -> None:
    """`left` and `right` are the brackets of interval notation."""
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (is_number and (low < value < high or (value, left) == (low, "[") or (value, right) == (high, "]"))):
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"{name} must be {kind} in {left}{low:,}, {high:,}{right}, not {value!r}")
