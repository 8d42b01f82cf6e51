"""Powers of two by which the first pass divides each column to keep its products in range."""

import numpy as np

from pca_xp._backends.arrays import Array, Block, DType, preprocess
from pca_xp._core.dtype_limits import FLOAT16_MAGNITUDES, LIMITS, HostArray, round_to_power_of_two
from pca_xp._core.errors import InsufficientPrecisionError, RangeError
from pca_xp._data.source import LocalSource
from pca_xp._data.standardization import upload_preprocessing

_SAMPLE_TARGET = 16  # for the sample's largest deviation; float16 overflows 2,000 times higher
_MAX_FLOAT16_EXPONENT = 100  # beyond it, a scale factor or its reciprocal is no normal float32


def estimate_float16_scale(source: LocalSource, sample_deviations: Array) -> Array:
    """Return scale factors for float16 from the largest deviations of an unweighted sample."""
    xp, mean_weight = source.backend.xp, float(source.weight_sum) / source.shape[-2]
    # A column that is constant in the sample gets the factor of the largest one.
    deviations = xp.where(sample_deviations > 0, sample_deviations, xp.max(sample_deviations))
    exponents = xp.floor(xp.log2(deviations * (mean_weight**0.5 / _SAMPLE_TARGET)))
    return 2.0 ** source.backend.clip(exponents, -_MAX_FLOAT16_EXPONENT, _MAX_FLOAT16_EXPONENT)


def correct_scale(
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
        deviations = compute_max_deviations(source, mean, dtype)
        return 1, _select_float16_scale(source, squares, deviations)
    if _is_in_range(source, squares, bits, is_per_column=is_per_column):
        return 0, None
    return 1, LIMITS[bits].select_scale_factors(
        compute_max_deviations(source, mean, dtype),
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


def can_remove_scale(scale_factors: HostArray, squares: HostArray) -> bool:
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


def compute_max_deviations(source: LocalSource, mean: HostArray, dtype: DType) -> HostArray:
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
