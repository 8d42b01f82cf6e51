"""Float32 products through PyTorch's oneDNN, on AMD processors where MKL does not use AVX-512."""

import functools
import os
from collections.abc import Mapping

import torch

from pca_xp._backends.arrays import Array, divide_rounding_up
from pca_xp._backends.torch_autograd import is_plain_tensor

MIN_ELEMENT_COUNT = 1 << 19  # each new shape costs a millisecond or two of code generation
_OPERATION_NAME = "_linear_pointwise"  # private in PyTorch, so `is_operation_valid` tests it
MAX_RUN_LENGTH = 1024  # longer sums exceed `RoundingError.from_bits(32)`


@functools.cache
def is_preferred() -> bool:
    """Return whether oneDNN is faster than the default library on this processor."""
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = capabilities.get("sse4a")
    return bool(is_amd and capabilities.get("avx512_f") and torch.backends.mkl.is_available())


@functools.cache
def is_operation_valid() -> bool:
    """Return whether the private operation exists and matches a float64 product."""
    if any(name.endswith("_DEFAULT_FPMATH_MODE") for name in os.environ):  # rounds the operands
        return False
    values = torch.arange(64 * 48, dtype=torch.float32, device="cpu").sin().reshape(64, 48)
    expected = values.double() @ values.double().mT + values[:, 0]
    try:
        actual = matmul(values, values.mT, values[:, 0])
        return torch.allclose(actual.double(), expected, rtol=0, atol=1e-4)
    except Exception:
        return False


def can_use_onednn(*operands: Array) -> bool:
    """Return whether the operands are large float32 matrices. The operation has no derivative."""
    return (
        max(x.numel() for x in operands) >= MIN_ELEMENT_COUNT
        and is_preferred()
        and bool(torch.backends.mkldnn.enabled)
        and all(x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 for x in operands)
        and all(min(x.shape) > 1 and is_plain_tensor(x) for x in operands)
        and is_operation_valid()
    )


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """Return `a @ b + bias`. It copies `a` unless that is in row-major order."""
    # A strided `b` would select a kernel that is hundreds of times slower.
    b = b if b.mT.is_contiguous() else b.contiguous()
    bias = None if bias is None else bias.flatten().contiguous()  # its strides are ignored
    linear = getattr(torch.ops.mkldnn, _OPERATION_NAME)
    return linear(a.contiguous(), b.mT, bias, "none", [], "")


def split_accumulation_blocks(x: Array) -> list[Array]:
    """Return the rows of `x` in runs of at most `MAX_RUN_LENGTH`, each in column-major order."""
    return [run.mT.contiguous().mT for run in x.chunk(divide_rounding_up(len(x), MAX_RUN_LENGTH))]
