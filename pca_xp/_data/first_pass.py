"""The first pass over the data: means, sums of squares and, on request, the scatter matrix.

It divides each column by a power of two where that keeps its products in range.
"""

import functools
from dataclasses import replace

import numpy as np

from pca_xp._backends.arrays import Array, Block, DType, Preprocessing, preprocess
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import BlockKernels, get_portable_kernels
from pca_xp._core.dtype_limits import (
    FLOAT16_MAGNITUDES,
    LIMITS,
    HostArray,
    RoundingError,
    round_to_power_of_two,
    split_mean,
)
from pca_xp._core.errors import InsufficientPrecisionError, RangeError
from pca_xp._data.centered import CenteredMatrix, Standardization, upload_preprocessing
from pca_xp._data.source import ColumnSums, LocalSource, Source
from pca_xp._data.statistics import (
    FLOAT64_ROUNDING,
    RANGE_FACTOR,
    SufficientStatistics,
    concatenate_statistics,
)

_MAX_PASSES = 8
# The relative deviation that a few operations leave in a constant, and the digits of each dtype.
# The coarser the dtype, the sooner a few units of rounding are real variation.
_FORMATS = {16: (2.0**-11, 11), 32: (2.0**-22, 24), 64: (2.0**-49, 53), 128: (2.0**-49, 64)}
_BFLOAT16_FORMAT = 2.0**-8, 8
_SAMPLE_TARGET = 16  # for the sample's largest deviation; float16 overflows 2,000 times higher
_MAX_FLOAT16_EXPONENT = 100  # beyond it, a scale factor or its reciprocal is no normal float32


def compute_statistics(
    source: Source, kernels: BlockKernels, *, with_scatter: bool, is_per_column: bool
) -> SufficientStatistics:
    """Return the statistics for a fit, in one pass unless its results call for another.

    Subtracting an estimate of the mean before any product keeps the digits that a large mean would
    cancel. With `is_per_column`, even the smallest column is accurate relative to its own norm.
    """
    if not isinstance(source, LocalSource):  # a second pass would cost more than float64 products
        return compute_streaming_statistics(source, with_scatter=with_scatter)
    backend, dtype, statistics = source.backend, kernels.dtype, None
    if not source.positive_weight_row_count:
        bits = backend.get_bits(source.dtype)
        return SufficientStatistics.create_empty(backend, bits, source.shape[-1])
    if with_scatter and backend.get_bits(dtype) == 64 and source.is_small:
        statistics = _compute_small_statistics(source, dtype, is_per_column)
    statistics = statistics or _compute_by_blocks(source, kernels, with_scatter, is_per_column)
    if is_per_column and statistics.constant_thresholds:
        return exclude_varying_columns(source, statistics, dtype)
    return statistics


def compute_streaming_statistics(
    source: Source, *, with_scatter: bool = True
) -> SufficientStatistics:
    """Return statistics that are accurate enough for any fit without another pass."""
    statistics = source.detach_gradients().reduce_chunks(
        functools.partial(_compute_float64_statistics, with_scatter=with_scatter),
        SufficientStatistics.merge_with,
        concatenate=None if with_scatter else concatenate_statistics,
    )
    # The first estimate of the mean may be a row of the data, which must not be stored.
    mean_high, mean_low = split_mean(statistics.mean_high, statistics.mean_low)
    return replace(statistics, mean_high=mean_high, mean_low=mean_low)


def _compute_float64_statistics(chunk: LocalSource, *, with_scatter: bool) -> SufficientStatistics:
    backend = chunk.backend
    kernels = get_portable_kernels(backend, backend.accumulation_dtype)
    can_form = with_scatter and backend.supports_float64
    statistics = compute_statistics(chunk, kernels, with_scatter=can_form, is_per_column=True)
    if can_form or not (with_scatter and statistics.row_count):
        return statistics
    # Without float64, QR reduces the rows without squaring, and the host forms the Gram matrix.
    norms = statistics.column_norms
    standardization = Standardization(statistics, center=True, column_scales=norms)
    factor = CenteredMatrix(
        source=chunk, standardization=standardization, kernels=kernels
    ).compute_r_factor()
    factor = backend.to_host(factor) * norms
    return replace(
        statistics,
        sums_of_squares=norms**2,
        scatter_matrix=factor.T @ factor,
        scale_factors=None,
        rounding_error=FLOAT64_ROUNDING,
    )


