"""The state in a pickle: a version, plain values and arrays, under keys that never change.

Each table maps a stored key to the field that holds it, so that a field can be renamed freely.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._data.factor import certify_scatter_matrix, compute_triangular_factor
from pca_xp._data.frames import FeatureNames, NonStringLabel
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._fit.state import FitState
from pca_xp._fit.stream import ErrorBudget, StatisticsAccumulator
from pca_xp._model.model import MIXING_NAMES, ColumnStatistics, HostVectors, Model

PICKLE_VERSION = 1

# Model files and the layer's `state_dict` use these keys, too.
MODEL_VECTOR_KEYS = {
    "shift": "mean_high",
    "offset": "mean_low",
    "scale": "scale",
    "singular_values": "singular_values",
    "residual": "discarded_norm",
    "resolved": "significance_mask",
}
_VECTOR_KEYS = {
    "stream_shift": "mean_high",
    "stream_offset": "mean_low",
    "stream_squares": "sums_of_squares",
    "stream_unit": "scale_factors",
}

_COLUMN_STATISTICS_KEYS = {
    key: key for key in ("column_norms", "column_means", "parallel_variances")
}
_STATISTICS_KEYS = {
    "weight": "weight_sum",
    "rows": "row_count",
    "shift": "mean_high",
    "offset": "mean_low",
    "squares": "sums_of_squares",
    "scatter": "scatter_matrix",
    "unit": "scale_factors",
}
_OPTION_KEYS = {
    key: key
    for key in ("n_components", "center", "standardize", "batched", "svd_solver", "tol", "seed")
}
_OPTION_KEYS["whitens"] = "requires_relative_accuracy"
_BUDGET_KEYS = {
    "error": "error_bound",
    "components": "component_count",
    "max_error": "max_error",
    "exhausted": "is_exhausted",
    "kernels": "kernel_name",
}
_ATTEMPT_KEYS = {
    "solver": "solver",
    "operand": "operand",
    "outcome": "outcome",
    "iterations": "iteration_count",
    "passes": "pass_count",
    "dtype": "dtype",
    "kernels": "kernels",
    "message": "message",
}

type State = dict[str, Any]


def validate_pickle_version(state: State) -> None:
    if state.get("version") != PICKLE_VERSION:
        raise ValueError(
            f"This pickle has format version {state.get('version')}, but this release reads "
            f"version {PICKLE_VERSION}. Upgrade pca-xp."
        )


def encode_model_vectors(model: Model) -> dict[str, HostArray]:
    """Return the vectors that are present, by stored key, in the precision of the model."""
    dtype = f"float{model.backend.get_bits(model.dtype)}"
    vectors = _encode_fields(model.read_host_vectors(), MODEL_VECTOR_KEYS)
    return {key: np.array(v, dtype, order="C") for key, v in vectors.items() if v is not None}


def decode_model_vectors(vectors: Mapping[str, HostArray | None]) -> HostVectors:
    fields = _decode_fields({"scale": None, "resolved": None, **vectors}, MODEL_VECTOR_KEYS)
    fields = {k: v if v is None else v.astype(np.float64) for k, v in fields.items()}
    return HostVectors(**fields)


def encode_column_statistics(model: Model) -> dict[str, HostArray]:
    vectors = _encode_fields(model.column_statistics, _COLUMN_STATISTICS_KEYS)
    return {key: np.array(v, np.float64, order="C") for key, v in vectors.items() if v is not None}


def decode_column_statistics(vectors: Mapping[str, HostArray]) -> ColumnStatistics:
    return ColumnStatistics(
        **{field: vectors.get(key) for key, field in _COLUMN_STATISTICS_KEYS.items()}
    )


def encode_mixing(model: Model) -> dict[str, HostArray]:
    arrays = {name: getattr(model, name) for name in MIXING_NAMES}
    read = model.backend.to_host
    return {key: np.array(read(a), order="C") for key, a in arrays.items() if a is not None}


def decode_mixing(model: Model, matrices: Mapping[str, HostArray]) -> Model:
    if "mixing" not in matrices:
        return model
    return model.attach_mixing(unmixing=matrices["unmixing"], mixing=matrices["mixing"])


def migrate_v1_parameters(model: Model, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Correct the parameters that release 0.1.0 stored, which `set_params` may have changed."""
    corrected = {**parameters, "batched": True} if model.batch_shape else dict(parameters)
    if isinstance(parameters.get("n_components"), int):
        corrected["n_components"] = model.component_count
    if (scale := model.host_vectors.scale) is None or (scale != 1).any():
        corrected["standardize"] = scale is not None
    return corrected


def encode_feature_names(names: FeatureNames) -> list[tuple[str, bool]] | None:
    """Return each name, and whether the column's label was a string."""
    if names is None:
        return None
    return [(str(name), not isinstance(name, NonStringLabel)) for name in names]


def decode_feature_names(state: list[tuple[str, bool]] | None) -> FeatureNames:
    if state is None:
        return None
    return tuple(name if is_string else NonStringLabel(name) for name, is_string in state)


def encode_statistics(statistics: SufficientStatistics) -> State:
    statistics = statistics.move_scatter_matrix(statistics.backend)  # off the `device` of a stream
    prototype = statistics.backend.zeros((0,), statistics.dtype)
    factor = compute_triangular_factor(statistics)
    return {
        **_encode_fields(statistics, _STATISTICS_KEYS),
        "resolution": _encode_resolution(statistics),
        "factor": factor,
        "like": prototype,
    }


