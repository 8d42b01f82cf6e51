"""The fitted attributes of `PCA`."""

from typing import Any

import numpy as np

from pca_xp._backends.preprocessing import Array
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.floating_point import HostArray
from pca_xp._core.report import FitReport
from pca_xp._estimator.base import BaseEstimator
from pca_xp._estimator.dataframes import are_string_names
from pca_xp._model.model import Model
from pca_xp._model.ranges import widen_for_squares
from pca_xp._model.transforms import unwhiten_scores


@wrap_public_members
class FittedAttributes(BaseEstimator):
    """Arrays have the library, device and dtype of the fit. A batched fit adds leading axes.

    Each read returns a new or read-only array, so that editing it cannot change the model.
    """

    @property
    def components_(self) -> Array:
        """The principal axes, as orthonormal rows: (k, d)."""
        return self._compute_array(lambda model: model.backend.expose_array(model.components))

    @property
    def singular_values_(self) -> Array:
        """The singular values of the centered and scaled data, descending: (k,)."""
        return self._compute_array(lambda model: _copy_row(model, model.singular_values))

    @property
    def explained_variance_(self) -> Array:
        """The variance along each component, divided by n − 1: (k,).

        It is float64 if float32 cannot represent it. Raises ValueError if float64 cannot either.
        """
        return self._compute_array(
            lambda model: widen_for_squares(model).standard_deviations[..., 0, :] ** 2
        )

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each component's fraction of the total variance: (k,)."""
        return self._compute_array(lambda model: model.variance_ratios[..., 0, :])

    @property
    def noise_variance_(self) -> Array:
        """The discarded variance, divided by d − k: ()."""
        variance = self._compute_array(
            lambda model: (widen_for_squares(model).noise_deviation ** 2)[..., 0, 0]
        )
        return variance[()] if variance.ndim == 0 else variance  # a NumPy scalar is a float

    @property
    def loadings_(self) -> Array:
        """The components as columns, each times its standard deviation: (d, k).

        With `standardize=True`, these are the correlations of the columns with the scores.
        """
        return self._compute_array(lambda model: unwhiten_scores(model, model.components.mT))

    @property
    def mean_(self) -> Array:
        """What is subtracted from each row: (d,). Zeros with `center=False`."""
        return self._compute_array(lambda model: (model.mean_high + model.mean_low)[..., 0, :])

    @property
    def scale_(self) -> Array | None:
        """What each column is divided by: (d,). None unless `standardize=True`."""
        return self._compute_array(lambda model: _copy_row(model, model.scale))

    @property
    def n_components_(self) -> int:
        """k."""
        return self._model.component_count

    @property
    def n_samples_(self) -> Any:
        """The row count or the weight sum; a NumPy array if each matrix has its own weights."""
        weight_sum = self._model.weight_sum
        return weight_sum[..., 0].copy() if isinstance(weight_sum, np.ndarray) else weight_sum

    @property
    def svd_solver_(self) -> str:
        """The solver that computed the result."""
        return self._model.solver_name

    @property
    def fit_report_(self) -> FitReport:
        """Each solver that the fit tried. A model from `load` has no attempts."""
        return self._model.report

    @property
    def feature_names_in_(self) -> HostArray:
        """The column names: (d,). It exists only after a fit of a table whose names are strings."""
        if self._state is None or not are_string_names(self._state.feature_names):
            raise AttributeError("feature_names_in_ exists only after a fit of a named table.")
        return np.asarray(self._state.feature_names, dtype=object)


def _copy_row(model: Model, row: Array | None) -> Array | None:
    return None if row is None else model.backend.copy(row[..., 0, :])
