"""How features and rows relate to the components.

The definitions are those of Abdi and Williams 2010, "Principal component analysis".
"""

import operator
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array, Block, preprocess
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import InvalidStateError
from pca_xp._data.source import LocalSource, Partition, Source
from pca_xp._data.validation import validate_weights
from pca_xp._model.diagnostics import convert_for_source, map_rows
from pca_xp._model.model import Model, compute_significance_mask

_MAX_CORRELATION_ERROR = 0.01
# An iteration from random vectors leaves an error of eps in every loading. A direct solver keeps
# the loadings of a small column accurate far below that.
_DIRECT_SOLVER_NAMES = "covariance_eigh", "gram_eigh", "full"
_DIRECT_ERROR_FACTOR = 1e-4


def get_scaled_column_norms(model: Model) -> HostArray:
    """Return the norm of each centered column, divided by its scale."""
    norms, scale = model.column_statistics.column_norms, model.host_vectors.scale
    if norms is None:
        raise InvalidStateError(
            "This model comes from an older file, which lacks the variances of the columns. "
            "Refit it on the data, and save it again."
        )
    return np.asarray(norms, np.float64) / (1.0 if scale is None else scale)


def compute_rounding_norm(model: Model) -> float:
    """Return the norm up to which a part of the training data is rounding error."""
    vectors = model.host_vectors
    if vectors.significance_mask is None:
        return model.floor * float(vectors.singular_values[0])
    # The columns differ so much in scale that the fit has resolved each at its own.
    return model.floor * float(vectors.singular_values[vectors.significance_mask > 0].min())


def get_loading_error(model: Model) -> float:
    """Return the rounding error of an entry of a component."""
    eps = model.backend.get_eps(model.dtype)
    if model.solver_name not in _DIRECT_SOLVER_NAMES:
        return eps
    return eps * (_DIRECT_ERROR_FACTOR if model.host_vectors.significance_mask is None else 0)


def find_varying_columns(model: Model) -> HostArray:
    """Return which columns vary by more than their own rounding: (..., d)."""
    statistics = model.column_statistics
    assert statistics.column_norms is not None
    means = statistics.column_means
    mean = model.host_vectors.mean_high if means is None else means
    deviations = statistics.column_norms / np.sqrt(model.weight_sum)
    is_varying = deviations > model.backend.get_eps(model.dtype) / 2 * abs(mean)
    if statistics.is_exact is None:  # as in an older file
        return is_varying
    return is_varying | (deviations * statistics.is_exact > 0)


def compute_correlations(model: Model) -> Array:
    """Return the correlation of each column of the training data with each score: (..., d, k)."""
    backend = model.backend
    vectors = model.host_vectors
    means = model.column_statistics.column_means
    eps, largest = backend.get_eps(model.dtype), vectors.singular_values[..., None, :1]
    unit = np.where(largest > 0, largest, 1.0)  # in which no product below overflows
    norms = get_scaled_column_norms(model)[..., None] / unit
    mean = vectors.mean_high if means is None else np.asarray(means, np.float64)
    mean = mean if vectors.scale is None else mean / vectors.scale
    mean_norms = (mean * np.sqrt(model.weight_sum))[..., None] / unit
    is_significant = compute_significance_mask(vectors, model.floor)[..., None, :]
    is_defined = find_varying_columns(model)[..., None] & is_significant

    components = backend.to_host(model.components).astype(np.float64).mT
    score_norms = vectors.singular_values[..., None, :] / unit
    products, errors = components * score_norms**2, get_loading_error(model) * score_norms**2
    if means is not None:  # the fit has the second moments about zero
        score_means = mean_norms.mT @ components
        products = products - mean_norms * score_means
        errors = errors + 8 * eps * np.hypot(norms, mean_norms) * score_norms
        score_norms = np.sqrt(np.maximum(score_norms**2 - score_means**2, 0))
    divisors = np.where(is_defined, norms * score_norms, np.inf)
    if (is_inaccurate := errors > _MAX_CORRELATION_ERROR * divisors).any():
        cause = "a much larger column" if means is None else "the means, with center=False"
        raise InvalidStateError(
            f"A {model.dtype} fit does not determine the correlations of column "
            f"{np.argwhere(is_inaccurate)[0, -2]}, whose variance is negligible relative to "
            f"{cause}. Call correlate_features(X, X), or fit in float64 or with standardize=True."
        )
    return backend.from_host(np.clip(products / divisors, -1, 1), model.dtype)


