"""Whether a dtype can represent a model, and the results that are computed from it."""

import math

import numpy as np

from pca_xp._backends.arrays import DType
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import LIMITS, HostArray
from pca_xp._core.errors import RangeError
from pca_xp._core.options import Whitening
from pca_xp._model.model import HostVectors, Model, compute_significance_mask

_MAX_FLOAT32_SPREAD = 1e30  # of the deviations; the smallest relevant loading is its reciprocal
_MAX_FLOAT32_MEAN = 1e8  # in deviations; two float32 terms hold no larger mean accurately


def compute_deviations(model: Model) -> HostArray:
    """Return the standard deviation of each component on the host."""
    return model.host_vectors.singular_values / (model.weight_sum - 1) ** 0.5


def find_range_error(model: Model, bits: int) -> RangeError | None:
    """Return the error if a dtype of `bits` bits cannot represent `model` or its transforms."""
    vectors, deviations, limits = model.host_vectors, compute_deviations(model), LIMITS[bits]
    min_scale, max_scale = _get_scale_range(vectors)
    largest = max(vectors.singular_values.max(), vectors.discarded_norm.max())
    with np.errstate(all="ignore"):
        largest = np.max([largest, deviations.max() * max_scale, max_scale])
    if (max_mean := abs(vectors.mean_high).max()) > limits.largest:
        largest = max_mean
    first = deviations[..., 0].min(where=vectors.singular_values[..., 0] > 0, initial=1.0)
    error = find_magnitude_error(
        bits, largest=largest, smallest=min(first, min_scale), lower_limit=limits.min_deviation
    )
    if error or bits == 64:
        return error
    min_divisors = np.maximum(
        limits.min_divisor / min(min_scale, 1), deviations[..., :1] / _MAX_FLOAT32_SPREAD
    )
    is_tiny = compute_significance_mask(vectors, model.floor) & (deviations < min_divisors)
    if not is_tiny.any():
        return None
    return find_magnitude_error(bits, smallest=deviations[is_tiny].min(), lower_limit=math.inf)


def find_magnitude_error(
    bits: int, *, largest: float = 1.0, smallest: float = 1.0, lower_limit: float = 0.0
) -> RangeError | None:
    """Return the error if a result of `bits` bits has magnitudes outside its range."""
    if largest < LIMITS[bits].max_result and smallest >= lower_limit:
        return None
    magnitude = smallest if largest < LIMITS[bits].max_result else largest
    remedy = "Multiply X by a large number" if magnitude < 1 else "Divide X by a large number"
    return RangeError(
        f"The result has a magnitude of {magnitude:.1e}, outside the range in which float{bits} "
        f"keeps the accuracy guarantee. {remedy}{', or use float64' if bits < 64 else ''}."
    )


def select_working_dtype(model: Model, backend: Backend, dtype: DType) -> DType:
    """Return the dtype in which `model` is applied to rows that `dtype` represents."""
    if dtype != backend.float32 or model.backend.get_bits(model.dtype) == 32:
        return dtype
    if model.is_traced:
        return backend.accumulation_dtype
    error, vectors = find_range_error(model, 32), model.host_vectors
    if error and not backend.supports_float64:
        raise error
    mean = vectors.mean_high if vectors.scale is None else vectors.mean_high / vectors.scale
    is_mean_exact = abs(mean).max() <= _MAX_FLOAT32_MEAN * compute_deviations(model)[..., 0].min()
    return dtype if is_mean_exact and not error else backend.accumulation_dtype


def promote_variance_dtype(model: Model, *, is_in_data_units: bool = False) -> Model:
    """Return `model` in a dtype that can represent its variances. Raises RangeError."""
    if model.is_traced:
        return model
    backend, largest = model.backend, compute_deviations(model)[..., 0]
    if largest.ndim:
        low, high = float(largest.min(where=largest > 0, initial=1.0)), float(largest.max())
    else:
        low = high = float(largest)
    if is_in_data_units:
        min_scale, max_scale = _get_scale_range(model.host_vectors)
        low, high = low * min_scale, high * max_scale
    return model.convert_arrays(backend, select_square_dtype(backend, model.dtype, low, high))


def select_square_dtype(backend: Backend, dtype: DType, low: float, high: float) -> DType:
    """Return `dtype`, or a wider one, for the squares of numbers from `low` to `high`."""
    for candidate in dtype, backend.accumulation_dtype:
        limits = LIMITS[backend.get_bits(candidate)]
        is_tiny = 0 < low < limits.min_root and candidate != backend.accumulation_dtype
        if high < limits.max_root and not is_tiny:
            return candidate
    raise RangeError(
        f"The result contains the square of {high:.1e}, which overflows {candidate}. "
        "Use singular_values_, or rescale X."
    )


def validate_whitening_range(model: Model) -> None:
    count = model.max_whitening_count
    if count is not None and count < model.component_count:
        raise RangeError(
            f"Component {count} (counting from 0) is too small to be divided by its standard "
            f"deviation. Fit with standardize=True, with whiten=True, or with at most {count} "
            "components."
        )


def bound_reconstruction(model: Model, whitening: Whitening) -> tuple[float, float]:
    """Return a and b such that no reconstructed value exceeds a + b·(its row's largest score)."""
    vectors, deviation = model.host_vectors, float(compute_deviations(model).max())
    gain = math.hypot(deviation, whitening.eps**0.5) if whitening.kind else 1.0
    return float(abs(vectors.mean_high).max()), model.feature_count * gain * _get_scale_range(
        vectors
    )[1]


def _get_scale_range(vectors: HostVectors) -> tuple[float, float]:
    scale = vectors.scale
    return (1.0, 1.0) if scale is None else (float(scale.min()), float(scale.max()))
