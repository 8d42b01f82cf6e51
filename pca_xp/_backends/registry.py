"""The backend for an array or a name. A library is imported only once one of its arrays is seen."""

import copyreg
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import array_api_compat as compat
import numpy as np

from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._core.errors import import_optional_dependency

_CLASS_NAMES = {
    "numpy": "NumPyBackend",
    "torch": "TorchBackend",
    "cupy": "CuPyBackend",
    "jax": "JaxBackend",
}
LIBRARY_NAMES = tuple(_CLASS_NAMES)
_DEVICE_PATTERN = re.compile(r"cpu|(cuda|mps|xpu)(:\d+)?")
_backends: dict[tuple[type, Any], Backend] = {}
_array_types: set[type] = set()


def is_array(x: object) -> bool:
    return type(x) is np.ndarray or compat.is_array_api_obj(x)


def get_backend(x: Array) -> Backend:
    """Return the backend for the library and device of a dense array."""
    if isinstance(x, (np.ndarray, np.generic)):
        return NUMPY_BACKEND
    key = _get_key(x)
    if key not in _backends:
        names = (name for name in LIBRARY_NAMES if getattr(compat, f"is_{name}_array")(x))
        backend_class = next(map(_import_backend_class, names), Backend)
        _register_reducer(backend_class)
        _array_types.add(type(x))
        _backends.setdefault(key, backend_class(compat.array_namespace(x), compat.device(x)))
    return _backends[key]


def find_dense_backend(x: object) -> Backend | None:
    """Return the backend of a dense array whose type and device have been seen; otherwise None."""
    if type(x) is np.ndarray:
        return None if x.dtype.hasobject else NUMPY_BACKEND
    backend = _backends.get(_get_key(x)) if type(x) in _array_types else None
    return backend if backend and backend.is_dense(x) else None


@contextmanager
def override_backend(backend: Backend) -> Iterator[None]:
    """Use `backend` for the arrays of its library and device, to test or time a variant."""
    example = backend.zeros((0,), backend.float32)
    key, original = _get_key(example), get_backend(example)
    _backends[key] = backend
    try:
        yield
    finally:
        _backends[key] = original


def list_installed_libraries() -> list[str]:
    return [name for name in LIBRARY_NAMES if importlib.util.find_spec(name)]


def enable_float64_by_default() -> None:
    """Stop JAX from rounding float64 data to float32, unless it is configured or imported."""
    os.environ.setdefault("JAX_ENABLE_X64", "1")


def get_backend_by_name(library_name: str, device_name: str | None = None) -> Backend:
    """Return the backend for one of `LIBRARY_NAMES` and a device such as "cpu" or "cuda:1"."""
    import_optional_dependency(
        library_name, "cupy-cuda12" if library_name == "cupy" else library_name
    )
    try:
        return get_backend(_import_backend_class(library_name).create_empty_array(device_name))
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise ValueError(
            f"{library_name} cannot use the device {device_name!r} "
            f"({str(error).splitlines()[0]}). Choose another device or backend."
        ) from error


def select_compute_backend(device: Any, origin: Backend, dtype: DType) -> Backend:
    """Return the backend that the parameter `device` selects for data of `dtype` on `origin`."""
    if device is None or isinstance(device, Backend):  # the command passes its own backend
        return device or origin
    name = str(device)
    if not _DEVICE_PATTERN.fullmatch(name):
        raise ValueError(
            f"device must be None, 'cuda', 'cuda:N', 'mps', 'xpu' or 'cpu'; got {device!r}."
        )
    if name.isalpha() and name in str(origin.device).lower():
        return origin
    backend = NUMPY_BACKEND if name == "cpu" else find_accelerator_backend(name, origin)
    if origin.get_bits(origin.get_working_dtype(dtype)) == 64 and not backend.supports_float64:
        raise ValueError(
            f"X has the dtype {dtype}, but device={name!r} lacks float64. Convert X to float32, "
            "or pass device=None."
        )
    return backend


def find_accelerator_backend(device_name: str, origin: Backend = NUMPY_BACKEND) -> Backend:
    """Return the backend of PyTorch or CuPy. That of `origin`, or an imported one, is preferred."""

    def rank_library(name: str) -> tuple[bool, bool]:
        return type(origin).__name__ != _CLASS_NAMES[name], name not in sys.modules

    causes = []
    for library_name in sorted(("torch", "cupy"), key=rank_library):
        try:
            return get_backend_by_name(library_name, device_name)
        except ImportError:
            causes.append(f"{library_name} is not installed")
        except ValueError as error:
            causes.append(f"{library_name}: {str(error.__cause__).splitlines()[0]}")
    raise ValueError(
        f"The device {device_name!r} is not available ({'; '.join(causes)}). Install a build of "
        "PyTorch for that device or CuPy (the extras [torch], [cupy-cuda12] and [cupy-cuda13]), "
        "and the driver of the device, or leave the device unset."
    )


def _get_key(x: Array) -> tuple[type, Any]:
    device = getattr(x, "device", None)  # a JAX tracer has none
    # CuPy's devices are not hashable.
    return type(x), device if type(device).__hash__ else device.id  # type: ignore[truthy-function]


def _import_backend_class(library_name: str) -> type[Backend]:
    module = importlib.import_module(f"{__package__}.{library_name}")
    return getattr(module, _CLASS_NAMES[library_name])


def _register_reducer(backend_class: type[Backend]) -> None:
    # Dask sends backends to its workers, each of which looks up its own instance.
    copyreg.pickle(
        backend_class, lambda backend: (get_backend, (backend.zeros((0,), backend.float32),))
    )


_register_reducer(type(NUMPY_BACKEND))
