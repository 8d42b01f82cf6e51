"""The methods of `PCA` that apply a fit to rows."""

import functools
from typing import Any

import numpy as np

from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import wrap_public_members
from pca_xp._core.floating_point import HostArray
from pca_xp._data.dispatch import create_source, is_dask_array
from pca_xp._estimator import dataframes
from pca_xp._estimator.arguments import apply_rowwise, is_mapped_row
from pca_xp._estimator.base import BaseEstimator
from pca_xp._estimator.dataframes import FeatureNames
from pca_xp._estimator.frame_values import extract_values_and_names
from pca_xp._estimator.output_array import validate_output
from pca_xp._estimator.summary import Summary, create_summary
from pca_xp._model import diagnostics, likelihood
from pca_xp._model.transforms import apply_transform, transform_small_input


@wrap_public_members
class RowMethods(BaseEstimator):
    """Each method raises ValueError if finite input overflows the dtype of its result."""

    _output_prefix = "pca"

    def transform(self, X: Any, *, out: Any = None) -> Any:
        """Return the scores: (..., n, d) gives (..., n, k), or (..., n, d) with `whiten="zca"`.

        They are in the library and on the device of `X`. Floating input keeps its dtype.

        With `out`, a floating array or memory map of that shape, they are written into it a block
        at a time, and `out` is returned. If a row raises, earlier rows may have been written.
        """
        values, names = self._extract_values(X)
        if out is None:
            return self._transform_values(X, values, names)
        validate_output(out, values, len(self.get_feature_names_out()))
        transform = functools.partial(apply_transform, whitening=self._whitening)
        return self._apply_rowwise(transform, values, names, out)

    def inverse_transform(self, X: Any) -> Any:
        """Return the rows that have the scores `X`, in the units of the data: (..., d)."""
        if is_mapped_row(X):
            return self.inverse_transform(X[None])[0]
        model, whitening = self._model, self._whitening
        if (rows := transform_small_input(model, X, whitening, is_inverse=True)) is not None:
            return self._format_output(rows, self._get_input_names, X)
        values, names = extract_values_and_names(X)
        source = create_source(values)
        score_count = model.feature_count if whitening.kind == "zca" else model.component_count
        if source.known_shape[-1] != score_count:
            raise ValueError(
                f"X has {source.known_shape[-1]} columns, but the scores of this PCA have "
                f"{score_count}. Pass what transform returned."
            )
        if names and set(names) == set(score_names := tuple(self.get_feature_names_out())):
            dataframes.validate_feature_names(score_names, names)
        invert = functools.partial(apply_transform, whitening=whitening, is_inverse=True)
        rows = apply_rowwise(model, source, invert, self._get_parameters()["device"])
        return self._format_output(rows, self._get_input_names, X)

    def score_samples(self, X: Any) -> Array:
        """Return the log-likelihood of each row under probabilistic PCA: (...,).

        Raises ValueError if the model's covariance is singular.
        """
        return self._apply_rowwise(likelihood.compute_log_likelihood, *self._extract_values(X))

    def score(self, X: Any, y: Any = None) -> Any:
        """Return the mean of `score_samples(X)` as a float; for a batched fit, as an array."""
        scores = self.score_samples(X)
        if is_dask_array(scores):
            return float(scores.mean(dtype=np.float64).compute())
        backend = get_backend(scores)
        with backend.select_device():
            precise = backend.cast(scores, backend.accumulation_dtype)
            if self._model.batch_shape:
                return backend.cast(backend.xp.mean(precise, axis=-1), scores.dtype)
            mean = backend.xp.mean(precise)
        return mean if backend.is_transformed(mean) else float(mean)

    def hotelling_t2(self, X: Any) -> Array:
        """Return each row's squared Mahalanobis distance within the components: (...,)."""
        return self._apply_rowwise(diagnostics.compute_hotelling_t2, *self._extract_values(X))

    def reconstruction_error(self, X: Any) -> Array:
        """Return each row's squared distance from the components, after scaling: (...,)."""
        values, names = self._extract_values(X)
        return self._apply_rowwise(diagnostics.compute_reconstruction_error, values, names)

    def compute_residuals(self, X: Any) -> Any:
        """Return `X` minus its reconstruction from the components, in its own units: (..., d)."""
        residuals = self._apply_rowwise(diagnostics.compute_residuals, *self._extract_values(X))
        return self._format_output(residuals, self._get_input_names, X)

    def get_covariance(self) -> Array:
        """Return the covariance of probabilistic PCA, in the units of the data: (d, d)."""
        return likelihood.compute_covariance(self._model)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`. Raises ValueError if that is singular."""
        return likelihood.compute_precision(self._model)

    def summary(self) -> Summary:
        """Return a table of each component's variance. Raises ValueError for a batched fit."""
        return create_summary(self._model)

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """Return the names of the scores' columns: pca0, pca1, ..., or the input's with ZCA."""
        model, names = self._model, self._get_state().feature_names
        if input_features is not None:
            if dataframes.are_string_names(names):
                dataframes.validate_feature_names(names, tuple(input_features))
            names = tuple(input_features)
            if len(names) != model.feature_count:
                raise ValueError(
                    f"input_features should have length equal to the {model.feature_count} "
                    f"features of the fit, but has {len(names)}."
                )
        if self._whitening.kind == "zca":
            return np.asarray(names or self._get_input_names(), dtype=object)
        names = tuple(f"{self._output_prefix}{i}" for i in range(model.component_count))
        return np.asarray(names, dtype=object)

    def _transform_values(self, original: Any, values: Any, names: FeatureNames) -> Any:
        whitening = self._whitening
        scores = None if names else transform_small_input(self._model, values, whitening)
        if scores is None:
            transform = functools.partial(apply_transform, whitening=whitening)
            scores = self._apply_rowwise(transform, values, names)
        return self._format_output(scores, self.get_feature_names_out, original)
