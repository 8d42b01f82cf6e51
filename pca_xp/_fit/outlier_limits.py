"""The values of Hotelling's T² and of the reconstruction error that chance rarely exceeds.

The components adapt to the training rows, so those have larger scores and smaller errors than new
rows. The limits for training rows follow from the spectrum, and those for new rows from
held-out rows.
"""

import math
import operator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array, Block, preprocess
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import InvalidStateError, RangeError
from pca_xp._core.options import Options
from pca_xp._data.dispatch import attach_sample_weight
from pca_xp._data.source import LocalSource, Partition, Source, add_in_place
from pca_xp._fit.pipeline import fit_source
from pca_xp._model.interpretation import compute_rounding_norm
from pca_xp._model.model import Model, compute_significance_mask
from pca_xp._model.ranges import compute_deviations
from pca_xp._model.transforms import whiten_scores

_MAX_COVARIANCE_SIZE = 2048  # of the residuals; beyond it, the moments of the errors replace it
_FOLD_COUNT = 20  # so that each refit has 95% of the rows
# Folds are refitted until this many rows have been held out; for large data, fewer suffice.
_HELD_OUT_ROW_COUNTS, _MAX_SMALL_DATA_ELEMENTS = (1000, 100), 2_000_000
_MAX_ROBUST_DEVIATIONS = 8  # a held-out row that is further from the median is an outlier itself
_MAX_TRAINING_MISMATCH = 0.01  # of the sums that identify the training data


@dataclass(frozen=True)
class OutlierLimits:
    """The limits that `PCA.compute_outlier_limits` returns. A row above a limit is an outlier.

    Attributes
    ----------
    hotelling_t2, reconstruction_error : float
        The limits for new rows, of the `PCA` methods of the same names.
    training_hotelling_t2, training_reconstruction_error : float
        The limits for the rows of the fit.
    method : "moments" or "rounding"
        "rounding" means that the components reproduce the training data. The limits of the
        error are then above any rounding error.
    is_training_data : bool
        Whether the limits were computed from the rows of the fit.
    """

    hotelling_t2: float  # for new rows, like `reconstruction_error`
    reconstruction_error: float
    # "rounding" if the components reproduce the training data, so that no error is an outlier.
    method: Literal["moments", "rounding"]
    training_hotelling_t2: float = math.nan  # for the rows of the fit
    training_reconstruction_error: float = math.nan
    is_training_data: bool = False  # whether the limits were computed from the rows of the fit


class _Distances(NamedTuple):
    """One entry for each row. The errors are divided by the square of a common unit."""

    hotelling_t2: HostArray
    errors: HostArray
    weights: HostArray

    def select_rows(self, is_selected: HostArray) -> "_Distances":
        return _Distances._make(values[is_selected] for values in self)


