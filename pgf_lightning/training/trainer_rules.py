"""What a Trainer's options mean for a filter. Those that can have no meaning are refused by name."""

from typing import Any

from lightning import Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from pgf_lightning.checkpoints.reading import read_checkpoint

_FOR_GRADIENTS = (
    callbacks.BaseFinetuning,
    callbacks.BatchSizeFinder,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.LearningRateMonitor,
    callbacks.ModelPruning,
    callbacks.SpikeDetection,
    callbacks.StochasticWeightAveraging,
    callbacks.WeightAveraging,
)


def check_trainer(trainer: Any) -> None:
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise ValueError(f'{type(strategy).__name__} shards gradients, and a filter has none. Use strategy="ddp"')
    if trainer.precision in ("16-true", "bf16-true"):
        raise ValueError(f"precision={trainer.precision!r} would round the rows too coarsely. Leave it unset")
    names = [type(callback).__name__ for callback in trainer.callbacks if isinstance(callback, _FOR_GRADIENTS)]
    names += [
        name for name in ("overfit_batches", "gradient_clip_val", "gradient_clip_algorithm") if getattr(trainer, name)
    ]
    names += ["accumulate_grad_batches"] * (trainer.accumulate_grad_batches != 1)
    if names:
        raise ValueError(f"{names[0]} is for training by gradient descent, which a filter does not use. Leave it out")


def load_safely(trainer: Trainer) -> None:
    """Lightning unpickles whatever a URL sends, and overlooks damage. A user's own plugin stays."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = _CheckedIO()


class _CheckedIO(TorchCheckpointIO):
    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if weights_only is False:  # The user has vouched for the file.
            return super().load_checkpoint(path, weights_only=False)
        return read_checkpoint(path)
