import numpy as np
import pytest
import torch
from helpers import trainer
from torch import nn

from pgf_lightning import ProgressiveNet, TwoPartNet
from pgf_lightning.active.pbp import Layer, absorb, propagate
from pgf_lightning.datamodules import ContextDataModule


def layers(*sizes):
    shapes = [(units, inputs + 1) for inputs, units in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
    return [Layer(torch.randn(shape).double(), 0.05 + 0.1 * torch.rand(shape).double()) for shape in shapes]


def offsets(classes=False, **options):
    """A line whose height differs from context to context."""
    random, contexts = np.random.default_rng(0), np.repeat(np.arange(80), 12)
    x = random.uniform(-1, 1, 960)
    y = x + random.normal(size=80)[contexts] + 0.1 * random.normal(size=960)
    return ContextDataModule(100 * x, y > 0 if classes else 10 * y, contexts, train_rows=4, test_rows=8, **options)


def trained(data, epochs=2, **options):
    classes = options.get("likelihood") == "categorical"
    model = TwoPartNet([1, 10, 1 + classes], learning_rate=0.05, **options)
    trainer(max_epochs=epochs, limit_val_batches=0).fit(model, datamodule=data)
    return model


def test_moments_match_sampled_networks():
    net, x = layers(3, 20, 2), torch.randn(1, 3).double()
    first, second = (means + variances.sqrt() * torch.randn(200_000, *means.shape) for means, variances in net)
    hidden = (first[..., :-1] @ x[0] + first[..., -1]).relu()
    outputs = (second[..., :-1] * hidden[:, None]).sum(2) + second[..., -1]
    last = propagate(net, x)[-1]
    torch.testing.assert_close(last.mean[0], outputs.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(last.variance[0], outputs.var(0), atol=0, rtol=0.02)


@pytest.mark.parametrize("noise", [torch.tensor([0.5, 2.0]).double(), None])
def test_pbp_follows_the_gradients_of_the_log_evidence(noise):
    net = [Layer(*(part.requires_grad_() for part in layer)) for layer in layers(3, 5, 4, 2)]
    x, y = torch.randn(1, 3).double(), torch.ones(1, 1 if noise is None else 2).double()
    _, _, mean, variance = propagate(net, x)[-1]
    if noise is None:
        evidence = (mean / (1 + np.pi / 8 * variance).sqrt()).log_softmax(1)[0, 1]
    else:
        evidence = torch.distributions.Normal(mean, (variance + noise).sqrt()).log_prob(y).sum()
    for (means, variances), updated in zip(net, absorb(net, x, y, noise, [0, 1, 2]), strict=True):
        slope, curve = torch.autograd.grad(evidence, (means, variances), retain_graph=True)
        torch.testing.assert_close(
            updated, Layer(means + variances * slope, variances - variances**2 * (slope**2 - 2 * curve))
        )


@pytest.mark.parametrize("updater", ["pbp", "filter"])
@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
def test_phi_starts_at_its_default_and_moves_only_where_it_is_allowed(updater, likelihood):
    data = offsets(likelihood == "categorical", batch_size=32)
    model = trained(data, likelihood=likelihood, updater=updater, online_layers=[-1], objective="context", epochs=1)
    theta = [part.clone() for part in model.theta]
    for mu, nu in model.phi(model.online()):
        torch.testing.assert_close((mu, nu), (torch.zeros_like(mu), torch.ones_like(nu)))
    x, y = data.rows.take(np.arange(6))
    posterior = model.condition(x, y)
    (first_mu, first_nu), (last_mu, last_nu) = model.phi(posterior)
    assert not first_mu.any()
    assert (first_nu == 1).all()
    assert last_mu.abs().max() > 1e-3
    assert last_nu.mean() < 1
    assert posterior.predict(x).log_prob(y).sum() > model.online().predict(x).log_prob(y).sum()
    assert len(set(posterior.query(data.rows.x[:50], 3).tolist())) == 3
    torch.testing.assert_close(list(model.theta), theta)


def test_the_context_objective_predicts_better_after_the_update():
    data = offsets(test_fraction=0.3)
    standard, context = (
        trainer().test(trained(data, 40, objective=name, dropconnect=0.3), data, verbose=False)[0]
        for name in ("standard", "context")
    )
    assert context["test_online/rmse"] < 0.8 * standard["test_online/rmse"]
    assert context["test_online/rmse"] < 0.6 * context["test_batch/rmse"]


def test_checkpoint():
    model, runner = TwoPartNet([1, 4, 1]), trainer()
    runner.fit(model, datamodule=offsets())
    runner.save_checkpoint("net.ckpt")
    loaded = TwoPartNet.load_from_checkpoint("net.ckpt", weights_only=True)
    assert torch.equal(loaded.condition([1], [2]).predict([5]).mean, model.condition([1], [2]).predict([5]).mean)


def test_any_trained_network_goes_on_learning():
    network = nn.Linear(1, 1).double()
    network.weight.data.fill_(2)
    network.bias.data.fill_(0)
    model = ProgressiveNet(network=network, prior="dropconnect", prior_variance=0.25, noise_variance=1.0)
    model.update([1.0], [4.0])
    assert model.belief.mean.tolist() == pytest.approx([3, 0], abs=1e-9)


def test_contexts_are_held_out_whole_and_split_without_overlap():
    rows = np.arange(200)
    data = ContextDataModule(
        rows,
        rows // 10,
        (rows // 10).astype(str),
        train_rows=3,
        test_rows=7,
        val_fraction=0.25,
        test_fraction=0.25,
    )
    seen = []
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        for x, y, test_x, test_y in loader:
            assert (y[:, :1] == test_y).all()
            seen += [*x.flatten().tolist(), *test_x.flatten().tolist()]
    assert sorted(seen) == rows.tolist()
    with pytest.raises(ValueError, match="has 10 rows"):
        ContextDataModule(rows, rows, rows // 10, train_rows=10)
