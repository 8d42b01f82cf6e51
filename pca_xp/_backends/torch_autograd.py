"""A custom reverse-mode derivative that raises an error if it is differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pca_xp._backends.preprocessing import Array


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
