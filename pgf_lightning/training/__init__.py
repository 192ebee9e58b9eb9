"""Making Lightning's loop, which is built for gradients, drive a filter."""

from pgf_lightning.training.checks import check_trainer, default_to_one_pass, give_each_process_all_rows
from pgf_lightning.training.resuming import align_loop_state
from pgf_lightning.training.run import Run, checked_batch
from pgf_lightning.training.striding import watches_each_row

__all__ = [
    "Run",
    "align_loop_state",
    "check_trainer",
    "checked_batch",
    "default_to_one_pass",
    "give_each_process_all_rows",
    "watches_each_row",
]