def decode_statistics(state: State) -> SufficientStatistics:
    backend = get_backend(state["like"])
    fields = _decode_fields(state, _STATISTICS_KEYS) | _decode_resolution(state["resolution"])
    bits, factor = backend.get_bits(state["like"].dtype), state.get("factor")  # which 0.2.0 lacks
    return certify_scatter_matrix(
        SufficientStatistics(backend=backend, bits=bits, factor=factor, **fields)
    )


def encode_fit_state(state: FitState | None) -> State | None:
    if state is None:
        return None
    return {
        "n_features": state.feature_count,
        "feature_names": encode_feature_names(state.feature_names),
        "model": state.model and _encode_model(state.model),
        "stream": state.accumulator and _encode_accumulator(state.accumulator),
        "parameters": dict(state.parameters),
        "weighted": state.is_weighted,
        "estimator": state.estimator_name,
        "results": dict(state.results),
    }


def decode_fit_state(state: State | None) -> FitState | None:
    if state is None:
        return None
    return FitState(
        feature_count=state["n_features"],
        feature_names=decode_feature_names(state["feature_names"]),
        model=state["model"] and _decode_model(state["model"]),
        accumulator=state["stream"] and _decode_accumulator(state["stream"]),
        parameters=state["parameters"],
        is_weighted=state.get("weighted", False),  # 0.2.0 lacks this key and the next two
        estimator_name=state.get("estimator", "PCA"),
        results=state.get("results", {}),
    )


def decode_options(state: State) -> Options:
    return Options(**_decode_fields(state, _OPTION_KEYS))


def _encode_model(model: Model) -> State:
    return {
        "components": model.backend.detach(model.components),
        "vectors": encode_model_vectors(model)
        | encode_column_statistics(model)
        | encode_mixing(model),
        "max_whitening_count": model.max_whitening_count,
        "n_samples": model.weight_sum,
        "floor": model.floor,
        "solver": model.solver_name,
        "attempts": [_encode_fields(attempt, _ATTEMPT_KEYS) for attempt in model.report.attempts],
        "kernel_failures": list(model.report.kernel_failures),
    }


def _decode_model(state: State) -> Model:
    attempts = (SolverAttempt(**_decode_fields(a, _ATTEMPT_KEYS)) for a in state["attempts"])
    components: Array = state["components"]
    model = Model.create(
        components,
        decode_model_vectors(state["vectors"]),
        weight_sum=state["n_samples"],
        floor=state["floor"],
        solver_name=state["solver"],
        report=FitReport(tuple(attempts), tuple(state["kernel_failures"])),
        column_statistics=decode_column_statistics(state["vectors"]),
        max_whitening_count=state["max_whitening_count"],
    )
    return decode_mixing(model, state["vectors"])


def _encode_accumulator(accumulator: StatisticsAccumulator) -> State:
    flushed = accumulator.flush_buffer()  # so that a pickle contains no training rows
    return {
        "options": _encode_fields(flushed.options, _OPTION_KEYS),
        "statistics": encode_statistics(flushed.get_statistics()),
        "error_budget": _encode_fields(flushed.error_budget, _BUDGET_KEYS),
    }


def _decode_accumulator(state: State) -> StatisticsAccumulator:
    return StatisticsAccumulator(
        decode_options(state["options"]),
        decode_statistics(state["statistics"]),
        ErrorBudget(**_decode_fields(state["error_budget"], _BUDGET_KEYS)),
    )


def _encode_resolution(statistics: SufficientStatistics) -> HostArray:
    return np.where(statistics.is_integer, -1, 1) * statistics.constant_thresholds


def _decode_resolution(resolution: HostArray | float) -> State:
    return {"constant_thresholds": abs(resolution), "is_integer": resolution < 0}


def _encode_fields(value: object, keys: Mapping[str, str]) -> State:
    return {key: getattr(value, field) for key, field in keys.items()}


def _decode_fields(state: Mapping[str, Any], keys: Mapping[str, str]) -> State:
    return {field: state[key] for key, field in keys.items()}


STREAM_KEYS = (
    *_VECTOR_KEYS,
    "stream_resolution",
    "stream_scatter",
    "stream_counts",
    "stream_error",
)
_FACTOR_STATUS = 2  # the last entry of "stream_error" if "stream_scatter" is a triangular factor


def encode_stream(accumulator: StatisticsAccumulator) -> dict[str, HostArray]:
    """Return new arrays. They contain no rows."""
    flushed = accumulator.flush_buffer()
    statistics, budget = flushed.get_statistics(), flushed.error_budget
    size, factor = statistics.feature_count, compute_triangular_factor(statistics)
    vectors = {key: getattr(statistics, field) for key, field in _VECTOR_KEYS.items()}
    vectors["stream_resolution"] = _encode_resolution(statistics)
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
    shapes = dict.fromkeys((*_VECTOR_KEYS, "stream_resolution"), (size,)) | {
        "stream_scatter": (size, size)
    }
    for key, shape in shapes.items():
        if tensors[key].shape != shape:
            raise ValueError(f"{key} has the shape {tensors[key].shape}, not {shape}")
    vectors = {field: tensors[key].copy() for key, field in _VECTOR_KEYS.items()}
    vectors |= _decode_resolution(tensors["stream_resolution"])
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
            scatter_matrix = owner.linalg.compute_gram_matrix(factor / scale)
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
