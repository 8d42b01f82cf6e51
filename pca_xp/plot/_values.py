"""The values that the plots and the report show, as NumPy arrays."""

import copy
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._core.dtype_limits import HostArray
from pca_xp._data.dispatch import is_dask_array
from pca_xp._estimator.pca import PCA, get_fit_parameters
from pca_xp._fit.parallel_analysis import simulate_thresholds
from pca_xp._fit.planner import create_options


class RowDistances(NamedTuple):
    values: HostArray  # (n, 2): T² and the reconstruction error
    limits: tuple[float, float]  # for training rows if those are given, and otherwise for new rows
    has_errors: bool  # False if the reconstruction errors are zero up to rounding
    outlier_indices: HostArray  # by descending ratio to a limit
    outlier_names: list[str]  # of the first of those


def convert_to_numpy(x: Any) -> HostArray:
    return get_backend(x).to_host(x) if is_array(x) and not is_dask_array(x) else np.asarray(x)


def stack_columns(columns: Sequence[Array]) -> HostArray:
    """Return a float64 matrix with each of the flattened `columns`."""
    return np.stack([convert_to_numpy(c).ravel() for c in columns], axis=1, dtype=np.float64)


def convert_labels(labels: Any, row_count: int) -> HostArray | None:
    if labels is not None:
        labels = convert_to_numpy(labels).ravel()
        _validate_length(labels, "labels", row_count, "row")
    return labels


def get_feature_names(pca: PCA, feature_names: Sequence[str] | None) -> list[str]:
    state = pca.fit_state_
    names = state.feature_names if feature_names is None else feature_names
    if names is None:
        return [f"x{i}" for i in range(state.feature_count)]
    _validate_length(names, "feature_names", state.feature_count, "feature")
    return list(names)


def select_top_features(
    values: HostArray, names: Sequence[str], top: int
) -> tuple[list[str], HostArray]:
    """Return the names and the `top` rows of `values`, by descending norm."""
    if top < 1:
        raise ValueError(f"top must be >= 1; got {top}.")
    order = np.argsort(-np.hypot.reduce(abs(values), axis=1), kind="stable")[:top]
    return [names[i] for i in order], values[order]


def get_variance_shares(pca: PCA) -> HostArray:
    """Return each component's share of the variance. Raises ValueError for another model."""
    pca.fit_state_.validate_pca()
    return pca.summary().share


def compute_threshold_shares(pca: PCA) -> HostArray:
    """Return the thresholds of a parallel analysis as shares of variance, k or more."""
    model = pca.fit_state_.get_model()
    if (variances := model.column_statistics.parallel_variances) is not None:
        deviations = np.sqrt(variances)
    elif model.column_statistics.column_means is not None:
        raise ValueError("parallel=True requires a fit with center=True. Pass parallel=False.")
    else:
        with model.backend.enforce_full_precision():
            deviations = simulate_thresholds(model, create_options(get_fit_parameters(pca)).seed)
    summary = pca.summary()
    return (deviations / (summary.standard_deviation[0] or 1)) ** 2 * summary.share[0]


def compute_scores(pca: PCA, x: Any) -> Array:
    estimator = copy.copy(pca).set_output(transform="default")
    if pca.whiten == "zca":  # whose outputs are features, not components
        estimator.set_params(whiten=False)
    return estimator.transform(x)


def compute_row_distances(
    pca: PCA,
    x: Any,
    alpha: float,
    row_names: Sequence[Any] | None,
    top: int,
    *,
    sample_weight: Any = None,
    is_training_sample: bool = False,
) -> RowDistances:
    """`is_training_sample` states that `x` has rows of the fit, even if it lacks some of them."""
    if top < 0:
        raise ValueError(f"top must be >= 0; got {top}.")
    found = pca.compute_outlier_limits(x, alpha, sample_weight=sample_weight)
    limits = found.hotelling_t2, found.reconstruction_error
    if found.is_training_data or is_training_sample:
        limits = found.training_hotelling_t2, found.training_reconstruction_error
    values = stack_columns([pca.hotelling_t2(x), pca.reconstruction_error(x)])
    if row_names is None:
        row_names = x.index if hasattr(x, "iloc") else range(len(values))
    _validate_length(row_names, "row_names", len(values), "row")
    ratios = (values / [limits[0], limits[1] or np.inf]).max(axis=1)
    indices = np.flatnonzero(ratios > 1)
    indices = indices[np.argsort(-ratios[indices], kind="stable")]
    by_position = getattr(row_names, "iloc", row_names)
    return RowDistances(
        values=values,
        limits=limits,
        has_errors=found.method != "rounding",
        outlier_indices=indices,
        outlier_names=[str(by_position[int(i)]) for i in indices[:top]],
    )


def _validate_length(values: Sized, name: str, count: int, unit: str) -> None:
    if len(values) != count:
        raise ValueError(f"Got {len(values)} {name} for {count} {unit}s. Pass one for each {unit}.")
