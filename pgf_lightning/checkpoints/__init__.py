"""The checkpoint format. Everything in it loads with `weights_only=True`. See docs/checkpoints.md."""

from pgf_lightning.checkpoints.header import HEADER, check_settings, header_of, make_header, read_checkpoint
from pgf_lightning.checkpoints.objects import describe_settings, restore_likelihood, restore_module
from pgf_lightning.checkpoints.tensors import from_tensors, to_tensors

__all__ = [
    "HEADER",
    "check_settings",
    "describe_settings",
    "from_tensors",
    "header_of",
    "make_header",
    "read_checkpoint",
    "restore_likelihood",
    "restore_module",
    "to_tensors",
]
