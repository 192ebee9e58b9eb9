"""From the settings and a state to the filter, the prior and the units that go with it."""

from functools import partial
from typing import Any, cast

import psutil
import torch
from torch import Tensor

from pgf_lightning._utils.locks import lock_of
from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import Filter, OutputSpace, adaptive_step, fixed_step, lcd_sampler, random_sampler
from pgf_lightning.filter.blocks import close_block
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.members import join_members
from pgf_lightning.filter.sampling.sample_set import SampleSet
from pgf_lightning.filter.structure import Structure
from pgf_lightning.likelihoods import Categorical, Gaussian, Likelihood, LocationLikelihood, Units
from pgf_lightning.model.architecture import Architecture, standardization
from pgf_lightning.model.encoding import Encoding, Rules
from pgf_lightning.model.features import Kind
from pgf_lightning.model.layout import Layout
from pgf_lightning.model.priors import member_prior
from pgf_lightning.model.settings import MAX_ADDITIVE_OUTPUTS, Settings, member_count, suits_additive
from pgf_lightning.model.state import ModelState
from pgf_lightning.networks import AdditiveMLP, ModuleNetwork

MAX_DENSE_WEIGHTS = 20_000
_MAX_CLASSES = 1_000
_ADDITIVE_LEVELS = 1_000  # For all columns and outputs together.
_COVARIANCE_COPIES = 6  # Held at once while replaying.
_PASSED_ON = ("noise_variance", "max_steps_per_row", "rank", "forgetting", "seed")


