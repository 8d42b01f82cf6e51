"""Tensors under PyTorch's transformations, and a custom reverse-mode derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap

from pca_xp._backends.arrays import Array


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


def attach_vjp(x: Array, outputs: Sequence[Array], vjp: Callable[..., Array]) -> Sequence[Array]:
    return _CustomVjp.apply(vjp, x, *(output.detach() for output in outputs))


class _CustomVjp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vjp: Callable[..., Array], x: Array, *outputs: Array) -> Any:
        ctx.compute_vjp = vjp
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)  # None tells `vjp` which terms to skip
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> Any:
        gradient = _FirstDerivative.apply(ctx.compute_vjp, *ctx.saved_tensors, *gradients)
        return None, gradient, *[None] * len(gradients)


class _FirstDerivative(torch.autograd.Function):
    """Unlike `once_differentiable`, it stays connected to its inputs, so no caller reads zeros."""

    @staticmethod
    def forward(ctx: Any, vjp: Callable[..., Array], *operands: Array) -> Any:
        return vjp(*operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> Any:
        raise RuntimeError(
            "A fit has first derivatives in reverse mode only, so it cannot be differentiated "
            "twice, as hessian and functional.jvp do. Use .backward(), or fit x.detach()."
        )
