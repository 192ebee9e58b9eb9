"""log p(y | outputs), and the predictive distribution that goes with each."""

from pgf_lightning.likelihoods.base import Likelihood, LocationLikelihood, Summary, Units
from pgf_lightning.likelihoods.continuous import Gaussian, Heteroscedastic, StudentT
from pgf_lightning.likelihoods.discrete import Bernoulli, Categorical, Poisson

LIKELIHOODS: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
    "student_t": StudentT,
    "poisson": Poisson,
    "heteroscedastic": Heteroscedastic,
}

__all__ = [
    "LIKELIHOODS",
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "LocationLikelihood",
    "Poisson",
    "StudentT",
    "Summary",
    "Units",
]
