"""What the cases share. benchmark.py passes its options through the environment."""

import inspect
import os
import statistics
import time
from collections.abc import Callable
from typing import Any


def timed(action: Callable[[], object], repeats: int = 1) -> float:
    """The median, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        if device() == "cuda":
            import torch

            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def device() -> str:
    return os.environ["PGF_BENCHMARK_DEVICE"]


def uci(name: str = "concrete") -> Any:
    from pgf_lightning.datamodules import UCIDataModule

    data = UCIDataModule(name, 0, os.environ["PGF_BENCHMARK_DATA"] or None)
    _ = data.splits
    return data


def synthetic(rows: int, seed: int = 0) -> tuple[Any, Any]:
    """Eight inputs, as concrete has."""
    import numpy as np

    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 8))
    return x, np.sin(x[:, 0]) * x[:, 1] + 0.1 * random.normal(size=rows)


def embeddings() -> tuple[Any, Any]:
    """4,000 rows of 384 correlated features, as a frozen network gives them, in 20 classes that overlap."""
    import numpy as np

    random = np.random.default_rng(1)
    labels = random.integers(20, size=4000)
    latent = 0.55 * random.normal(size=(20, 32))[labels] + random.normal(size=(4000, 32))
    return np.maximum(latent @ random.normal(size=(32, 384)) / 6 + 0.3 * random.normal(size=(4000, 384)), 0), labels


def write_table(rows: int) -> str:
    import numpy as np

    with open("table.csv", "w") as file:  # noqa: PTH123
        file.write("a,b,c,d,e,f,g,h,y\n")
        for block in range(rows // 1000):
            np.savetxt(file, np.column_stack(synthetic(1000, block)), "%.5f", ",")
    return "table.csv"


def new_model(**settings: Any) -> Any:
    """The release that we compare with has no memory, and so no setting for it."""
    from pgf_lightning import ProgressiveNet

    known = inspect.signature(ProgressiveNet).parameters
    return ProgressiveNet(**{name: value for name, value in settings.items() if name != "memory" or name in known})


def trained(data: Any, epochs: int = 1, trainer: dict[str, Any] | None = None, **settings: Any) -> Any:
    """With the default callbacks, progress bar and checkpoint, and TensorBoard."""
    from lightning import Trainer
    from lightning.pytorch.callbacks import TQDMProgressBar

    model = new_model(**settings)
    # Where rich is installed, the release would otherwise draw a far slower bar.
    options = {"max_epochs": epochs, "accelerator": device(), "devices": 1, "callbacks": [TQDMProgressBar()]}
    Trainer(**options | (trainer or {})).fit(model, datamodule=data)
    return model.to(device())
