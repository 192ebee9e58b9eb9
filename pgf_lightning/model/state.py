"""All that a model has learnt. A state is never changed, so a call that fails just keeps the old one."""

from typing import NamedTuple

from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import FilterState
from pgf_lightning.filter.belief import Belief
from pgf_lightning.model.architecture import Architecture
from pgf_lightning.model.scaling import Scale

KEPT_OUTLIERS = 100


class Counters(NamedTuple):
    """Over first passes, so that replay changes none of them."""

    rows: int = 0
    capped: int = 0
    gated: int = 0
    outliers: tuple[int, ...] = ()  # The numbers of the latest gated rows.
    outlying_run: int = 0  # How many of the latest rows in a run had an outlying input.


class Fit(NamedTuple):
    """How far a fit has got in its passes over a set of rows."""

    first_row: int = 0  # How many rows the model had seen before this fit.
    base: Belief | None = None  # Its belief at that point. None stands for the prior.
    size: int = 0  # Rows in one pass, or 0 while that is unknown.
    absorbed: int = 0  # Rows so far, over all passes.
    rows_id: int = 0  # Fingerprints of the rows and of their order, or 0 if the loader has none.
    order_id: int = 0
    gated: frozenset[int] = frozenset()  # Replay gates only the rows that the first pass did.
    waiting: Rows | None = None  # Replayed rows whose block is not yet complete.
    running_precision: Tensor | None = None  # Replay's own, while the belief has a fresh one.

    @property
    def replaying(self) -> bool:
        return 0 < self.size <= self.absorbed

    @property
    def epoch_and_position(self) -> tuple[int, int]:
        return divmod(self.absorbed, self.size) if self.size else (0, self.absorbed)


class ModelState(NamedTuple):
    filter: FilterState
    architecture: Architecture
    inputs: Scale
    targets: Scale
    num_outputs: int
    fit: Fit | None  # The latest, until `update` brings other rows.
    counters: Counters = Counters()
    warmup: Rows | None = None  # Every row so far, until the scales are final.

    def network_inputs(self, x: Tensor) -> Tensor:
        return self.inputs.standardize(x) if self.architecture.standardize else x

    def with_fit(self, **changes: object) -> "ModelState":
        """With these fields of the fit replaced, if there is one."""
        return self._replace(fit=self.fit._replace(**changes)) if self.fit else self  # type: ignore[arg-type]
