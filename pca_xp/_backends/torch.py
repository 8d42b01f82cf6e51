"""PyTorch: its tensors under autocast and autograd, and the resources of its devices."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from pca_xp._backends import cost_model
from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend, compute_max_magnitude
from pca_xp._backends.cuda.split import MIN_COMPUTE_CAPABILITY, SplitKernels
from pca_xp._backends.cuda.torch_ops import FusedKernels, TorchHalfOps, TorchStreamOps
from pca_xp._backends.executor import Executor
from pca_xp._backends.kernels import BlockKernels
from pca_xp._backends.torch_autograd import (
    attach_vjp,
    has_tangent,
    is_plain_tensor,
    is_transformed,
    is_wrapped,
)
from pca_xp._backends.torch_linalg import TorchLinearAlgebra
from pca_xp._core.dtype_limits import HostArray

_TRANSFORMED_FIT_MESSAGE = (
    "The control flow of a fit depends on the values of X, so it supports neither torch.func nor "
    "forward-mode derivatives. Use batched=True instead of vmap, and .backward() for gradients."
)


class TorchOps:
    """The `ElementwiseOps` of PyTorch. They have no state, so that a compiler can trace them."""

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else x.to(dtype)

    def subtract(self, x: Array, mean: Array) -> Array:
        if x.is_cuda and x.is_floating_point() and 1 < x.itemsize < mean.itemsize:
            return x - mean  # a CUDA kernel converts as it loads, without a temporary copy
        return self.cast(x, mean.dtype) - mean

    def describe_dtype(self, dtype: DType) -> tuple[str, int]:
        if dtype.is_floating_point:
            return "float", 8 * dtype.itemsize
        kind = "complex" if dtype.is_complex else "bool" if dtype == torch.bool else "int"
        return kind, 8 * dtype.itemsize


class TorchExecutor(Executor):
    def get_total_memory_bytes(self) -> float:
        if self.device.type == "cuda":
            fraction = 1.0
            with suppress(RuntimeError):  # a pluggable allocator has no such limit
                fraction = torch.cuda.get_per_process_memory_fraction(self.device)
            return fraction * torch.cuda.get_device_properties(self.device).total_memory
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        return super().get_total_memory_bytes()

    def get_free_memory_bytes(self) -> float:
        if self.device.type != "cuda":
            return super().get_free_memory_bytes()
        allocated = torch.cuda.memory_allocated(self.device)
        unreserved, _ = torch.cuda.mem_get_info(self.device)
        available = unreserved + torch.cuda.memory_reserved(self.device)
        return min(available, self.get_total_memory_bytes()) - allocated

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def create_stream_ops(self) -> Any:
        return TorchStreamOps(self.device) if self.device.type == "cuda" else None

    def create_fast_kernels(self) -> Sequence[BlockKernels]:
        # The error bounds model NVIDIA's tensor cores; ROCm also calls its devices "cuda".
        if self.device.type != "cuda" or torch.version.hip:
            return ()
        if torch.cuda.get_device_capability(self.device) < MIN_COMPUTE_CAPABILITY:
            return ()
        kernels: list[BlockKernels] = [SplitKernels(self.backend, TorchHalfOps(self.backend))]
        if importlib.util.find_spec("triton"):
            kernels.append(FusedKernels(self.backend))
        return kernels

    def can_use_fast_kernels(self, *operands: Array) -> bool:
        return not self.is_capturing() and all(map(is_plain_tensor, operands))


class TorchBackend(TorchOps, Backend):
    linalg_class = TorchLinearAlgebra
    executor_class = TorchExecutor
    memory_errors = (MemoryError, torch.OutOfMemoryError)
    describe_dtype = functools.cache(TorchOps.describe_dtype)

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self._device_type: str = device.type
        self._is_cpu = device.type == "cpu"
        self._has_autocast = torch.amp.is_autocast_available(device.type)
        self.supports_float64 = device.type != "mps" and (
            device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64
        )

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        return torch.empty(0, device=device_name)

    @functools.cached_property
    def cost_model(self) -> cost_model.CostModel:
        if self._device_type == "cuda":
            capability = torch.cuda.get_device_capability(self.device)
            return cost_model.select_cuda_cost_model(capability, is_amd=bool(torch.version.hip))
        return cost_model.select_cpu_cost_model() if self._is_cpu else cost_model.SLOW_FLOAT64_GPU

    def enforce_full_precision(self) -> AbstractContextManager[object]:
        contexts: list[AbstractContextManager[object]] = [np.errstate(all="ignore")]
        if self._has_autocast and torch.is_autocast_enabled(self._device_type):
            contexts.append(torch.autocast(self._device_type, enabled=False))
        if torch.is_inference_mode_enabled():
            # Autograd could never use a model that consists of inference tensors.
            contexts += [torch.inference_mode(False), torch.no_grad()]
        if len(contexts) == 1:
            return contexts[0]
        stack = ExitStack()
        for context in contexts:
            stack.enter_context(context)
        return stack

    def copy(self, x: Array) -> Array:
        return x.clone()

    def to_host(self, x: Array) -> HostArray:
        try:
            if self._is_cpu and not (x.requires_grad or x.is_neg()) and x.itemsize > 2:
                return x.numpy()
            is_absent_in_numpy = x.itemsize < 4 and x.is_floating_point() and x.dtype != torch.half
            return (x.float() if is_absent_in_numpy else x).numpy(force=True)
        except RuntimeError:
            # Inside torch.func, even a result of plain tensors is wrapped.
            self.validate_fit_input(x)
            raise

    def compute_max_abs_without_sync(self, x: Array) -> float | None:
        if self.cost_model.read_seconds or type(x) is not torch.Tensor:
            return None
        x = self.detach(x)
        norm = torch.linalg.vector_norm(
            x if x.itemsize > 2 and x.is_floating_point() else x.float()
        )
        if is_wrapped(norm):
            return None
        bound = float(np.from_dlpack(norm))  # a view, since the values are in host memory
        return bound if bound < math.inf else compute_max_magnitude(self.to_host(x))

    def from_host(self, x: Any, dtype: DType) -> Array:
        # A copy, because PyTorch rejects negative strides and warns about read-only arrays.
        rounded = np.array(x, dtype=np.float64 if dtype == torch.float64 else np.float32)
        tensor = torch.from_numpy(rounded)
        if self._is_cpu:
            return tensor
        # CUDA stages pageable memory before the call returns, so the queue need not drain.
        return tensor.to(self.device, non_blocking=self._device_type == "cuda")

    def create_generator(self, seed: int) -> Any:
        return torch.Generator(self.device).manual_seed(seed % 2**64)

    def sample_normal(self, shape: tuple[int, ...], dtype: DType, generator: Any) -> Array:
        options = {"generator": generator, "device": self.device, "dtype": torch.float32}
        return self.cast(torch.randn(shape, **options), dtype)

    def requires_gradient(self, x: Array) -> bool:
        return x.requires_grad and torch.is_grad_enabled()

    def is_dense(self, x: Array) -> bool:
        return x.layout == torch.strided

    def may_share_memory(self, first: Array, second: Array) -> bool:
        return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr() != 0

    def validate_fit_input(self, x: Array) -> None:
        if is_wrapped(x) or has_tangent(x):
            raise TypeError(_TRANSFORMED_FIT_MESSAGE)

    def is_transformed(self, x: Array) -> bool:
        return is_transformed(x)

    def detach(self, x: Array) -> Array:
        return x.detach() if x.requires_grad else x

    def attach_vjp(
        self, x: Array, outputs: Sequence[Array], vjp: Callable[..., Array]
    ) -> Sequence[Array]:
        return attach_vjp(x, outputs, vjp)

    def take_rows(self, x: Array, indices: Array) -> Array:
        return x.index_select(-2, indices)

    def assign_rows(self, out: Array, rows: slice, values: Array) -> None:
        # `enforce_full_precision` has left the mode in which such a tensor can be modified.
        with torch.inference_mode() if out.is_inference() else nullcontext():
            out[rows] = values

    def to_contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def compute_max_magnitudes(self, x: Array, axis: int) -> Array:
        if self.cost_model.read_seconds:  # one launch; on a CPU, this norm is not vectorized
            return torch.linalg.vector_norm(x, math.inf, dim=axis, keepdim=True)
        return x.abs().amax(axis, keepdim=True)

    def take_row_entries(self, rows: Array, indices: Array) -> Array:
        return rows.gather(-1, indices)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return x.clip(low, high)

    def zero_nonfinite(self, x: Array) -> Array:
        return x.nan_to_num(0.0, 0.0, 0.0)

    def compute_magnitude_bound(self, x: Array) -> float:
        return float(torch.linalg.vector_norm(x, dtype=self.get_working_dtype(x.dtype)))
