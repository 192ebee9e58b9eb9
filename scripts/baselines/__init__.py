"""Other methods, for comparison only. Each has `fit(datamodule)` and our `predict(x)`."""

from baselines.algorithm1 import Algorithm1
from baselines.base import Baseline, tuned
from baselines.ekf import EKF
from baselines.kbnn import KBNN
from baselines.nuts import NUTS

__all__ = ["EKF", "KBNN", "NUTS", "Algorithm1", "Baseline", "tuned"]
