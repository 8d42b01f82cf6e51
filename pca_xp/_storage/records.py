"""The one record of a model, and the one of statistics: plain values and arrays, by stored key.

A pickle holds these records as they are. Files and `state_dict`s hold their entries as tensors.
Each table maps a key, which never changes, to its field, so that a field can be renamed freely.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.options import Options
from pca_xp._core.report import FitReport, SolverAttempt
from pca_xp._data.factor import certify_scatter_matrix, compute_triangular_factor
from pca_xp._data.frames import FeatureNames, NonStringLabel
from pca_xp._data.statistics import SufficientStatistics, convert_to_sample_count
from pca_xp._fit.state import FitState
from pca_xp._fit.stream import ErrorBudget, StatisticsAccumulator
from pca_xp._model.model import MIXING_NAMES, ColumnStatistics, HostVectors, Model

PICKLE_VERSION = 1

MODEL_VECTOR_KEYS = {
    "shift": "mean_high",
    "offset": "mean_low",
    "scale": "scale",
    "singular_values": "singular_values",
    "residual": "discarded_norm",
    "resolved": "significance_mask",
}
MODEL_SCALAR_KEYS = {
    "n_samples": "weight_sum",
    "floor": "floor",
    "solver": "solver_name",
    "max_whitening_count": "max_whitening_count",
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
_STREAM_VECTOR_KEYS = "shift", "offset", "squares", "unit", "resolution"
STREAM_KEYS = tuple(f"stream_{key}" for key in (*_STREAM_VECTOR_KEYS, "scatter", "counts", "error"))
_FACTOR_STATUS = 2  # the last entry of "stream_error" if "stream_scatter" is a triangular factor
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

_OPTIONAL_MODEL_ENTRIES: State = {
    "solver": "",
    "max_whitening_count": None,
    "attempts": (),
    "kernel_failures": (),
}


def read_pickled_state(state: State, upgrade: Callable[[State], State]) -> State:
    """Return `state` in the current version. `upgrade` converts one that has no version."""
    state = state if "version" in state else upgrade(state)
    if state["version"] != PICKLE_VERSION:
        raise ValueError(
            f"This pickle has format version {state['version']}, but this release reads "
            f"version {PICKLE_VERSION}. Upgrade pca-xp."
        )
    return state


def encode_model(model: Model) -> State:
    """Return the record of `model`. Only its components remain on their device."""
    backend, weight_sum = model.backend, model.weight_sum
    dtype = f"float{backend.get_bits(model.dtype)}"
    own = _encode_fields(model.read_host_vectors(), MODEL_VECTOR_KEYS)
    own |= {key: backend.to_host(a) for key, a in model.get_arrays().items() if key in MIXING_NAMES}
    vectors = {
        key: np.array(vector, dtype if key in own else None, order="C")
        for key, vector in (own | model.column_statistics._asdict()).items()
        if vector is not None
    }
    return {
        "components": backend.detach(model.components),
        "vectors": vectors,
        **_encode_fields(model, MODEL_SCALAR_KEYS),
        "n_samples": weight_sum if weight_sum.ndim else convert_to_sample_count(weight_sum),
        "attempts": [_encode_fields(attempt, _ATTEMPT_KEYS) for attempt in model.report.attempts],
        "kernel_failures": list(model.report.kernel_failures),
    }


def decode_model(record: State) -> Model:
    """Return the model of `record`, which may lack the solver, the report and optional vectors."""
    record = _OPTIONAL_MODEL_ENTRIES | record | {"n_samples": np.array(record["n_samples"], float)}
    vectors = {key: vector.astype(np.float64) for key, vector in record["vectors"].items()}
    host_vectors = _decode_fields({"scale": None, "resolved": None, **vectors}, MODEL_VECTOR_KEYS)
    attempts = (SolverAttempt(**_decode_fields(a, _ATTEMPT_KEYS)) for a in record["attempts"])
    model = Model.create(
        record["components"],
        HostVectors(**host_vectors),
        **_decode_fields(record, MODEL_SCALAR_KEYS),
        report=FitReport(tuple(attempts), tuple(record["kernel_failures"])),
        column_statistics=decode_column_statistics(vectors),
    )
    if "mixing" not in vectors:
        return model
    return model.attach_mixing(unmixing=vectors["unmixing"], mixing=vectors["mixing"])


def decode_column_statistics(vectors: Mapping[str, HostArray]) -> ColumnStatistics:
    return ColumnStatistics._make(map(vectors.get, ColumnStatistics._fields))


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
        "weight": float(statistics.weight_sum),
        "resolution": np.where(statistics.is_integer, -1, 1) * statistics.constant_thresholds,
        "factor": factor,
        "like": prototype,
    }


def decode_statistics(state: State) -> SufficientStatistics:
    backend = get_backend(state["like"])
    statistics = SufficientStatistics(
        backend=backend,
        bits=backend.get_bits(state["like"].dtype),
        constant_thresholds=abs(state["resolution"]),
        is_integer=state["resolution"] < 0,
        factor=state.get("factor"),  # which 0.2.0 lacks
        **_decode_fields(state | {"weight": np.array(state["weight"], float)}, _STATISTICS_KEYS),
    )
    return certify_scatter_matrix(statistics)


def encode_fit_state(state: FitState | None) -> State | None:
    if state is None:
        return None
    return {
        "n_features": state.feature_count,
        "feature_names": encode_feature_names(state.feature_names),
        "model": state.model and encode_model(state.model),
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
        model=state["model"] and decode_model(state["model"]),
        accumulator=state["stream"] and _decode_accumulator(state["stream"]),
        parameters=state["parameters"],
        is_weighted=state.get("weighted", False),  # 0.2.0 lacks this key and the next two
        estimator_name=state.get("estimator", "PCA"),
        results=state.get("results", {}),
    )


def decode_options(state: State) -> Options:
    return Options(**_decode_fields(state, _OPTION_KEYS))


def _encode_accumulator(accumulator: StatisticsAccumulator) -> State:
    flushed = accumulator.flush_buffer()  # so that a pickle contains no training rows
    return {
        "options": _encode_fields(flushed.options, _OPTION_KEYS),
        "statistics": encode_statistics(flushed.get_statistics()),
        "error_budget": _encode_fields(flushed.error_budget, _BUDGET_KEYS),
    }


def _decode_accumulator(state: State) -> StatisticsAccumulator:
    return StatisticsAccumulator(
        options=decode_options(state["options"]),
        statistics=decode_statistics(state["statistics"]),
        error_budget=ErrorBudget(**_decode_fields(state["error_budget"], _BUDGET_KEYS)),
    )


def encode_stream(accumulator: StatisticsAccumulator) -> dict[str, HostArray]:
    """Return the record of the statistics as new float64 arrays, whose shapes depend on d alone."""
    flushed = accumulator.flush_buffer()
    statistics, budget = flushed.get_statistics(), flushed.error_budget
    record, size = encode_statistics(statistics), statistics.feature_count
    has_factor, stored = record["factor"] is not None, np.zeros((size, size))
    if (matrix := record["factor" if has_factor else "scatter"]) is not None:
        stored[: matrix.shape[0]] = get_backend(matrix).to_host(matrix)
    status = _FACTOR_STATUS if has_factor else int(budget.is_exhausted)
    record["unit"] = 1.0 if record["unit"] is None else record["unit"]
    tensors = {
        **{key: np.broadcast_to(record[key], size) for key in _STREAM_VECTOR_KEYS},
        "scatter": stored,
        "counts": (statistics.weight_sum, statistics.row_count, statistics.bits),
        "error": (budget.error_bound, budget.component_count, budget.max_error, status),
    }
    return {f"stream_{key}": np.array(x, np.float64, order="C") for key, x in tensors.items()}


def decode_stream(
    tensors: Mapping[str, HostArray], backend: Backend, options: Options | None
) -> StatisticsAccumulator:
    """Return the stream on `backend`. Raises KeyError or ValueError if it is damaged."""
    size = tensors["stream_shift"].size
    shapes = {"stream_scatter": (size, size), "stream_counts": (3,), "stream_error": (4,)}
    for key in STREAM_KEYS:
        if tensors[key].dtype != np.float64 or not np.isfinite(tensors[key]).all():
            raise ValueError(f"{key} is not a finite float64 tensor")
        if tensors[key].shape != (shape := shapes.get(key, (size,))):
            raise ValueError(f"{key} has the shape {tensors[key].shape}, not {shape}")
    record: State = {key.removeprefix("stream_"): tensors[key].copy() for key in STREAM_KEYS}
    weight_sum, row_count, bits = record["counts"].tolist()
    error_bound, count, max_error, status = record["error"].tolist()
    owner = backend if backend.supports_float64 else NUMPY_BACKEND
    with owner.enforce_full_precision():
        matrix = owner.from_host(record["scatter"], owner.accumulation_dtype)
        if status == _FACTOR_STATUS:
            record["factor"], scale = matrix, owner.from_host(record["unit"], matrix.dtype)
            matrix = owner.linalg.compute_gram_matrix(matrix / scale)
    record.update(
        weight=weight_sum,
        rows=int(row_count),
        scatter=matrix if row_count else None,
        unit=None if (record["unit"] == 1).all() else record["unit"],
        like=backend.zeros((0,), backend.get_float_dtype(int(bits))),
    )
    budget = ErrorBudget(
        error_bound=error_bound,
        component_count=int(count),
        max_error=max_error,
        is_exhausted=status == 1,
        kernel_name="resumed" if error_bound else None,
    )
    return StatisticsAccumulator(options, statistics=decode_statistics(record), error_budget=budget)


def _encode_fields(value: object, keys: Mapping[str, str]) -> State:
    return {key: getattr(value, field) for key, field in keys.items()}


def _decode_fields(state: Mapping[str, Any], keys: Mapping[str, str]) -> State:
    return {field: state[key] for key, field in keys.items()}
