"""Whether an operation outside PyTorch's dispatcher may read a tensor."""

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap

from pca_xp._backends.preprocessing import Array


def is_plain_tensor(x: Array) -> bool:
    """Return whether the memory of `x` holds its values in an ordinary dtype, and nothing else."""
    if type(x) is not torch.Tensor or is_transformed(x):
        return False
    return not (x.is_neg() or (x.itemsize == 1 and x.is_floating_point()))


def is_transformed(x: Array) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or is_wrapped(x) or has_tangent(x)


def is_wrapped(x: Array) -> bool:
    """Return whether `x` is inside a transformation of `torch.func`."""
    return debug_unwrap(x, recurse=False) is not x


def has_tangent(x: Array) -> bool:
    return unpack_dual(x).tangent is not None
