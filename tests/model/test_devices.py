"""Without a GPU, a stand-in device shows where a tensor would be on the wrong one, and what waits for one."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import SUBSPACES, assert_same_state, fit, small, trainer, wave
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from pgf_lightning import Likelihood, ProgressiveNet, TwoPartNet
from pgf_lightning.datamodules import ArrayDataModule
from pgf_lightning.filter.state import forecasts
from pgf_lightning.metrics import Scores
from pgf_lightning.model.driver import FitDriver
from pgf_lightning.model.posterior import Posterior

FAR, CPU = torch.device("meta"), torch.device("cpu")
CASES = [
    *({"subspace": subspace, "members": 2, "hidden": [2]} for subspace in SUBSPACES),
    *({"likelihood": name} for name in ("student_t", "heteroscedastic", "poisson", "bernoulli", "categorical")),
    *({"covariance": form, "rank": 4, "forgetting": 0.05} for form in ("layer", "diagonal", "low_rank")),
    *({"process_noise": "auto", "likelihood": name} for name in ("gaussian", "bernoulli")),
    *({"additive": True, "likelihood": name} for name in (None, "bernoulli", "categorical")),
]


class StandIn(TorchFunctionMode):
    """Tensors sent to FAR stay on the CPU, but are marked, and follow the rules of a GPU."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        far = any(is_far(tensor) for tensor in tensors)
        if function == Tensor.device.__get__:
            return FAR if far else CPU
        named = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if name in ("to", "cpu"):
            far = name == "to" and (named[0] == FAR if named else is_far(tensors[-1]))
            self.waits += is_far(args[0]) and not far
        elif far:
            near = [t for t in tensors if not is_far(t) and t.ndim]
            indexing = name in ("__getitem__", "__setitem__") and is_far(args[0])
            assert not [t for t in near if not indexing or t.is_floating_point()], f"{name} mixes devices"
            assert name not in ("median", "nanmedian"), "a GPU refuses it under deterministic=True"
            assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU"
            self.waits += name in ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")
        args, kwargs = tree_map(lambda leaf: CPU if isinstance(leaf, torch.device) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and far != is_far(args[0]):
            result = result.clone()
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                leaf.far = far or FAR in named
        return result


def is_far(tensor):
    return vars(tensor).get("far", False)


def rows(options, size=20):
    x, y = wave(size + 200 * options.get("additive", 0), noise=0.5)
    x[:, 1] = np.exp(x[:, 1]) if options.get("additive") else x[:, 1]
    labels = {
        None: np.exp(y),
        "bernoulli": y > 0,
        "categorical": np.digitize(y, [-0.5, 0.5]),
        "poisson": np.round(np.exp(y)),
    }
    return x, labels.get(options.get("likelihood", "gaussian"), y)


@pytest.mark.parametrize("options", CASES, ids=str)
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
@pytest.mark.usefixtures("early_blocks")
def test_no_tensor_is_made_on_the_wrong_device(options):
    model = small(**options).to(FAR)
    with StandIn():
        x, y = checked = model.learner.checked(*rows(options))
        driver = FitDriver(model.learner, None)
        infos = driver.absorb(checked)
        driver.end_pass()
        driver.absorb(checked, concludes=True)
        model.update(x[:10], y[:10] + 50 * (options.get("likelihood", "gaussian") == "gaussian"))
        last = [info for info in infos if info.forecast][-1]
        forecasts(model.learner.likelihood, [last]).log_prob(last.y)
        prediction = model.predict(x.cpu())
        Scores().update(prediction, x, y)
        results = prediction.sample(), model.predict_joint(x).mean, model.sample_functions(3)(x), model.belief.mean
        assert all(map(is_far, results))
        assert len(model.query(x.cpu(), 3)) == 3


def test_a_model_and_its_predictions_leave_a_device_whole():
    model, (x, y) = small(members=2).to(FAR), rows({})
    with StandIn():
        model.update(x, y)
        prediction = model.predict(x).to(CPU)
        assert not any(map(is_far, (prediction.mean, *prediction.interval(0.9), prediction.parts.mean)))
        model.to(CPU)
        kept = tree_leaves([model._learner.state, vars(model._learner.assembly), model._posterior])
        assert not [leaf for leaf in kept if isinstance(leaf, Posterior) or (isinstance(leaf, Tensor) and is_far(leaf))]


def test_a_gpu_predicts_in_larger_chunks():
    def first_chunk(device):
        model, sizes = small(subspace="activations", memory=0).to(device), []
        with StandIn():
            model.update(*rows({}))
            model.posterior.in_chunks(lambda x: sizes.append(len(x)) or [x[None]], torch.zeros(20_000, 2).double())
        return sizes[0]

    assert first_chunk(FAR) > 30 * first_chunk(CPU)


def test_apples_gpus_leave_rows_and_state_on_the_cpu():
    mps, model, batch = torch.device("mps"), small(), [torch.zeros(2, 2).double()]
    model._device = mps
    assert model._apply_batch_transfer_handler(batch, mps)[0].device == model.learner.device == CPU
    two_parts = TwoPartNet([2, 1])
    two_parts.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=mps))
    with pytest.raises(ValueError, match="mps"):
        two_parts.setup("fit")


