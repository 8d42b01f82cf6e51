"""The first pass over the data: means, sums of squares and, on request, the scatter matrix."""

import numpy as np

from pca_xp._backends.preprocessing import Block, DType, Preprocessing, preprocess
from pca_xp._backends.protocol import BlockKernels
from pca_xp._core.errors import InsufficientPrecisionError
from pca_xp._core.floating_point import (
    SAFE_MAGNITUDES,
    HostArray,
    RoundingError,
    is_true_for_all,
    split_mean,
)
from pca_xp._data import scaling
from pca_xp._data.local import LocalSource
from pca_xp._data.resolution import (
    describe_resolution,
    exclude_varying_columns,
    get_initial_resolution,
)
from pca_xp._data.standardization import upload_preprocessing
from pca_xp._data.statistics import SufficientStatistics, compute_outer_product

_MAX_PASSES = 8
_MIN_SQUARE, _MAX_SQUARE = (limit**2 for limit in SAFE_MAGNITUDES[64])


def compute_local_statistics(
    source: LocalSource, kernels: BlockKernels, *, with_scatter: bool, is_per_column: bool
) -> SufficientStatistics:
    """Return the statistics of `source`, in one pass unless its results call for another.

    Subtracting an estimate of the mean before any product keeps the digits that a large mean would
    cancel. With `is_per_column`, even the smallest column is accurate relative to its own norm.
    """
    dtype, statistics = kernels.dtype, None
    if with_scatter and source.backend.get_bits(dtype) == 64 and source.is_small:
        statistics = _compute_small_statistics(source, dtype, is_per_column)
    statistics = statistics or _compute_by_blocks(source, kernels, with_scatter, is_per_column)
    if is_per_column and statistics.resolutions:
        return exclude_varying_columns(source, statistics, dtype)
    return statistics


def _compute_by_blocks(
    source: LocalSource, kernels: BlockKernels, with_scatter: bool, is_per_column: bool
) -> SufficientStatistics:
    backend, dtype, weight_sum = source.backend, kernels.dtype, source.weight_sum
    bits = backend.get_bits(dtype)
    is_float16 = with_scatter and kernels.requires_scaling
    mean_estimate, scale_factors = _estimate_mean_and_scale(source, dtype, is_float16)
    pass_count, is_range_known = 0, False
    while True:
        preprocessing = upload_preprocessing(backend, dtype, mean_estimate, None, scale_factors)
        sums, raw_squares, scatter_matrix = source.sum_columns(
            kernels, preprocessing, with_gram_matrix=with_scatter
        )
        pass_count += 1
        if not is_range_known:
            is_range_known = True
            extra_pass_count, exact_factors = _correct_scale(
                source, dtype, mean_estimate, scale_factors, raw_squares, is_per_column
            )
            pass_count += extra_pass_count
            if exact_factors is not None:
                scale_factors = exact_factors
                continue
        correction = sums / weight_sum
        squares = np.maximum(raw_squares - sums * correction, 0.0)
        mean_low = correction if scale_factors is None else correction * scale_factors
        if not with_scatter and (raw_squares <= 4 * squares).all():
            cancellation = np.zeros(1)  # a sufficient test, which is cheaper for wide data
            break
        cancellation = _measure_cancellation(raw_squares, squares, scale_factors, is_per_column)
        if (cancellation <= 3).all():
            break
        improved_estimate, _ = split_mean(mean_estimate, mean_low, bits)
        if (improved_estimate == mean_estimate).all():
            break
        if pass_count >= _MAX_PASSES:
            if is_float16:
                raise InsufficientPrecisionError(f"the mean is inexact after {pass_count} passes")
            break
        # Deviations from the new estimate may be too small for the current float16 scale.
        mean_estimate, is_range_known = improved_estimate, not is_float16

    if scatter_matrix is not None:
        scaled_correction = correction * weight_sum**0.5
        scatter_matrix -= compute_outer_product(backend, scaled_correction, scatter_matrix.dtype)
    # The correction was one more eigenvalue of the matrix that the kernels formed.
    per_diagonal, per_eigenvalue = kernels.get_error_bound(is_formed=True)
    per_diagonal += per_eigenvalue * float(cancellation.clip(max=3).sum(axis=-1).max())
    return SufficientStatistics(
        backend=backend,
        bits=backend.get_bits(source.dtype),
        weight_sum=weight_sum,
        row_count=source.positive_weight_row_count,
        mean_high=mean_estimate,
        mean_low=mean_low,
        sums_of_squares=squares,
        scatter_matrix=scatter_matrix,
        scale_factors=scale_factors,
        rounding_error=RoundingError(per_diagonal, per_eigenvalue),
        resolutions=describe_resolution(backend, source.stored_dtype)[0],
        pass_count=pass_count,
    )


