"""Bayesian neural networks that learn from a stream, with a Progressive Gaussian Filter."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgf_lightning.estimators import PGFClassifier as PGFClassifier
    from pgf_lightning.estimators import PGFRegressor as PGFRegressor
    from pgf_lightning.likelihoods import Likelihood as Likelihood
    from pgf_lightning.model.driver import OutlierWarning as OutlierWarning
    from pgf_lightning.model.driver import StepLimitWarning as StepLimitWarning
    from pgf_lightning.training.progressive_net import ProgressiveNet as ProgressiveNet
    from pgf_lightning.training.two_part_net import TwoPartNet as TwoPartNet

# Loaded on first use: torch and Lightning take seconds to import, and `pgf --help` needs neither.
_HOMES = {
    "Likelihood": "likelihoods",
    "OutlierWarning": "model.driver",
    "PGFClassifier": "estimators",
    "PGFRegressor": "estimators",
    "ProgressiveNet": "training.progressive_net",
    "StepLimitWarning": "model.driver",
    "TwoPartNet": "training.two_part_net",
}
__all__ = list(_HOMES)

# In a checkout, the configs and datamodules subpackages lie beside this folder.
_ROOT = Path(__file__).parent.parent
if (_ROOT / "pyproject.toml").is_file() and (_ROOT / "datamodules").is_dir():
    __path__.append(str(_ROOT))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
