import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, SUBSPACES, assert_same_state, fit, small, trainer, wave
from pgf_lightning.datamodules import ArrayDataModule

from pgf_lightning import ProgressiveNet
from pgf_lightning.checkpoints.header import FORMAT_VERSION
from pgf_lightning.likelihoods import StudentT


@pytest.mark.parametrize("subspace", SUBSPACES)
@pytest.mark.parametrize("first", [50, 140])
def test_save_and_load_in_the_middle_of_a_stream(subspace, first):
    x, y = wave(first + 50)
    straight, stopped = (small(hidden=[3], subspace=subspace, process_noise=1e-5) for _ in range(2))
    straight.update(x, y)
    stopped.update(x[:first], y[:first])
    stopped.save("model.ckpt")
    loaded = ProgressiveNet.load_from_checkpoint("model.ckpt", weights_only=True)
    loaded.update(x[first:], y[first:])
    assert_same_state(loaded, straight)


def test_numpy_settings_and_likelihood_objects_load_weights_only():
    model = small(hidden=np.array([4]), likelihood=StudentT(np.float64(3)), noise_variance=np.float32(0.5))
    runner = trainer()
    runner.fit(model, datamodule=ArrayDataModule(*wave(20)))
    runner.save_checkpoint("model.ckpt")
    loaded = ProgressiveNet.load_from_checkpoint("model.ckpt", weights_only=True)
    assert loaded.learner.likelihood == StudentT(3)
    assert_same_state(loaded, model)


def test_settings_that_the_belief_depends_on_cannot_change():
    fit(small(), *wave(20)).save("model.ckpt")
    with pytest.raises(ValueError, match="activation=None, which cannot change to 'tanh'"):
        ProgressiveNet.load_from_checkpoint("model.ckpt", activation="tanh")
    assert ProgressiveNet.load_from_checkpoint("model.ckpt", process_noise=0.1).learner.filter.process_noise == 0.1


def test_a_newer_format_is_refused():
    fit(small(), *wave(20)).save("model.ckpt")
    checkpoint = torch.load("model.ckpt")
    checkpoint["pgf_lightning"]["format"] += 1
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(ValueError, match="Upgrade"):
        ProgressiveNet.load_from_checkpoint("model.ckpt")


def test_loading_calls_nothing_that_the_file_names():
    fit(small(), *wave(20)).save("model.ckpt")
    checkpoint = torch.load("model.ckpt")
    checkpoint["hyper_parameters"]["likelihood"] = {"class_path": "os.mkdir", "init_args": {"path": "made"}}
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(ValueError, match="cannot be rebuilt"):
        ProgressiveNet.load_from_checkpoint("model.ckpt")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model = fit(small(), *wave(20))
    model.save("model.ckpt")
    before = (tmp_path / "model.ckpt").read_bytes()

    def full_disk(checkpoint, file):
        file.write(b"half")
        raise OSError("no space")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="no space"):
        model.save("model.ckpt")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model.ckpt", before)]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_still_opens(version):
    """Each file holds what its model predicted when it was written. Never write one again."""
    path = ROOT / "tests" / "data" / f"format-{version}.ckpt"
    model, expected = ProgressiveNet.load_from_checkpoint(path), torch.load(path)["expected"]
    table = pd.DataFrame(expected["table"])
    prediction = model.predict(table)
    torch.testing.assert_close((prediction.mean, prediction.stddev), (expected["mean"], expected["stddev"]))
    model.update(table)
    assert model.rows_seen == expected["rows_seen"] + len(table)
