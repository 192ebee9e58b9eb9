"""Small models of every kind that a checkpoint can hold, made through the public interface alone.

A release runs this file once, to keep its checkpoints and what they predicted as tests for all later ones:

    python tests/stored_models.py tests/data/format-N

Never write a released format's folder again.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from helpers import fit, small, trainer, wave
from torch import distributions, nn

from pgf_lightning import Likelihood, TwoPartNet
from pgf_lightning.callbacks import StreamCheckpoint
from pgf_lightning.datamodules import ArrayDataModule, ContextDataModule, TableDataModule
from pgf_lightning.likelihoods import StudentT


class Laplace(Likelihood):
    def __init__(self, width=0.2):
        self.width = width

    def distribution(self, outputs):
        return distributions.Laplace(outputs, self.width)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))


def rows(size, seed, targets="numbers"):
    x, y = wave(size, noise=0.3, seed=seed)
    kinds = {"bits": y > 0, "labels": np.digitize(y, [-0.5, 0.5]), "counts": np.exp(y).round(), "pairs": np.c_[y, y**2]}
    return x, kinds.get(targets, y).astype(float)


def table(size, seed):
    (x, y), random = wave(size, noise=0.3, seed=seed), np.random.default_rng(seed)
    town = random.choice(["Ely", "Rye", "Köln", ""], size, p=[0.5, 0.3, 0.1, 0.1])
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 60, size), "D")
    area = np.where(random.random(size) < 0.1, np.nan, x[:, 0].round(3))
    columns = {"area": area, "town": town, "day": day.strftime("%Y-%m-%d"), "price": (y + (town == "Rye")).round(3)}
    return pd.DataFrame({**columns, "dear": np.where(y > 0, "yes", "no")})


# The settings, and the kind of target.
FITTED = {
    "outputs": ({}, "numbers"),
    "activations": ({"subspace": "activations"}, "numbers"),
    "weights": ({"subspace": "weights"}, "numbers"),
    "defaults": ({"subspace": "auto", "hidden": None}, "numbers"),
    "layer": ({"covariance": "layer"}, "numbers"),
    "diagonal": ({"covariance": "diagonal"}, "numbers"),
    "low_rank": ({"covariance": "low_rank", "rank": 6}, "numbers"),
    "members": ({"members": 3}, "pairs"),
    "known_noise": ({"noise_variance": 0.09, "process_noise": 1e-4, "forgetting": 0.01}, "numbers"),
    "paper": ({"subspace": "weights", "prior": "unit", "standardize": "range", "sampler": "random"}, "numbers"),
    "bernoulli": ({"likelihood": "bernoulli"}, "bits"),
    "categorical": ({"likelihood": "categorical"}, "labels"),
    "student_t": ({"likelihood": StudentT(3)}, "numbers"),
    "poisson": ({"likelihood": "poisson"}, "counts"),
    "heteroscedastic": ({"likelihood": "heteroscedastic"}, "numbers"),
    "own_likelihood": ({"likelihood": Laplace(0.3)}, "numbers"),
    "own_network": ({"hidden": None, "network": network(), "members": 2}, "numbers"),
}
TABLES = {"table": {"target": "price", "ignore": "dear"}, "table_of_classes": {"target": "dear", "ignore": "price"}}
# After how many of 3 × 60 rows each fit is stopped.
STOPPED = {"stopped_in_first_pass": 23, "stopped_in_replay": 83, "stopped_second_fit": 83, "stopped_table": 83}


def tiny(**options):
    return small(**{"hidden": [3], **options})


def stopped_data(name):
    if name == "stopped_table":
        return TableDataModule(table(60, 0), **TABLES["table"], test_fraction=0)
    return ArrayDataModule(*rows(60, 0))


def later_rows(name):
    """The arguments of an `update`. Their inputs also serve to predict."""
    if "table" in name:
        return (table(100, 1),)
    x, y = rows(100, 1, FITTED[name][1] if name in FITTED else "numbers")
    return (x[:, :1] if name == "defaults" else x), y


def predicted(model, name):
    prediction = model.predict(later_rows(name)[0][:8])
    return torch.stack([prediction.mean, prediction.stddev])


def write(folder):
    models, expected = {}, {}
    for name, (options, targets) in FITTED.items():
        x, y = rows(41, 0, targets)
        models[name] = fit(tiny(**options), x[:, :1] if name == "defaults" else x, y, epochs=2)
    for name, options in TABLES.items():
        trainer(max_epochs=2).fit(models.setdefault(name, tiny()), datamodule=TableDataModule(table(60, 0), **options))
    x, y = rows(50, 0)
    models.setdefault("warm_up", tiny()).update(x, np.where(np.arange(50) == 40, 1e3, y))
    for name, model in models.items():
        model.save(folder / f"{name}.ckpt")
        expected[name] = {"rows_seen": model.rows_seen, "before": predicted(model, name)}
        model.update(*later_rows(name))
        expected[name]["after"] = predicted(model, name)

    for name, steps in STOPPED.items():
        model, saver = fit(tiny(), *rows(30, 2)) if "second" in name else tiny(), StreamCheckpoint(folder)
        runner = trainer(max_epochs=3, max_steps=steps, enable_checkpointing=True, callbacks=[saver])
        runner.fit(model, datamodule=stopped_data(name))
        path = saver.path.rename(folder / f"{name}.ckpt")
        expected[name] = {"rows_seen": model.rows_seen, "before": predicted(model, name)}
        trainer(max_epochs=3).fit(model, datamodule=stopped_data(name), ckpt_path=path)
        expected[name]["after"] = predicted(model, name)

    torch.manual_seed(0)
    model, runner = TwoPartNet([2, 3, 1]), trainer()
    runner.fit(model, datamodule=ContextDataModule(*rows(400, 0), np.arange(400) // 20))
    runner.save_checkpoint(folder / "two_part.ckpt", weights_only=True)
    online = model.condition(*later_rows("two_part"))
    expected["two_part"] = {"before": predicted(model, "two_part"), "after": predicted(online, "two_part")}
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    import stored_models  # So that the checkpoints name `stored_models.Laplace`, which the tests can import.

    warnings.simplefilter("ignore")
    Path(sys.argv[1]).mkdir(parents=True)
    stored_models.write(Path(sys.argv[1]))
