"""The belief as users read it and set it."""

from typing import Any

from torch import Tensor
from torch.distributions import MultivariateNormal
from torch.utils._pytree import tree_map_only

from pgf_lightning.model.assembly import MAX_DENSE_WEIGHTS
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.state import Fit


class WeightBelief:
    """The Gaussian over the D weights. Each property is a copy, with a first axis of members if there are several.

    The built-in MLP's weights are its layers' matrices (units, inputs + 1), row by row and with the bias last. A
    module's are its learnt parameters, in order. They act on scaled rows, unless `standardize` is false.
    """

    def __init__(self, learner: Learner) -> None:
        self.held, self.structure = learner.current.filter.belief, learner.filter.structure
        self.anchor = learner.current.filter.without_replay().anchor

    @property
    def mean(self) -> Tensor:
        """Of shape (D,)."""
        return self.held.mean.squeeze(0).clone()

    @property
    def point(self) -> Tensor:
        """Of shape (D,): the weights at which to run the network by itself.

        They are the mean, unless a replay in the `outputs` subspace has fixed the linearisation. The mean is then that
        of the linearised network, and can be far too large a step for the real one.
        """
        return (self.anchor.point if self.anchor else self.held.mean).squeeze(0).clone()

    @property
    def variance(self) -> Tensor:
        """Of shape (D,)."""
        return self.held.variance.squeeze(0).clone()

    @property
    def covariance(self) -> Tensor:
        """Of shape (D, D). Raises a ValueError past 20,000 weights."""
        if (size := self.held.mean.shape[1]) > MAX_DENSE_WEIGHTS:
            raise ValueError(f"the covariance of {size:,} weights would take {8e-9 * size**2:,.1f} GB. Use variance")
        covariance = self.held.covariance.squeeze(0)
        return (covariance + covariance.mT) / 2


def set_belief(learner: Learner, value: Any) -> None:
    """Empties the memory and ends the latest fit, which would both go back to an earlier belief."""
    if learner.state is None:
        raise ValueError("the network has no widths yet. Call prepare(x, y) before you set the belief")
    state, structure = learner.state, learner.filter.structure
    anchor = (
        tree_map_only(Tensor, lambda tensor: tensor.to(learner.device), value.anchor)
        if isinstance(value, WeightBelief)
        else None
    )
    if anchor and not learner.filter.is_linearised:
        raise ValueError('this belief is that of a linearised network, and needs subspace="outputs"')
    if isinstance(value, WeightBelief) and value.structure == structure:
        # Pending updates are of the kind that their own filter makes.
        held = value.held if learner.filter.has_closed_form and value.held.change is None else value.held.flush()
        belief = tree_map_only(Tensor, lambda tensor: tensor.to(learner.device), held)
    elif isinstance(value, WeightBelief | MultivariateNormal):
        covariance = value.covariance if isinstance(value, WeightBelief) else value.covariance_matrix
        belief = structure.belief_from(value.mean, covariance, learner.device)
    elif isinstance(value, tuple) and len(value) == 2:
        belief = structure.belief_from(value[0], value[1], learner.device)
    else:
        raise ValueError("a belief is a pair (mean, covariance), a MultivariateNormal or another model's belief")
    if len(belief.mean) != learner.members:
        raise ValueError(f"the model has {learner.members} members, but the belief {len(belief.mean)}")
    state = learner.without_rows().current.without_fit()
    state = state._replace(
        filter=state.filter._replace(belief=belief, anchor=anchor), fit=Fit(state.counters.rows, base=belief)
    )
    learner.state = state.with_empty_memory()