def compute_outlier_limits(
    model: Model,
    source: Source,
    weights: Array | None,
    options: Options,
    alpha: float,
    *,
    is_imputed: bool,
) -> OutlierLimits:
    """Return the limits for the significance level `alpha`, from training or held-out rows."""
    import scipy.special  # takes longer to import than this package

    vectors, n, source = model.host_vectors, float(model.weight_sum), source.detach_gradients()
    k = int(compute_significance_mask(vectors, model.floor).sum())
    if not 0 < k < n:
        raise InvalidStateError(
            f"Outlier limits require 1 to n_samples - 1 components of nonzero variance, but the "
            f"fit has {k}, and n_samples={n}. Fit fewer components, of data that vary."
        )
    discarded_norm = float(vectors.discarded_norm[0])
    has_residuals = discarded_norm > compute_rounding_norm(model)
    # Without residuals, the errors are those of subtracting the reconstruction.
    norm = discarded_norm if has_residuals else model.floor * float(vectors.singular_values[0])
    unit = norm / math.sqrt(n)  # in which the mean error of the training rows is 1
    weighted = attach_sample_weight(source, weights)
    distances = _compute_distances(model, weighted, unit)
    if (row_count := np.count_nonzero(distances.weights)) < 2:
        raise ValueError(
            f"X has {row_count} row(s), but the limits require the spread of at least 2. "
            "Pass the training data, or other rows without outliers."
        )
    weight_sum, t2_sum, error_sum = (
        distances.weights @ x
        for x in (distances.weights > 0, distances.hotelling_t2, distances.errors)
    )
    ratios = [weight_sum / n, t2_sum / (k * (n - 1)), error_sum / n if has_residuals else 1]
    # Completing the rows again does not reproduce the imputation of the fit exactly.
    is_training = np.allclose(ratios[: 1 if is_imputed else 3], 1, rtol=_MAX_TRAINING_MISMATCH)
    is_training = bool(is_training and abs(weight_sum - n) < 0.5)
    held_out = (
        _cross_validate(source, distances.weights, options, k, unit) if is_training else distances
    )

    # The normalized scores are randomly oriented orthonormal vectors, in `size` dimensions.
    size = n - options.center
    share = scipy.special.betainccinv(k / 2, (size - k) / 2, alpha) if size > k else 1 + 1e-3
    error_limits, t2_limit = [n, n], _predict_limit(held_out.hotelling_t2, held_out.weights, alpha)
    if has_residuals:
        t2_limit = max(t2_limit, _compute_noise_limit(model, k, held_out, unit, alpha))
        # Imputed entries have smaller residuals, so the rows do not share one covariance.
        is_too_large = min(model.feature_count, len(distances.errors)) > _MAX_COVARIANCE_SIZE
        moments = (
            _compute_sample_moments(distances)
            if is_imputed or is_too_large or not is_training
            else _compute_spectral_moments(model, weighted, unit, size)
        )
        error_limits = [
            _predict_limit(held_out.errors, held_out.weights, alpha),
            _compute_pearson_limit(*moments, alpha),
        ]
    error_limit, training_error_limit = (float(limit) * unit * unit for limit in error_limits)
    if not math.isfinite(error_limit + training_error_limit):
        raise RangeError("The reconstruction errors of X overflow. Divide X by a large number.")
    return OutlierLimits(
        hotelling_t2=t2_limit,
        reconstruction_error=error_limit,
        method="moments" if has_residuals else "rounding",
        training_hotelling_t2=float(share * (n - 1) * size / n),
        training_reconstruction_error=training_error_limit,
        is_training_data=is_training,
    )


def _compute_residuals(model: Model, block: Block, unit: float) -> tuple[Array, Array]:
    """Return the scores of the block, and its residuals divided by `unit`."""
    backend = model.backend
    centered = preprocess(backend, block, model.preprocessing)
    scores = backend.linalg.matmul(centered, model.components.mT)
    return scores, backend.linalg.subtract_product(centered, scores, model.components) / unit


def _compute_distances(model: Model, source: Source, unit: float) -> _Distances:
    backend = source.backend
    model = model.convert_arrays(backend, backend.accumulation_dtype)

    def measure_block(block: Block) -> list[HostArray]:
        scores, residuals = _compute_residuals(model, Block(block.values), unit)
        norms = [
            backend.linalg.compute_squared_norms(x)
            for x in (whiten_scores(model, scores), residuals)
        ]
        roots = (
            backend.xp.ones_like(norms[0])
            if block.sqrt_weights is None
            else block.sqrt_weights[:, 0]
        )
        return [np.array(backend.read_arrays(*norms, roots * roots), np.float64)]

    def measure_chunk(chunk: LocalSource) -> list[HostArray]:
        blocks = chunk.reduce_blocks(measure_block, operator.iadd)
        if not all(np.isfinite(block).all() for block in blocks):
            chunk.validate_finite()
        return blocks

    return _Distances._make(
        np.concatenate(source.reduce_chunks(measure_chunk, operator.iadd), axis=1)
    )


