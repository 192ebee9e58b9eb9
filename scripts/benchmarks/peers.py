"""What we are measured against, on networks of the same size and in the same precision."""

from typing import Any

from .tools import device, synthetic, timed, uci

STEPS_PER_ROW = 1.7  # What the authors' code takes on concrete.


def matrix_product(dtype: str) -> float:
    """For 10⁹ operations."""
    import torch

    matrix = torch.randn(1000, 1000, dtype=getattr(torch, dtype), device=device())
    return timed(lambda: matrix @ matrix, 21) / 2


def algorithm1() -> float:
    plain, x = _plain(1)
    plain.step(x[0], 0.5, 1.0)
    return STEPS_PER_ROW * timed(lambda: plain.step(x[0], 0.5, 1.0), 15)


def sampled_prediction(tuned: bool) -> float:
    """32 rows at a time, with the samples drawn beforehand. Tuned, it has our layout and its best number of rows."""
    plain, x = _plain(32)
    if not tuned:
        return timed(lambda: plain.network.evaluate(plain.samples, x).std(0), 15) / len(x)
    evaluate = plain.network.evaluator(plain.samples)
    return min(timed(lambda: evaluate(rows).std(0), 15) / len(rows) for rows in (x[:1], x[:4], x[:16], x))  # noqa: B023


def jitted_ekf(units: int, rows: int) -> float:
    """With a fixed noise, no outlier test and no logging, as one compiled loop."""
    jax, network, start, (x, y) = _jax_problem(units, rows)

    def step(state: Any, row: Any) -> tuple[Any, None]:
        mean, covariance = state
        output, jacobian = jax.value_and_grad(network)(mean, row[0])
        cross = covariance @ jacobian
        gain = cross / (cross @ jacobian + 0.1)
        return (mean + gain * (row[1] - output), covariance - gain[:, None] * cross), None

    return _compiled(jax, lambda *state: jax.lax.scan(step, state, (x, y))[0], *start) / rows


def dynamax_ekf() -> float:
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    jax, network, start, (x, y) = _jax_problem(50, 200)

    def run(mean: Any, covariance: Any) -> Any:
        noise = 0.1 * jax.numpy.eye(1)
        model = ParamsNLGSSM(mean, covariance, lambda w, _: w, 0 * covariance, lambda w, u: network(w, u)[None], noise)
        return extended_kalman_filter(model, y[:, None], x, output_fields=["filtered_means"]).filtered_means

    return _compiled(jax, run, *start) / len(x)


def nuts(name: str) -> float:
    import numpyro  # noqa: F401 (not to be timed)
    from baselines import NUTS

    data = uci(name)
    return timed(lambda: NUTS().fit(data))


def _plain(rows: int) -> tuple[Any, Any]:
    import torch
    from baselines import Algorithm1

    plain = Algorithm1(samples=torch.randn(25_000, 501, device=device()))
    plain.start(8)
    return plain, torch.randn(rows, 8, device=device())


def _jax_problem(units: int, rows: int) -> tuple[Any, ...]:
    import jax

    jax.config.update("jax_enable_x64", True)

    def network(weights: Any, x: Any) -> Any:
        first, last = weights[: 9 * units].reshape(units, 9), weights[9 * units :]
        return jax.nn.gelu(first[:, :8] @ x + first[:, 8]) @ last[:-1] + last[-1]

    size = 10 * units + 1
    start = 0.3 * jax.random.normal(jax.random.key(0), (size,)), 0.1 * jax.numpy.eye(size)
    return jax, network, start, map(jax.numpy.asarray, synthetic(rows))


def _compiled(jax: Any, function: Any, *arguments: Any) -> float:
    run = jax.jit(function)
    jax.block_until_ready(run(*arguments))
    return timed(lambda: jax.block_until_ready(run(*arguments)), 5)
