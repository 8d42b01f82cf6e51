"""Functions of rows in a form that `torch.compile` and `torch.export` can trace.

Importing this module imports PyTorch's compiler, which takes about a second.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch

from pca_xp._backends.arrays import AffineTransform, Array, DType, center_input
from pca_xp._backends.torch import TorchOps
from pca_xp._backends.torch_linalg import is_reduced_precision_enabled


class _TraceableOps(TorchOps):
    """A stateless substitute for a backend, and for the two products of its `linalg`."""

    xp = torch

    @property
    def linalg(self) -> "_TraceableOps":
        return self

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        return x - left @ right


OPS = _TraceableOps()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _requires_float64(device_type: str) -> bool:
    return is_reduced_precision_enabled(device_type)


def trace_at_full_precision(function: Callable[[DType], Array], x: Array, dtype: DType) -> Array:
    """Return `function(dtype)` outside autocast; with float64 where products would round."""
    device_type = x.device.type
    # Also where autocast is off now, because an exported graph may be called under it.
    with nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False):
        return function(torch.float64 if _requires_float64(device_type) else dtype)


def trace_affine_transform(x: Array, transform: AffineTransform) -> Array:
    """Apply `transform` to the last axis of `x`."""
    mean, matrix, second_factor, bias, scale = transform
    mean, scale = None if mean is None else mean[0], None if scale is None else scale[0]
    x = center_input(OPS, x, AffineTransform(mean, matrix, second_factor, bias, scale)) @ matrix
    return (x if second_factor is None else x @ second_factor) + bias[0]
