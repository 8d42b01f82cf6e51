"""The methods of `PCA` that interpret a fit."""

import numbers
from typing import Any

import numpy as np

from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.errors import InvalidStateError
from pca_xp._core.options import NO_WHITENING
from pca_xp._data.dense import DenseSource
from pca_xp._data.dispatch import create_source, is_dask_array
from pca_xp._data.local import LocalSource
from pca_xp._data.local_dispatch import create_local_source
from pca_xp._data.source import Source
from pca_xp._data.validation import (
    convert_to_dense,
    validate_real_dtype,
    validate_shape,
    validate_weights,
)
from pca_xp._estimator.arguments import create_options
from pca_xp._estimator.base import BaseEstimator
from pca_xp._estimator.dataframes import FeatureNames
from pca_xp._estimator.frame_values import extract_values_and_names
from pca_xp._estimator.rotation import RotatedComponents
from pca_xp._estimator.tables import create_feature_table, format_component_names
from pca_xp._fit.outlier_limits import OutlierLimits, compute_outlier_limits
from pca_xp._model import interpretation
from pca_xp._model.incomplete import exclude_empty_rows, fill_missing, is_sparse
from pca_xp._model.model import Model, get_resolved_mask
from pca_xp._model.transforms import apply_transform

_TABLE_KINDS = "loadings", "correlations", "contributions"


@wrap_public_members
class AnalysisMethods(BaseEstimator):
    @property
    def contributions_(self) -> Array:
        """Each feature's fraction of each component; a column sums to 1: (d, k)."""
        return self._compute_array(lambda model: model.components.mT**2)

    @property
    def correlations_(self) -> Array:
        """The correlation of each feature with each score; 0 if either is constant: (d, k).

        Raises ValueError if the model comes from an older file, or is too imprecise for a feature.
        """
        return self._compute_array(interpretation.compute_correlations)

    @property
    def parallel_variances_(self) -> Array:
        """The thresholds of `n_components="parallel"`, for kept and discarded components."""
        variances = self._model.annotations.parallel_variances
        if variances is None:
            raise InvalidStateError(
                "parallel_variances_ exists only after a fit with n_components='parallel'."
            )
        return self._compute_array(
            lambda model: model.backend.from_host(np.array(variances), model.dtype)
        )

    def impute_missing(self, X: Any) -> Any:
        """Return a copy of `X` with only its missing entries replaced: (..., d).

        Raises ValueError unless the fit had `missing="impute"`, and for sparse `X`.
        """
        if not self._is_imputing:
            raise ValueError("impute_missing requires a fit with missing='impute'. Refit with it.")
        completed = self._apply_rowwise(_copy_rows, *self._extract_values(X))
        return self._format_output(completed, self._get_input_names, X)

    def rotate_components(
        self, method: str = "varimax", *, normalize: bool = True
    ) -> RotatedComponents:
        """Return the "varimax" or "promax" rotation of the loadings. This PCA does not change.

        `normalize` is Kaiser's: each feature then has the same weight in the varimax criterion.
        Raises ValueError if the fit is batched, or has a component of zero variance.
        """
        self._get_unbatched_model("rotate_components")
        return RotatedComponents(self, method, normalize=normalize)

    def compute_cos2(self, X: Any) -> Any:
        """Return the fraction of each row's squared length on each component: (..., k)."""
        values = self._apply_rowwise(interpretation.compute_cos2, *self._extract_values(X))
        return self._format_output(values, lambda: format_component_names(values.shape[-1]), X)

    def correlate_features(self, X: Any, other: Any, *, sample_weight: Any = None) -> Any:
        """Return the correlations (m, k) of the columns of `other` with the scores of `X`.

        `other` has the shape (n, m) or (n,), and the rows of `X` in the same order. After
        `missing="impute"`, each of its columns is correlated over its observed rows. After a
        weighted fit, `sample_weight` is required.
        """
        model = self._get_unbatched_model("correlate_features")
        self._validate_weights_given(sample_weight, "correlate_features")
        columns, names = _create_supplementary_source(other, allows_missing=self._is_imputing)
        scores = self._apply_rowwise(_compute_scores, *self._extract_values(X))
        scores = scores.compute() if is_dask_array(scores) else scores
        validate_shape(scores.shape, "The X of correlate_features")
        _validate_same_rows(X, other, scores.shape[0], columns.shape[0])
        backend = get_backend(scores)
        with backend.enforce_full_precision():
            if not backend.xp.all(backend.xp.isfinite(scores)):
                raise ValueError("X contains infinity or NaN. Drop such rows.")
            if sample_weight is not None:
                sample_weight = validate_weights(sample_weight, backend, (scores.shape[0],))
            values = interpretation.correlate_columns(scores, columns, sample_weight)
            is_resolved = get_resolved_mask(model.host_vectors, model.floor)
            values = values * backend.from_host(is_resolved, values.dtype)
            values = backend.cast(values, backend.get_working_dtype(scores.dtype))
        if (output_format := self._get_output_format()) == "default":
            return values
        names = names or tuple(f"x{i}" for i in range(columns.shape[1]))
        return create_feature_table(values, names, output_format)

    def compute_outlier_limits(
        self, X: Any, alpha: float = 0.05, *, sample_weight: Any = None
    ) -> OutlierLimits:
        """Return the `hotelling_t2` and `reconstruction_error` that `alpha` of the rows exceed.

        The limits assume Gaussian data. `X`, (n, d), is the training data, parts of which are
        fitted again to find the limits for new rows, or else typical held-out rows. After a
        weighted fit, `sample_weight` is required.
        """
        model = self._get_unbatched_model("compute_outlier_limits")
        if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < 1):
            raise ValueError(f"alpha must be a number in (0, 1), such as 0.05; got {alpha!r}.")
        values, names = self._extract_values(X)
        source = create_source(values)
        validate_shape(source.known_shape, "The X of compute_outlier_limits")
        self._get_state().validate_columns(source, names)
        self._validate_weights_given(sample_weight, "compute_outlier_limits")
        options = create_options({**self._get_parameters(), **self._get_state().parameters})
        with source.backend.enforce_full_precision():
            completed = fill_missing(model, source) if self._is_imputing else source
            if is_imputed := completed is not source:
                sample_weight = exclude_empty_rows(source, sample_weight)
            return compute_outlier_limits(
                model, completed, sample_weight, options, float(alpha), is_imputed=is_imputed
            )

    def _validate_weights_given(self, sample_weight: Any, method_name: str) -> None:
        if sample_weight is None and self._get_state().is_weighted:
            raise ValueError(
                f"This PCA was fitted with sample_weight, so {method_name} requires it too. Pass "
                "the weights of the rows of X, or ones for rows that count equally."
            )

    def create_feature_table(self, kind: str = "loadings") -> Any:
        """Return the "loadings", "correlations" or "contributions" with a row for each feature.

        The data frame is of the library of `set_output`, and by default of pandas.
        """
        self._get_unbatched_model("create_feature_table")
        if not (isinstance(kind, str) and kind in _TABLE_KINDS):
            raise ValueError(f"kind must be one of {', '.join(_TABLE_KINDS)}; got {kind!r}.")
        values = getattr(self, f"{kind}_")
        return create_feature_table(values, self._get_input_names(), self._get_output_format())

    @property
    def _is_imputing(self) -> bool:
        return self._get_state().parameters.get("missing") == "impute"

    def _get_unbatched_model(self, method_name: str) -> Model:
        if (model := self._model).batch_shape:
            raise ValueError(
                f"{method_name} requires one PCA, but this fit is batched. "
                "Fit each matrix separately."
            )
        return model


