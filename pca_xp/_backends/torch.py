"""PyTorch: full precision under autocast and TF32, autograd, and symmetric products."""

import functools
import importlib.util
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from pca_xp._backends import cost_model, onednn
from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import (
    Backend,
    CountSelector,
    call_padded_eigh,
    compute_max_magnitude,
    use_product_dtype,
)
from pca_xp._backends.cuda import IS_TF32_FORCED
from pca_xp._backends.cuda.split import MIN_COMPUTE_CAPABILITY, SplitKernels
from pca_xp._backends.cuda.torch_ops import TorchHalfOps, TorchStreamOps
from pca_xp._backends.kernels import BlockKernels
from pca_xp._backends.numpy import call_gpu_eigh
from pca_xp._backends.torch_autograd import (
    attach_vjp,
    has_tangent,
    is_plain_tensor,
    is_transformed,
    is_wrapped,
)
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import SolverError
from pca_xp._core.slicing import split_range

_PANEL_SIZE = 128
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

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        return x - left @ right

    def describe_dtype(self, dtype: DType) -> tuple[str, int]:
        if dtype.is_floating_point:
            return "float", 8 * dtype.itemsize
        kind = "complex" if dtype.is_complex else "bool" if dtype == torch.bool else "int"
        return kind, 8 * dtype.itemsize


