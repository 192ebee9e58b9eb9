"""A fit's later passes over its rows, by stochastic expectation propagation.

Filtering a row twice would count it twice. So as a block of b of the n rows is absorbed again, the
share b / n of what this fit has learnt is forgotten. The rows' total weight stays n.

The belief already holds these rows, so nothing is lost while they wait for their block to be complete.
"""

import math

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import Filter, StepInfo
from pgf_lightning.filter.blocks import absorb, close_block, forget
from pgf_lightning.filter.update import Replay
from pgf_lightning.model import information_replay
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.calibration import with_fitted_noise
from pgf_lightning.model.state import Fit, ModelState
from pgf_lightning.networks import AdditiveMLP

_PARTS = 4  # Of a pass. Each costs O(D³). With only one, a pass would forget everything.
_BLOCK_ROWS, _ADDITIVE_BLOCK_ROWS = 512, 1280
_UNDAMPED_PASSES, _ADDITIVE_UNDAMPED_PASSES = 5, 10  # Later ones are damped, so that the belief converges.

Step = tuple[ModelState, list[StepInfo], int]
"""The next state, what the filter did, and how many of the rows were taken."""


def learn(assembly: Assembly, state: ModelState, rows: Rows, learns_prior: bool = True) -> Step:
    """Rows that this fit has absorbed before, up to the end of a block."""
    state = assembly.with_closed_block(state)
    config, fit = assembly.filter(state), state.fit
    assert fit is not None
    (epoch, position), room = fit.epoch_and_position, rows_to_block_end(config, fit)
    rows = rows.part(0, room)
    block = Rows.join([fit.waiting, rows] if fit.waiting else [rows])
    if rows.size < room:
        return state.with_fit(waiting=block), [], rows.size

    undamped = _ADDITIVE_UNDAMPED_PASSES if state.encoding.layout else _UNDAMPED_PASSES
    replay, part = Replay(fit.size, min(1.0, undamped / epoch)), math.ceil(fit.size / _PARTS)
    first, state = position + rows.size - block.size, state.with_fit(waiting=None)
    state = state if first else state._replace(memory=state.memory.revised(state.counters.rows))
    if not uses_information_form(config):
        if first % part == 0:
            share = replay.power * min(part, fit.size - first) / fit.size
            state = state._replace(filter=forget(config, state.filter, fit.base, share))
        state, infos = filter_again(assembly, state, block, replay)
        return state, infos, rows.size

    is_due = not first if state.encoding.layout else first % part == 0
    learns_prior &= is_due and fit.base is None and assembly.learns_prior(config)
    state = state if first else with_fitted_noise(assembly, information_replay.in_information_form(state))
    state, info = information_replay.absorb(assembly, state, block, replay, learns_prior)
    return state, [info], rows.size


def uses_information_form(config: Filter) -> bool:
    return config.is_linearised and config.covariance == "full"


def rows_to_block_end(config: Filter, fit: Fit) -> int:
    position, part = fit.epoch_and_position[1], math.ceil(fit.size / _PARTS)
    most = _ADDITIVE_BLOCK_ROWS if isinstance(config.subspace.network, AdditiveMLP) else _BLOCK_ROWS
    block = math.ceil(part / math.ceil(part / most)) if uses_information_form(config) else config.block_rows
    return min(block - position % part % block, part - position % part, fit.size - position)


def affordable_passes(config: Filter, rows: int, members: int, seconds: float = 60.0) -> int:
    """From a fixed model of two cores' speed, and not from the clock, so that a fit is reproducible."""
    if config.drifts:  # Replay would mix up old rows and new.
        return 1
    structure, outputs = config.structure, config.subspace.network.num_outputs
    cubes = sum(size**3 for size in structure.dense_sizes)
    if uses_information_form(config):
        progression = 0 if config.has_closed_form else 3e-5 * outputs
        one_row = 2e-5 + progression + 1e-10 * outputs * structure.num_values + 1e-11 * cubes / _BLOCK_ROWS
    elif config.is_linearised:
        among_outputs = outputs**2 * (2e-10 * config.subspace.network.num_weights + 6e-9 * outputs)
        one_row = 2.5e-4 + among_outputs + (7e-11 if cubes else 2e-9) * outputs * structure.num_values
    else:
        one_row = 2.5e-4 + (4e-10 if cubes else 2e-9) * structure.num_values
    one_pass = rows * one_row + _PARTS * 3e-11 * cubes
    return max(int(seconds / members / one_pass), 1)


def filter_again(
    assembly: Assembly, state: ModelState, block: Rows, replay: Replay
) -> tuple[ModelState, list[StepInfo]]:
    config, units, rows = assembly.filter(state), assembly.units(state), state.admitted(block)
    after, infos = absorb(config, state.filter, *rows, units, replay)
    after = close_block(config, after, units, replay)._replace(replayed=after.replayed + rows.size)
    return state._replace(filter=after), [info._replace(forecast=()) for info in infos]