class Assembly:
    """Keeps the latest parts that it built. A process that shares a fit has only some `members`, or samples.

    `kinds` are those of a table's columns, and None for arrays.
    """

    def __init__(
        self,
        settings: Settings,
        kinds: tuple[Kind, ...] | None = None,
        members: range | None = None,
        sample_set: type[SampleSet] = SampleSet,
    ) -> None:
        self.settings, self.likelihood, self.kinds = settings, cast(Likelihood, settings.likelihood), kinds
        self.members, self.sample_set = members or range(member_count(settings)), sample_set
        self.grows = settings.network is None
        self.drifts = bool(settings.process_noise or settings.forgetting)
        self.revises = settings.memory > 0 and not self.drifts  # Replay would mix up old rows and new.
        self.is_linear = settings.hidden == []
        self.scales_targets = not self.likelihood.classifies
        self.finds_stuck_targets = bool(
            settings.memory and self.likelihood.has_noise_level and not settings.noise_variance
        )
        self.warps = bool(
            settings.warp and settings.memory and type(self.likelihood) is Gaussian and not settings.noise_variance
        )
        self._takes_new_classes = (
            self.grows and self.likelihood.classifies and bool(kinds or self.likelihood == Categorical())
        )
        self._filter: tuple[object, Filter] | None = None
        self._units: tuple[Encoding, Units] | None = None

    def filter(self, state: ModelState) -> Filter:
        return self.filter_for(state.architecture, state.encoding, state.num_outputs)

    def filter_for(self, architecture: Architecture, encoding: Encoding, num_outputs: int) -> Filter:
        inputs, layout, num_targets = encoding.inputs, encoding.layout, len(encoding.targets.center)
        wiring = layout and (layout.seen, layout.effects.shape[1], layout.first_feature)
        key = architecture, inputs.center.shape, inputs.center.device, self.grows and num_outputs, wiring
        if self._filter is None or self._filter[0] != key:
            # A user's module must stay fit for autograd, and another thread may be running it.
            with torch.inference_mode(False), lock_of(self if self.grows else self.settings.network):
                example = inputs.example(architecture.standardize)
                self._filter = key, self._build(architecture, example, layout, num_outputs, num_targets)
        return self._filter[1]

    def likelihood_of(self, state: ModelState | None) -> Likelihood:
        return self.filter(state).likelihood if state else self.likelihood

    def check_targets(self, state: ModelState | None, y: Tensor) -> None:
        if self._takes_new_classes and y.shape[1] == 1:
            return Categorical().check(y, _MAX_CLASSES)
        return self.likelihood.check(y, state.num_outputs if state else None)

    def outputs_for(self, y: Tensor, present: int, classes: int) -> int:
        """How many the network needs for these targets, and for at least so many `classes`."""
        if not (self._takes_new_classes and y.shape[1] == 1):
            return present or self.likelihood.num_outputs(y)
        classes = max(classes, Categorical().num_outputs(y))
        return max(present or self.likelihood.num_outputs(y), classes if classes > 2 else 1)

    def is_unusual(self, state: ModelState, rows: Rows) -> Tensor:
        """Which rows the model was not made for."""
        unusual = state.encoding.is_unusual(rows, self.grows)
        return unusual | (rows.y >= max(state.num_outputs, 2)).any(1) if self._takes_new_classes else unusual

    def is_additive(self, num_outputs: int) -> bool:
        return num_outputs <= MAX_ADDITIVE_OUTPUTS and suits_additive(self.settings)

    def rules(self, state: ModelState | None, num_outputs: int) -> Rules:
        """Without a memory no row could be judged again, so there is no gate."""
        standardize = state.architecture.standardize if state else standardization(self.settings)
        gates = self.settings.memory > 0
        return Rules(
            self.kinds,
            standardize,
            gates and bool(standardize),
            gates and isinstance(self.likelihood, LocationLikelihood),
            _ADDITIVE_LEVELS // num_outputs if self.is_additive(num_outputs) else None,
        )

    def units(self, state: ModelState) -> Units:
        """Without the noise, which changes from row to row."""
        encoding, targets = state.encoding, state.encoding.targets
        if self._units is None or self._units[0] is not encoding:
            offset, scale = torch.zeros_like(targets.center), torch.ones_like(targets.center)
            if state.architecture.standardize not in (False, "range"):
                offset, scale = self.likelihood.offset_and_scale(targets.center, targets.unit)
            units = Units.of(offset, scale, targets.unit / scale)
            if response := encoding.response:
                units = Units.of(response.center, response.std, torch.ones_like(scale))
            self._units = (
                encoding,
                units._replace(stuck=encoding.gate.stuck, response=response, member_weights=encoding.member_weights),
            )
        return self._units[1]

    def with_closed_block(self, state: ModelState) -> ModelState:
        if not state.filter.block:
            return state
        return state._replace(filter=close_block(self.filter(state), state.filter, self.units(state)))

    def of_all_members(self, values: Tensor) -> Tensor:
        """`values` (M, ...) of this process's members, and those of the others."""
        return values

    def initial_prior(self, state: ModelState) -> Prior:
        """As it was before replay learnt it."""
        return state.grown_prior or self.drawn_prior(self.filter(state), state.architecture, state.encoding)

    def drawn_prior(self, config: Filter, architecture: Architecture, encoding: Encoding) -> Prior:
        constant, network = (encoding.inputs.std == 0) & bool(architecture.standardize), config.subspace.network
        draw = partial(member_prior, self.settings, network, architecture.prior_gains, constant, encoding.layout)
        return Prior(*(part.to(constant.device) for part in join_members([draw(member) for member in self.members])))

    def learns_prior(self, config: Filter) -> bool:
        """The evidence needs a linearised MLP, and a full covariance that drift has not blurred."""
        return (
            self.settings.learn_prior
            and config.covariance == "full"
            and getattr(config.subspace.network, "skip", False)
            and (self.likelihood.has_noise_level or isinstance(config.subspace.network, AdditiveMLP))
            and not (self.settings.prior_variance or config.drifts)
        )

    def _build(
        self, architecture: Architecture, example: Tensor, layout: Layout | None, num_outputs: int, num_targets: int
    ) -> Filter:
        settings, subspace = self.settings, architecture.build(self.settings, example, num_outputs, layout)
        network, sampler, step = subspace.network, settings.sampler, settings.step_size
        _check_size(
            Structure(architecture.covariance, network.layer_sizes, settings.rank), member_count(settings), example
        )
        if isinstance(network, ModuleNetwork) and isinstance(subspace, OutputSpace):
            network.check_differentiable()
        if isinstance(sampler, str):
            sampler = lcd_sampler if sampler == "lcd" else partial(random_sampler, seed=settings.seed)
        has_grown = self._takes_new_classes and num_outputs > num_targets
        return Filter(
            subspace,
            Categorical() if has_grown else self.likelihood,
            sampler=sampler,
            num_samples=architecture.num_samples,
            step_rule=step if callable(step) else fixed_step(step) if step else adaptive_step,
            covariance=architecture.covariance,
            process_noise=settings.process_noise or 0.0,
            device=example.device,
            sample_set=self.sample_set,
            **{name: getattr(settings, name) for name in _PASSED_ON},
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_filter": None, "_units": None}


def _check_size(structure: Structure, members: int, example: Tensor) -> None:
    memory = torch.cuda.mem_get_info(example.device)[1] if example.is_cuda else psutil.virtual_memory().total
    size, room = 8e-9 * members * structure.num_values, 1e-9 * memory / _COVARIANCE_COPIES
    if size > room or max(structure.dense_sizes, default=0) > MAX_DENSE_WEIGHTS:
        thinner = 'covariance="low_rank"' if structure.dense_sizes else "a lower rank"
        raise ValueError(
            f"the network has {sum(structure.layer_sizes):,} weights, whose covariance would take {size:,.1f} GB"
            f"{f' for {members} members' if members > 1 else ''}. The limit is {room:.1f} GB on this machine, and "
            f"{MAX_DENSE_WEIGHTS:,} weights in a full block. Use {thinner}, fewer units or members, "
            "or freeze layers with requires_grad=False"
        )
