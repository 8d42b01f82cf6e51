"""How features and rows relate to the components.

The definitions are those of Abdi and Williams 2010, "Principal component analysis".
"""

import operator

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import Array, Block, preprocess
from pca_xp._backends.registry import get_backend
from pca_xp._core.errors import InvalidStateError
from pca_xp._core.floating_point import HostArray
from pca_xp._data.local import LocalSource
from pca_xp._data.partition import Partition
from pca_xp._data.source import Source
from pca_xp._model.diagnostics import convert_for_source, map_rows
from pca_xp._model.model import Model, get_resolved_mask

_MAX_CORRELATION_ERROR = 0.01
# An iteration from random vectors leaves an error of eps in every loading. A direct solver keeps
# the loadings of a small column accurate far below that.
_DIRECT_SOLVER_NAMES = "covariance_eigh", "gram_eigh", "full"
_DIRECT_ERROR_FACTOR = 1e-4


def get_scaled_column_norms(model: Model) -> HostArray:
    """Return the norm of each centered column, divided by its scale."""
    norms, scale = model.annotations.column_norms, model.host_vectors.scale
    if norms is None:
        raise InvalidStateError(
            "This model comes from an older file, which lacks the variances of the columns. "
            "Refit it on the data, and save it again."
        )
    return np.asarray(norms, np.float64) / (1.0 if scale is None else scale)


def compute_rounding_norm(model: Model) -> float:
    """Return the norm up to which a part of the training data is rounding error."""
    vectors = model.host_vectors
    if vectors.resolved is None:
        return model.floor * float(vectors.singular_values[0])
    # The columns differ so much in scale that the fit has resolved each at its own.
    return model.floor * float(vectors.singular_values[vectors.resolved > 0].min())


def compute_correlations(model: Model) -> Array:
    """Return the correlation of each column of the training data with each score: (..., d, k)."""
    backend, vectors, means = model.backend, model.host_vectors, model.annotations.column_means
    eps, largest = backend.get_eps(model.dtype), vectors.singular_values[..., None, :1]
    unit = np.where(largest > 0, largest, 1.0)  # in which no product below overflows
    norms = get_scaled_column_norms(model)[..., None] / unit
    mean = vectors.mean_high if means is None else np.asarray(means, np.float64)
    mean = mean if vectors.scale is None else mean / vectors.scale
    mean_norms = (mean * np.sqrt(model.weight_sum))[..., None] / unit
    is_resolved = get_resolved_mask(vectors, model.floor)[..., None, :]
    is_defined = (norms > eps / 2 * abs(mean_norms)) & is_resolved

    components = backend.to_host(model.components).astype(np.float64).mT
    score_norms = vectors.singular_values[..., None, :] / unit
    products, errors = components * score_norms**2, eps * score_norms**2
    if model.solver_name in _DIRECT_SOLVER_NAMES:
        errors = errors * (_DIRECT_ERROR_FACTOR if vectors.resolved is None else 0)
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
        squares = backend.compute_squared_norms(centered)[..., None]
        return backend.matmul(centered, model.components.mT) ** 2 / xp.clip(squares, min=1.0)

    return map_rows(model, source, map_block, model.component_count, source.dtype)


def correlate_columns(scores: Array, other: LocalSource) -> Array:
    """Return the correlations (m, k) of the columns of `other`, each over its finite entries."""
    backend = get_backend(scores)
    xp, dtype = backend.xp, backend.accumulation_dtype
    scores = backend.cast(scores, dtype)
    scores = _normalize_columns(backend, scores, xp.isfinite(scores))

    def correlate_block(block: Block) -> list[Array]:
        values = backend.transfer_array(block.values, other.backend, dtype)
        is_observed = xp.isfinite(values)
        columns = _normalize_columns(backend, values, is_observed).mT
        observed = backend.cast(is_observed, dtype).mT
        counts = xp.clip(xp.sum(observed, axis=-1, keepdims=True), min=1.0)
        score_squares = observed @ (scores * scores)
        variations = score_squares - (observed @ scores) ** 2 / counts
        squares = variations * backend.compute_squared_norms(columns)[:, None]
        is_defined = (squares > 0) & (variations > 100 * backend.get_eps(dtype) * score_squares)
        correlations = (columns @ scores) / xp.sqrt(xp.where(is_defined, squares, 1.0))
        return [xp.where(is_defined, xp.clip(correlations, -1.0, 1.0), 0.0)]

    return xp.concat(other.reduce_blocks(correlate_block, operator.iadd, Partition(True, 16)))


def _normalize_columns(backend: Backend, values: Array, is_observed: Array) -> Array:
    """Center the observed entries and scale them into [-1, 1]. Constant columns become 0."""
    xp = backend.xp
    minima = backend.detach(xp.min(xp.where(is_observed, values, np.inf), axis=0))
    shifted = xp.where(is_observed, values - minima, 0.0)
    ranges = backend.detach(xp.max(shifted, axis=0))
    is_varying = ranges > 2 * backend.get_eps(values.dtype) * xp.abs(minima)
    shifted = shifted / xp.where(is_varying, ranges, np.inf)
    counts = xp.clip(xp.sum(backend.cast(is_observed, values.dtype), axis=0), min=1.0)
    return xp.where(is_observed, shifted - xp.sum(shifted, axis=0) / counts, 0.0)
