"""DataModules that stream their training rows one at a time, and resume wherever the model stopped."""

from .arrays import ArrayDataModule
from .synthetic import CubicDataModule, MoonsDataModule
from .table import TableDataModule
from .uci import UCIDataModule

__all__ = ["ArrayDataModule", "CubicDataModule", "MoonsDataModule", "TableDataModule", "UCIDataModule"]
