"""A posterior in two parts: θ from gradient descent on a batch of data, and φ from online updates.

    w = θ (1 + φ_μ + √(α φ_ν) ε),   ε ~ N(0, 1),   for every weight

At the default φ = (0, 1) this is Gaussian DropConnect of variance α. Each online update moves φ alone.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from pgf_lightning._utils.checks import check_choice, check_positive
from pgf_lightning.active.pbp import Layer, PBPPosterior, absorb
from pgf_lightning.distributions import Prediction
from pgf_lightning.likelihoods import Units
from pgf_lightning.metrics import Scores
from pgf_lightning.model.scaling import Scale
from pgf_lightning.training.progressive_net import ProgressiveNet


class TwoPartNet(LightningModule):
    """A ReLU network that is trained by gradient descent to go on learning online. Fit it on a `ContextDataModule`.

    Args:
        sizes: The numbers of inputs, of units in each hidden layer, and of targets or classes.
        likelihood: gaussian or categorical.
        objective: `standard` scores every row under the batch posterior. `context` scores each context's
            test rows under the online posterior that has seen its training rows.
        updater: What moves φ: `pbp`, or our `filter`. The context objective differentiates through PBP,
            and treats the filter's φ as a constant.
        online_layers: The indices of the layers that φ covers, such as `[-1]`. By default all.
        dropconnect: α.
        prior_variance: Of the Gaussian prior on θ, which acts as weight decay.
        learning_rate: For Adam.

    Raises:
        ValueError: If an argument is out of range.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        likelihood: str = "gaussian",
        objective: str = "standard",
        updater: str = "pbp",
        online_layers: Sequence[int] | None = None,
        dropconnect: float = 0.1,
        prior_variance: float = 1.0,
        learning_rate: float = 0.01,
    ) -> None:
        super().__init__()
        check_choice("likelihood", likelihood, ["gaussian", "categorical"])
        check_choice("objective", objective, ["standard", "context"])
        check_choice("updater", updater, ["pbp", "filter"])
        check_positive(dropconnect=dropconnect, prior_variance=prior_variance, learning_rate=learning_rate)
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"sizes must list the inputs, any hidden layers and the outputs, not {sizes}")
        depth = len(sizes) - 1
        if online_layers is not None and not (online_layers and all(-depth <= i < depth for i in online_layers)):
            raise ValueError(f"online_layers must name some of the {depth} layers, not {online_layers}")
        self.save_hyperparameters()
        self.classifies, self.objective, self.updater = likelihood == "categorical", objective, updater
        self.dropconnect, self.prior_variance, self.learning_rate = dropconnect, prior_variance, learning_rate
        self.online_layers = sorted({index % depth for index in online_layers or range(depth)})
        self.theta = nn.ParameterList(
            torch.randn(units, inputs + 1) / math.sqrt(inputs + 1) for inputs, units in pairwise(sizes)
        )
        targets = 1 if self.classifies else sizes[-1]
        self.log_noise = nn.Parameter(torch.full((targets,), -1.0))
        # Rows: the centre and the std. NaN until the first fit.
        self.input_scale: Tensor
        self.target_scale: Tensor
        self.register_buffer("input_scale", torch.full((2, sizes[0]), math.nan, dtype=torch.float64))
        self.register_buffer("target_scale", torch.full((2, targets), math.nan, dtype=torch.float64))
        self._num_rows, self._scores = 1, (Scores(), Scores())

    def predict(self, x: Any) -> Prediction:
        """The distribution of the targets of rows x (n, inputs) under the batch posterior, of batch shape (n,)."""
        return self._pbp().predict(x)

    def online(self) -> PBPPosterior | ProgressiveNet:
        """A posterior at φ = (0, 1), with `update`, `condition`, `predict` and `query`. θ stays as it is."""
        return self._pbp() if self.updater == "pbp" else self._filter()

    def condition(self, x: Any, y: Any) -> PBPPosterior | ProgressiveNet:
        """An `online` posterior that has absorbed rows x (n, inputs) and y (n, ...)."""
        posterior = self.online()
        posterior.update(x, y)
        return posterior

    def phi(self, posterior: PBPPosterior | ProgressiveNet) -> list[tuple[Tensor, Tensor]]:
        """For each layer, (φ_μ, φ_ν) of one of this network's online posteriors."""
        layers = posterior.layers if isinstance(posterior, PBPPosterior) else self._filtered_layers(posterior)
        return [
            (means / start.means - 1, variances / start.variances)
            for (means, variances), start in zip(layers, self._frozen_layers(), strict=True)
        ]

    def setup(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type == "mps":
            raise ValueError('TwoPartNet needs float64, which accelerator="mps" lacks. Use accelerator="cpu"')
        if stage != "fit":
            return
        rows = getattr(self.trainer.datamodule, "training_rows", None)  # type: ignore[attr-defined]
        if rows is None:
            raise ValueError("TwoPartNet is fitted on a ContextDataModule")
        if (rows.x.shape[1:], rows.y.shape[1:]) != (self.input_scale.shape[1:], self.target_scale.shape[1:]):
            raise ValueError(
                f"sizes={self.hparams['sizes']} does not suit x {tuple(rows.x.shape)} and y {tuple(rows.y.shape)}"
            )
        self._num_rows = rows.size
        if self.input_scale.isnan().any():
            inputs, targets = Scale.of(rows.x), Scale.of(rows.y)
            self.input_scale.copy_(torch.stack([inputs.center, inputs.unit]))
            self.target_scale.copy_(
                torch.tensor([[0], [1]]) if self.classifies else torch.stack([targets.center, targets.unit])
            )
        self._pbp().likelihood.check(rows.y, None)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """A batch is (x, y) of each context's training rows, then of its test rows, all (contexts, rows, ...)."""
        scales = (self.input_scale, self.target_scale) * 2
        x, y, test_x, test_y = (
            ((part - center) / std).to(self.log_noise) for part, (center, std) in zip(batch, scales, strict=True)
        )
        layers = adapted = [Layer(theta, self.dropconnect * theta.square()) for theta in self.theta]
        if self.objective == "context" and self.updater == "pbp":
            noise = None if self.classifies else self.log_noise.exp()
            for row, target in zip(x.split(1, dim=1), y.split(1, dim=1), strict=True):
                adapted = absorb(adapted, row, target, noise, self.online_layers)
        elif self.objective == "context":
            phis = zip(*(self.phi(self.condition(*rows)) for rows in zip(batch[0], batch[1], strict=True)), strict=True)
            stacked = ([torch.stack(part).to(x) for part in zip(*phi, strict=True)] for phi in phis)
            adapted = [
                Layer(means * (1 + mu), variances * nu)
                for (means, variances), (mu, nu) in zip(layers, stacked, strict=True)
            ]
        misfit = torch.cat([self._sampled_nll(layers, x, y), self._sampled_nll(adapted, test_x, test_y)], dim=1).mean()
        decay = sum(theta.square().sum() for theta in self.theta) * (1 + self.dropconnect) / (2 * self.prior_variance)
        loss = misfit + decay / self._num_rows
        self.log("train/loss", loss, batch_size=len(x))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        for x, y, test_x, test_y in zip(*batch, strict=True):
            for scores, posterior in zip(self._scores, (self, self.condition(x, y)), strict=True):
                scores.update(posterior.predict(test_x), test_x, test_y)

    def on_validation_epoch_end(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        (before, after), self._scores = self._scores, (Scores(), Scores())
        self.log_dict(before.compute(f"{stage}_batch") | after.compute(f"{stage}_online"))

    on_test_epoch_end = on_validation_epoch_end

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def _sampled_nll(self, layers: list[Layer], values: Tensor, y: Tensor) -> Tensor:
        """For each row under weights of its own, by drawing the pre-activations that they would give."""
        for index, (means, variances) in enumerate(layers):
            values = pad(values.relu() if index else values, (0, 1), value=1.0)
            mean, variance = values @ means.mT, values.square() @ variances.mT
            values = mean + (variance + 1e-12).sqrt() * torch.randn_like(mean)
        if self.classifies:
            return cross_entropy(values.mT, y[..., 0].long(), reduction="none")
        return 0.5 * (self.log_noise + ((mean - y).square() + variance) / self.log_noise.exp()).sum(2)

    def _frozen_layers(self) -> list[Layer]:
        thetas = (theta.detach().double().clone() for theta in self.theta)
        return [Layer(theta, self.dropconnect * theta.square().clamp(min=1e-12)) for theta in thetas]

    def _pbp(self) -> PBPPosterior:
        if self.input_scale.isnan().any():
            raise ValueError("the network has not been fitted yet")
        (center, std), (offset, scale) = self.input_scale, self.target_scale
        units = Units.of(offset, scale, torch.ones_like(scale))._replace(noise=self.log_noise.detach().double().exp())
        inputs = Scale(center, std)
        return PBPPosterior(self._frozen_layers(), self.online_layers, inputs, units, self.classifies)

    def _filter(self) -> ProgressiveNet:
        """The same network in raw units, with the scaling as frozen layers. Layers outside φ stay at θ."""
        start = self._pbp()
        (center, std), units = start.inputs, start.units
        modules: list[nn.Module] = [_linear(torch.column_stack([(1 / std).diag(), -center / std]), False)]
        for index, layer in enumerate(start.layers):
            modules += [nn.ReLU()] * bool(index) + [_linear(layer.means, index in self.online_layers)]
        if not self.classifies:
            modules.append(_linear(torch.column_stack([units.scale.diag(), units.offset]), False))
        model = ProgressiveNet(
            network=nn.Sequential(*modules),
            likelihood=start.likelihood,
            noise_variance=None if self.classifies else (units.noise * units.scale.square()).tolist(),
            memory=0,  # φ stands for one online update by each row.
            prior="dropconnect",
            prior_variance=self.dropconnect,
        ).to(self.device)
        sides = center.new_tensor([[-1.0], [1.0]])
        model.prepare(center + sides * std, sides.relu() if self.classifies else units.offset + sides * units.scale)
        return model

    def _filtered_layers(self, posterior: ProgressiveNet) -> list[Layer]:
        """The filter's marginals. It holds each layer's matrix, and then its biases."""
        layers, belief = self._frozen_layers(), posterior.belief
        flat = torch.stack([belief.mean, belief.variance])
        for index in self.online_layers:
            units, fan_in = layers[index].means.shape
            matrix, bias, flat = flat.tensor_split([units * (fan_in - 1), units * fan_in], dim=1)
            layers[index] = Layer(*torch.cat([matrix.unflatten(1, (units, -1)), bias[..., None]], dim=2))
        return layers


@torch.inference_mode(False)
def _linear(weights: Tensor, learnt: bool) -> nn.Linear:
    layer = nn.Linear(weights.shape[1] - 1, len(weights), device="meta")
    layer.weight = nn.Parameter(weights[:, :-1].clone(memory_format=torch.contiguous_format), learnt)
    layer.bias = nn.Parameter(weights[:, -1].clone(memory_format=torch.contiguous_format), learnt)
    return layer
