"""DataModules that stream their training rows one at a time, and resume wherever the model stopped."""

from .active import ActiveDataModule, SimulatedActiveDataModule
from .arrays import ArrayDataModule
from .contexts import ContextDataModule
from .synthetic import CubicDataModule, MoonsDataModule
from .table import TableDataModule
from .uci import UCIDataModule

__all__ = [
    "ActiveDataModule",
    "ArrayDataModule",
    "ContextDataModule",
    "CubicDataModule",
    "MoonsDataModule",
    "SimulatedActiveDataModule",
    "TableDataModule",
    "UCIDataModule",
]