def _compute_by_blocks(
    source: LocalSource, kernels: BlockKernels, with_scatter: bool, is_per_column: bool
) -> SufficientStatistics:
    backend, dtype, weight_sum = source.backend, kernels.dtype, source.weight_sum
    bits = backend.get_bits(dtype)
    is_float16 = with_scatter and kernels.requires_scaling
    preprocessing = _estimate_preprocessing(source, dtype, is_float16)
    pass_count, is_range_known = 0, False
    while True:
        column_sums = source.sum_columns(kernels, preprocessing, with_gram_matrix=with_scatter)
        sums, raw_squares, mean_estimate, scale_factors = _read_pass(
            backend, column_sums, preprocessing
        )
        pass_count += 1
        if not is_range_known:
            is_range_known = True
            extra_pass_count, exact_factors = _correct_scale(
                source,
                dtype,
                mean_estimate,
                raw_squares,
                scale_factors,
                is_per_column=is_per_column,
            )
            pass_count += extra_pass_count
            if exact_factors is not None:
                preprocessing = upload_preprocessing(
                    backend, dtype, mean_estimate, None, exact_factors
                )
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
        preprocessing = upload_preprocessing(backend, dtype, improved_estimate, None, scale_factors)
        del column_sums, sums, raw_squares, correction, squares, mean_low  # for wide data's memory
        # Deviations from the new estimate may be too small for the current float16 scale.
        is_range_known = not is_float16

    scatter_matrix, centering = column_sums.gram_matrix, None
    if scatter_matrix is not None:
        row = _divide_by_weight_sum(source, column_sums.sums, 0.5, scatter_matrix.dtype)
        scatter_matrix -= row.mT * row
        if scale_factors is not None and _can_remove_scale(scale_factors, squares):
            assert preprocessing.scale is not None
            scatter_matrix *= preprocessing.scale.mT * preprocessing.scale
            squares, scale_factors = squares * scale_factors**2, None
    elif kernels.requires_scaling and scale_factors is None and (cancellation <= 3).all():
        mean_low_row = _divide_by_weight_sum(source, column_sums.sums, 1, dtype)
        centering = Preprocessing(preprocessing.mean_high, mean_low_row)
    # Add the rounding error of the rank-one mean correction to `per_diagonal`.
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
        constant_thresholds=describe_resolution(backend, source.stored_dtype)[0],
        pass_count=pass_count,
        centering=centering,
    )


def _read_pass(
    backend: Backend, column_sums: ColumnSums, preprocessing: Preprocessing
) -> tuple[HostArray, HostArray, HostArray, HostArray | None]:
    """Return the sums, the sums of squares, the mean and the scale of a pass, with one read."""
    rows = [
        row[..., 0, :] for row in (preprocessing.mean_high, preprocessing.scale) if row is not None
    ]
    vectors = backend.read_arrays(column_sums.sums, column_sums.sums_of_squares, *rows)
    sums, squares, mean, *scale = (vector.astype(np.float64, copy=False) for vector in vectors)
    return sums, squares, mean, scale[0] if scale else None


def _divide_by_weight_sum(source: LocalSource, sums: Array, power: float, dtype: DType) -> Array:
    """Return `sums / weight_sum**power` as a row."""
    divisor = source.backend.upload_scalars(source.weight_sum**power, sums.dtype)
    return source.backend.cast(sums[..., None, :] / divisor, dtype)


def _compute_small_statistics(
    source: LocalSource, dtype: DType, is_per_column: bool
) -> SufficientStatistics | None:
    """Center one float64 block on the device. Return None if its squares are out of range."""
    backend, row_count = source.backend, source.shape[-2]
    values: Array = source.array
    # Indexing a tensor takes longer than the arithmetic here, so a matrix avoids it.
    is_batched = len(source.shape) > 2
    first_row = backend.cast(values[..., 0, :], dtype)
    mean_high = first_row[..., None, :] if is_batched else first_row
    centered = preprocess(backend, Block(values), Preprocessing(mean_high))
    correction = backend.linalg.compute_column_sums(centered) / row_count
    centered -= correction[..., None, :] if is_batched else correction
    scatter_matrix = backend.linalg.compute_gram_matrix(centered)
    mean_high, mean_low, squares = backend.read_arrays(
        first_row, correction, backend.linalg.get_diagonal(scatter_matrix)
    )
    largest = squares.max(axis=-1)
    smallest = squares.min(axis=-1) if is_per_column else largest
    if not LIMITS[64].is_safe(np.array([smallest, largest]) if is_per_column else largest, 2):
        return None
    resolution = describe_resolution(backend, source.stored_dtype)[0]
    if is_per_column and not is_batched:  # a sufficient test that no column is constant
        limit = (RANGE_FACTOR * resolution) ** 2 * row_count * np.add.reduce(mean_high * mean_high)
        resolution = 0.0 if smallest > 2 * limit else resolution
    return SufficientStatistics(
        backend=backend,
        bits=backend.get_bits(source.dtype),
        weight_sum=source.weight_sum,
        row_count=row_count,
        mean_high=mean_high.copy(),  # `mean_high` may be a view of the caller's array
        mean_low=mean_low,
        sums_of_squares=squares,
        scatter_matrix=scatter_matrix,
        constant_thresholds=resolution,
    )


