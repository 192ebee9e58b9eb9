import itertools
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from helpers import SUBSPACES, assert_same_state, fit, small, trainer, wave
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pgf_lightning import ProgressiveNet
from pgf_lightning.datamodules import ArrayDataModule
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
    with pytest.raises(ValueError, match="activation='gelu', which cannot change to 'tanh'"):
        ProgressiveNet.load_from_checkpoint("model.ckpt", activation="tanh")
    assert ProgressiveNet.load_from_checkpoint("model.ckpt", process_noise=0.1).learner.filter.process_noise == 0.1


def test_the_stored_names_and_the_resolved_settings():
    """Once this format is released, a change here needs a new one, and a migration."""
    model = ProgressiveNet(sampler="random")
    trainer().fit(model, DataLoader(TensorDataset(*map(torch.tensor, wave(5)))))
    model.save("model.ckpt")
    checkpoint = torch.load("model.ckpt")
    groups = {
        "": "format architecture num_outputs updates replayed scale_rows log_noise",
        "belief.": "mean dense.0",
        "prior.": "mean variance",
        "inputs.": "center std",
        "targets.": "center std",
        "gate.inputs.": "center reach limit",
        "gate.targets.": "center reach limit",
        "memory.": "x y numbers errors first has_base review_at rescale_at reviewed_at revised_at routine_at disputes",
        "counters.": "rows capped gated outliers",
        "fit.": "first_row size absorbed rows_id order_id skips_replay",
    }
    assert set(checkpoint["state_dict"]) == {key + name for key, names in groups.items() for name in names.split()}
    resolved = {"hidden": [50], "activation": "relu", "subspace": "activations", "covariance": "full", "skip": False}
    resolved |= {"standardize": True, "num_samples": 2048, "prior_gains": [1.0, 3.0, 2.8], "likelihood": "gaussian"}
    assert checkpoint["pgf_lightning"]["settings"] == checkpoint["hyper_parameters"] | resolved


def test_the_stored_names_of_an_additive_model():
    x, y = wave(200)
    stored = fit(small(additive=True), x, np.c_[y, x[:, 0]], epochs=2).state_dict()
    groups = {
        "": "noise_correlation member_weights",
        "layout.": "seen effects groups kinds variances",
        "layout.evening.": "features knots scores center",
        "layout.ramps.": "features low width center",
        "response.": "center std",
        "response.warp.": "power shift low high floor",
        "response.profile.": "inputs level coefficients",
        "response.shape.": "quantiles gain",
    }
    added = stored.keys() - fit(small(), x, y, epochs=2).state_dict().keys()
    assert added == {key + name for key, names in groups.items() for name in names.split()}


@pytest.mark.usefixtures("early_blocks")
def test_the_stored_names_of_open_blocks_replay_and_drift():
    def names(model):
        return {
            name for name in model.state_dict() if name.startswith(("belief.", "block.", "drift.", "fit.w", "anchor."))
        }

    drifting, stopped = fit(small(process_noise="auto", memory=0), *wave(51)), small()
    trainer(max_epochs=2, max_steps=55).fit(stopped, datamodule=ArrayDataModule(*wave(50)))
    assert names(drifting) == {
        *(f"belief.{name}" for name in ("mean", "dense.0", "pending_gains", "pending_scale", "pending_variance")),
        *(f"drift.{name}" for name in ("log_process_noise", "information", "trace", "rows")),
        *("block.x", "block.y"),
    }
    assert {"fit.waiting.x", "fit.waiting.y"} < names(stopped)
    assert names(fit(small(), *wave(50), epochs=2)) == {
        "belief.mean",
        "belief.precision",
        "anchor.point",
        "anchor.precision",
        "anchor.log_noise",
    }


@pytest.mark.parametrize("steps", [49, 55])
@pytest.mark.usefixtures("early_blocks")
def test_a_weights_only_checkpoint_holds_no_rows(steps):
    (x, y), model, runner = wave(50), small(), trainer(max_epochs=2, max_steps=steps)
    runner.fit(model, datamodule=ArrayDataModule(x, y))
    for save, weights_only in itertools.product((runner.save_checkpoint, model.save), (False, True)):
        save("model.ckpt", weights_only=weights_only)
        stored = torch.cat([tensor.flatten().double() for tensor in torch.load("model.ckpt")["state_dict"].values()])
        # The gate's centre is a column's median, and so one of its values.
        assert torch.isin(torch.tensor(np.c_[x, y]), stored).sum() == (3 if weights_only else 3 * min(steps, 50))
    torch.testing.assert_close(ProgressiveNet.load_from_checkpoint("model.ckpt").belief.mean, model.belief.mean)


