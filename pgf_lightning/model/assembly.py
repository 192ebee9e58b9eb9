"""From the settings and a state to the filter, the prior and the units that go with it."""

from functools import partial
from typing import Any, cast

import psutil
import torch
from torch import Tensor

from pgf_lightning.filter import Filter, OutputSpace, adaptive_step, fixed_step, lcd_sampler, random_sampler
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.filter.members import join_members
from pgf_lightning.filter.sampling.sample_set import SampleSet
from pgf_lightning.filter.structure import Structure
from pgf_lightning.likelihoods import Likelihood, Units
from pgf_lightning.model.architecture import Architecture
from pgf_lightning.model.priors import member_prior
from pgf_lightning.model.scaling import Scale
from pgf_lightning.model.settings import Settings
from pgf_lightning.model.state import ModelState
from pgf_lightning.networks import ModuleNetwork

MAX_DENSE_WEIGHTS = 20_000
_COVARIANCE_COPIES = 6  # Held at once while replaying.
_PASSED_ON = ("noise_variance", "max_steps_per_row", "rank", "process_noise", "forgetting", "seed")


class Assembly:
    """Keeps the latest parts that it built. A process that shares a fit has only some `members`, or samples."""

    def __init__(
        self, settings: Settings, members: range | None = None, sample_set: type[SampleSet] = SampleSet
    ) -> None:
        self.settings, self.likelihood = settings, cast(Likelihood, settings.likelihood)
        self.members, self.sample_set = members or range(settings.members), sample_set
        self._filter: tuple[object, Filter] | None = None
        self._units: tuple[Scale, Units] | None = None

    def filter(self, state: ModelState) -> Filter:
        return self.filter_for(state.architecture, state.inputs, state.num_outputs)

    def filter_for(self, architecture: Architecture, inputs: Scale, num_outputs: int) -> Filter:
        key = architecture, inputs.center.shape, inputs.center.device, self.settings.network is None and num_outputs
        if self._filter is None or self._filter[0] != key:
            with torch.inference_mode(False):  # A user's module must stay fit for autograd.
                self._filter = key, self._build(architecture, inputs.example(architecture.standardize), num_outputs)
        return self._filter[1]

    def units(self, state: ModelState) -> Units:
        """Without the noise, which changes from row to row."""
        targets = state.targets
        if self._units is None or self._units[0] is not targets:
            offset, scale = torch.zeros_like(targets.center), torch.ones_like(targets.center)
            if state.architecture.standardize not in (False, "range"):
                offset, scale = self.likelihood.offset_and_scale(targets.center, targets.unit)
            self._units = targets, Units.of(offset, scale, targets.unit / scale)
        return self._units[1]

    def initial_prior(self, config: Filter, architecture: Architecture, inputs: Scale) -> Prior:
        constant = (inputs.std == 0).cpu() & bool(architecture.standardize)
        draw = partial(member_prior, self.settings, config.subspace.network, architecture.prior_gains, constant)
        return Prior(*(part.to(inputs.std.device) for part in join_members([draw(member) for member in self.members])))

    def learns_prior(self, config: Filter) -> bool:
        """The evidence needs a linearised MLP, a noise level, and a full covariance that drift has not blurred."""
        return (
            self.settings.learn_prior
            and config.covariance == "full"
            and getattr(config.subspace.network, "skip", False)
            and self.likelihood.has_noise_level
            and not (self.settings.prior_variance or config.drifts)
        )

    def _build(self, architecture: Architecture, example: Tensor, num_outputs: int) -> Filter:
        settings, subspace = self.settings, architecture.build(self.settings, example, num_outputs)
        network, sampler, step = subspace.network, settings.sampler, settings.step_size
        _check_size(Structure(architecture.covariance, network.layer_sizes, settings.rank), settings.members, example)
        if isinstance(network, ModuleNetwork) and isinstance(subspace, OutputSpace):
            network.check_differentiable()
        if isinstance(sampler, str):
            sampler = lcd_sampler if sampler == "lcd" else partial(random_sampler, seed=settings.seed)
        return Filter(
            subspace,
            self.likelihood,
            sampler=sampler,
            num_samples=architecture.num_samples,
            step_rule=step if callable(step) else fixed_step(step) if step else adaptive_step,
            covariance=architecture.covariance,
            gate=True,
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
