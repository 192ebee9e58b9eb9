import numpy as np
import pytest
import torch
from helpers import assert_same_state, coverage, fit, rmse, small, wave
from torch import nn

from pgf_lightning import ProgressiveNet
from pgf_lightning.model.architecture import resolve
from pgf_lightning.model.scaling import Scale
from pgf_lightning.model.settings import Settings

THIN = ["layer", "diagonal", "low_rank"]


@pytest.mark.parametrize("covariance", THIN)
@pytest.mark.parametrize(
    "options", [{}, {"likelihood": "student_t"}, {"forgetting": 0.005}, {"process_noise": 1e-5}, {"members": 2}]
)
def test_each_form_learns(covariance, options):
    model = fit(small(hidden=[12], covariance=covariance, **options), *wave(200), epochs=2)
    assert rmse(model, *wave(300, seed=1)) < 0.2
    assert coverage(model, *wave(300, seed=1)) > 0.8
    assert torch.linalg.eigvalsh(model.belief.covariance).min() > 0


@pytest.mark.parametrize("covariance", THIN[:2])
@pytest.mark.parametrize("subspace", ["activations", "weights"])
def test_sampled_subspaces_take_thin_forms(covariance, subspace):
    assert rmse(fit(small(covariance=covariance, subspace=subspace), *wave(300)), *wave(300, seed=1)) < 0.27


def test_enough_rank_is_the_full_covariance():
    full, thin = (fit(small(covariance=form, memory=0), *wave(100)) for form in ("full", "low_rank"))
    torch.testing.assert_close(thin.belief.mean, full.belief.mean)
    torch.testing.assert_close(thin.belief.covariance, full.belief.covariance)


@pytest.mark.parametrize("covariance", THIN)
def test_each_form_resumes_in_the_middle_of_a_second_fit(covariance):
    model = fit(fit(small(covariance=covariance, rank=6), *wave(31)), *wave(20, seed=1))
    model.save("model.ckpt")
    loaded = ProgressiveNet.load_from_checkpoint("model.ckpt")
    assert_same_state(*(fit(one, *wave(20, seed=1), epochs=2) for one in (model, loaded)))


def test_low_rank_survives_a_repeated_row():
    (x, y), model = wave(200), small(hidden=[30], covariance="low_rank", rank=8)
    model.update(x, y)
    model.update(np.tile(x[0], (5000, 1)), np.full(5000, y[0]))
    assert model.belief.variance.min() > 0
    assert rmse(model, x, y) < 0.3


def test_layers_of_a_module_are_its_submodules():
    network = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    model = fit(ProgressiveNet(network=network, covariance="layer"), *wave(20))
    covariance = model.learner.current.filter.belief.flush().covariance[0]
    assert torch.equal(covariance != 0, torch.block_diag(torch.ones(9, 9), torch.ones(4, 4)).bool())


@pytest.mark.parametrize(
    ("inputs", "hidden", "classes", "form"),
    [(64, None, 3, "full"), (64, None, 10, "layer"), (384, [], 20, "diagonal"), (384, [40], 10, "low_rank")],
)
def test_auto_goes_by_cost(inputs, hidden, classes, form):
    assert resolve(Settings(hidden=hidden), Scale.of(torch.eye(inputs).double()), classes, True).covariance == form


def test_auto_goes_thin_where_full_is_not_affordable():
    model = fit(ProgressiveNet(hidden=[150, 150]), *wave(60))
    assert sum(tensor.numel() for tensor in model.state_dict().values()) < 60 * len(model.belief.mean)
    assert rmse(model, *wave(100, seed=1)) < 0.3
    assert model.sample_functions(3)(np.zeros((4, 2))).shape == (3, 4)
    with pytest.raises(ValueError, match="Use variance"):
        _ = model.belief.covariance
