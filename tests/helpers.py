import os
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule

ROOT = Path(__file__).parent.parent
SUBSPACES = ["activations", "outputs", "weights"]


def real_data(name):
    """Real data is not committed. PGF_DATA_DIR names a folder with uci/, tables/ and streams/."""
    path = Path(os.environ.get("PGF_DATA_DIR", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is absent: set PGF_DATA_DIR")
    return path


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**{"max_epochs": 1, "accelerator": "cpu", "enable_model_summary": False, **quiet, **options})


def small(**options):
    return ProgressiveNet(**{"hidden": [6], "subspace": "outputs", **options})


def fit(model, x, y, epochs=1, **options):
    trainer(max_epochs=epochs).fit(model, datamodule=ArrayDataModule(x, y, **options))
    return model


def wave(size, noise=0.1, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (size, 2))
    return x, np.sin(x[:, 0]) + 0.5 * x[:, 1] + noise * random.normal(size=size)


def rmse(model, x, y):
    return float(np.sqrt(np.mean((model.predict(x).mean.numpy() - y) ** 2)))


def coverage(model, x, y, level=0.9):
    lower, upper = model.predict(x).interval(level)
    return float(np.mean((lower.numpy() <= y) & (y <= upper.numpy())))


def assert_same_state(first, second):
    first, second = (model if isinstance(model, dict) else model.state_dict() for model in (first, second))
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(*(one[name].nan_to_num(1e99) for one in (first, second)))] == []


def assert_same_belief(first, second):
    assert first.rows_seen == second.rows_seen
    assert torch.equal(first.belief.mean, second.belief.mean)
    assert torch.equal(first.belief.covariance, second.belief.covariance)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def random_covariance(size, seed=0):
    root = torch.randn(size, size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return root @ root.T / size + 0.3 * torch.eye(size, dtype=torch.float64)
