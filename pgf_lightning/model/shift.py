"""Telling a world that has changed from rows that merely come in some order.

Sorted rows can all be fitted by one function, so the memory is right for them. After a shift they cannot. The
evidence is that a model which knows only the latest rows predicts further ones far better than ours has fitted them.
"""

import numpy as np
from torch import Tensor

from pgf_lightning.model.adaptation import encoding_of
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.errors import constant_error, from_stuck_source, squared_errors
from pgf_lightning.model.relearning import started_over
from pgf_lightning.model.state import ModelState

LEAST_ROWS = 64  # After a shift, for it to be told from a burst of bad rows.
_LONG_WINDOW = 512  # Rows for the newcomer, where the change is gradual.
_AT_ODDS, _STANDARD_ERRORS = 1.6, 4.0  # The factor between two mean errors, and how sure it must be.
# The lead in squared error that the newcomer needs. Where its inputs are unlike the earlier ones, it may just be a
# specialist for its corner.
_LEAD, _LEAD_ELSEWHERE = 1.7, 10.0
_PATIENCE = 7  # Disputes, during which our model gets to know such a corner.
_LONGEST_DISPUTE = 32  # Reviews between two newcomers, at most.
_ALIKE = 0.5  # Standard deviations between the inputs' means.
_MISFIT = 4.0  # Times the median error.
_UNEXPLAINED = 0.7  # Of the targets' variance.
_JUMP = 6.0  # Standard deviations. Adjacent bands of equal width are 3.5 apart.
_ONE_WAY = 0.8  # Steps up less steps down, over both.


def followed(assembly: Assembly, state: ModelState, probe: np.ndarray, errors: np.ndarray) -> ModelState:
    """The model of the latest rows alone, if they prove a shift. The other arguments come from `measured`."""
    start = state.memory.sampled
    errors = np.where(from_stuck_source(assembly, state), np.nan, errors)  # A model of them alone would be perfect.
    # A drifting filter has let go of the earlier rows, so what counts is how it fitted them then.
    earlier, latest = (state.memory.errors if assembly.drifts else errors)[probe[probe < start]], errors[start:]
    earlier = earlier[~np.isnan(earlier)]
    newest = latest[-LEAST_ROWS:][~np.isnan(latest[-LEAST_ROWS:])]
    if min(len(earlier), len(latest), 2 * len(newest)) < LEAST_ROWS or not _are_at_odds(earlier, newest):
        return state.with_schedule(disputes=0)
    disputes = state.memory.schedule.disputes + 1
    # A dispute can last, as where the noise has grown. Then it is tried ever more seldom.
    if (disputes.bit_count() == 1 or disputes % _LONGEST_DISPUTE == 0) and (
        winner := _newcomer(assembly, state, earlier, latest)
    ):
        return winner
    return state.with_schedule(disputes=disputes)


def _are_at_odds(earlier: np.ndarray, latest: np.ndarray) -> bool:
    """Whether the errors of one of the two sets of rows are clearly larger. A heavy tail does not count."""
    both = np.concatenate([earlier, latest])
    ceiling = np.partition(both, -LEAST_ROWS // 4)[-LEAST_ROWS // 4]
    both = np.minimum(both, ceiling)
    low, high = sorted([both[: len(earlier)].mean(), both[len(earlier) :].mean()])
    chance = both.std() * np.sqrt(1 / len(earlier) + 1 / len(latest))
    return bool(high > _AT_ODDS * low and high - low > _STANDARD_ERRORS * chance)


def _newcomer(assembly: Assembly, state: ModelState, earlier: np.ndarray, latest: np.ndarray) -> ModelState | None:
    """It, if it wins. The arguments are errors, which are NaN for rows that are set aside."""
    memory, usual, now = state.memory, np.nanmean(earlier), np.nanmean(latest[-LEAST_ROWS:])
    size = len(latest)
    if now > usual:  # The shift came where the errors rose.
        rise = np.nan_to_num(np.minimum(latest, now) - np.sqrt(usual * now) / 2)
        size = max(int(rise[::-1].cumsum().argmax()) + 1, LEAST_ROWS)
    if size > len(latest) - LEAST_ROWS // 2:  # It has been coming on for longer.
        size = max(size, min(_LONG_WINDOW, memory.rows.size // 2))
    start, tested = memory.rows.size - size, min(size // 4, LEAST_ROWS)
    rows, own = memory.rows.part(start), latest[-tested:]
    constant = constant_error(assembly, state, rows.part(size - tested))
    is_alike = _are_alike(state.encoding.readings(memory.rows.x), start)
    if _is_sorted(rows.y[-tested:]) or _is_sorted(rows.y[-min(size - tested, len(latest)) :]) or np.isnan(own).all():
        return None
    if not is_alike and (memory.schedule.disputes < _PATIENCE or np.nanmean(own) <= max(usual, constant)):
        return None

    errors = squared_errors(assembly, _knowing(assembly, state, start, memory.rows.size - tested), rows, state)
    own, rival = own[~np.isnan(own)], errors[-tested:][~np.isnan(own)]
    if own.mean() <= (_LEAD if is_alike else _LEAD_ELSEWHERE) * rival.mean() or np.median(own) <= np.median(rival):
        return None
    # Rows that are roughly sorted by their target come in narrow bands, within which the inputs explain little.
    if rival.mean() > _UNEXPLAINED * constant and not _has_jumped(memory.rows.y, start, tested):
        return None
    # The first of these rows may still be from before the shift. The newcomer then fits them badly.
    misfit = np.log((errors[: size // 2] + 1e-300) / (_MISFIT * np.median(errors) + 1e-300))
    start += int(np.r_[0, misfit.cumsum()].argmax())
    seen = state.counters.rows
    return _knowing(assembly, state, start, memory.rows.size).with_schedule(
        disputes=0, rescale_at=seen, routine_at=seen
    )


def _knowing(assembly: Assembly, state: ModelState, start: int, stop: int) -> ModelState:
    """The model of these remembered rows alone."""
    first = state.counters.rows - (state.memory.rows.size - start)  # Any that have left in between no longer count.
    memory = state.memory.take(np.arange(start, stop))._replace(first=first)
    encoding = encoding_of(assembly, state, memory.rows)
    return started_over(assembly, state._replace(memory=memory), encoding, state.num_outputs)


def _are_alike(inputs: Tensor, start: int) -> bool:
    earlier, latest = inputs[:start], inputs[start:]
    spread = (earlier.var(0, correction=0) + latest.var(0, correction=0)).div(2).sqrt()
    return bool(((earlier.mean(0) - latest.mean(0)).abs() <= _ALIKE * spread).all())


def _has_jumped(y: Tensor, start: int, tested: int) -> bool:
    """Whether the level has moved further than from one band to the next."""
    before, after = y[max(start - LEAST_ROWS, 0) : start], y[-tested:]
    return bool(((after.mean(0) - before.mean(0)).abs() > _JUMP * after.std(0)).any())


def _is_sorted(y: Tensor) -> bool:
    """Rows in the order of a target look just like drift, but hardly ever step back."""
    steps = y.diff(dim=0).sign()
    return bool((steps.sum(0).abs() >= _ONE_WAY * steps.abs().sum(0)).any())