def compute_cos2(model: Model, source: Source) -> Array:
    """Return each squared score over the squared length of its centered row; 0 at the mean."""
    model = convert_for_source(model, source)
    backend, xp = model.backend, model.backend.xp

    def map_block(values: Array) -> Array:
        centered = preprocess(backend, Block(values), model.preprocessing)
        largest = backend.detach(xp.max(xp.abs(centered), axis=-1, keepdims=True))
        centered = centered / xp.where(largest == 0, 1.0, largest)  # its square may overflow
        squares = backend.linalg.compute_squared_norms(centered)[..., None]
        return backend.linalg.matmul(centered, model.components.mT) ** 2 / xp.clip(squares, min=1.0)

    return map_rows(model, source, map_block, model.component_count, source.dtype)


def compute_principal_angles(first: Model, second: Model) -> Array:
    """Return the angles between two subspaces, ascending (Knyazev and Argentati 2002).

    A cosine alone rounds to 1 below the root of eps, so each angle also uses its sine.
    """
    backend = first.backend if first.backend.supports_float64 else NUMPY_BACKEND
    xp, dtype = backend.xp, backend.accumulation_dtype

    def orthonormalize_components(model: Model) -> Array:
        # The rounding of the components to float32 would otherwise count as an angle.
        rows = backend.transfer_array(model.components, model.backend, dtype)
        return backend.linalg.solve_cholesky_factor(rows @ rows.mT, rows)

    with backend.enforce_full_precision():
        models = sorted((first, second), key=lambda model: model.component_count)
        smaller, larger = map(orthonormalize_components, models)
        overlaps = smaller @ larger.mT
        cosines = backend.linalg.call_linalg("svdvals", overlaps)
        sines = backend.linalg.call_linalg("svdvals", smaller - overlaps @ larger)
        angles = xp.atan2(xp.flip(sines, axis=-1), cosines)
        return first.backend.transfer_array(angles, backend, first.dtype)


def correlate_with_scores(
    model: Model, scores: Array, other: LocalSource, sample_weight: Any
) -> Array:
    """Return the correlations (m, k) of the columns of `other`; 0 for an insignificant score."""
    backend = get_backend(scores)
    with backend.enforce_full_precision():
        if not backend.xp.all(backend.xp.isfinite(scores)):
            raise ValueError("X contains infinity or NaN. Drop such rows.")
        if sample_weight is not None:
            sample_weight = validate_weights(sample_weight, backend, (scores.shape[0],))
        values = _correlate_columns(scores, other, sample_weight)
        values *= backend.from_host(
            compute_significance_mask(model.host_vectors, model.floor), values.dtype
        )
        return backend.cast(values, backend.get_working_dtype(scores.dtype))


def _correlate_columns(scores: Array, other: LocalSource, weights: Array | None) -> Array:
    """Return the correlations (m, k) of the columns of `other`, each over its finite entries."""
    backend = get_backend(scores)
    xp, dtype = backend.xp, backend.accumulation_dtype
    scores = backend.cast(scores, dtype)
    weights = xp.ones_like(scores[:, :1]) if weights is None else weights[:, None]
    scores = _normalize_columns(backend, scores, weights)

    def correlate_block(block: Block) -> list[Array]:
        values = backend.transfer_array(block.values, other.backend, dtype)
        entry_weights = xp.where(xp.isfinite(values), weights, 0.0)
        columns = _normalize_columns(backend, values, entry_weights).mT
        entry_weights = entry_weights.mT
        totals = xp.sum(entry_weights, axis=-1, keepdims=True)
        score_squares = entry_weights @ (scores * scores)
        variations = score_squares - (entry_weights @ scores) ** 2 / xp.where(
            totals > 0, totals, 1.0
        )
        weighted = columns * entry_weights
        squares = variations * backend.linalg.compute_row_products(weighted, columns)[:, None]
        is_defined = (squares > 0) & (variations > 100 * backend.get_eps(dtype) * score_squares)
        correlations = (weighted @ scores) / xp.sqrt(xp.where(is_defined, squares, 1.0))
        return [xp.where(is_defined, xp.clip(correlations, -1.0, 1.0), 0.0)]

    return xp.concat(
        other.reduce_blocks(
            correlate_block, operator.iadd, Partition(by_columns=True, min_block_length=16)
        )
    )


def _normalize_columns(backend: Backend, values: Array, weights: Array) -> Array:
    """Center the entries of positive weight and scale them into [-1, 1]. All others become 0."""
    xp, is_counted = backend.xp, weights > 0
    minima = backend.detach(xp.min(xp.where(is_counted, values, np.inf), axis=0))
    shifted = xp.where(is_counted, values - minima, 0.0)
    ranges = backend.detach(xp.max(shifted, axis=0))
    is_varying = ranges > 2 * backend.get_eps(values.dtype) * xp.abs(minima)
    shifted = shifted / xp.where(is_varying, ranges, np.inf)
    totals = xp.sum(weights, axis=0)
    means = xp.sum(shifted * weights, axis=0) / xp.where(totals > 0, totals, 1.0)
    return xp.where(is_counted, shifted - means, 0.0)
