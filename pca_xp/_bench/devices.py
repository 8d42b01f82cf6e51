"""Devices, named like "torch-cuda": their description, and the time and memory of a call."""

import contextlib
import ctypes
import functools
import importlib
import math
import os
import platform
import re
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend, get_backend_by_name
from pca_xp._core.dtype_limits import HostArray

DEVICE_TYPES = {
    "numpy": ("cpu",),
    "torch": ("cpu", "cuda", "mps", "xpu"),
    "cupy": ("cuda",),
    "jax": ("cpu", "cuda", "tpu"),
}
_PACKAGES = (
    "pca-xp numpy scipy torch triton cupy cupy-cuda12x cupy-cuda13x jax scikit-learn "
    "scikit-learn-intelex torch-pca cuml cuml-cu12 cuml-cu13 dask-ml"
)
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 3, 2000


class TimeBudget(NamedTuple):
    seconds: float  # to spend on the rounds
    max_repeated_seconds: float  # on a CPU, a call with a longer warm-up has one round
    pause_seconds: float  # lets the spinning threads of the previous library sleep


class Measurement(NamedTuple):
    result: Any
    round_seconds: list[float]
    memory: int | None  # the peak of extra bytes, if it is known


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


def get_package_versions() -> dict[str, str]:
    """Return the version of each installed package that affects the times."""
    import importlib.metadata  # it is slow to import

    versions = {}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def describe_hardware() -> dict[str, Any]:
    """Return the host's processor, memory and platform. No value identifies the host or a user."""
    memory_bytes, names = NUMPY_BACKEND.executor.get_total_memory_bytes(), []
    with contextlib.suppress(OSError):  # on Linux, `platform` reports only the architecture
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": names[0] if names else platform.processor() or platform.machine(),
        "cpu_count": getattr(os, "process_cpu_count", os.cpu_count)(),
        "memory_bytes": memory_bytes if math.isfinite(memory_bytes) else None,
        "platform": platform.platform(),
    }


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


def measure_call(
    function: Callable[[], Any],
    device: str,
    budget: TimeBudget,
    time_rounds: Callable[..., list[float]] = timeit.repeat,
) -> Measurement:
    """Warm `function` up, measure its memory, and time as many rounds as fit in `budget`."""
    result = memory = None

    def call_function() -> Any:
        return synchronize(function(), device)

    def measure_memory() -> None:
        nonlocal result, memory
        result, memory = _measure_peak_memory(call_function, device)

    time.sleep(budget.pause_seconds)
    seconds = timeit.timeit(call_function, number=1)
    if seconds > budget.max_repeated_seconds and not is_gpu(device):
        round_seconds = time_rounds(measure_memory, number=1, repeat=1)  # for time and memory
    else:
        seconds = min(seconds, timeit.timeit(measure_memory, number=1))
        if seconds < budget.seconds / 3:  # much of that may have been the warm-up
            seconds = timeit.timeit(call_function, number=1)
        min_count = 1 if is_gpu(device) and seconds > 4 * budget.seconds else _MIN_ROUND_COUNT
        round_count = min(max(int(budget.seconds / seconds), min_count), _MAX_ROUND_COUNT)
        round_seconds = time_rounds(call_function, number=1, repeat=round_count)
    return Measurement(result=result, round_seconds=round_seconds, memory=memory)


def _measure_peak_memory(function: Callable[[], Any], device: str) -> tuple[Any, int | None]:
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
