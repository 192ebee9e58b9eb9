"""Checkpoints that release 0.1.0 wrote, beside what it predicted from them before and after further rows."""

import pytest
import stored_models
import torch
from helpers import ROOT, assert_same_state, trainer
from stored_models import FITTED, STOPPED, TABLES, later_rows, predicted, stopped_data, tiny
from torch.testing import assert_close

from pgf_lightning import ProgressiveNet, TwoPartNet
from pgf_lightning.model import architecture

FOLDER = ROOT / "tests" / "data" / "format-1"
EXPECTED = torch.load(FOLDER / "expected.pt")
NAMES = [*FITTED, *TABLES, "warm_up"]
pytestmark = pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")


def load(name, **settings):
    return ProgressiveNet.load_from_checkpoint(FOLDER / f"{name}.ckpt", weights_only=True, **settings)


def assert_predicts(model, name, when):
    """Sampled networks run in float32. Later rows meet other LCD points, and a noise that is updated after them."""
    (mean, std), (expected_mean, expected_std) = predicted(model, name), EXPECTED[name][when]
    if when == "after":
        assert ((mean - expected_mean).abs() < 0.5 * expected_std).all()
        assert_close(std, expected_std, rtol=0.25, atol=0.01)
    else:
        tolerance = 1e-7 if model.learner.current.architecture.subspace == "outputs" else 1e-4
        assert_close((mean, std), (expected_mean, expected_std), rtol=tolerance, atol=tolerance)


def belief_in_format_1(stored, prefix):
    """By the formulas in that release's docs."""
    means, blocks = [], []
    for start in (key.removesuffix("mean") for key in stored if key.startswith(prefix) and key.endswith(".mean")):
        part = {key.removeprefix(start): tensor for key, tensor in stored.items() if key.startswith(start)}
        means.append(part["mean"])
        if "settled" in part:
            added = part["added"] * torch.eye(part["mean"].shape[1]).double()
            blocks.append(part["settled"] + part["gains"].mT @ part["changes"] + added)
        elif "ceiling" in part:
            blocks.append(part["ceiling"].diag_embed() - sum(part[key].mT @ part[key] for key in ("factor", "recent")))
        else:
            blocks.append(part["variance"].diag_embed())
    if not means:
        return None
    return torch.cat(means, 1), torch.stack([torch.block_diag(*member) for member in zip(*blocks, strict=True)])


def test_every_stored_file_is_tested():
    assert {path.stem for path in FOLDER.glob("*.ckpt")} == {*NAMES, *STOPPED, "two_part"} == set(EXPECTED)


@pytest.mark.parametrize("name", NAMES)
def test_it_predicts_as_it_did_and_goes_on_learning(name):
    model = load(name)
    assert_predicts(model, name, "before")
    model.save("current.ckpt")
    saved = ProgressiveNet.load_from_checkpoint("current.ckpt")
    as_released = load(name, memory=0)
    for one in (model, saved, as_released):
        one.update(*later_rows(name))
    assert model.rows_seen == EXPECTED[name]["rows_seen"] + 100
    assert_predicts(as_released, name, "after")
    assert (
        (predicted(model, name) - predicted(as_released, name))[0].abs() < 0.5 * predicted(model, name)[1] + 0.05
    ).all()
    assert_same_state(saved, model)


@pytest.mark.parametrize("name", [*NAMES, *STOPPED])
def test_nothing_is_lost(name):
    """Whatever their names. What steered the warm-up and the outlier tests has no use beside a memory."""

    def numbers(tensors, but):
        return sorted(
            value for key, tensor in tensors.items() if not key.startswith(but) for value in tensor.flatten().tolist()
        )

    stored, state = torch.load(FOLDER / f"{name}.ckpt")["state_dict"], load(name).learner.current
    obsolete = ("inputs.settl", "targets.settl", "surprises", "tally.remote_run", "fit.gated")
    new = ("format", "architecture", "replayed", "features", "gate.", "scale_rows", "fit.skips_replay")
    migrated = {key: value for key, value in load(name).state_dict().items() if key[:7] != "memory." or len(key) == 8}
    assert numbers(stored, (*obsolete, "belief.", "fit.base.")) == numbers(migrated, (*new, "belief.", "fit.base."))
    assert state.memory.rows.size == (50 if name == "warm_up" else 0)
    for prefix, belief in (("belief.", state.filter.belief), ("fit.base.", state.fit and state.fit.base)):
        assert_close(
            belief and (belief.mean, belief.covariance), belief_in_format_1(stored, prefix), atol=1e-14, rtol=0
        )


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_fit_resumes(name):
    assert_predicts(load(name), name, "before")
    model, runner = tiny(), trainer(max_epochs=3)
    runner.fit(model, datamodule=stopped_data(name), ckpt_path=FOLDER / f"{name}.ckpt")
    assert runner.global_step == 180
    assert_predicts(model, name, "after")


@pytest.mark.parametrize("name", ["defaults", "table"])
def test_new_defaults_change_no_stored_model(name, monkeypatch):
    load(name).save("current.ckpt")
    monkeypatch.setattr(architecture, "_COMFORTABLE_WEIGHTS", 20)
    monkeypatch.setattr(architecture, "_AFFORDABLE_WEIGHTS", 5)
    monkeypatch.setattr(architecture, "_GAINS", dict.fromkeys(architecture._GAINS, (9.0, 9.0, 99.0)))
    for model in (load(name), ProgressiveNet.load_from_checkpoint("current.ckpt")):
        assert_predicts(model, name, "before")
        model.update(*later_rows(name))
        assert_predicts(model, name, "after")


def test_a_bare_state_dict_is_migrated_too():
    model = ProgressiveNet(network=stored_models.network(), members=2)
    model.load_state_dict(torch.load(FOLDER / "own_network.ckpt")["state_dict"])
    assert_predicts(model, "own_network", "before")


def test_a_two_part_network():
    model = TwoPartNet.load_from_checkpoint(FOLDER / "two_part.ckpt")
    online = model.condition(*later_rows("two_part"))
    assert_close({"before": predicted(model, "two_part"), "after": predicted(online, "two_part")}, EXPECTED["two_part"])
