"""log p(y | outputs), and the predictive distribution that goes with each."""

from typing import Literal

from pgf_lightning.likelihoods.base import Likelihood, LocationLikelihood, Summary, Units
from pgf_lightning.likelihoods.continuous import Gaussian, Heteroscedastic, StudentT
from pgf_lightning.likelihoods.discrete import Bernoulli, Categorical, Poisson

LikelihoodName = Literal["gaussian", "bernoulli", "categorical", "student_t", "poisson", "heteroscedastic"]
LIKELIHOODS: dict[LikelihoodName, type[Likelihood]] = {
    "gaussian": Gaussian,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
    "student_t": StudentT,
    "poisson": Poisson,
    "heteroscedastic": Heteroscedastic,
}

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Heteroscedastic", "Likelihood", "Poisson", "StudentT"]