class TorchBackend(TorchOps, Backend):
    linalg_errors = (torch.linalg.LinAlgError,)  # type: ignore[attr-defined]
    memory_errors = (MemoryError, torch.OutOfMemoryError)

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self._device_type: str = device.type
        self._is_cpu = device.type == "cpu"
        self._has_autocast = torch.amp.is_autocast_available(device.type)
        self.supports_float64 = device.type != "mps" and (
            device.type != "xpu" or torch.xpu.get_device_properties(device).has_fp64
        )
        self.requires_host_linalg = (
            device.type == "mps"
        )  # eigh and svd are unreliable there, and qr forms an n × n factor

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        return torch.empty(0, device=device_name)

    @functools.cached_property
    def cost_model(self) -> cost_model.CostModel:
        if self._device_type == "cuda":
            capability = torch.cuda.get_device_capability(self.device)
            return cost_model.select_cuda_cost_model(capability, is_amd=bool(torch.version.hip))
        return cost_model.select_cpu_cost_model() if self._is_cpu else cost_model.SLOW_FLOAT64_GPU

    def get_total_memory_bytes(self) -> float:
        if self._device_type == "cuda":
            fraction = 1.0
            with suppress(RuntimeError):  # a pluggable allocator has no such limit
                fraction = torch.cuda.get_per_process_memory_fraction(self.device)
            return fraction * torch.cuda.get_device_properties(self.device).total_memory
        if self._device_type == "mps":
            return torch.mps.recommended_max_memory()
        return super().get_total_memory_bytes()

    def get_free_memory_bytes(self) -> float:
        if self._device_type != "cuda":
            return super().get_free_memory_bytes()
        allocated = torch.cuda.memory_allocated(self.device)
        unreserved, _ = torch.cuda.mem_get_info(self.device)
        available = unreserved + torch.cuda.memory_reserved(self.device)
        return min(available, self.get_total_memory_bytes()) - allocated

    def synchronize(self) -> None:
        if self._device_type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def is_capturing(self) -> bool:
        return self._device_type == "cuda" and torch.cuda.is_current_stream_capturing()

    def create_stream_ops(self) -> Any:
        return TorchStreamOps(self.device) if self._device_type == "cuda" else None

    def enforce_full_precision(self) -> AbstractContextManager[object]:
        contexts = [self.select_device()]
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

    def create_fast_kernels(self) -> Sequence[BlockKernels]:
        # The error bounds model NVIDIA's tensor cores; ROCm also calls its devices "cuda".
        if self._device_type != "cuda" or torch.version.hip:
            return ()
        if torch.cuda.get_device_capability(self.device) < MIN_COMPUTE_CAPABILITY:
            return ()
        kernels: list[BlockKernels] = [SplitKernels(self, TorchHalfOps(self))]
        if importlib.util.find_spec("triton"):
            from pca_xp._backends.cuda.fused import FusedKernels

            kernels.append(FusedKernels(self))
        return kernels

    def can_use_fast_kernels(self, *operands: Array) -> bool:
        return not self.is_capturing() and all(map(is_plain_tensor, operands))

    def get_product_dtype(self, dtype: DType) -> DType:
        is_rounded = dtype == torch.float32 and is_reduced_precision_enabled(self._device_type)
        return self.accumulation_dtype if is_rounded else dtype

    def get_bits(self, dtype: DType) -> int:
        return 8 * dtype.itemsize

    def reverse_rows(self, x: Array) -> Array:
        return x.flip(-2)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def to_host(self, x: Array) -> HostArray:
        try:
            if self._is_cpu and not (x.requires_grad or x.is_neg()) and x.itemsize > 2:
                return x.numpy()
            is_absent_in_numpy = x.itemsize < 4 and x.is_floating_point() and x.dtype != torch.half
            return (x.float() if is_absent_in_numpy else x).numpy(force=True)
        except RuntimeError:
            self.validate_fit_input(
                x
            )  # inside torch.func, even a result of plain tensors is wrapped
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

    def to_contiguous(self, x: Array) -> Array:
        return x.contiguous()

    @use_product_dtype
    def matmul(self, a: Array, b: Array) -> Array:
        if not (self._is_cpu and onednn.can_use_onednn(a, b)):
            return a @ b
        return onednn.matmul(a, b) if a.is_contiguous() else onednn.matmul(b.mT, a.mT).mT

    @use_product_dtype
    def multiply_add(self, x: Array, matrix: Array, bias: Array) -> Array:
        if self._is_cpu and onednn.can_use_onednn(x, matrix) and is_plain_tensor(bias):
            return onednn.matmul(x, matrix, bias)
        if x.ndim == matrix.ndim == 2:
            return torch.addmm(bias, x, matrix)
        return super().multiply_add(x, matrix, bias)

    def transform_few_rows(
        self, x: Array, mean: Array | None, matrix: Array, bias: Array
    ) -> Array | None:
        # Entering a context takes as long as this product, so the settings are only read.
        is_autocast = self._has_autocast and torch.is_autocast_enabled(self._device_type)
        if is_autocast or is_reduced_precision_enabled(self._device_type):
            return None
        x = x if mean is None else x - mean
        result = torch.addmm(bias, x, matrix) if x.ndim == 2 else linear(x, matrix.mT, bias[0])
        if self.cost_model.read_seconds or type(result) is not torch.Tensor or is_wrapped(result):
            return result
        values = (result.detach() if result.requires_grad else result).numpy()  # not a copy
        return result if math.isfinite(np.vdot(values, values)) else None

    @use_product_dtype
    def multiply_subtract(self, x: Array, matrix: Array, subtrahend: Array) -> Array:
        return (torch.addmm if x.ndim == 2 else torch.baddbmm)(subtrahend, x, matrix, beta=-1)

    @use_product_dtype
    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        if x.ndim == right.ndim == 2 and not (self._is_cpu and onednn.can_use_onednn(left, right)):
            return torch.addmm(x, left, right, alpha=-1)
        return self.matmul(-left, right).add_(x)

    def compute_row_norms(self, rows: Array, order: int = 2) -> Array:
        return torch.linalg.vector_norm(rows, order, dim=-1)

    def shift_diagonal(self, matrix: Array, shift: float) -> Array:
        matrix.diagonal(0, -2, -1).add_(shift)
        return matrix

    def compute_column_sums(self, x: Array) -> Array:
        # PyTorch adds in a cascade, and `dtype=` would first convert a copy of the whole block.
        return self.cast(x.sum(-2), self.accumulation_dtype)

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

    def get_diagonal(self, matrix: Array) -> Array:
        return matrix.diagonal(0, -2, -1)

    def scale_diagonal(self, matrix: Array, factor: float) -> Array:
        matrix.diagonal(0, -2, -1).mul_(factor)
        return matrix

    def compute_magnitude_bound(self, x: Array) -> float:
        return float(torch.linalg.vector_norm(x, dtype=self.get_working_dtype(x.dtype)))

    @use_product_dtype
    def apply_gram_matrix(self, x: Array, vectors: Array) -> Array:
        if not self._is_cpu or x.ndim > 2:
            return (vectors @ x.mT) @ x
        if onednn.can_use_onednn(x, vectors):
            return self.matmul(self.matmul(x, vectors.mT).mT.contiguous(), x)
        part_count = math.gcd(x.shape[0], torch.get_num_threads())
        if part_count == 1 or vectors.shape[-2] < 16:
            return (vectors @ x.mT) @ x
        # Each thread keeps its part in its own cache, and MKL is faster with tall results.
        parts = x.unflatten(0, (part_count, -1))
        columns = vectors.mT.contiguous().expand(part_count, -1, -1)
        return torch.bmm(parts.mT, torch.bmm(parts, columns)).sum(0).mT

    @use_product_dtype
    def compute_gram_matrix(self, x: Array) -> Array:
        size = x.shape[-1]
        if size < max(3 * _PANEL_SIZE, self.cost_model.min_symmetric_size):
            return super().compute_gram_matrix(x)
        runs, multiply = [x], self.multiply_columns
        if self._is_cpu and onednn.can_use_onednn(x):
            runs, multiply = onednn.split_accumulation_blocks(x), _multiply_columns_with_onednn
        elif self._is_cpu:
            multiply = _multiply_columns_directly
        elif x.shape[-2] < 8 * size:  # too little work for each launch
            return super().compute_gram_matrix(x)

        def multiply_panel(columns: slice) -> Array:
            parts = (multiply(run[..., columns.start :], run[..., columns]) for run in runs)
            return functools.reduce(torch.Tensor.add_, parts)

        panel_size = _PANEL_SIZE * (1 if size < 12 * _PANEL_SIZE else 2)
        return fill_gram_matrix(
            x.new_empty((*x.shape[:-2], size, size)), panel_size, multiply_panel
        )

    def call_linalg(self, name: str, x: Array, **options: Any) -> Any:
        if self.requires_host_linalg:
            result = super().call_linalg(name, x.cpu(), **options)
            if isinstance(result, tuple):
                return tuple(part.to(self.device) for part in result)
            return result.to(self.device)
        if name == "svd" and x.is_cuda and _is_cusolver_selected():
            options["driver"] = "gesvd"  # the default, Jacobi, loses small singular values
        try:
            return super().call_linalg(name, x, **options)
        except RuntimeError as error:
            if not re.search("(cu|hip|roc)solver", str(error), re.IGNORECASE):
                raise
            raise SolverError(f"{name} failed: {error}") from error

    def eigh(
        self, matrix: Array, select_count: CountSelector | None = None
    ) -> tuple[HostArray, Array]:
        if self.cost_model.read_seconds:
            return call_gpu_eigh(self, super().eigh, matrix, select_count)
        return call_padded_eigh(self, super().eigh, matrix, select_count)

    def compute_r_factor(self, x: Array) -> Array:
        return self.call_linalg("qr", x, mode="r")[1]

    def solve_cholesky_factor(self, gram_matrix: Array, rows: Array) -> Array:
        if self.requires_host_linalg:
            return super().solve_cholesky_factor(gram_matrix, rows)
        factor = torch.linalg.cholesky_ex(gram_matrix).L
        return torch.linalg.solve_triangular(factor, rows, upper=False)


