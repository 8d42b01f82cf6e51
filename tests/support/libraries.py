"""The array libraries and devices that the tests run on."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import array_api_compat as compat
import numpy as np

from pca_xp._backends.registry import get_backend, override_backend
from tests.support.backend_variants import create_simulated_backend, create_variant, select_kernels

GPU_LIBRARIES = ["torch-cuda", "cupy"]
LIBRARIES = ["numpy", "torch", "jax", "strict", *GPU_LIBRARIES]
# Each of these takes the fast kernels after the colon for every matrix, however small.
FAST_KERNEL_LIBRARIES = ["torch:simulated", "torch-cuda:split", "torch-cuda:triton", "cupy:split"]


@dataclass(frozen=True)
class Library:
    name: str
    asarray: Callable
    variant: object = None  # a backend that replaces the library's own while it is activated
    kernel_name: str = "portable"

    @property
    def backend(self):
        return self.variant or get_backend(self.asarray(np.zeros(1, np.float32)))

    def activate(self):
        return override_backend(self.variant) if self.variant else nullcontext()

    def owns(self, x):
        """Return whether `x` is in this library and on this device."""
        own = self.asarray(np.zeros(1, np.float32))
        return type(x) is type(own) and compat.device(x) == compat.device(own)

    def to_sparse(self, matrix):
        if self.name == "cupy":
            import cupyx.scipy.sparse

            return cupyx.scipy.sparse.csr_matrix(matrix)
        return matrix if self.name == "numpy" else self.asarray(matrix.toarray()).to_sparse()


@functools.cache
def open_library(name):
    """Return the `Library`. Raises ImportError or RuntimeError if it is not available."""
    name, _, kernel_name = name.partition(":")
    if kernel_name == "simulated":
        return replace(open_library(name), variant=create_simulated_backend(), kernel_name="split")
    if kernel_name:
        library = open_library(name)
        variant = create_variant(library.backend, select_kernels(kernel_name))
        return replace(library, variant=variant, kernel_name=kernel_name)
    if name.startswith("torch"):
        import torch

        if name == "torch-cuda" and not torch.cuda.is_available():
            raise RuntimeError("PyTorch detects no GPU")
        device = "cuda" if name == "torch-cuda" else "cpu"
        return Library(name, lambda x: torch.tensor(np.ascontiguousarray(x), device=device))
    if name == "cupy":
        import cupy

        cupy.zeros(1)  # raises a RuntimeError without a GPU
        return Library(name, cupy.asarray)
    if name == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        return Library(name, functools.partial(jax.numpy.asarray, device=jax.devices("cpu")[0]))
    if name == "strict":
        import array_api_strict as strict

        # Not the default device, so that an array that is created without `device=` is detected.
        return Library(name, functools.partial(strict.asarray, device=strict.Device("device1")))
    return Library(name, np.asarray)


def to_numpy(x):
    if compat.is_torch_array(x):
        return (x.float() if x.is_floating_point() and x.itemsize == 2 else x).numpy(force=True)
    if compat.is_cupy_array(x):
        return x.get()
    if type(x).__module__.startswith("array_api_strict"):
        import array_api_strict as strict

        return np.from_dlpack(x.to_device(strict.Device("CPU_DEVICE")))
    return np.asarray(x)
