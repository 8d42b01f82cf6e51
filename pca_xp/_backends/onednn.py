"""float32 products through PyTorch's oneDNN, on AMD processors where MKL leaves AVX-512 idle."""

import functools
import os
from collections.abc import Mapping

import torch
from torch.autograd.forward_ad import unpack_dual

from pca_xp._backends.base import Array

_LEAST_CELLS = 1 << 19  # each new shape costs a millisecond or two of code generation
_SUM_LENGTH = 1024  # beyond this, oneDNN's sums round more than `rounding_noise` allows for


@functools.cache
def _is_faster_here() -> bool:
    processor: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(
        processor.get("sse4a")  # which only AMD has
        and processor.get("avx512_f")
        and torch.backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not any(name.endswith("_DEFAULT_FPMATH_MODE") for name in os.environ)  # would round
    )


def suits(*operands: Array) -> bool:
    """Whether these are large, plain matrices. oneDNN's operation has no derivative."""
    return (
        max(x.numel() for x in operands) >= _LEAST_CELLS
        and _is_faster_here()
        and bool(torch.backends.mkldnn.enabled)
        and not torch._C._are_functorch_transforms_active()
        and all(_is_plain(x) for x in operands)
    )


def _is_plain(x: Array) -> bool:
    return (
        type(x) is torch.Tensor
        and x.is_cpu
        and x.dtype == torch.float32
        and x.ndim == 2
        and min(x.shape) > 1
        and not (x.requires_grad and torch.is_grad_enabled())
        and unpack_dual(x).tangent is None
    )


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias`. It copies `a` unless that is in row-major order."""
    # With gaps between its rows, `b` would be left to a kernel hundreds of times slower.
    b = b if b.mT.is_contiguous() else b.contiguous()
    bias = None if bias is None else bias.flatten().contiguous()  # its strides are ignored
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.mT, bias, "none", [], "")


def short_runs(x: Array) -> list[Array]:
    """The rows of `x` in runs that are short enough to sum over, each in column-major order."""
    return [run.mT.contiguous().mT for run in x.chunk(-(-len(x) // _SUM_LENGTH))]
