"""Sharing a fit among the processes of a distributed Trainer.

Every process gets every row, and holds the whole state between steps, so that predicting and saving need no
other process. Within a step they share out the members or, where those are too few, the samples.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_map_only

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import StepInfo
from pgf_lightning.filter.members import join_members, take_members
from pgf_lightning.filter.sampling.sample_set import SampleSet
from pgf_lightning.filter.state import join_forecasts
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.learner import Learner


class ProcessGroup:
    def __init__(self, learner: Learner) -> None:
        self.learner, self.worker = learner, copy.copy(learner)
        self.shares_members = learner.members >= distributed.get_world_size()
        self.worker.assembly = self._assembly()

    def _assembly(self) -> Assembly:
        settings, kinds = self.learner.settings, self.learner.assembly.kinds
        if self.shares_members:
            return _SharedAssembly(settings, kinds, members=_own_share(self.learner.members))
        return Assembly(settings, kinds, sample_set=_SharedSampleSet)

    def absorb(self, rows: Rows) -> list[StepInfo]:
        """As `Learner.absorb`."""
        if len(set(_gather(rows.digest()))) > 1:
            raise ValueError(
                "the processes got different rows, but each needs them all, in the same order. Use ArrayDataModule, "
                "or call seed_everything and give the DataLoader no DistributedSampler"
            )
        learner, worker, members = self.learner, self.worker, self.worker.assembly.members
        if worker.assembly.kinds != learner.assembly.kinds:
            worker.assembly = self._assembly()
        worker.state = learner.state and learner.state.with_members(take_members(learner.state.by_member, members))
        if not self.shares_members:
            infos, learner.state = worker.absorb(rows), worker.state
            return infos
        try:
            infos, state = worker.absorb(rows), worker.current
            result: Any = [infos, state.by_member, state.counters.capped]  # All else is the same everywhere.
        except _FailedElsewhereError as failure:
            raise failure.args[0] from None
        except Exception as error:  # Or the others would wait for ever.
            result = error
        # A view would be sent with all the members that it is a view of.
        results = _gather(tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), result))
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]
        results = tree_map_only(Tensor, lambda tensor: tensor.to(learner.device), results)
        all_infos, members_parts, capped = zip(*results, strict=True)
        state = state._replace(counters=state.counters._replace(capped=max(capped)))
        learner.state = state.with_members(join_members(members_parts))
        return [_joined_info(infos) for infos in zip(*_cut_alike(all_infos), strict=True)]


class _FailedElsewhereError(Exception):
    """Another process has sent its error in place of what this one was waiting for."""


class _SharedAssembly(Assembly):
    """All processes must review the memory alike, so they pool what their members find."""

    def of_all_members(self, values: Tensor) -> Tensor:
        parts = _gather(values)
        if errors := [part for part in parts if isinstance(part, Exception)]:
            raise _FailedElsewhereError(errors[0])
        return torch.cat(parts)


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


def _cut_alike(all_infos: Sequence[list[StepInfo]]) -> list[list[StepInfo]]:
    """A row that surprises only one process's members interrupts only that process's run of rows."""
    spans = [list(pairwise(accumulate((info.size for info in infos), initial=0))) for infos in all_infos]
    cuts = list(pairwise(sorted({end for own in spans for span in own for end in span})))
    return [
        [
            info.part(a - start, b - start)
            for info, (start, stop) in zip(*own, strict=True)
            for a, b in cuts
            if start <= a < stop
        ]
        for own in zip(all_infos, spans, strict=True)
    ]


def _joined_info(infos: tuple[StepInfo, ...]) -> StepInfo:
    rows = [info.part(row, row + 1) for row in range(infos[0].size) for info in infos if info.progress]
    return infos[0]._replace(
        forecast=join_forecasts([info.forecast for info in infos], axis=0),
        noise=join_members([info.noise for info in infos]),
        progress=tuple(progress for row in rows for progress in row.progress),
    )


def _own_share(count: int) -> range:
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return range(count * rank // size, count * (rank + 1) // size)


def _gather(value: object) -> list[Any]:
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
