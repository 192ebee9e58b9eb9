"""Callbacks that report to TensorBoard and W&B alike. `ProgressiveNet` adds the usual ones by itself."""

from pgf_lightning.callbacks.checkpoint import StreamCheckpoint
from pgf_lightning.callbacks.diagnostics import CovarianceDiagnostics, FilterDiagnostics
from pgf_lightning.callbacks.figures import Figures
from pgf_lightning.callbacks.progress import ProgressBar
from pgf_lightning.callbacks.replay_budget import ReplayBudget
from pgf_lightning.callbacks.stream_metrics import StreamMetrics

__all__ = [
    "CovarianceDiagnostics",
    "Figures",
    "FilterDiagnostics",
    "ProgressBar",
    "ReplayBudget",
    "StreamCheckpoint",
    "StreamMetrics",
]