def _is_cusolver_selected() -> bool:
    """Only cuSOLVER takes a `driver`. MAGMA, which ROCm uses too, has an accurate default."""
    return not torch.version.hip and "Magma" not in str(
        torch.backends.cuda.preferred_linalg_library()
    )


def _multiply_columns_directly(left: Array, right: Array) -> Array:
    if left.dtype == torch.float64 and left.stride(-1) == 1:
        return (right.mT @ left).mT  # MKL is a fifth faster with the narrow panel on the left
    return left.mT @ right


def _multiply_columns_with_onednn(left: Array, right: Array) -> Array:
    return onednn.matmul(left.mT, right)


_SWITCHES = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]


def is_reduced_precision_enabled(device_type: str) -> bool:
    if device_type == "cuda" and IS_TF32_FORCED:
        return True
    switch = _SWITCHES.get("cpu" if device_type == "xpu" else device_type)
    return switch is not None and switch.fp32_precision not in ("ieee", "none")


def fill_gram_matrix(
    gram_matrix: Array, panel_size: int, multiply_panel: Callable[[slice], Array]
) -> Array:
    """Fill and return `gram_matrix`.

    `multiply_panel(columns)` returns those columns of it, from the row `columns.start` on.
    """
    for columns in split_range(gram_matrix.shape[-1], panel_size):
        panel = multiply_panel(columns)
        gram_matrix[..., columns.start :, columns] = panel
        gram_matrix[..., columns, columns.stop :] = panel[..., panel_size:, :].mT
    return gram_matrix
