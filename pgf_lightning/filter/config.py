"""Everything about a filter that stays fixed from row to row."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from pgf_lightning._utils.checks import check_choice, check_counts, check_positive, check_range
from pgf_lightning.filter.noise import INITIAL_MEAN, NoiseBelief
from pgf_lightning.filter.progression import StepRule, adaptive_step
from pgf_lightning.filter.sampling import Sampler, draw_half, lcd_sampler
from pgf_lightning.filter.sampling.sample_set import SampleSet
from pgf_lightning.filter.structure import CovarianceForm, Structure
from pgf_lightning.filter.subspaces import OutputSpace, Subspace, WeightSpace
from pgf_lightning.likelihoods import Gaussian, Likelihood, LocationLikelihood
from pgf_lightning.likelihoods.discrete import ClassLikelihood
from pgf_lightning.networks import AdditiveMLP

MAX_SAMPLED_DIMENSION = 2_000
MAX_SAMPLES = 100_000
_BLOCK_ROWS, _DRIFTING_BLOCK_ROWS = 64, 16  # Under drift, a linearisation point goes stale sooner.
_BLOCK_OUTPUTS, _THIN_BLOCK_OUTPUTS = 240, 16  # Beyond these, the work within a block outgrows what it saves.
_LONG_DIAGONAL = 4_000  # From here on, a block that arrives row by row costs twice as much as single rows.
_CACHED_VALUES = 1_000_000  # A covariance this small costs little to read for each row.
_SINGLE_ROWS, _ROWS_SEEN_PER_ROW = 256, 16  # Blocks from the very start fit 1 to 2 % worse in one pass.


@dataclass(frozen=True)
class Filter:
    """The fixed choices that `init`, `step` and `predict` take as their first argument.

    The arguments that are not listed mean what the model's [settings][pgf_lightning.model.settings.Settings] do.

    Args:
        subspace: The network, wrapped in the choice of what to sample.
        likelihood: How targets arise from the network's outputs.
        noise_variance: One number, or one for each target. By default it is learnt, starting from 0.05.
        sampler: Gives the points that stand for N(0, I).
        step_rule: Gives the size of each progression step.
        device: Where the state and the samples live.
        sample_set: Evaluates and weighs the points. A subclass can share that among processes.

    Raises:
        ValueError: If an argument is out of range, or the subspace is too large to sample.
    """

    subspace: Subspace
    likelihood: Likelihood = field(default_factory=Gaussian)
    _: KW_ONLY
    noise_variance: float | Sequence[float] | None = None
    sampler: Sampler = lcd_sampler
    num_samples: int | None = None
    step_rule: StepRule = adaptive_step
    max_steps_per_row: int = 200
    covariance: CovarianceForm = "full"
    rank: int = 32
    process_noise: float | Literal["auto"] = 0.0
    forgetting: float = 0.0
    seed: int = 0
    device: torch.device | str = "cpu"
    sample_set: type[SampleSet] = SampleSet

    def __post_init__(self) -> None:
        check_numbers(self)
        check_choice("covariance", self.covariance, get_args(CovarianceForm))
        if self.covariance == "low_rank" and not self.is_linearised:
            raise ValueError('covariance="low_rank" needs subspace="outputs"')
        dimension = 0 if self.has_closed_form else self.subspace.dimension
        if dimension > MAX_SAMPLED_DIMENSION:
            raise ValueError(
                f"this subspace has {dimension:,} dimensions, and sampling is limited to {MAX_SAMPLED_DIMENSION:,}. "
                'Use subspace="outputs" or a smaller network'
            )
        if self.num_samples is not None and self.num_samples < 2 * dimension + 2:
            raise ValueError(
                f"num_samples={self.num_samples} cannot span {dimension} dimensions. "
                f"Use at least {2 * dimension + 2}, and preferably {default_num_samples(self.subspace)}"
            )

    @cached_property
    def has_closed_form(self) -> bool:
        """Gaussian noise on linearised outputs needs no samples."""
        return self.is_linearised and type(self.likelihood) is Gaussian

    @cached_property
    def takes_newton_steps(self) -> bool:
        """Whether labels' sites need no samples. Under a learnt prior, those of a progression let it grow unchecked."""
        return isinstance(self.subspace.network, AdditiveMLP) and isinstance(self.likelihood, ClassLikelihood)

    @cached_property
    def is_linearised(self) -> bool:
        return isinstance(self.subspace, OutputSpace)

    @cached_property
    def block_rows(self) -> int:
        """How many rows share a linearisation point, at most."""
        structure = self.structure
        if not self.is_linearised or not (self.has_closed_form or structure.num_values > _CACHED_VALUES):
            return 1
        if structure.name == "diagonal" and structure.num_values > _LONG_DIAGONAL:
            return 1
        outputs = _BLOCK_OUTPUTS if structure.dense_sizes else _THIN_BLOCK_OUTPUTS
        rows = _DRIFTING_BLOCK_ROWS if self.drifts else _BLOCK_ROWS
        rows = min(rows, self.forgetting_interval) if self.forgetting else rows
        return max(min(rows, outputs // self.subspace.dimension), 1)

    def block_length(self, seen: int) -> int:
        """Of the block that begins after `seen` rows. Early rows move the weights far, so it starts at 1."""
        return min(self.block_rows, 1 + max(seen - self._single_rows, 0) // _ROWS_SEEN_PER_ROW)

    @cached_property
    def _single_rows(self) -> int:
        return _SINGLE_ROWS if self.structure.num_values <= _CACHED_VALUES else 0

    @cached_property
    def forgetting_interval(self) -> int:
        """Forgetting costs O(D³), so it is saved up for this many rows."""
        return min(max(round(0.1 / self.forgetting), 1), 50)

    @cached_property
    def samples(self) -> SampleSet:
        half = draw_half(self.sampler, self.num_samples or default_num_samples(self.subspace), self.subspace.dimension)
        return self.sample_set(half.to(self.device))

    @cached_property
    def structure(self) -> Structure:
        network = self.subspace.network
        return Structure(self.covariance, network.layer_sizes, min(self.rank, network.num_weights))

    @cached_property
    def learns_noise(self) -> bool:
        return self.likelihood.has_noise_level and self.noise_variance is None

    @cached_property
    def drifts(self) -> bool:
        return bool(self.process_noise or self.forgetting)

    def initial_noise(self, members: int, target_std: Tensor) -> NoiseBelief:
        """For targets of these standard deviations (T,), in the units of `noise_variance`."""
        known = self.noise_variance
        if isinstance(known, Sequence) and len(known) != len(target_std):
            raise ValueError(f"noise_variance has {len(known)} entries, but y has {len(target_std)} columns")
        mean = target_std.new_full(
            (members, len(target_std) * isinstance(self.likelihood, LocationLikelihood)), INITIAL_MEAN
        )
        if known is not None:
            mean[:] = target_std.new_tensor(known).log() - 2 * target_std.log()
        return NoiseBelief(mean, torch.full_like(mean, self.learns_noise))


def check_numbers(options: Any) -> None:
    """Of a `Filter`, or of the model's settings, which have the same names."""
    check_range("rank", options.rank, "[", 1, 1000, "]", whole=True)
    if options.process_noise not in ("auto", None):
        check_range("process_noise", options.process_noise, "[", 0, math.inf, ")")
    check_range("forgetting", options.forgetting, "[", 0, 1, ")")
    check_counts(max_steps_per_row=options.max_steps_per_row)
    check_range("seed", options.seed, "[", 0, 2**32, ")", whole=True)
    if options.num_samples is not None:
        check_range("num_samples", options.num_samples, "[", 4, MAX_SAMPLES, "]", whole=True)
    if (noise := options.noise_variance) is not None:
        if not options.likelihood.has_noise_level:
            raise ValueError(f"noise_variance does not apply to a {type(options.likelihood).__name__} likelihood")
        for variance in noise if isinstance(noise, Sequence) else [noise]:
            check_positive(noise_variance=variance)


def default_num_samples(subspace: Subspace) -> int:
    """Where more stopped helping on concrete, and at most the paper's 25,000. Rounding up reuses cached sets."""
    per_dimension = 50 if isinstance(subspace, WeightSpace) else 20
    return min(256 * math.ceil(per_dimension * subspace.dimension / 256), 25_000)
