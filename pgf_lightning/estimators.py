"""scikit-learn estimators over the same learner, with the settings of the `table` config."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from pgf_lightning.learner import WARMUP_ROWS, Learner
from pgf_lightning.likelihoods import Categorical
from pgf_lightning.notices import warn_about_rows
from pgf_lightning.order import epoch_order
from pgf_lightning.posterior import Posterior
from pgf_lightning.predictions import Prediction
from pgf_lightning.settings import Settings, check_range
from pgf_lightning.tables import Chunk, Encoder, Hints, Spelling, frame_chunk, infer_schema, sample_rows
from pgf_lightning.tables.chunks import listed
from pgf_lightning.tally import Tally

_CPU = torch.device("cpu")
_MOST_PASSES = 10


class _Estimator(BaseEstimator):
    hidden: Any
    activation: str | None
    subspace: str
    covariance: str
    members: int
    max_epochs: int | str
    shuffle: bool
    process_noise: float
    forgetting: float
    categorical: Any
    random_state: Any

    def _likelihood_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _fit(self, x: Any, y: np.ndarray) -> None:
        if self.max_epochs != "auto":
            check_range("max_epochs", self.max_epochs, "[", 1, np.inf, ")", whole=True)
        cells = self._cells(x, y, reset=True)
        learner, encoder = Learner(self._settings()), self._infer_encoder(sample_rows([cells]))
        rows = learner.checked(encoder.inputs(cells), y, _CPU)
        learner.prepare(*rows)
        learner.begin_fit(rows.size)
        passes = (
            min(learner.affordable_passes(rows.size), _MOST_PASSES)
            if self.max_epochs == "auto"
            else int(self.max_epochs)
        )
        orders = (
            epoch_order(np.arange(rows.size), rows.size, epoch, learner.settings.seed, self.shuffle)
            for epoch in range(passes)
        )
        learner.absorb(*rows.take(first := next(orders)))
        warn_about_rows(Tally(), learner.tally, lambda position: f"row {first[position]}", 0)
        for order in orders:
            learner.absorb(*rows.take(order))
        self._keep(learner, encoder, None)
        self.n_iter_ = passes

    def _partial_fit(self, x: Any, y: np.ndarray) -> None:
        """The columns' types come from the first rows, however they arrive, so chunk sizes change nothing."""
        fitted = hasattr(self, "learner_")
        cells = self._cells(x, y, reset=not fitted)
        learner = self.learner_ if fitted else Learner(self._settings())
        before, early = learner.tally, self._early_rows if fitted else (cells.take(slice(0)), y[:0])
        if early is None:
            encoder = Encoder(self._encoder.schema)
            inputs = encoder.inputs(cells)
        else:
            cells, y = Chunk.join([early[0], cells]), np.concatenate([early[1], y])
            encoder = self._infer_encoder(cells.take(slice(WARMUP_ROWS)))
            inputs = encoder.inputs(cells)
            if fitted and np.array_equal(inputs[: before.rows], self._encoder.inputs(early[0])):
                inputs = inputs[before.rows :]
            else:
                learner = Learner(learner.settings)
            early = (cells, y) if cells.size < WARMUP_ROWS else None
        learner.update(*learner.checked(inputs, y[len(y) - len(inputs) :], _CPU))
        self._keep(learner, encoder, early)
        self.n_iter_ = 1
        warn_about_rows(before, learner.tally, "row {}".format, before.rows)

    def predict_distribution(self, X: Any) -> Prediction:
        """The whole predictive distribution, as `ProgressiveNet.predict` gives it."""
        check_is_fitted(self, "learner_")
        return Posterior(self.learner_).predict(Encoder(self._encoder.schema).inputs(self._cells(X, None, reset=False)))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _keep(self, learner: Learner, encoder: Encoder, early_rows: tuple[Chunk, np.ndarray] | None) -> None:
        self.learner_: Learner = learner
        self._encoder: Encoder = encoder
        self._early_rows: tuple[Chunk, np.ndarray] | None = early_rows

    def _settings(self) -> Settings:
        seed = self.random_state
        return Settings(
            hidden=self.hidden,
            activation=self.activation,
            subspace=self.subspace,
            covariance=self.covariance,
            members=self.members,
            process_noise=self.process_noise,
            forgetting=self.forgetting,
            seed=int(seed) if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31),
            **self._likelihood_settings(),
        )

    def _infer_encoder(self, sample: Chunk) -> Encoder:
        hints = Hints(targets=(), categorical=listed(self.categorical))
        return Encoder(infer_schema(sample, hints, Spelling()))

    def _cells(self, x: Any, y: np.ndarray | None, reset: bool) -> Chunk:
        """A DataFrame's columns match by name, and an array's by position."""
        if not isinstance(x, pd.DataFrame):
            is_text = (
                np.asarray(x).dtype.kind in "OUS" and np.ndim(x) == 2 and any(isinstance(c, str) for c in np.ravel(x))
            )
            x = validate_data(
                self,
                x,
                reset=reset,
                dtype=None if is_text else np.float64,
                ensure_all_finite=not is_text and "allow-nan",
            )
        elif reset:
            validate_data(self, x, reset=True, skip_check_array=True)
        if not len(x):
            raise ValueError("X has no rows")
        check_consistent_length(x, y)
        return frame_chunk(x)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class PGFRegressor(RegressorMixin, _Estimator):
    """A Bayesian neural network for regression. X may hold categories, dates and missing cells.

    Args:
        max_epochs: Passes over the rows in `fit`. "auto" is up to 10, as far as the data is small enough.
        shuffle: Whether `fit` shuffles its first pass. `partial_fit` keeps the order.
        categorical: Columns to treat as categories, by name or position.
        random_state: The seed.

    The other arguments are those of `ProgressiveNet`.
    """

    def __init__(
        self,
        *,
        hidden: Any = None,
        activation: str | None = None,
        likelihood: Any = "gaussian",
        noise_variance: Any = None,
        subspace: str = "outputs",
        covariance: str = "auto",
        members: int = 1,
        max_epochs: int | str = "auto",
        shuffle: bool = True,
        process_noise: float = 0.0,
        forgetting: float = 0.0,
        categorical: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.hidden, self.activation, self.subspace = hidden, activation, subspace
        self.covariance, self.members = covariance, members
        self.likelihood, self.noise_variance = likelihood, noise_variance
        self.max_epochs, self.shuffle, self.categorical = max_epochs, shuffle, categorical
        self.process_noise, self.forgetting, self.random_state = process_noise, forgetting, random_state

    def fit(self, X: Any, y: Any) -> Self:
        with self._all_or_nothing():
            self._fit(X, self._targets(y))
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Absorb new rows, each once. Calling it again on the same rows counts them twice."""
        with self._all_or_nothing():
            self._partial_fit(X, self._targets(y))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean, and with `return_std` the target's standard deviation too, noise included."""
        prediction = self.predict_distribution(X)
        return (prediction.mean.numpy(), prediction.stddev.numpy()) if return_std else prediction.mean.numpy()

    def _targets(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return y.reshape(len(y), -1)

    def _likelihood_settings(self) -> dict[str, Any]:
        return {"likelihood": self.likelihood, "noise_variance": self.noise_variance}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class PGFClassifier(ClassifierMixin, _Estimator):
    """A Bayesian neural network for classification. Its arguments are those of `PGFRegressor`."""

    def __init__(
        self,
        *,
        hidden: Any = None,
        activation: str | None = None,
        subspace: str = "outputs",
        covariance: str = "auto",
        members: int = 1,
        max_epochs: int | str = "auto",
        shuffle: bool = True,
        process_noise: float = 0.0,
        forgetting: float = 0.0,
        categorical: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.hidden, self.activation, self.subspace = hidden, activation, subspace
        self.covariance, self.members = covariance, members
        self.max_epochs, self.shuffle, self.categorical = max_epochs, shuffle, categorical
        self.process_noise, self.forgetting, self.random_state = process_noise, forgetting, random_state

    def fit(self, X: Any, y: Any) -> Self:
        y = self._labels(y)
        with self._all_or_nothing():
            self.classes_ = self._classes(y)
            self._fit(X, np.searchsorted(self.classes_, y))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Absorb new rows, each once. The first call needs `classes`: every label that can occur."""
        y = self._labels(y)
        with self._all_or_nothing():
            if not hasattr(self, "learner_"):
                if classes is None:
                    raise ValueError("classes must be passed on the first call to partial_fit")
                self.classes_ = self._classes(classes)
            elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
                raise ValueError(f"classes={classes!r} is not the same as on the first call: {self.classes_!r}")
            if len(unknown := np.setdiff1d(y, self.classes_)):
                raise ValueError(f"the labels {unknown.tolist()} are not among the classes {self.classes_.tolist()}")
            self._partial_fit(X, np.searchsorted(self.classes_, y))
        return self

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        probs = self.predict_distribution(X).mean.numpy()
        return np.stack([1 - probs, probs], axis=1) if probs.ndim == 1 else probs

    def _labels(self, y: Any) -> np.ndarray:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        return y

    def _classes(self, labels: Any) -> np.ndarray:
        if len(classes := np.unique(labels)) < 2:
            raise ValueError("classification needs at least two classes, but there is only one class")
        return classes

    def _likelihood_settings(self) -> dict[str, Any]:
        return {"likelihood": "bernoulli" if len(self.classes_) == 2 else Categorical(len(self.classes_))}
