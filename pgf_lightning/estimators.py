"""scikit-learn estimators over the same learner, with the settings of the `table` config."""

import copy
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from pgf_lightning._utils.checks import check_counts
from pgf_lightning.distributions import Prediction
from pgf_lightning.likelihoods import Categorical
from pgf_lightning.model import driver
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.posterior import Posterior
from pgf_lightning.model.replay import affordable_passes
from pgf_lightning.model.scaling import WARMUP_ROWS
from pgf_lightning.model.settings import Settings, SubspaceName, values_of
from pgf_lightning.model.stream import RowStream
from pgf_lightning.tables.chunks import Chunk, frame_chunk, listed
from pgf_lightning.tables.inference import Hints, infer_schema, numeric_schema, sample_rows
from pgf_lightning.tables.schema import Encoder, Schema
from pgf_lightning.tables.spelling import Spelling

_MOST_PASSES = 10


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator, Settings):
    subspace: Literal["auto", SubspaceName] = "outputs"
    seed: Any = None
    max_epochs: int | str = "auto"
    shuffle: bool = True
    categorical: Any = None
    random_state: Any = 0

    def _fit(self, x: Any, y: np.ndarray) -> None:
        if self.max_epochs != "auto":
            check_counts(max_epochs=self.max_epochs)
        cells = self._cells(x, y, reset=True)
        learner, schema = self._new_learner(), self._infer_schema(sample_rows([cells]))
        rows, settings = learner.checked(Encoder(schema).inputs(cells), y), learner.settings
        learner.prepare(rows)
        passes = min(affordable_passes(learner.filter, rows.size, settings.members), _MOST_PASSES)
        self.n_iter_ = passes if self.max_epochs == "auto" else int(self.max_epochs)
        driver.FitDriver(learner, RowStream(rows, self.shuffle, settings.seed, "row {}".format)).run(self.n_iter_)
        self.learner_, self._schema = learner, schema
        self._early_rows: tuple[Chunk, np.ndarray] | None = None

    def _partial_fit(self, x: Any, y: np.ndarray) -> None:
        """The columns' types come from the first rows, however they arrive, so chunk sizes change nothing."""
        fitted = hasattr(self, "learner_")
        cells = self._cells(x, y, reset=not fitted)
        learner = copy.copy(self.learner_) if fitted else self._new_learner()
        seen, early = learner.counters.rows, self._early_rows if fitted else (cells.take(slice(0)), y[:0])
        if early is None:
            inputs = Encoder(self._schema).inputs(cells)
        else:
            cells, y = Chunk.join([early[0], cells]), np.concatenate([early[1], y])
            schema = self._infer_schema(cells.take(slice(WARMUP_ROWS)))
            inputs = Encoder(schema).inputs(cells)
            if fitted and np.array_equal(inputs[:seen], Encoder(self._schema).inputs(early[0])):
                inputs = inputs[seen:]
            else:
                learner.state = None
            self._schema, self._early_rows = schema, (cells, y) if cells.size < WARMUP_ROWS else None
        repeated = seen - learner.counters.rows
        driver.update(learner, [(inputs, y[len(y) - len(inputs) :])], lambda row: f"row {row - repeated}")
        self.learner_, self.n_iter_ = learner, 1

    def predict_distribution(self, X: Any) -> Prediction:
        """The whole predictive distribution for rows X (n, columns), as `ProgressiveNet.predict` gives it."""
        check_is_fitted(self, "learner_")
        return Posterior(self.learner_).predict(Encoder(self._schema).inputs(self._cells(X, None, reset=False)))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _new_learner(self) -> Learner:
        seed = self.random_state if self.seed is None else self.seed
        seed = int(seed) if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31)
        own = {"seed": seed, "likelihood": self._likelihood(), "network": copy.deepcopy(self.network)}
        learner = Learner(Settings(**values_of(self) | own))
        if learner.likelihood.classifies != isinstance(self, ClassifierMixin):
            raise ValueError(f"{type(self).__name__} cannot take a {type(learner.likelihood).__name__} likelihood")
        return learner

    def _likelihood(self) -> Any:
        return self.likelihood

    def _infer_schema(self, sample: Chunk) -> Schema:
        if self.network is not None:  # It expects the columns that it was made for, and no others.
            return numeric_schema(sample.names, len(sample.names), 0)
        return infer_schema(sample, Hints(targets=(), categorical=listed(self.categorical)), Spelling())

    def _cells(self, x: Any, y: np.ndarray | None, reset: bool) -> Chunk:
        """A DataFrame's columns match by name, and an array's by position."""
        if not isinstance(x, pd.DataFrame):
            has_text = np.asarray(x).dtype.kind in "OUS" and any(isinstance(cell, str) for cell in np.ravel(x))
            dtype, finite = (None, False) if has_text and np.ndim(x) == 2 else (np.float64, "allow-nan")
            x = validate_data(self, x, reset=reset, dtype=dtype, ensure_all_finite=finite)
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
    """A Bayesian neural network for regression. X is (n, columns), and may hold categories, dates and missing cells.

    It takes all the [settings][pgf_lightning.model.settings.Settings], with `subspace="outputs"` by default, and
    those below. With a `network`, X must hold only numbers. A call that raises a `ValueError` changes nothing.

    Args:
        max_epochs (int | str): Passes over the rows in `fit`. "auto" is up to 10, as far as the data is small enough.
        shuffle (bool): Whether `fit` shuffles its first pass. `partial_fit` keeps the order.
        categorical (list | None): Columns to treat as categories, by name or position.
        random_state (int | RandomState | None): The seed, unless `seed` is set.

    Examples:
        >>> X = np.linspace(0, 1, 50)[:, None]
        >>> mean, std = PGFRegressor().fit(X, 10 * X[:, 0]).predict([[0.5]], return_std=True)
        >>> mean.round(1)
        array([5.])
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and learn X and y, (n,) or (n, T). Returns the estimator."""
        with self._all_or_nothing():
            self._fit(X, self._targets(y))
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Absorb new rows in order, and return the estimator. Passing the same rows again counts them twice."""
        with self._all_or_nothing():
            self._partial_fit(X, self._targets(y))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The means, (n,) or (n, T). With `return_std`, also the targets' standard deviations, noise included."""
        prediction = self.predict_distribution(X)
        return (prediction.mean.numpy(), prediction.stddev.numpy()) if return_std else prediction.mean.numpy()

    def _targets(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return y.reshape(len(y), -1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class PGFClassifier(ClassifierMixin, _Estimator):
    """A Bayesian neural network for classification. Its arguments and its X are those of `PGFRegressor`.

    Examples:
        >>> X = np.linspace(-1, 1, 50)[:, None]
        >>> PGFClassifier().fit(X, np.where(X[:, 0] > 0, "up", "down")).predict([[0.8]]).tolist()
        ['up']
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Start afresh, and learn X and labels y (n,). Returns the estimator."""
        y = self._labels(y)
        with self._all_or_nothing():
            self.classes_ = self._classes(y)
            self._fit(X, np.searchsorted(self.classes_, y))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Absorb new rows in order, and return the estimator. The first call needs all the `classes`."""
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
        """The likeliest labels, (n,)."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities (n, classes), in the order of `classes_`."""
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

    def _likelihood(self) -> Any:
        if self.likelihood is None and len(self.classes_) == 2:
            return "bernoulli"
        is_open = self.likelihood in (None, "categorical", Categorical())
        return Categorical(len(self.classes_)) if is_open else self.likelihood
