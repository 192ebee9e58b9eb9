"""Predictive distributions, in the data's own units."""

from pgf_lightning.distributions.base import Prediction
from pgf_lightning.distributions.continuous import GaussianPrediction
from pgf_lightning.distributions.discrete import BernoulliPrediction, CategoricalPrediction, ClassPrediction

__all__ = ["BernoulliPrediction", "CategoricalPrediction", "ClassPrediction", "GaussianPrediction", "Prediction"]
