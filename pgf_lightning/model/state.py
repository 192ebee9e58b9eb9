"""All that a model has learnt. A state is never changed, so a call that fails just keeps the old one."""

from typing import Any, NamedTuple

from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState
from pgf_lightning.filter.belief import Belief
from pgf_lightning.filter.covariances import Prior
from pgf_lightning.model.architecture import Architecture
from pgf_lightning.model.encoding import Encoding
from pgf_lightning.model.memory import Memory

_KEPT_OUTLIERS = _KEPT_FITS = 100


class Counters(NamedTuple):
    """Over first passes, so that replay changes none of them."""

    rows: int = 0
    capped: int = 0
    gated: int = 0  # The rows that are set aside.
    outliers: tuple[int, ...] = ()  # The numbers of the latest of those.

    def judged(self, set_aside: list[int], admitted: list[int]) -> Counters:
        """After the rows of these numbers have changed sides."""
        outliers = tuple(sorted({*self.outliers, *set_aside} - {*admitted})[-_KEPT_OUTLIERS:])
        return self._replace(gated=max(self.gated + len(set_aside) - len(admitted), 0), outliers=outliers)


class Fit(NamedTuple):
    """How far a fit has got in its passes over a set of rows."""

    first_row: int = 0  # How many rows the model had seen before this fit.
    base: Belief | None = None  # Its belief at that point. None stands for the prior.
    size: int = 0  # Rows in one pass, or 0 while that is unknown.
    absorbed: int = 0  # Rows so far, over all passes.
    rows_id: int = 0  # Fingerprints of the rows and of their order, or 0 if the loader has none.
    order_id: int = 0
    skips_replay: bool = False  # Where it would forget rows that came before or in between.
    waiting: Rows | None = None  # Replayed rows whose block is not yet complete.

    @property
    def replaying(self) -> bool:
        return 0 < self.size <= self.absorbed

    @property
    def is_shuffled(self) -> bool:
        return bool(self.order_id % 2)

    @property
    def has_replayed(self) -> bool:
        return 0 < self.size < self.absorbed and not self.skips_replay

    @property
    def epoch_and_position(self) -> tuple[int, int]:
        return divmod(self.absorbed, self.size) if self.size else (0, self.absorbed)


class PastFit(NamedTuple):
    rows_id: int
    order_id: int
    absorbed: int


class ModelState(NamedTuple):
    filter: FilterState
    architecture: Architecture
    encoding: Encoding
    num_outputs: int
    memory: Memory
    fit: Fit | None  # The latest, until other rows come.
    past_fits: tuple[PastFit, ...] = ()
    counters: Counters = Counters()
    grown_prior: Prior | None = None  # The initial prior of a network that has grown since that was drawn.

    def network_inputs(self, x: Tensor) -> Tensor:
        inputs = self.encoding.expanded(x)
        inputs = self.encoding.inputs.standardize(inputs) if self.architecture.standardize else inputs
        return self.encoding.layout(inputs) if self.encoding.layout else inputs

    def admitted(self, rows: Rows) -> Rows:
        """The network's inputs and the targets of the rows that pass the gate."""
        x, y = rows.without(self.encoding.gate.excludes(rows))
        return Rows(self.network_inputs(x), y)

    @property
    def end_of_known_rows(self) -> int:
        """The count of rows at which the first pass of a fit will end, or 0 outside one of known size."""
        return self.fit.first_row + self.fit.size if self.fit and self.fit.absorbed < self.fit.size else 0

    @property
    def is_in_laid_out_pass(self) -> bool:
        """Whether the next rows are those of a fit, for which an additive model was laid out."""
        return bool(self.encoding.layout and self.end_of_known_rows and not self.filter.anchor)

    def gathered(self) -> ModelState:
        """With the latest rows among the memory's own."""
        return self._replace(memory=self.memory.gathered(self.counters.rows))

    def with_fit(self, **changes: Any) -> ModelState:
        """With these fields of the fit replaced, if there is one."""
        return self._replace(fit=self.fit._replace(**changes)) if self.fit else self

    def with_schedule(self, **changes: int) -> ModelState:
        return self._replace(memory=self.memory._replace(schedule=self.memory.schedule._replace(**changes)))

    def without_fit(self) -> ModelState:
        """Of the fit, only enough is kept to know its rows again."""
        past, fit = self.past_fits, self.fit
        if fit and fit.rows_id:
            others = (other for other in past if other.rows_id != fit.rows_id)
            past = (*others, PastFit(fit.rows_id, fit.order_id, fit.absorbed))[-_KEPT_FITS:]
        state = self._replace(fit=None, past_fits=past)
        if fit and fit.has_replayed and self.memory.base and fit.first_row < self.memory.first:
            return state.with_empty_memory()  # Replay has gone past the memory's base.
        return state

    def with_empty_memory(self) -> ModelState:
        """The belief then stands for all rows so far. Its block must be closed."""
        like, seen = self.encoding.targets.center, self.counters.rows
        memory = Memory.empty(self.encoding.shapes, like, seen, self.filter.belief)
        return self._replace(filter=self.filter.without_replay(), memory=memory)

    @property
    def by_member(self) -> list[Any]:
        """The parts that hold something for each member."""
        return [self.filter, self.grown_prior, self.memory.base, self.fit and self.fit.base]

    def with_members(self, parts: list[Any]) -> ModelState:
        after, grown_prior, memory_base, base = parts
        state = self._replace(filter=after, grown_prior=grown_prior, memory=self.memory._replace(base=memory_base))
        return state.with_fit(base=base)
