"""Networks as functions of a flat weight vector."""

from pgf_lightning.networks.base import Network
from pgf_lightning.networks.mlp import ACTIVATIONS, MLP
from pgf_lightning.networks.module import ModuleNetwork, check_module

__all__ = ["ACTIVATIONS", "MLP", "ModuleNetwork", "Network", "check_module"]
