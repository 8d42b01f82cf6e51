"""Whether a dtype can represent a model, and the results that are computed from it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import Array, DType
from pca_xp._core.errors import RangeError
from pca_xp._core.floating_point import HostArray
from pca_xp._core.options import Whitening
from pca_xp._data.dense import DenseSource
from pca_xp._data.local import LocalSource
from pca_xp._model.model import HostVectors, Model, get_resolved_mask

# The limits of a dtype, less a margin for partial sums and reciprocals.
MAX_MAGNITUDES = {32: 1e34, 64: 1e305}
MIN_DIVISORS = {32: 1e-36, 64: 1e-305}
# Below these, subnormal numbers have too few digits for the accuracy guarantee.
_MIN_DEVIATIONS = {32: 1e-31, 64: 1e-311}
_MAX_FLOAT32_SPREAD = 1e30  # of the deviations; the smallest relevant loading is its reciprocal
_MAX_FLOAT32_MEAN = 1e8  # in deviations; two float32 terms hold no larger mean accurately
_VALUE_RANGES = {
    "float16": (6e-8, 65504.0),
    "bfloat16": (1e-40, 3.39e38),
    "float32": (1e-45, 3.4e38),
}
_SQUARE_ROOT_RANGES = {32: (1e-15, 1e19), 64: (0.0, 1.3e154)}


def compute_deviations(model: Model) -> HostArray:
    """Return the standard deviation of each component on the host."""
    return model.host_vectors.singular_values / (model.weight_sum - 1) ** 0.5


def find_range_error(model: Model, bits: int) -> RangeError | None:
    """Return the error if a dtype of `bits` bits cannot represent `model` or its transforms."""
    vectors, deviations = model.host_vectors, compute_deviations(model)
    is_resolved = get_resolved_mask(vectors, model.floor)
    min_scale, max_scale = _get_scale_range(vectors)
    largest = max(vectors.singular_values.max(), vectors.discarded_norm.max())
    with np.errstate(all="ignore"):
        largest = np.max([largest, deviations.max() * max_scale, max_scale])
    if not largest < MAX_MAGNITUDES[bits] or (
        bits == 32 and abs(vectors.mean_high).max() > 3.41e38
    ):
        return create_range_error(max(largest, abs(vectors.mean_high).max()), bits)
    smallest = min(
        deviations[..., 0].min(where=vectors.singular_values[..., 0] > 0, initial=1.0), min_scale
    )
    if smallest < _MIN_DEVIATIONS[bits]:
        return create_range_error(smallest, bits)
    min_divisors = np.maximum(
        MIN_DIVISORS[32] / min(min_scale, 1), deviations[..., :1] / _MAX_FLOAT32_SPREAD
    )
    is_tiny = is_resolved & (deviations < min_divisors)
    return (
        create_range_error(deviations[is_tiny].min(), 32) if bits == 32 and is_tiny.any() else None
    )


def create_range_error(magnitude: float, bits: int) -> RangeError:
    remedy = "Divide X by a large number" if not magnitude < 1 else "Multiply X by a large number"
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


def widen_for_squares(model: Model, *, is_in_data_units: bool = False) -> Model:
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
        min_root, max_root = _SQUARE_ROOT_RANGES[backend.get_bits(candidate)]
        is_tiny = 0 < low < min_root and candidate != backend.accumulation_dtype
        if high < max_root and not is_tiny:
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


class ResultMagnitudes(NamedTuple):
    """The largest results that rows like those of the fit can be expected to have."""

    scores: float = 0.0
    rows: float = 0.0
    inverse_gain: float = math.inf  # a bound on a centered row, over its largest score
    unit: float = 1.0  # the distance that standardizing or whitening scales to 1


def estimate_result_magnitudes(model: Model, whitening: Whitening) -> ResultMagnitudes:
    if model.is_traced:
        return ResultMagnitudes()
    vectors, norms = model.host_vectors, model.annotations.column_norms
    deviation = float(compute_deviations(model).max())
    spread = 0.0 if norms is None else float((norms / np.sqrt(model.weight_sum - 1)).max())
    max_scale = _get_scale_range(vectors)[1]
    gain = math.hypot(deviation, whitening.eps**0.5) if whitening.kind else 1.0
    return ResultMagnitudes(
        0.0 if whitening.kind else 4 * deviation,
        float(abs(vectors.mean_high).max()) + 4 * spread,
        model.feature_count * gain * max_scale,
        (deviation if whitening.kind and deviation else 1.0) * max_scale,
    )


def validate_result(
    source: LocalSource,
    result: Array,
    get_magnitudes: Callable[[], ResultMagnitudes],
    *,
    is_inverse: bool,
) -> None:
    """Raise if `result` is not finite, as far as that shows without a device synchronization."""
    backend = source.backend
    if is_inverse and isinstance(source, DenseSource) and backend.get_bits(result.dtype) > 16:
        bound = backend.peek_max_magnitude(source.array)  # which is smaller than `result`
        magnitudes = get_magnitudes()
        if (
            bound is not None
            and bound * magnitudes.inverse_gain + magnitudes.rows < MAX_MAGNITUDES[32]
        ):
            return
    if not source.validate_result(result):
        validate_result_dtype(get_magnitudes(), result.dtype, is_inverse=is_inverse)


def validate_result_dtype(magnitudes: ResultMagnitudes, dtype: DType, *, is_inverse: bool) -> None:
    """Raise RangeError if results overflow `dtype`, judged from the model without reading them."""
    name = str(dtype).rpartition(".")[2]
    low, high = _VALUE_RANGES.get(name, (0.0, math.inf))
    # Input that cannot come near the mean is as far from it as the mean is large.
    magnitude = magnitudes.rows if is_inverse else max(magnitudes.scores, magnitudes.rows / 4)
    if magnitude > high or (not is_inverse and magnitudes.unit < low):
        raise RangeError(
            f"The scale of this model is outside the range of {name}, so its results overflow "
            f"{name}. Convert the input to a dtype with a larger range."
        )


def _get_scale_range(vectors: HostVectors) -> tuple[float, float]:
    scale = vectors.scale
    return (1.0, 1.0) if scale is None else (float(scale.min()), float(scale.max()))
