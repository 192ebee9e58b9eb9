"""Sharing a fit among the processes of a distributed Trainer.

Every process gets every row, and holds the whole state between steps, so that predicting and saving need no
other process. Within a step they share out the members or, where those are too few, the samples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor, distributed

from pgf_lightning.filter.members import join_members, take_members
from pgf_lightning.filter.records import UpdateInfo
from pgf_lightning.filter.samples import SampleSet
from pgf_lightning.learner import Learner, State
from pgf_lightning.replay import Fit
from pgf_lightning.rows import Rows


class Team:
    def __init__(self, learner: Learner) -> None:
        self.learner, self.worker = learner, Learner(learner.settings, learner.module)
        self.shares_members = len(learner.members) >= distributed.get_world_size()
        if self.shares_members:
            self.worker.members = _own_share(len(learner.members))
        else:
            self.worker.sample_set = _SharedSampleSet

    def absorb(self, x: Tensor, y: Tensor, updates: list[UpdateInfo]) -> None:
        """As `Learner.absorb`."""
        if len(set(_gather(Rows(x, y).digest()))) > 1:
            raise ValueError(
                "the processes got different rows, but each needs them all, in the same order. Use ArrayDataModule, "
                "or call seed_everything and give the DataLoader no DistributedSampler"
            )
        learner, worker, own = self.learner, self.worker, list[UpdateInfo]()
        state, fit, members = learner.state, learner.fit, worker.members
        worker.state = state and state._replace(filter=take_members(state.filter, members))
        worker.fit = fit and fit._replace(base=take_members(fit.base, members))
        if not self.shares_members:
            worker.absorb(x, y, updates)
            learner.state, learner.fit = worker.state, worker.fit
            return
        try:
            worker.absorb(x, y, own)
            result: Any = _Result(worker.current, worker.fit, own)
        except ValueError as error:
            result = error
        # A view would be sent with all the members that it is a view of.
        results = _gather(apply_to_collection(result, Tensor, lambda tensor: tensor.to("cpu", copy=True)))
        if errors := [result for result in results if isinstance(result, ValueError)]:
            raise errors[0]
        learner.state, learner.fit, infos = _joined(move_data_to_device(results, x.device))
        updates += infos


class _Result(NamedTuple):
    state: State
    fit: Any
    updates: list[UpdateInfo]


class _SharedSampleSet(SampleSet):
    """This process's columns of the set."""

    def __init__(self, half: Tensor) -> None:
        super().__init__(half)
        share = _own_share(half.shape[1])
        self.columns = slice(share.start, share.stop)
        self.half = half[:, self.columns].contiguous()

    def outputs(self, evaluate: Callable[[Tensor], Tensor], center: Tensor, factor: Tensor) -> Tensor:
        own = super().outputs(evaluate, center, factor).unflatten(1, (2, -1))
        outputs = own.new_zeros(len(own), 2, self.size // 2, own.shape[3])
        outputs[:, :, self.columns] = own
        distributed.all_reduce(outputs)
        return outputs.flatten(1, 2)

    def sums(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        sums = torch.cat(super().sums(first[..., self.columns], second[..., self.columns]), 1)
        distributed.all_reduce(sums)
        return sums[:, :1], sums[:, 1:]


def _joined(results: list[_Result]) -> _Result:
    states, fits, updates = zip(*results, strict=True)
    tally = states[0].tally.joined([state.tally for state in states[1:]])
    state = states[0]._replace(filter=join_members([state.filter for state in states]), tally=tally)
    fit: Fit = fits[0]._replace(
        base=join_members([fit.base for fit in fits]), gated=frozenset().union(*(fit.gated for fit in fits))
    )
    return _Result(state, fit, [_joined_info(infos) for infos in zip(*updates, strict=True)])


def _joined_info(infos: tuple[UpdateInfo, ...]) -> UpdateInfo:
    return infos[0]._replace(
        forecast=tuple(map(torch.cat, zip(*(info.forecast for info in infos), strict=True))),
        noise=join_members([info.noise for info in infos]),
        progress=join_members([info.progress for info in infos]),
        gated=any(info.gated for info in infos),
    )


def _own_share(count: int) -> range:
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return range(count * rank // size, count * (rank + 1) // size)


def _gather(value: object) -> list[Any]:
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
