"""The Progressive Gaussian Filter as plain functions on torch tensors: `init`, `step`, `scan` and `predict`.

The belief over all D weights is one Gaussian N(m, C). A row's likelihood depends on the weights only
through k linear combinations of them, so one step has three parts:

    project    the belief onto those combinations, in coordinates u ~ N(0, I)    (subspaces.py)
    progress   u from its prior to its posterior, in tempered steps              (progression.py, closed_form.py)
    lift       the result back to all weights, by conditioning                   (belief.py, covariances/)

A linearised network takes a whole block of rows through those three at once (blocks.py, update.py).

Conventions:

- M independent filters, the members, run as one batch. They are the first axis of every tensor in a
  state. Usually M is 1.
- The network has K outputs, a row has T targets, and a progression step weighs N samples.
- m, C and all k×k algebra are float64. Work on N samples at once is float32, unless k is tiny.
- Every function is pure and no tensor in a state is ever written to, so states can share their parts.
"""

from pgf_lightning.filter.config import Filter
from pgf_lightning.filter.core import init, predict, scan, step
from pgf_lightning.filter.progression import StepRule, adaptive_step, fixed_step
from pgf_lightning.filter.sampling import Sampler, lcd_sampler, random_sampler
from pgf_lightning.filter.state import FilterState, StepInfo
from pgf_lightning.filter.subspaces import ActivationSpace, OutputSpace, WeightSpace

__all__ = [
    "ActivationSpace",
    "Filter",
    "FilterState",
    "OutputSpace",
    "Sampler",
    "StepInfo",
    "StepRule",
    "WeightSpace",
    "adaptive_step",
    "fixed_step",
    "init",
    "lcd_sampler",
    "predict",
    "random_sampler",
    "scan",
    "step",
]