def test_an_interval_leaves_the_generators_alone():
    class Wide(Likelihood):
        def distribution(self, outputs):
            return torch.distributions.Laplace(outputs, 1.0)

    model, (x, y) = small(likelihood=Wide()), rows({})
    model.update(x, y)
    with patch("torch.cuda.manual_seed_all") as reseed:
        before = torch.get_rng_state()
        model.predict(x).interval(0.9)
    assert torch.equal(torch.get_rng_state(), before)
    reseed.assert_not_called()


def test_the_stand_in_catches_a_stray_tensor():
    with StandIn(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to(FAR) + torch.ones(2)


def waits_of_a_call(device, model, x, y):
    before = device.waits
    model.update(x, y)
    return device.waits - before


@pytest.mark.parametrize("options", [{}, {"members": 3}, {"process_noise": "auto"}, {"noise_variance": 0.25}], ids=str)
def test_a_block_waits_once(options):
    model, (x, y) = small(memory=0, **options).to(FAR), rows(options, 1400)
    with StandIn() as device:
        model.update(x[:1350], y[:1350])
        while model.learner.current.filter.block:
            model.update(x[:1], y[:1])
        size = model.learner.filter.block_rows
        # Besides, a call looks once for unusual rows.
        assert [waits_of_a_call(device, model, x[: blocks * size], y[: blocks * size]) for blocks in (1, 5)] == [
            1 + 1,
            1 + 5,
        ]


@pytest.mark.parametrize("options", [{"subspace": "activations", "members": 3}, {"likelihood": "categorical"}])
@pytest.mark.parametrize("steps", [2, 5])
def test_a_progression_step_waits_once(options, steps):
    model, (x, y) = small(step_size=1 / steps, memory=0, **options).to(FAR), rows(options)
    with StandIn() as device:
        model.prepare(x, y)
        model.update(x[:1], y[:1])
        assert waits_of_a_call(device, model, x[:10], y[:10]) == 1 + 10 * steps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [*CASES, {"hidden": None, "network": nn.Linear(2, 1)}], ids=str)
def test_cuda_agrees_with_the_cpu(options):
    (x, y), model = rows(options, 40), small(**options)
    trainer(accelerator="cuda", devices=1, max_epochs=2).fit(model, datamodule=ArrayDataModule(x, y))
    model.cuda().save("model.ckpt")
    expected = fit(small(**options), x, y, 2).predict(x)
    for one in (model, ProgressiveNet.load_from_checkpoint("model.ckpt", "cpu")):
        assert ((one.predict(x).mean.cpu() - expected.mean) / expected.stddev).abs().max() < 0.05


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"members": 3}, {"process_noise": "auto"}, {"covariance": "layer"}], ids=str)
@pytest.mark.filterwarnings("ignore::pgf_lightning.OutlierWarning")
def test_blocks_on_cuda_are_those_of_the_cpu_and_do_not_depend_on_batches(options):
    (x, y), on_cpu, whole, pieces = wave(1500), small(**options), small(**options).cuda(), small(**options).cuda()
    y[700] = 1000
    for model, size in ((on_cpu, 1500), (whole, 1500), (pieces, 37)):
        for start in range(0, 1500, size):
            model.update(x[start : start + size], y[start : start + size])
    assert_same_state(whole, pieces)
    torch.testing.assert_close(whole.predict(x).mean.cpu(), on_cpu.predict(x).mean, atol=1e-6, rtol=0)
