"""The libraries and devices that the suite can use in one process."""

import functools
import os
import sys

from pca_xp._backends.registry import enable_float64_by_default
from pca_xp._bench.devices import get_device_backend

# JAX reserves most of a GPU's memory as soon as it starts there.
DEVICES = "numpy-cpu", "torch-cpu", "torch-cuda", "cupy-cuda", "jax-cpu"


def configure_libraries():
    """Set the variables that SciPy and JAX read when they are imported."""
    os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn's dispatch requires it
    enable_float64_by_default()


@functools.cache
def is_available(device):
    """Return whether this machine has `device`. This imports its library, which takes seconds."""
    try:
        get_device_backend(device)
    except (ModuleNotFoundError, ValueError):
        return False
    return True


def release_gpu_memory():
    """Return the cached blocks of each library's allocator, which the other one cannot use."""
    if is_available("torch-cuda"):
        sys.modules["torch"].cuda.empty_cache()
    if is_available("cupy-cuda"):
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
