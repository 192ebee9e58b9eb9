"""MCMC by NumPyro's No-U-Turn sampler. It needs the `compare` extra."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baselines.base import Baseline


@dataclass(kw_only=True)
class NUTS(Baseline):
    """One chain on a ReLU network, with weights N(0, scale² / fan-in), and the scale and the noise learnt."""

    warmup: int = 500
    draws: int = 500

    def learn(self, x: Tensor, y: Tensor) -> None:
        import jax
        import numpyro
        from numpyro import distributions, infer

        if self.classifies:
            raise ValueError("this baseline is for regression only")
        self._shapes = [(inputs + 1, units) for inputs, units in pairwise([x.shape[1], *self.hidden, 1])]

        def model() -> None:
            sample = {
                "scale": numpyro.sample("scale", distributions.LogNormal(0.0, 1.0)),
                **{
                    f"layer{i}": numpyro.sample(f"layer{i}", distributions.Normal().expand(shape))
                    for i, shape in enumerate(self._shapes)
                },
            }
            noise = numpyro.sample("noise", distributions.LogNormal(-2.0, 1.5))
            numpyro.sample(
                "y",
                distributions.Normal(self._network(sample, jax.numpy.asarray(x.numpy())), noise),
                obs=y.numpy(),
            )

        sampler = infer.MCMC(infer.NUTS(model), num_warmup=self.warmup, num_samples=self.draws, progress_bar=False)
        sampler.run(jax.random.PRNGKey(self.seed))
        self._samples = {name: np.asarray(values, np.float64) for name, values in sampler.get_samples().items()}

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, float]:
        draws = ({name: values[draw] for name, values in self._samples.items()} for draw in range(self.draws))
        outputs = torch.tensor(np.stack([self._network(sample, x.numpy()) for sample in draws]))
        return outputs.mean(0), outputs.var(0), float(np.mean(self._samples["noise"] ** 2))

    def _network(self, sample: dict[str, Any], values: Any) -> Any:
        for index, (fan_in, _) in enumerate(self._shapes):
            weights = sample[f"layer{index}"] * sample["scale"] / fan_in**0.5
            values = (values * (values > 0) if index else values) @ weights[:-1] + weights[-1]
        return values[:, 0]
