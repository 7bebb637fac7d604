"""tallylm's classifier as a scikit-learn estimator."""

from typing import Any, Self, cast

import numpy as np

import tallylm
from tallylm._base.arrays import Array
from tallylm._base.errors import InputError, needing_extra
from tallylm._runtime.parallel import limit_threads
from tallylm.text.formats.readers import Inputs, is_table, values_of

with needing_extra("sklearn", "tallylm.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, column_or_1d

__all__ = ["TextClassifier"]


class TextClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Takes raw texts, so it needs no vectorizer before it. `y` may be a matrix of 0 and 1.

    Args:
        field: The text column, where `X` is a table of several.
        random_state: The same seed gives the same model.
        n_jobs: How many threads to use. By default, one for each core.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        classifier_: The fitted `tallylm.Classifier`.

    Examples:
        >>> from tallylm.sklearn import TextClassifier
        >>> estimator = TextClassifier().fit(["the cat sat", "shares fell"], ["pets", "money"])
        >>> estimator.predict(["my cat"]).tolist()
        ['pets']
    """

    def __init__(self, field: str = "text", random_state: int = 0, n_jobs: int | None = None):
        self.field, self.random_state, self.n_jobs = field, random_state, n_jobs

    def fit(self, X: Inputs, y: Any) -> Self:
        """Learn from texts and their labels."""
        check_classification_targets(y)
        self._is_multilabel = type_of_target(y) == "multilabel-indicator"
        if self._is_multilabel:
            matrix = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
            self.classes_, labels = np.arange(matrix.shape[1]), list(map(np.flatnonzero, matrix))
        else:
            self.classes_, ids = np.unique(column_or_1d(y, warn=True), return_inverse=True)
            labels = ids.tolist()
        if len(self.classes_) < 2:
            raise InputError("y has one class, and a classifier needs at least two")
        with limit_threads(self._threads):
            fitted = tallylm.fit(self._texts(X), labels=labels, seed=self.random_state)
        self.classifier_ = cast(tallylm.Classifier, fitted)
        return self

    def predict_proba(self, X: Inputs) -> Array:
        """The calibrated probability of each of `classes_`, for each text."""
        check_is_fitted(self)
        with limit_threads(self._threads):
            found = self.classifier_.probabilities(self._texts(X))
        probabilities = np.zeros((len(found), len(self.classes_)))
        probabilities[:, self.classifier_.labels] = found
        if not self._is_multilabel:
            probabilities /= probabilities.sum(axis=1, keepdims=True)
        return probabilities

    def predict(self, X: Inputs) -> Array:
        """Each text's likeliest class, or for a matrix `y`, a row of 0 and 1."""
        check_is_fitted(self)
        if self._is_multilabel:
            return (self.predict_proba(X) >= 0.5).astype(int)
        found = self.classifier_.classify(self._texts(X), threads=self._threads)
        classes: Array = self.classes_[found.label]
        return classes

    @property
    def _threads(self) -> int | None:
        return self.n_jobs if self.n_jobs and self.n_jobs > 0 else None

    def _texts(self, X: Any) -> Any:
        """A column that another step has picked may come as a table or matrix of one."""
        if getattr(X, "shape", ())[1:] == (1,) and not hasattr(X, "nnz"):
            return np.asarray(X)[:, 0]
        return values_of(X, self.field) if is_table(X) else X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        tags.classifier_tags.multi_label = True
        return tags
