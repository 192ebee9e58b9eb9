"""A fit's later passes over its rows, by stochastic expectation propagation.

Filtering a row twice would count it twice. So before a block of b of the n rows is absorbed again, the
share b / n of what this fit has learnt is forgotten. The rows' total weight stays n.
"""

import math

from torch import Tensor

from pgf_lightning._utils.rows import Rows
from pgf_lightning.filter import Filter
from pgf_lightning.filter.drift import forget
from pgf_lightning.filter.innovation import Replay
from pgf_lightning.filter.update import update
from pgf_lightning.model.ard import forget_and_learn_prior
from pgf_lightning.model.assembly import Assembly
from pgf_lightning.model.online import Step, is_outlying
from pgf_lightning.model.state import ModelState
from pgf_lightning.model.warmup import start_over

_BLOCKS = 4  # Each costs O(D³). With only one, a pass would forget everything.
_UNDAMPED_PASSES = 5  # Later ones replace only a part of each row's effect, so that the belief converges.


def learn(assembly: Assembly, state: ModelState, x: Tensor, y: Tensor) -> Step:
    """A row x (1, ...) and y (1, T) that this fit has absorbed before."""
    if state.warmup:  # No other rows will come.
        state = start_over(assembly, state, state.warmup, absorb=state.warmup.size)
    config, fit, after, info = assembly.filter(state), state.fit, state.filter, None
    assert fit is not None
    (epoch, position), block = fit.epoch_and_position, math.ceil(fit.size / _BLOCKS)
    power = min(1.0, _UNDAMPED_PASSES / epoch)
    if position % block == 0:
        share = power * min(block, fit.size - position) / fit.size
        if fit.base is None and assembly.learns_prior(config):
            initial = assembly.initial_prior(config, state.architecture, state.inputs)
            after = forget_and_learn_prior(config, after, initial, share, fit.size)
        else:
            after = forget(config, after, fit.base, share)
    inputs, gate = state.network_inputs(x), bool(fit.gated) and Rows(x, y).digest() in fit.gated
    if not (gate and is_outlying(state, inputs)):
        after, info = update(config, after, inputs, y, assembly.units(state), Replay(fit.size, power, gate))
    return state._replace(filter=after), info


def affordable_passes(config: Filter, rows: int, members: int, seconds: float = 60.0) -> int:
    """From a fixed model of two cores' speed, and not from the clock, so that a fit is reproducible."""
    if config.drifts:  # Replay would mix up old rows and new.
        return 1
    structure = config.structure
    one_row = 2.5e-4 + (4e-10 if structure.dense_sizes else 2e-9) * structure.num_values
    one_pass = rows * one_row + _BLOCKS * 3e-11 * sum(size**3 for size in structure.dense_sizes)
    return max(int(seconds / members / one_pass), 1)