def _estimate_preprocessing(source: LocalSource, dtype: DType, is_float16: bool) -> Preprocessing:
    """Return the mean of a row sample, which is exact for a constant column, without a read."""
    backend, sample = source.backend, source.read_sample_rows()
    if sample is None:
        return upload_preprocessing(backend, dtype, np.zeros(source.shape[-1]))
    first_row = backend.cast(sample[..., :1, :], dtype)
    differences = backend.subtract(sample, first_row)
    mean = first_row + backend.xp.mean(differences, axis=-2, keepdims=True)
    if is_float16:
        deviations = backend.compute_max_magnitudes(differences, -2)
        return Preprocessing(mean, scale=_estimate_float16_scale(source, deviations))
    is_integer = backend.describe_dtype(source.stored_dtype)[0] == "int"
    bound = backend.compute_max_abs_without_sync(mean) if is_integer else None
    is_exact = bound is not None and bound * backend.get_eps(dtype) <= 0.5
    return Preprocessing(mean, requires_integer_split=not is_exact)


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
    return np.divide(removed, reference, out=removed, where=removed > 0).clip(min=0, out=removed)


@functools.cache
def describe_resolution(backend: Backend, dtype: DType) -> tuple[float, int]:
    """Return the resolution of a stored dtype, and the number of its binary digits."""
    kind, bits = backend.describe_dtype(dtype)
    if "bfloat16" in str(dtype):
        return _BFLOAT16_FORMAT
    return _FORMATS.get(bits, (0.0, 0)) if kind == "float" else (0.0, 0)


def exclude_varying_columns(
    source: LocalSource, statistics: SufficientStatistics, dtype: DType
) -> SufficientStatistics:
    """Zero the constant threshold of each column that has an outlying value, and find integers."""
    magnitudes = np.abs(statistics.mean_high + statistics.mean_low)
    limits = RANGE_FACTOR * statistics.constant_thresholds * magnitudes
    is_varying = statistics.column_norms > limits * statistics.weight_sum**0.5
    if is_varying.all():
        return replace(statistics, constant_thresholds=0.0)
    backend, xp, pass_count = source.backend, source.backend.xp, statistics.pass_count
    is_integral = (statistics.sums_of_squares == 0) & (magnitudes == np.round(magnitudes))
    if (~is_varying & (statistics.sums_of_squares > 0)).any():

        def find_fractions(block: Block) -> Array:
            return xp.any(block.values != xp.round(block.values), axis=-2)

        deviations = _compute_max_deviations(source, statistics.mean_high, dtype)
        is_varying |= deviations > limits * (1 if source.weights is None else _get_max_root(source))
        is_integral = ~backend.to_host(source.reduce_blocks(find_fractions, xp.logical_or))
        pass_count += 2
    # Being an integer matters only where a step of 1 is near the threshold, and representable.
    digit_count = describe_resolution(backend, source.stored_dtype)[1]
    is_exact = is_integral & (limits >= 0.5) & (magnitudes <= 2.0**digit_count)
    thresholds = np.where(is_varying, 0.0, statistics.constant_thresholds)
    return replace(
        statistics, constant_thresholds=thresholds, is_integer=is_exact, pass_count=pass_count
    )


def _get_max_root(source: LocalSource) -> float:
    return float(source.backend.xp.max(source.sqrt_weights))


def _estimate_float16_scale(source: LocalSource, sample_deviations: Array) -> Array:
    """Return scale factors for float16 from the largest deviations of an unweighted sample."""
    xp, mean_weight = source.backend.xp, float(source.weight_sum) / source.shape[-2]
    # A column that is constant in the sample gets the factor of the largest one.
    deviations = xp.where(sample_deviations > 0, sample_deviations, xp.max(sample_deviations))
    exponents = xp.floor(xp.log2(deviations * (mean_weight**0.5 / _SAMPLE_TARGET)))
    return 2.0 ** source.backend.clip(exponents, -_MAX_FLOAT16_EXPONENT, _MAX_FLOAT16_EXPONENT)


