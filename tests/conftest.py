import logging
import os

import pytest
import torch

# Workers run side by side, and idle threads of one would spin against the other's.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
torch.set_num_threads(1)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@pytest.fixture
def early_blocks(monkeypatch):
    """Blocks from the first rows on, so that a short stream has them."""
    monkeypatch.setattr("pgf_lightning.filter.config._SINGLE_ROWS", 0)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PGF_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "pgf-test-cache"))
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
