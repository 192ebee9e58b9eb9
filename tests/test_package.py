"""What installing and using the library does, and leaves alone."""

import random
import subprocess
import sys
import tomllib

import numpy as np
import threadpoolctl
import torch
from helpers import ROOT, fit, small, wave
from stored_models import Laplace

from pgf_lightning import PGFRegressor


def test_the_wheel_lists_every_package():
    """One that is not listed is left out without a word."""
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("pgf_lightning/**/__init__.py")}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    assert set(listed) == found | {"pgf_lightning.configs", "pgf_lightning.datamodules"}


def test_threads_and_random_states_are_left_alone(monkeypatch, tmp_path):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    (x, y), before = wave(30), states()
    monkeypatch.setenv("PGF_CACHE_DIR", str(tmp_path))  # So that a sample set is built.
    for owner, name in (
        (torch, "set_num_threads"),
        (torch, "manual_seed"),
        (threadpoolctl.OpenBLASController, "set_num_threads"),
    ):
        monkeypatch.setattr(owner, name, None)
    fit(small(subspace="activations", num_samples=202), x, y, 2).query(x, 2)
    fit(small(likelihood=Laplace()), x, y).predict(x).interval()
    PGFRegressor(hidden=[250], max_epochs=1).fit(x, y).predict(x)
    assert states() == before


def test_a_script_can_make_a_model_at_its_top_level_and_through_its_own_cli():
    script = """
from lightning.pytorch.cli import LightningCLI
from pgf_lightning import ProgressiveNet
assert ProgressiveNet(rank=3).hparams == LightningCLI(ProgressiveNet, run=False, args=["--model.rank=3"]).model.hparams
"""
    subprocess.run([sys.executable, "-c", script], check=True)
