import subprocess
import sys

import pandas as pd
import pytest
import torch
import two_processes
from helpers import fit, small, trainer, wave

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule


@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_two_processes_give_the_result_of_one():
    subprocess.run([sys.executable, two_processes.__file__, "rank"], check=True, timeout=200)
    ranks = [torch.load(f"rank-{rank}.pt") for rank in range(2)]
    for name in two_processes.CASES:
        expected, tolerance = two_processes.result(name), 1e-3 if "sample" in name else 1e-8
        assert expected["outliers"].tolist() == [33]
        for results in ranks:
            torch.testing.assert_close(
                results[name], expected, atol=tolerance, rtol=max(tolerance, 1e-6), msg=f"{name}: {{}}".format
            )
    assert all("different rows" in results["refusal"] and results["crash"] for results in ranks)


def test_the_command_on_two_processes():
    x, y = wave(60)
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y}).to_csv("table.csv", index=False)
    command = "fit --config table --data.path table.csv --model.hidden [4] --model.members 2 --trainer.devices 2"
    done = subprocess.run(
        [sys.executable, "-m", "pgf_lightning.cli", *command.split()], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stdout.count("Checkpoint:")) == (0, 1), done.stderr
    model = ProgressiveNet.load_from_checkpoint("lightning_logs/version_0/checkpoints/last.ckpt")
    assert (model.rows_seen, len(model.belief.mean)) == (60, 2)


def test_spawned_processes_hand_the_belief_back():
    model = small(members=2)
    trainer(devices=2, strategy="ddp_spawn").fit(model, datamodule=ArrayDataModule(*wave(30)))
    torch.testing.assert_close(model.belief.mean, fit(small(members=2), *wave(30)).belief.mean)