def _compute_small_statistics(
    source: LocalSource, dtype: DType, is_per_column: bool
) -> SufficientStatistics | None:
    """Center one float64 block on the device. Return None if its squares are out of range."""
    backend, (row_count, feature_count) = source.backend, source.shape[-2:]
    values = source.read_block(slice(0, row_count), slice(0, feature_count))
    # Indexing a tensor takes longer than the arithmetic here, so a matrix avoids it.
    is_batched = len(source.shape) > 2
    first_row = backend.cast(values[..., 0, :], dtype)
    mean_high = first_row[..., None, :] if is_batched else first_row
    centered = preprocess(backend, Block(values), Preprocessing(mean_high))
    correction = backend.compute_column_sums(centered) / row_count
    centered -= correction[..., None, :] if is_batched else correction
    scatter_matrix = backend.compute_gram_matrix(centered)
    mean_high, mean_low, squares = backend.read_arrays(
        first_row, correction, backend.get_diagonal(scatter_matrix)
    )
    largest = squares.max(axis=-1)
    smallest = squares.min(axis=-1) if is_per_column else largest
    if not is_true_for_all((smallest > _MIN_SQUARE) & (largest < _MAX_SQUARE)):
        return None
    return SufficientStatistics(
        backend=backend,
        bits=backend.get_bits(source.dtype),
        weight_sum=source.weight_sum,
        row_count=row_count,
        mean_high=mean_high.copy(),  # which may be a view of the caller's array
        mean_low=mean_low,
        sums_of_squares=squares,
        scatter_matrix=scatter_matrix,
        resolutions=get_initial_resolution(source, mean_high, smallest if is_per_column else None),
    )


def _estimate_mean_and_scale(
    source: LocalSource, dtype: DType, is_float16: bool
) -> tuple[HostArray, HostArray | None]:
    """Return the mean of a row sample, which is exact for a constant column, and scale factors."""
    backend, xp, sample = source.backend, source.backend.xp, source.read_sample_rows()
    if sample is None:
        return np.zeros(source.shape[-1]), None
    sample = backend.cast(sample, dtype)
    differences = sample - sample[..., :1, :]
    mean = sample[..., 0, :] + xp.mean(differences, axis=-2)
    if not is_float16:
        return backend.to_host(mean).astype(np.float64), None
    mean, deviations = backend.read_arrays(mean, xp.max(xp.abs(differences), axis=-2))
    scale_factors = scaling.estimate_float16_scale(source, deviations.astype(np.float64))
    return mean.astype(np.float64), scale_factors


def _correct_scale(
    source: LocalSource,
    dtype: DType,
    mean: HostArray,
    float16_factors: HostArray | None,
    squares: HostArray,
    is_per_column: bool,
) -> tuple[int, HostArray | None]:
    """Return the number of passes made, and the scale factors if the first pass must be redone."""
    bits = source.backend.get_bits(dtype)
    if float16_factors is None:
        if scaling.is_in_range(source, squares, bits, is_per_column=is_per_column):
            return 0, None
        deviations = scaling.compute_max_deviations(source, mean, dtype)
        return 1, scaling.select_scale(source, deviations, bits, is_per_column=is_per_column)
    if scaling.is_in_float16_range(source, squares, float16_factors, is_per_column=is_per_column):
        return 0, None
    deviations = scaling.compute_max_deviations(source, mean, dtype)
    return 1, scaling.select_float16_scale(source, squares, deviations)


def _measure_cancellation(
    raw_squares: HostArray, squares: HostArray, scale_factors: HostArray | None, is_per_column: bool
) -> HostArray:
    """Return what correcting the mean removed from each column, relative to what is left."""
    removed, reference = raw_squares - squares, squares
    if not is_per_column:
        if scale_factors is not None:
            weights = (scale_factors / scale_factors.max(axis=-1, keepdims=True)) ** 2
            removed, reference = removed * weights, reference * weights
        reference = reference + reference.sum(axis=-1, keepdims=True) / (3 * reference.shape[-1])
    return np.where(removed > 0, removed / reference, 0.0)
