"""scikit-learn estimators over the same learner, with the settings of the `table` config."""

import copy
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from pgf_lightning._utils.checks import check_counts
from pgf_lightning._utils.locks import lock_of
from pgf_lightning.checkpoints.objects import describe_settings
from pgf_lightning.checkpoints.store import check_binding
from pgf_lightning.distributions import Prediction
from pgf_lightning.likelihoods import Categorical
from pgf_lightning.model import driver
from pgf_lightning.model.learner import Learner
from pgf_lightning.model.posterior import Posterior
from pgf_lightning.model.replay import affordable_passes
from pgf_lightning.model.settings import Settings, SubspaceName, plain, values_of
from pgf_lightning.model.stream import RowStream
from pgf_lightning.tables.chunks import Chunk, frame_chunk, listed
from pgf_lightning.tables.encoder import Encoder
from pgf_lightning.tables.inference import Hints, infer_schema, numeric_schema, sample_rows
from pgf_lightning.tables.schema import Schema
from pgf_lightning.tables.spelling import Spelling

_MOST_PASSES = 20


@dataclass(kw_only=True, eq=False, repr=False)
class _Estimator(BaseEstimator, Settings):
    subspace: Literal["auto", SubspaceName] = "outputs"
    additive: bool = True
    seed: Any = None
    max_epochs: int | str = "auto"
    shuffle: bool = True
    categorical: Any = None
    numeric: Any = None
    ignore: Any = None
    random_state: Any = 0

    def _fit(self, x: Any, y: np.ndarray) -> None:
        if self.max_epochs != "auto":
            check_counts(max_epochs=self.max_epochs)
        cells = self._cells(x, y, reset=True)
        learner, schema = self._new_learner(), self._infer_schema(sample_rows([cells]))
        inputs, settings = self._inputs_to_learn(learner, schema, cells), learner.settings
        rows = learner.checked(inputs, y)
        stream = RowStream(rows, self.shuffle, settings.seed, "row {}".format, len(getattr(self, "classes_", ())))
        fit = driver.FitDriver(learner, stream)
        passes = min(affordable_passes(learner.filter, rows.size, learner.members), _MOST_PASSES)
        self.n_iter_ = fit.run(passes, may_stop=True) if self.max_epochs == "auto" else fit.run(int(self.max_epochs))
        self.learner_, self._fitted_with = learner, self._settable()

    def _partial_fit(self, x: Any, y: np.ndarray) -> None:
        fitted = hasattr(self, "learner_")
        cells = self._cells(x, y, reset=not fitted)
        learner = self._with_present_settings() if fitted else self._new_learner()
        schema = self._schema if fitted else self._infer_schema(cells, is_start=True)
        driver.update(learner, [(self._inputs_to_learn(learner, schema, cells), y)], "row {}".format)
        self.learner_, self._fitted_with, self.n_iter_ = learner, self._settable(), 1

    def _inputs_to_learn(self, learner: Learner, schema: Schema, cells: Chunk) -> torch.Tensor:
        encoder = Encoder(schema).grow(cells)
        self._schema: Schema = encoder.schema
        if kinds := encoder.schema.kinds:
            learner.declare(kinds)
        return torch.from_numpy(encoder.inputs(cells))  # An array would be copied.

    def predict_distribution(self, X: Any) -> Prediction:
        """The whole predictive distribution for rows X (n, columns), as `ProgressiveNet.predict` gives it."""
        check_is_fitted(self, "learner_")
        return Posterior(self.learner_).predict(Encoder(self._schema).inputs(self._cells(X, None, reset=False)))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        with lock_of(self):
            before = dict(vars(self))
            try:
                yield
            except BaseException:
                self.__dict__ = before
                raise

    def _with_present_settings(self) -> Learner:
        """A copy of the fitted learner, after whatever `set_params` has changed."""
        before = self.learner_.settings
        changed = {name: value for name, value in self._settable().items() if value != self._fitted_with[name]}
        if not changed:
            return copy.copy(self.learner_)
        changed["members"] = self.members or before.members
        learner = self.learner_.with_settings(replace(before, **changed))
        check_binding(describe_settings(before), describe_settings(learner.settings), "the estimator")
        return learner

    def _new_learner(self) -> Learner:
        seed = self.random_state if self.seed is None else self.seed
        seed = int(seed) if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31)
        own = {"seed": seed, "likelihood": self._likelihood(), "network": copy.deepcopy(self.network)}
        learner = Learner(Settings(**values_of(self) | own))
        if learner.likelihood.classifies != isinstance(self, ClassifierMixin):
            raise ValueError(f"{type(self).__name__} cannot take a {type(learner.likelihood).__name__} likelihood")
        return learner

    def _settable(self) -> dict[str, Any]:
        return {name: plain(value) for name, value in values_of(self).items() if name not in ("seed", "network")}

    def _likelihood(self) -> Any:
        return self.likelihood

    def _infer_schema(self, sample: Chunk, is_start: bool = False) -> Schema:
        if self.network is not None:  # It expects the columns that it was made for, and no others.
            return numeric_schema(sample.names, len(sample.names), 0)
        hints = Hints((), None, listed(self.categorical), listed(self.numeric), listed(self.ignore))
        return infer_schema(sample, hints, Spelling(), is_start=is_start)

    def _cells(self, x: Any, y: np.ndarray | None, reset: bool) -> Chunk:
        """A DataFrame's columns match by name, and an array's by position."""
        if isinstance(x, pd.DataFrame) and not reset and self._is_of_array:
            validate_data(self, x, reset=False, skip_check_array=True)  # It warns, as for any estimator.
            x = x.set_axis(range(x.shape[1]), axis=1)
        if reset:
            self._is_of_array: bool = not isinstance(x, pd.DataFrame)
        if not isinstance(x, pd.DataFrame):
            has_text = np.asarray(x).dtype.kind in "OUS" and any(isinstance(cell, str) for cell in np.ravel(x))
            dtype, finite = (None, False) if has_text and np.ndim(x) == 2 else (np.float64, "allow-nan")
            x = validate_data(self, x, reset=reset, dtype=dtype, ensure_all_finite=finite)
        elif reset:
            validate_data(self, x, reset=True, skip_check_array=True)
        if not len(x):
            raise ValueError("X has no rows")
        check_consistent_length(x, y)
        chunk = frame_chunk(x)
        return chunk if reset or isinstance(x, pd.DataFrame) else chunk._replace(names=self._schema.names)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class PGFRegressor(RegressorMixin, _Estimator):
    """A Bayesian neural network for regression. X is (n, columns), and may hold categories, dates and missing cells.

    It takes all the [settings][pgf_lightning.model.settings.Settings], with `subspace="outputs"` and
    `additive=True` by default, and those below.

    With a `network`, X must hold only numbers. A call that raises a `ValueError` changes nothing.

    Args:
        max_epochs (int | str): Passes over the rows in `fit`. "auto" is up to 20, while they pay and are affordable.
        shuffle (bool): Whether `fit` shuffles its first pass. `partial_fit` keeps the order.
        categorical (list | None): Columns to treat as categories, by name or position.
        numeric (list | None): Columns to treat as numbers.
        ignore (list | None): Columns to leave out.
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
            self._arrived = self.classes_ = self._classes(y)
            self._is_closed, self._first_classes = False, len(self.classes_)
            self._fit(X, np.searchsorted(self.classes_, y))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Absorb new rows in order, and return the estimator. Any label may come, unless `classes` lists them all."""
        y = self._labels(y)
        with self._all_or_nothing():
            if not hasattr(self, "learner_"):
                self._is_closed = classes is not None
                self._arrived = self.classes_ = self._classes(classes) if self._is_closed else y[:0]
                self._first_classes = max(len(self.classes_), 2)
            elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
                raise ValueError(f"classes={classes!r} is not the same as on the first call: {self.classes_!r}")
            if len(new := pd.unique(y[~np.isin(y, self.classes_)])):
                if self._is_closed or classes is not None:
                    raise ValueError(f"the labels {new.tolist()} are not among the classes {self.classes_.tolist()}")
                self.classes_ = unique_labels(self.classes_, y) if len(self.classes_) else np.unique(y)
                self._arrived = np.concatenate([self._arrived, new]).astype(self.classes_.dtype)
            self._partial_fit(X, np.argsort(self._arrived)[np.searchsorted(self.classes_, y)])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels, (n,)."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities (n, classes), in the order of `classes_`."""
        probs = self.predict_distribution(X).mean.numpy()
        probs = (np.stack([1 - probs, probs], axis=1) if probs.ndim == 1 else probs)[:, np.argsort(self._arrived)]
        return probs / probs.sum(axis=1, keepdims=True)  # The model has room for two classes before two have come.

    def _labels(self, y: Any) -> np.ndarray:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        return y

    def _classes(self, labels: Any) -> np.ndarray:
        if len(classes := np.unique(labels)) < 2:
            raise ValueError("classification needs at least two classes, but there is only one class")
        return classes

    def _likelihood(self) -> Any:
        # The model numbers the classes in the order in which they have `_arrived`, and grows with them.
        count = self._first_classes
        if self.likelihood is None and count == 2:
            return "bernoulli"
        return Categorical(count) if self.likelihood in (None, "categorical", Categorical()) else self.likelihood