def _compute_scores(model: Model, source: Source) -> Array:
    return apply_transform(model, source, NO_WHITENING)


def _copy_rows(_: Model, source: Source) -> Array:
    if is_sparse(source):
        raise ValueError("impute_missing does not support sparse matrices. Pass a dense array.")

    def copy_chunk(chunk: LocalSource) -> Array:
        values = chunk.read_block(*(slice(0, size) for size in chunk.shape[-2:]))
        chunk.validate_result(values)  # infinity is not a missing value
        return chunk.backend.copy(values)

    return source.map_chunks(copy_chunk, source.known_shape[-1], source.stored_dtype)


def _create_supplementary_source(
    other: Any, *, allows_missing: bool
) -> tuple[LocalSource, FeatureNames]:
    if is_dask_array(other):
        raise ValueError("other is a Dask array, which is not supported. Pass other.compute().")
    if hasattr(other, "to_frame"):  # a series
        other = other.to_frame()
    values, names = extract_values_and_names(other, allows_missing=allows_missing)
    if len(np.shape(values)) == 1:
        values = convert_to_dense(values, "other")[:, None]
    if not hasattr(values, "nnz"):
        values = convert_to_dense(values, "other")
        validate_real_dtype(get_backend(values), values.dtype, "other")
    source = create_local_source(values)
    validate_shape(source.shape, "other")
    with source.backend.select_device():
        searched = source
        if allows_missing and isinstance(source, DenseSource):
            xp, array = source.backend.xp, source.array
            searched = source.replace_array(xp.where(xp.isnan(array), xp.zeros_like(array), array))
        error = searched.find_nonfinite_value()
    if error:
        raise ValueError(str(error).replace("X contains", "other contains", 1))
    return source, names


def _validate_same_rows(x: Any, other: Any, row_count: int, other_row_count: int) -> None:
    if row_count != other_row_count or row_count < 2:
        raise ValueError(
            f"X has {row_count} rows and other has {other_row_count}. "
            "Pass the same rows in both, and at least 2."
        )
    if hasattr(x, "iloc") and hasattr(other, "iloc") and not x.index.equals(other.index):
        raise ValueError(
            "X and other have different indices, so their rows may not correspond. "
            "Pass other.loc[X.index], or other.to_numpy() to match the rows by position."
        )