def _correct_scale(
    source: LocalSource,
    dtype: DType,
    mean: HostArray,
    squares: HostArray,
    float16_factors: HostArray | None,
    *,
    is_per_column: bool,
) -> tuple[int, HostArray | None]:
    """Return the number of passes made, and the scale factors if the first pass must be redone."""
    bits = source.backend.get_bits(dtype)
    if float16_factors is not None:
        if _is_in_float16_range(source, squares, float16_factors, is_per_column=is_per_column):
            return 0, None
        deviations = _compute_max_deviations(source, mean, dtype)
        return 1, _select_float16_scale(source, squares, deviations)
    if _is_in_range(source, squares, bits, is_per_column=is_per_column):
        return 0, None
    return 1, LIMITS[bits].select_scale_factors(
        _compute_max_deviations(source, mean, dtype),
        is_per_column=is_per_column,
        row_count=source.weight_sum.max(),
    )


def _is_in_float16_range(
    source: LocalSource, squares: HostArray, scale_factors: HostArray, *, is_per_column: bool
) -> bool:
    """Return whether a pass with these sums of squares neither overflowed nor lost precision."""
    if not np.isfinite(squares).all():
        return False
    root_mean_squares = np.sqrt(squares / source.shape[-2])
    if not is_per_column:  # an error only has to be small relative to the largest column
        root_mean_squares = (root_mean_squares * scale_factors).max() / scale_factors
    return bool((root_mean_squares >= FLOAT16_MAGNITUDES[0]).all())


def _can_remove_scale(scale_factors: HostArray, squares: HostArray) -> bool:
    """Return whether float32 holds the scatter matrix of the columns without `scale_factors`."""
    return LIMITS[32].is_safe(np.array([scale_factors, scale_factors * (1 + squares) ** 0.5]))


def _select_float16_scale(
    source: LocalSource, squares: HostArray, max_deviations: HostArray
) -> HostArray | None:
    """Return exact scale factors, or None if only constant columns were out of range."""
    is_varying = max_deviations > 0
    if _is_in_float16_range(source, squares[is_varying], max_deviations, is_per_column=True):
        return None
    if (smallest := max_deviations[is_varying].min()) < 2.0**-_MAX_FLOAT16_EXPONENT:
        raise InsufficientPrecisionError(
            f"a column's range of {smallest:.1e} cannot be scaled to float16"
        )
    # An improved estimate of the mean may double a deviation.
    deviations = np.where(is_varying, max_deviations, max_deviations.max())
    return round_to_power_of_two(deviations) * (4 / FLOAT16_MAGNITUDES[1])


def _is_in_range(
    source: LocalSource, squares: HostArray, bits: int, *, is_per_column: bool
) -> bool:
    """Return whether unscaled sums of squares in `bits` bits are safe (see `DTypeLimits`)."""
    low, high = (
        limit**2 * source.weight_sum for limit in (LIMITS[bits].min_safe, LIMITS[bits].max_safe)
    )
    if not (squares < high).all():  # also true for NaN
        return False
    kind, stored_bits = source.backend.describe_dtype(source.stored_dtype)
    if kind != "float" or (bits == 64 and stored_bits < 64):
        return True  # the squares of such values cannot underflow
    return bool(((squares if is_per_column else squares.max(axis=-1, keepdims=True)) > low).all())


def _compute_max_deviations(source: LocalSource, mean: HostArray, dtype: DType) -> HostArray:
    """Return the largest weighted distance from `mean` in each column, in one pass."""
    backend, xp = source.backend, source.backend.xp
    preprocessing = upload_preprocessing(backend, dtype, mean)

    def reduce_block(block: Block) -> Array:
        return xp.max(xp.abs(preprocess(backend, block, preprocessing)), axis=-2)

    deviations = backend.to_host(source.reduce_blocks(reduce_block, xp.maximum))
    if not np.isfinite(deviations).all():
        source.validate_finite()
        raise RangeError(
            f"X contains values whose differences overflow float{backend.get_bits(dtype)}. "
            "Divide X by a large number, or convert it to a dtype with a larger range."
        )
    return deviations.astype(np.float64)
