"""The forms in which a belief holds its covariance. All but the full one drop a part of each update."""

from pgf_lightning.filter.covariances.base import Covariance, Prior
from pgf_lightning.filter.covariances.dense import Dense
from pgf_lightning.filter.covariances.diagonal import Diagonal
from pgf_lightning.filter.covariances.information import Information
from pgf_lightning.filter.covariances.low_rank import LowRank

__all__ = ["Covariance", "Dense", "Diagonal", "Information", "LowRank", "Prior"]
