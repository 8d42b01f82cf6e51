"""Transfers, synchronization and peak memory. A device has a name such as "torch-cuda"."""

import ctypes
import functools
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend, get_backend_by_name
from pca_xp._core.dtype_limits import HostArray

DEVICE_TYPES = {
    "numpy": ("cpu",),
    "torch": ("cpu", "cuda", "mps", "xpu"),
    "cupy": ("cuda",),
    "jax": ("cpu", "cuda", "tpu"),
}


@functools.cache
def get_device_backend(device: str) -> Backend:
    """Return the backend of `device`. Raises ValueError if the machine has no such device."""
    return get_backend_by_name(*device.split("-"))


def is_gpu(device: str) -> bool:
    return not device.endswith("cpu")


def get_gpu_name(device: str) -> str | None:
    """Return the product name of the accelerator, if its library reports one."""
    handle = get_device_backend(device).device
    if device == "torch-cuda":
        return sys.modules["torch"].cuda.get_device_name()
    if device == "cupy-cuda":
        return sys.modules["cupy"].cuda.runtime.getDeviceProperties(handle.id)["name"].decode()
    return getattr(handle, "device_kind", None) if is_gpu(device) else None


def to_device(x: Array, device: str) -> Array:
    """Return a NumPy or CSR array on `device`, sharing its memory where that is possible."""
    backend = get_device_backend(device)
    if not hasattr(x, "nnz"):
        return backend.xp.asarray(x, device=backend.device)
    if device.startswith("torch"):
        parts = (to_device(part, device) for part in (x.indptr, x.indices, x.data))
        return sys.modules["torch"].sparse_csr_tensor(*parts, x.shape, check_invariants=False)
    if device.startswith("cupy"):
        return importlib.import_module("cupyx.scipy.sparse").csr_matrix(x)
    return x


def to_numpy(x: Array) -> HostArray:
    return np.asarray(get_backend(x).to_host(x), dtype=np.float64)


def synchronize[Result](result: Result, device: str) -> Result:
    """Return `result` once the device has finished."""
    if device == "cupy-cuda":
        get_device_backend(device).device.synchronize()
    elif device.startswith("torch") and is_gpu(device):
        getattr(sys.modules["torch"], device.removeprefix("torch-")).synchronize()
    elif device.startswith("jax"):
        jax = sys.modules["jax"]
        jax.block_until_ready(jax.live_arrays())  # `result` may hide its arrays in an estimator
    return result


def measure_peak_memory[Result](
    function: Callable[[], Result], device: str
) -> tuple[Result, int | None]:
    """Call `function`. Return its result, and its peak of extra bytes if that is known."""
    if device == "torch-cuda":
        cuda = sys.modules["torch"].cuda
        cuda.reset_peak_memory_stats()
        baseline = cuda.memory_allocated()
        return function(), cuda.max_memory_allocated() - baseline
    if device == "cupy-cuda":
        pool = sys.modules["cupy"].get_default_memory_pool()
        pool.free_all_blocks()
        baseline = pool.total_bytes()
        return function(), pool.total_bytes() - baseline
    if is_gpu(device) or not _reset_peak_resident_size():
        return function(), None
    baseline = _read_process_bytes("VmRSS")
    return function(), max(_read_process_bytes("VmHWM") - baseline, 0)


def _reset_peak_resident_size() -> bool:
    """Return whether the reset succeeded, which requires Linux, glibc and a writable /proc."""
    if sys.platform != "linux":
        return False
    try:
        ctypes.CDLL(None).malloc_trim(0)  # memory that was freed earlier would hide allocations
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return False
    return True


def _read_process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
