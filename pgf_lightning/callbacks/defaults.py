"""The callbacks that every Trainer gets."""

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from pgf_lightning.callbacks.diagnostics import CovarianceDiagnostics, FilterDiagnostics
from pgf_lightning.callbacks.figures import Figures
from pgf_lightning.callbacks.progress import ProgressBar
from pgf_lightning.callbacks.stream_metrics import StreamMetrics


def missing_defaults(trainer: Trainer) -> list[Callback]:
    """Those that the user has not passed with settings of their own. Also swaps in the faster progress bar."""
    present: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    for index, callback in enumerate(present):
        if type(callback) is TQDMProgressBar and callback.refresh_rate == 1:
            present[index] = ProgressBar(process_position=callback.process_position)
        elif type(callback) is RichProgressBar and callback.theme is RichProgressBar().theme:
            present[index] = ProgressBar()  # Lightning's choice where rich is installed. It fails on endless streams.
    wanted: list[type[Callback]] = [] if trainer.barebones else [StreamMetrics]
    if trainer.loggers:
        wanted += [FilterDiagnostics, CovarianceDiagnostics, Figures]
    return [kind() for kind in wanted if not any(isinstance(callback, kind) for callback in present)]
