"""The libraries and devices that the suite can use in one process."""

import contextlib
import sys

from pca_xp._backends.registry import enable_float64_by_default, list_installed_libraries
from pca_xp._bench.devices import get_device_backend, is_gpu, synchronize, to_device, to_numpy

__all__ = ["DEVICES", "is_gpu", "release_gpu_memory", "synchronize", "to_device", "to_numpy"]


def _find_devices():
    enable_float64_by_default()
    for library in list_installed_libraries():
        # JAX reserves most of a GPU's memory as soon as it starts there.
        for device_type in ("cpu",) if library == "jax" else ("cpu", "cuda"):
            with contextlib.suppress(ValueError):
                yield f"{library}-{device_type}", get_device_backend(f"{library}-{device_type}")


DEVICES = dict(_find_devices())


def release_gpu_memory():
    """Return the cached blocks of each library's allocator, which the other one cannot use."""
    if "torch-cuda" in DEVICES:
        sys.modules["torch"].cuda.empty_cache()
    if "cupy-cuda" in DEVICES:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