def _cross_validate(
    source: Source, weights: HostArray, options: Options, component_count: int, unit: float
) -> _Distances:
    """Return the distances of some training rows from fits that exclude them."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))
    is_large = len(weights) * source.known_shape[-1] > _MAX_SMALL_DATA_ELEMENTS
    parts, held_out_count = [], 0
    for fold in np.array_split(rows, min(_FOLD_COUNT, len(rows))):
        is_held_out = np.isin(np.arange(len(weights)), fold)
        remaining = np.where(is_held_out, 0.0, weights)
        if held_out_count >= _HELD_OUT_ROW_COUNTS[is_large] or remaining.sum() <= 1.001:
            continue
        refit_options = options._replace(
            n_components=min(component_count, int(np.count_nonzero(remaining))),
            requires_relative_accuracy=True,
            svd_solver="auto",
        )
        model = fit_source(attach_sample_weight(source, remaining), refit_options)
        parts.append(
            _compute_distances(model, source, unit)
            ._replace(weights=weights)
            .select_rows(is_held_out)
        )
        held_out_count += len(fold)
    if held_out_count < 2:
        raise ValueError("The limits for new rows require a fit of at least 3 rows. Fit more rows.")
    return _Distances._make(np.concatenate(parts, axis=1))


def _predict_limit(values: HostArray, weights: HostArray, alpha: float) -> float:
    """Return the limit that a further value exceeds with the probability `alpha`.

    The cube root of a scaled χ² variable is nearly normal (Wilson and Hilferty 1931, "The
    distribution of chi-square"), so Student's prediction interval applies to it.
    """
    import scipy.special

    roots, weights = np.cbrt(values[weights > 0]), weights[weights > 0]
    deviations = abs(roots - np.median(roots))
    is_typical = deviations <= _MAX_ROBUST_DEVIATIONS * 1.48 * np.median(deviations)
    if np.count_nonzero(is_typical) > 1 and deviations[is_typical].any():
        roots, weights = roots[is_typical], weights[is_typical]
    count, mean = len(roots), np.average(roots, weights=weights)
    variance = np.average((roots - mean) ** 2, weights=weights) * (count + 1) / (count - 1)
    return float((mean - scipy.special.stdtrit(count - 1, alpha) * math.sqrt(variance)) ** 3)


def _compute_noise_limit(
    model: Model, count: int, held_out: _Distances, unit: float, alpha: float
) -> float:
    """Return the limit of T² if new rows vary along a component only as in a discarded direction.

    It is a lower bound. It matters for components of noise, whose held-out scores depend on each
    other so strongly that their spread is often far too small.
    """
    errors = held_out.errors[held_out.weights > 0]
    noise_variance = np.median(errors) / (model.feature_count - count)
    means = noise_variance * (unit / compute_deviations(model)[:count]) ** 2
    shares = means / (means.sum() or 1)
    return means.sum() * _compute_pearson_limit(2 * sum(shares**2), 8 * sum(shares**3), alpha)


def _compute_sample_moments(distances: _Distances) -> tuple[float, float]:
    """Return the second and third central moments of the errors, relative to their mean."""
    errors, weights = distances.errors, distances.weights
    deviations = errors / (np.average(errors, weights=weights) or 1) - 1
    return np.average(deviations**2, weights=weights), np.average(deviations**3, weights=weights)


def _compute_spectral_moments(
    model: Model, source: Source, unit: float, size: float
) -> tuple[float, float]:
    """Return the same moments for a Gaussian training row, given the spectrum of the residuals.

    Its error is a mean of those eigenvalues, with Dirichlet weights over `size` dimensions.
    """
    backend, xp = source.backend, source.backend.xp
    model = model.convert_arrays(backend, backend.accumulation_dtype)
    is_wide = model.feature_count > min(source.traits.row_count, _MAX_COVARIANCE_SIZE)

    def summarize_block(block: Block) -> list[Array]:
        residuals = _compute_residuals(model, block._replace(columns=None), unit)[1]
        return [residuals if is_wide else backend.linalg.compute_gram_matrix(residuals)]

    def merge_parts(first: list[Array], second: list[Array]) -> list[Array]:
        return first + second if is_wide else [add_in_place(first[0], second[0])]

    partition = Partition.for_gram_matrix(model.feature_count, source.traits.row_count)
    parts = source.reduce_chunks(
        lambda chunk: chunk.reduce_blocks(summarize_block, merge_parts, partition), merge_parts
    )
    matrix = backend.linalg.compute_gram_matrix(xp.concat(parts).mT) if is_wide else parts[0]
    # The mean eigenvalue is then 1.
    matrix = matrix * (size / xp.sum(backend.linalg.get_diagonal(matrix)))
    squares, cubes = (float(xp.sum(matrix * product)) for product in (matrix, matrix @ matrix))
    second, third = squares - size, cubes - 3 * squares + 2 * size
    return 2 * second / (size * (size + 2)), 8 * third / (size * (size + 2) * (size + 4))


def _compute_pearson_limit(variance: float, third_moment: float, alpha: float) -> float:
    """Return the upper quantile of the shifted χ² variable with the mean 1 and these moments."""
    import scipy.stats

    if not variance > 1e-12:
        return 1 + 1e-3  # all rows have the same error
    return float(
        scipy.stats.pearson3.isf(alpha, third_moment / variance**1.5, 1, math.sqrt(variance))
    )
