"""The methods that the experiments compare, by name."""

import time
from importlib.resources import files
from typing import Any

import yaml
from baselines import EKF, KBNN, NUTS, tuned
from lightning import Trainer

from pgf_lightning import ProgressiveNet
from pgf_lightning.callbacks import ReplayBudget
from pgf_lightning.metrics import Scores

LABELS = {
    "default": "Default",
    "outputs": "`outputs`",
    "accurate": "`accurate`",
    "passes": "Ten passes",
    "members": "Ten passes, 8 members",
    "layer": "`layer`",
    "diagonal": "`diagonal`",
    "low_rank": "`low_rank`",
    "paper": "`paper`",
    "kbnn": "KBNN",
    "ekf": "EKF",
    "nuts": "NUTS",
    "short_nuts": "NUTS, 50 draws",
}


def config(name: str) -> dict[str, Any]:
    return yaml.safe_load((files("pgf_lightning.configs") / f"{name}.yaml").read_text(encoding="utf-8"))


def quiet_trainer(**options: Any) -> Trainer:
    silent = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**{"max_epochs": 1, "accelerator": "cpu", "num_sanity_val_steps": 0, **silent, **options})


def fit(method: str, data: Any, seed: int, **settings: Any) -> tuple[Any, float]:
    """The model, and the seconds that its fit took, without any search over settings."""
    shared = {
        "hidden": settings.get("hidden", [50]),
        "classifies": settings.get("likelihood") == "bernoulli",
        "seed": seed,
    }
    if method == "kbnn":
        baseline = tuned(
            KBNN(**shared),
            data,
            noise=[0.001, 0.01, 0.1, 0.3],
            fan_in=[False, True],
            hidden_noise=[1e-4, 0.01],
        )
    elif method == "ekf":
        baseline = tuned(
            EKF(**shared),
            data,
            noise=[1e-4, 0.003, 0.02, 0.1, 0.5],
            prior_gain=[0.3, 2],
            activation=["relu", "gelu"],
        )
    elif method in ("nuts", "short_nuts"):
        baseline = NUTS(**shared, **({"warmup": 50, "draws": 50} if method == "short_nuts" else {}))
    else:
        overlay = _overlay(method)
        model = ProgressiveNet(seed=seed, **settings | overlay["model"])
        model.prepare(*data.train_dataloader().known_rows())
        _ = model.learner.filter.has_closed_form or model.learner.filter.samples  # Built once, so not timed.
        model, start = ProgressiveNet(seed=seed, **settings | overlay["model"]), time.perf_counter()
        quiet_trainer(limit_val_batches=0, **overlay.get("trainer", {})).fit(model, datamodule=data)
        return model, time.perf_counter() - start
    start = time.perf_counter()
    return baseline.fit(data), time.perf_counter() - start


def _overlay(method: str) -> dict[str, Any]:
    if method == "paper":
        return config(method)
    if method == "accurate":
        overlay = config(method)
        budget = ReplayBudget(**overlay["trainer"].pop("callbacks+")[0]["init_args"])
        return overlay | {"trainer": overlay["trainer"] | {"callbacks": [budget]}}
    if method in ("passes", "members"):
        return {
            "model": {"subspace": "outputs", "members": 8 if method == "members" else 1},
            "trainer": {"max_epochs": 10},
        }
    if method in ("layer", "diagonal", "low_rank"):
        return {"model": {"subspace": "outputs", "covariance": method}}
    return {"model": {"subspace": "outputs"} if method == "outputs" else {}}


def score(model: Any, x: Any, y: Any) -> dict[str, float]:
    scores = Scores()
    scores.update(model.predict(x), x, y)
    return {name.removeprefix("/"): value for name, value in scores.compute("").items()}
