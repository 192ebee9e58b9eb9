"""What the settings leave open, decided once the data's widths are known. The defaults live here.

A checkpoint stores these decisions, so a new default never changes a stored model.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pgf_lightning.filter import ActivationSpace, OutputSpace, WeightSpace
from pgf_lightning.filter.config import default_num_samples
from pgf_lightning.filter.structure import CovarianceForm, Structure
from pgf_lightning.filter.subspaces import Subspace
from pgf_lightning.model.layout import Layout
from pgf_lightning.model.scaling import Scale
from pgf_lightning.model.settings import Settings, SubspaceName, suits_additive
from pgf_lightning.networks import MLP, ActivationName, AdditiveMLP, ModuleNetwork, Network

_COMFORTABLE_WEIGHTS = 3_000  # The default layer narrows to stay near this. A row's cost grows with its square.
_AFFORDABLE_WEIGHTS = 8_000  # `auto` keeps dense blocks up to here: half a gigabyte.
_AFFORDABLE_WORK = 10**8  # And up to this many outputs times covariances: about 5 ms for a row on two cores.
_AFFORDABLE_DIMENSION = 256  # `auto` samples activations up to here. The cost grows with its cube.

# The gains of the fan-in prior's hidden means, output means and variances, by (linearised, classifies).
# Logits range further than standardised targets. A sampled network averages over its output weights, so it
# learns its hidden units only where those weights' means stand clear of zero.
_GAINS = {
    (False, False): [1.0, 3.0, 2.8],
    (False, True): [2.0, 8.0, 20.0],
    (True, False): [1.5, 1.0, 4.0],
    (True, True): [3.0, 1.0, 30.0],
}
# Beside an additive model. Two small members beat a large one at the same cost.
_FEWEST_WEIGHTS, _MOST_WEIGHTS, _ROWS_PER_WEIGHT = 250, 900, 14
_ALL_WEIGHTS = 600  # A small additive model leaves the rest of these to the hidden layer.
_FEWEST_UNITS, _MOST_UNITS = 6, 64


class Architecture(NamedTuple):
    subspace: SubspaceName
    covariance: CovarianceForm
    standardize: bool | Literal["range"]
    prior_gains: Sequence[float]  # A user's network has only the variances' gain.
    hidden: Sequence[int] | None = None  # This and the next two describe the built-in MLP.
    activation: ActivationName | None = None
    skip: bool = False
    num_samples: int | None = None

    def build(self, settings: Settings, example: Tensor, num_outputs: int, layout: Layout | None = None) -> Subspace:
        """`example` is one row of the features, (1, ...), on the device to use."""
        network: Network
        if settings.network is not None:
            network = ModuleNetwork(settings.network.to(example.device), example)
        elif layout:
            seen, width = layout.groups.new_tensor(layout.seen), layout.first_feature + example.shape[1]
            network = AdditiveMLP(
                width, self.hidden or [], num_outputs, self.activation or "gelu", seen, layout.effects.shape[1]
            )
        else:
            network = MLP(example.shape[1], self.hidden or [], num_outputs, self.activation or "relu", self.skip)
            if self.subspace == "activations":
                return ActivationSpace(network)
        return WeightSpace(network) if self.subspace == "weights" else OutputSpace(network)


def standardization(settings: Settings) -> bool | Literal["range"]:
    """A user's own network expects the units that it was made for."""
    return settings.network is None if settings.standardize is None else settings.standardize


@torch.inference_mode(False)  # A user's module must stay fit for autograd.
def resolve(
    settings: Settings, inputs: Scale, num_outputs: int, classifies: bool, layout: Layout | None = None, rows: int = 0
) -> Architecture:
    """An additive model has a `layout`, which was made from so many `rows`."""
    example = inputs.example(standardization(settings))
    if layout:
        spare = min(_ALL_WEIGHTS - num_outputs * len(layout.groups), rows)
        weights = min(max(rows // _ROWS_PER_WEIGHT, spare, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
        units = min(max(weights // (len(layout.seen) + 1 + num_outputs), _FEWEST_UNITS), _MOST_UNITS)
        gains, hidden = _GAINS[True, False], settings.hidden or [units]
        chosen = Architecture("outputs", "full", True, gains, hidden, settings.activation or "gelu", skip=True)
    elif settings.network is None:
        chosen = _resolve_mlp(settings, example, num_outputs, classifies)
    else:
        name: SubspaceName = "weights" if settings.subspace == "weights" else "outputs"
        chosen = Architecture(name, "full", standardization(settings), [10.0 if classifies else 1.0])
    subspace = chosen.build(settings, example, num_outputs, layout)
    return chosen._replace(
        covariance="full" if layout else _covariance(settings, subspace.network),
        num_samples=settings.num_samples or default_num_samples(subspace),
    )


def _resolve_mlp(settings: Settings, example: Tensor, num_outputs: int, classifies: bool) -> Architecture:
    if settings.prior == "dropconnect":
        raise ValueError('prior="dropconnect" needs trained weights. Pass them as network=')
    if example.ndim != 2:
        raise ValueError(
            f"the built-in MLP takes x of shape (n, columns), but a row has shape {tuple(example.shape[1:])}. "
            "Flatten the rows, or pass network="
        )
    hidden, subspace = settings.hidden, settings.subspace
    if hidden is None:
        hidden = [min(max(_COMFORTABLE_WEIGHTS // (example.shape[1] + num_outputs), 8), 50)]
    if suits_additive(settings):  # Too few rows have come for a layout, or there are too many outputs.
        subspace = "outputs"
    elif subspace == "auto":
        network = MLP(example.shape[1], hidden, num_outputs)
        affordable = ActivationSpace(network).dimension <= _AFFORDABLE_DIMENSION
        subspace = "activations" if affordable and _covariance(settings, network) == "full" else "outputs"
    linearised = subspace == "outputs"
    activation = settings.activation or ("gelu" if linearised else "relu")
    gains = _GAINS[linearised, classifies]
    return Architecture(subspace, "full", standardization(settings), gains, hidden, activation, skip=linearised)


def _covariance(settings: Settings, network: Network) -> CovarianceForm:
    if settings.covariance != "auto":
        return settings.covariance
    if settings.subspace not in ("auto", "outputs"):
        return "full"
    dense: tuple[CovarianceForm, ...] = ("full", "layer")
    for form in dense:
        values = Structure(form, network.layer_sizes, settings.rank).num_values
        if network.num_weights <= _AFFORDABLE_WEIGHTS and network.num_outputs * values <= _AFFORDABLE_WORK:
            return form
    # A row brings one direction for each output. Where two rows overflow the rank, it is no better than a diagonal.
    return "low_rank" if 2 * network.num_outputs <= max(settings.rank, 2) else "diagonal"