def test_settings_left_open_follow_the_checkpoint():
    runner = trainer(max_steps=10)
    runner.fit(small(activation="tanh"), datamodule=ArrayDataModule(*wave(20)))
    runner.save_checkpoint("model.ckpt")
    model = ProgressiveNet()
    trainer().fit(model, datamodule=ArrayDataModule(*wave(20)), ckpt_path="model.ckpt")
    assert_same_state(model, fit(small(activation="tanh"), *wave(20)))


@pytest.mark.filterwarnings("ignore:The state dict in")
def test_a_model_without_rows_can_be_stored():
    small().save("model.ckpt")
    assert_same_state(fit(ProgressiveNet.load_from_checkpoint("model.ckpt"), *wave(20)), fit(small(), *wave(20)))


def test_a_state_dict_describes_itself():
    (x, y), model = wave(20), ProgressiveNet()
    source = fit(small(activation="tanh"), x, y)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model.predict(x).mean, source.predict(x).mean)
    with pytest.raises(ValueError, match="activation='tanh', which cannot change to 'elu'"):
        small(activation="elu").load_state_dict(source.state_dict())


def test_a_function_must_be_passed_again():
    def halves(log_likelihood, remaining):
        return 0.5

    model = fit(small(subspace="activations", step_size=halves), *wave(20))
    model.save("model.ckpt")
    with pytest.raises(ValueError, match="your own step_size, halves"):
        ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert_same_state(ProgressiveNet.load_from_checkpoint("model.ckpt", step_size=halves), model)
    assert_same_state(fit(small(subspace="activations", step_size=0.5), *wave(20)), model)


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


def test_a_state_dict_is_taken_whole_or_not_at_all():
    model = fit(small(), *wave(20))
    state, whole = model.learner.state, model.state_dict()
    for part in {}, {name: value for name, value in whole.items() if name != "prior.mean"}:
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict(part)
        assert model.load_state_dict(part, strict=False).missing_keys
        assert model.learner.state is state
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"other"'):
        model.load_state_dict(whole | {"other": torch.ones(1)})


def test_damage_is_noticed_wherever_a_checkpoint_is_read():
    runner = trainer()
    runner.fit(small(hidden=[20]), ArrayDataModule(*wave(20)))
    runner.save_checkpoint("model.ckpt")
    content = bytearray(Path("model.ckpt").read_bytes())
    content[len(content) // 2] ^= 1
    Path("model.ckpt").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        ProgressiveNet.load_from_checkpoint("model.ckpt")
    with pytest.raises(ValueError, match="damaged"):
        trainer().fit(small(hidden=[20]), ArrayDataModule(*wave(20)), ckpt_path="model.ckpt")


class Trap(nn.Module):
    """Unpickling it calls its constructor, which leaves a file."""

    def __init__(self, path=None):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        if path:
            Path(path).touch()

    def __reduce__(self):
        return Trap, ("sprung",)

    def forward(self, x):
        return self.layer(x)


def test_only_registered_classes_are_constructed():
    model = fit(ProgressiveNet(network=Trap()), *wave(20))
    model.save("model.ckpt")
    Path("sprung").unlink()
    with pytest.raises(ValueError, match="add_safe_globals"):
        ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert not Path("sprung").exists()
    with torch.serialization.safe_globals([Trap]):
        assert_same_state(ProgressiveNet.load_from_checkpoint("model.ckpt"), model)


def test_a_file_cannot_have_lightning_construct_a_class():
    fit(small(), *wave(20)).save("model.ckpt")
    checkpoint, network = torch.load("model.ckpt"), {"class_path": f"{__name__}.Trap", "init_args": {"path": "sprung"}}
    checkpoint["hyper_parameters"] |= {"_instantiator": "lightning.pytorch.cli.instantiate_module", "network": network}
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(ValueError, match="network"):
        ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert not Path("sprung").exists()


def test_a_url_is_read_as_plain_data_too():
    runner, address = trainer(), "memory://elsewhere/model.ckpt"
    runner.fit(small(), ArrayDataModule(*wave(20)))
    runner.save_checkpoint("model.ckpt")
    with fsspec.open(address, "wb") as file:
        torch.save(torch.load("model.ckpt") | {"extra": Trap()}, file)
    with pytest.raises(pickle.UnpicklingError):
        ProgressiveNet.load_from_checkpoint(address)
    with pytest.raises(ValueError, match="more than plain data"):
        trainer().fit(small(), ArrayDataModule(*wave(20)), ckpt_path=address)
    assert not Path("sprung").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_fails_names_its_cause():
    import resource

    model, limits = fit(small(hidden=[20]), *wave(20)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            model.save("model.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path().iterdir())


def test_what_a_killed_writer_left_is_removed():
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    for writer in dead.pid, os.getpid():
        Path(f".model.ckpt.{socket.gethostname()}.{writer}.0.tmp").touch()
    small().save("model.ckpt")
    assert [path.name.split(".")[-3] for path in Path().glob("*.tmp")] == [str(os.getpid())]
