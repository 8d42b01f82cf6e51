"""Saved models: one safetensors file. docs/saved-models.md describes the format."""

from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._core.atomic_write import PathLike
from pca_xp._core.report import FitReport
from pca_xp._estimator import serialization
from pca_xp._estimator.arguments import create_options
from pca_xp._estimator.dataframes import FeatureNames
from pca_xp._estimator.stream_tensors import decode_stream, encode_stream
from pca_xp._estimator.tensor_file import (
    FileFormat,
    Tensors,
    read_tensor_file,
    validate_name_count,
    write_tensor_file,
)
from pca_xp._fit.accumulator import StatisticsAccumulator
from pca_xp._model.model import Model
from pca_xp._model.ranges import find_range_error

_FORMAT = FileFormat("pca_xp", 3, "a saved PCA", "PCA.save")
_MODEL_VERSION = 2  # version 3 changes only streams, so release 0.2.0 can still read a model


class ModelFile(NamedTuple):
    """Either `model` or `accumulator` is present."""

    model: Model | None
    parameters: dict[str, Any]
    feature_names: FeatureNames
    accumulator: StatisticsAccumulator | None = None
    is_weighted: bool = False


def write_model_file(path: PathLike, contents: ModelFile) -> None:
    model, parameters, feature_names, accumulator, is_weighted = contents
    details: dict[str, Any] = {"parameters": parameters, "weighted": is_weighted}
    if model is None:
        assert accumulator is not None
        tensors = encode_stream(accumulator)
    else:
        # safetensors writes the memory as it is, and ignores the strides.
        tensors = {"components": np.ascontiguousarray(model.backend.to_host(model.components))}
        tensors |= serialization.encode_model_vectors(model)
        tensors |= serialization.encode_annotations(model)
        details |= {
            "n_samples": np.asarray(model.weight_sum).tolist(),
            "floor": model.floor,
            "route": model.solver_name,
            "max_whitening_count": model.max_whitening_count,
        }
    file_format = _FORMAT if model is None else _FORMAT._replace(version=_MODEL_VERSION)
    write_tensor_file(path, file_format, tensors, feature_names, details)


def read_model_file(path: PathLike, backend: Backend) -> ModelFile:
    def decode_contents(tensors: Tensors, names: FeatureNames, details: Any) -> ModelFile:
        parameters, is_weighted = dict(details["parameters"]), details.get("weighted", False)
        if "stream_counts" in tensors:
            accumulator = decode_stream(tensors, backend, create_options(parameters))
            validate_name_count(names, accumulator.get_statistics().feature_count)
            return ModelFile(None, parameters, names, accumulator, is_weighted)
        model = _decode_model(tensors, details)
        validate_name_count(names, model.feature_count)
        return ModelFile(
            model, serialization.describe_fit(model, parameters), names, None, is_weighted
        )

    contents = read_tensor_file(path, _FORMAT, decode_contents)
    if (model := contents.model) is None:
        return contents
    is_narrowed = model.dtype == np.float64 and not backend.supports_float64
    if is_narrowed and (error := find_range_error(model, 32)):
        raise error
    with backend.enforce_full_precision():
        dtype = backend.get_float_dtype(8 * model.dtype.itemsize)
        return contents._replace(model=model.convert_arrays(backend, dtype))


def _decode_model(tensors: Tensors, details: dict[str, Any]) -> Model:
    components, weight_sum = tensors["components"], details["n_samples"]
    *batch_shape, component_count, feature_count = components.shape
    lengths = {
        **dict.fromkeys(
            ("shift", "offset", "scale", "column_norms", "column_means"), feature_count
        ),
        **dict.fromkeys(("singular_values", "resolved"), component_count),
        "residual": 1,
    }
    for key in lengths.keys() & tensors.keys():
        if tensors[key].shape != (*batch_shape, lengths[key]):
            raise ValueError(f"{key} has the shape {tensors[key].shape}")
    if any(np.isnan(tensor).any() for tensor in tensors.values()):
        raise ValueError("it contains NaN")
    return Model.create(
        components,
        serialization.decode_model_vectors(tensors),
        np.reshape(weight_sum, (*batch_shape, 1)) if isinstance(weight_sum, list) else weight_sum,
        *(details["floor"], details["route"], FitReport()),
        *(serialization.decode_annotations(tensors), details.get("max_whitening_count")),
    )
