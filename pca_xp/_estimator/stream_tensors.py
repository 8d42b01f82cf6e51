"""The statistics of a stream as named float64 arrays, for files and for a `state_dict`."""

from collections.abc import Mapping

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.floating_point import HostArray
from pca_xp._core.options import Options
from pca_xp._data.factor import certify_scatter_matrix, compute_triangular_factor
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._fit.accumulator import StatisticsAccumulator
from pca_xp._fit.stream_precision import ErrorBudget

_VECTOR_KEYS = {
    "stream_shift": "mean_high",
    "stream_offset": "mean_low",
    "stream_squares": "sums_of_squares",
    "stream_unit": "scale_factors",
    "stream_resolution": "resolutions",
}
STREAM_KEYS = (*_VECTOR_KEYS, "stream_scatter", "stream_counts", "stream_error")
_FACTOR_STATUS = 2  # the last entry of "stream_error" if "stream_scatter" is a triangular factor


def encode_stream(accumulator: StatisticsAccumulator) -> dict[str, HostArray]:
    """Return new arrays. They contain no rows."""
    flushed = accumulator.flush_buffer()
    statistics, budget = flushed.get_statistics(), flushed.error_budget
    size, factor = statistics.feature_count, compute_triangular_factor(statistics)
    vectors = {key: getattr(statistics, field) for key, field in _VECTOR_KEYS.items()}
    # One tensor holds either, so that the keys and the shapes do not depend on the data.
    stored, matrix = np.zeros((size, size)), statistics.scatter_matrix if factor is None else factor
    if matrix is not None:
        stored[: matrix.shape[0]] = get_backend(matrix).to_host(matrix)
    status = int(budget.is_exhausted) if factor is None else _FACTOR_STATUS
    tensors = {
        **{key: np.broadcast_to(1.0 if v is None else v, size) for key, v in vectors.items()},
        "stream_scatter": stored,
        "stream_counts": (statistics.weight_sum, statistics.row_count, statistics.bits),
        "stream_error": (budget.error_bound, budget.component_count, budget.max_error, status),
    }
    return {key: np.array(tensor, np.float64, order="C") for key, tensor in tensors.items()}


def decode_stream(
    tensors: Mapping[str, HostArray], backend: Backend, options: Options | None
) -> StatisticsAccumulator:
    """Return the stream on `backend`. Raises KeyError or ValueError if it is damaged."""
    for key in STREAM_KEYS:
        if tensors[key].dtype != np.float64 or not np.isfinite(tensors[key]).all():
            raise ValueError(f"{key} is not a finite float64 tensor")
    weight_sum, row_count, bits = tensors["stream_counts"].tolist()
    size = tensors["stream_shift"].size
    shapes = dict.fromkeys(_VECTOR_KEYS, (size,)) | {"stream_scatter": (size, size)}
    for key, shape in shapes.items():
        if tensors[key].shape != shape:
            raise ValueError(f"{key} has the shape {tensors[key].shape}, not {shape}")
    vectors = {field: tensors[key].copy() for key, field in _VECTOR_KEYS.items()}
    owner = backend if backend.supports_float64 else NUMPY_BACKEND
    error_bound, count, max_error, status = tensors["stream_error"].tolist()
    with owner.enforce_full_precision():
        factor = None
        scatter_matrix = owner.from_host(tensors["stream_scatter"].copy(), owner.accumulation_dtype)
        if status == _FACTOR_STATUS:
            factor, scale = (
                scatter_matrix,
                owner.from_host(tensors["stream_unit"], scatter_matrix.dtype),
            )
            scatter_matrix = owner.compute_gram_matrix(factor / scale)
    statistics = SufficientStatistics(
        backend=backend,
        bits=backend.get_bits(backend.get_float_dtype(int(bits))),
        weight_sum=weight_sum,
        row_count=int(row_count),
        scatter_matrix=scatter_matrix if row_count else None,
        factor=factor,
        **vectors | ({"scale_factors": None} if (vectors["scale_factors"] == 1).all() else {}),  # type: ignore[arg-type]
    )
    kernel_name = "resumed" if error_bound else None
    budget = ErrorBudget(error_bound, int(count), max_error, status == 1, kernel_name)
    return StatisticsAccumulator(options, certify_scatter_matrix(statistics), budget)
