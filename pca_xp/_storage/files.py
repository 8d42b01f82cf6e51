"""Saved models and `Moments`: safetensors files. docs/saved-models.md describes the format."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._data.frames import FeatureNames, NonStringLabel
from pca_xp._fit.planner import create_options
from pca_xp._fit.state import FitState
from pca_xp._model.model import MIXING_NAMES, Model
from pca_xp._model.ranges import find_range_error
from pca_xp._storage.records import (
    MODEL_SCALAR_KEYS,
    decode_model,
    decode_stream,
    encode_model,
    encode_stream,
    migrate_v1_parameters,
)

type PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path. It replaces `path` if the block succeeds, and is deleted if not."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its directory does not exist. Create it.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file. Choose another name.")
    temporary_path = target.with_name(f".{os.urandom(6).hex()}.partial{target.suffix}")
    try:
        if target.exists():  # the new content is never readable by more users than the old
            temporary_path.touch(0o600)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


type Tensors = dict[str, HostArray]


class FileFormat(NamedTuple):
    name: str
    version: int  # the one that is written; each earlier one is read, too
    description: str
    writer: str  # the method that writes it


def write_tensor_file(
    path: PathLike,
    file_format: FileFormat,
    tensors: Tensors,
    feature_names: FeatureNames,
    details: dict[str, Any],
) -> None:
    from safetensors.numpy import save

    labels = [i for i, name in enumerate(feature_names or ()) if isinstance(name, NonStringLabel)]
    details = {**details, "feature_names": feature_names, "non_string_labels": labels}
    metadata = {
        "format": file_format.name,
        "version": str(file_format.version),
        "details": json.dumps(details, default=_convert_to_json_value),
    }
    content = save(tensors, metadata)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def read_tensor_file[T](
    path: PathLike,
    file_format: FileFormat,
    decode: Callable[[Tensors, FeatureNames, dict[str, Any]], T],
) -> T:
    """Return `decode(tensors, feature_names, details)`, and restate its errors for the file."""
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # Python's error for an unreadable file names the file
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _validate_format(path, metadata, file_format)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not {file_format.description} ({error}). "
            f"Copy it again, or pass a file that {file_format.writer} wrote."
        ) from error
    try:
        details = json.loads(metadata["details"])
        names, labels = details["feature_names"], set(details.get("non_string_labels", ()))
        if names is not None:
            names = tuple(NonStringLabel(n) if i in labels else n for i, n in enumerate(names))
        return decode(tensors, names, details)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy or save it again.") from error


def validate_name_count(names: FeatureNames, feature_count: int) -> None:
    if names is not None and len(names) != feature_count:
        raise ValueError(f"it names {len(names)} of {feature_count} columns")


def _convert_to_json_value(value: Any) -> Any:
    """Convert a NumPy value. A random generator has no JSON form, and no use after a fit."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else None


def _validate_format(path: PathLike, metadata: dict[str, str], file_format: FileFormat) -> None:
    if metadata.get("format") != file_format.name:
        raise ValueError(
            f"{path} is a safetensors file, but not {file_format.description}. "
            f"Pass a file that {file_format.writer} wrote."
        )
    if metadata.get("version") not in [str(i + 1) for i in range(file_format.version)]:
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, but this release reads up to "
            f"version {file_format.version}. Upgrade pca-xp."
        )


_FORMAT = FileFormat("pca_xp", version=4, description="a saved PCA", writer="PCA.save")
# Each kind of file has the lowest version that describes it, so that earlier releases can read it.
_PCA_VERSION, _STREAM_VERSION = 2, 3
_RESULT_PREFIX = "result_"
_RESULT_KEYS = {
    "PCA": (),
    "FastICA": ("iterations",),
    "FactorAnalysis": (
        "uniquenesses",
        "factor_correlations",
        "log_likelihoods",
        "discrepancies",
        "kmo",
    ),
}


def write_model_file(path: PathLike, state: FitState) -> None:
    """Write the model of `state`, or its stream if it has no model."""
    model, accumulator = state.model, state.accumulator
    details: dict[str, Any] = {"parameters": state.parameters, "weighted": state.is_weighted}
    if model is None:
        assert accumulator is not None
        tensors = encode_stream(accumulator)
    else:
        record = encode_model(model)
        # safetensors writes the memory as it is, and ignores the strides.
        components = np.ascontiguousarray(model.backend.to_host(record["components"]))
        tensors = {"components": components, **record["vectors"]}
        details |= {key: record[key] for key in MODEL_SCALAR_KEYS}
        details["route"] = details.pop("solver")
    version = _STREAM_VERSION if model is None else _PCA_VERSION
    if state.estimator_name != "PCA":
        version, details["estimator"] = _FORMAT.version, state.estimator_name
        tensors |= {_RESULT_PREFIX + k: np.array(v, order="C") for k, v in state.results.items()}
    write_tensor_file(
        path, _FORMAT._replace(version=version), tensors, state.feature_names, details
    )


def read_model_file(path: PathLike, backend: Backend) -> FitState:
    def decode_contents(tensors: Tensors, names: FeatureNames, details: Any) -> FitState:
        parameters, model, accumulator = dict(details["parameters"]), None, None
        name = details.get("estimator", "PCA")
        if "stream_counts" in tensors:
            accumulator = decode_stream(tensors, backend, create_options(parameters))
            feature_count = accumulator.get_statistics().feature_count
        else:
            model = _read_model(tensors, details)
            feature_count = model.feature_count
            parameters = migrate_v1_parameters(model, parameters) if name == "PCA" else parameters
        validate_name_count(names, feature_count)
        return FitState(
            feature_count=feature_count,
            feature_names=names,
            model=model,
            accumulator=accumulator,
            parameters=parameters,
            is_weighted=details.get("weighted", False),
            estimator_name=name,
            results={key: tensors[_RESULT_PREFIX + key] for key in _RESULT_KEYS[name]},
        )

    state = read_tensor_file(path, _FORMAT, decode_contents)
    if (model := state.model) is None:
        return state
    is_narrowed = model.dtype == np.float64 and not backend.supports_float64
    if is_narrowed and (error := find_range_error(model, 32)):
        raise error
    with backend.enforce_full_precision():
        dtype = backend.get_float_dtype(8 * model.dtype.itemsize)
        return replace(state, model=model.convert_arrays(backend, dtype))


def _read_model(tensors: Tensors, details: dict[str, Any]) -> Model:
    components = tensors["components"]
    *batch_shape, component_count, feature_count = components.shape
    column_keys = "shift", "offset", "scale", "column_norms", "column_means", "is_exact"
    lengths = {
        **dict.fromkeys(column_keys, feature_count),
        **dict.fromkeys(("singular_values", "resolved"), component_count),
        "residual": 1,
    }
    for key in lengths.keys() & tensors.keys():
        if tensors[key].shape != (*batch_shape, lengths[key]):
            raise ValueError(f"{key} has the shape {tensors[key].shape}")
    for key in MIXING_NAMES if "estimator" in details else ():
        if tensors[key].shape != (component_count, component_count):
            raise ValueError(f"{key} has the shape {tensors[key].shape}")
    if np.shape(details["n_samples"]) not in ((), (*batch_shape, 1)):
        raise ValueError(f"n_samples has the shape {np.shape(details['n_samples'])}")
    if any(np.isnan(tensor).any() for tensor in tensors.values()):
        raise ValueError("it contains NaN")
    return decode_model(
        {"components": components, "vectors": tensors, "solver": details["route"], **details}
    )
