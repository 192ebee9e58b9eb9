"""Other methods, for comparison only. Each has `fit(datamodule)` and our `predict(x)`."""

from pgf_lightning.baselines.algorithm1 import Algorithm1
from pgf_lightning.baselines.base import Baseline, tuned
from pgf_lightning.baselines.ekf import EKF
from pgf_lightning.baselines.kbnn import KBNN
from pgf_lightning.baselines.nuts import NUTS

__all__ = ["EKF", "KBNN", "NUTS", "Algorithm1", "Baseline", "tuned"]
