"""Networks as functions of a flat weight vector."""

from pgf_lightning.networks.additive import AdditiveMLP
from pgf_lightning.networks.base import Network
from pgf_lightning.networks.mlp import MLP, ActivationName
from pgf_lightning.networks.module import ModuleNetwork, check_module

__all__ = ["MLP", "ActivationName", "AdditiveMLP", "ModuleNetwork", "Network", "check_module"]
