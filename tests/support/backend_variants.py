"""Backends on which even small matrices take the fast kernels of the CUDA path."""

import dataclasses

from pca_xp._backends import cost_model
from pca_xp._backends.cuda.split import SplitKernels
from pca_xp._backends.kernels import PortableKernels
from pca_xp._backends.registry import get_backend
from tests.support.tensor_core import multiply_like_tensor_cores


def create_variant(backend, create_kernels, model=None, *, prefers_data=False):
    """Return a copy of `backend` whose planner always prefers `create_kernels(copy)`.

    With `prefers_data`, it also prefers an iteration on tall data to their covariance.
    """
    variant, model = type(backend)(backend.xp, backend.device), model or backend.cost_model
    variant.cost_model = dataclasses.replace(model, max_small_input_elements=0)
    kernels, portable = create_kernels(variant), PortableKernels(variant, variant.float32)
    kernels.estimate_gram_seconds = lambda *_: 0.0
    kernels.estimate_product_seconds = lambda *_: -1.0 if prefers_data else 0.0
    estimate_portable_seconds = portable.estimate_gram_product_seconds
    kernels.estimate_gram_product_seconds = lambda *sizes: 0.99 * estimate_portable_seconds(*sizes)
    variant.executor.create_fast_kernels = lambda: [kernels]
    return variant


def select_kernels(name):
    """Return the `create_kernels` function for a backend's own fast kernels of that name."""

    def create_kernels(backend):
        for kernels in type(backend.executor).create_fast_kernels(backend.executor):
            if kernels.name == name:
                return kernels
        raise RuntimeError(f"this device has no {name} kernels")

    return create_kernels


def create_simulated_kernels(backend, **options):
    """Return split kernels for CPU tensors whose 16-bit product truncates as the hardware does."""
    import torch

    from pca_xp._backends.cuda.torch_ops import TorchHalfOps

    class SimulatedHalfOps(TorchHalfOps):
        def multiply_batches(self, left, right):
            assert left.dtype == right.dtype
            assert left.itemsize == 2
            # On a GPU this is one operation without a read, so it is hidden from the counters.
            with torch._C.DisableTorchFunction():
                operands = left.double().numpy(), right.double().numpy()
                return torch.from_numpy(multiply_like_tensor_cores(*operands))

    return SplitKernels(backend, SimulatedHalfOps(backend), **options)


def create_simulated_backend(
    create_kernels=create_simulated_kernels, model=cost_model.DATA_CENTER_GPU, **options
):
    """Return a backend for CPU tensors that plans and multiplies as a GPU does."""
    import torch

    return create_variant(get_backend(torch.empty(0)), create_kernels, model, **options)


def create_rounding_backend(model=cost_model.DATA_CENTER_GPU, **options):
    """Return a simulated backend for sizes at which the exact model of tensor cores is too slow."""
    from pca_xp._backends.cuda.torch_ops import TorchHalfOps

    class RoundingHalfOps(TorchHalfOps):
        def multiply_batches(self, left, right):
            return left.float() @ right.float()

    return create_simulated_backend(
        lambda own: SplitKernels(own, RoundingHalfOps(own)), model, **options
    )
