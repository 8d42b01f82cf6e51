"""PyTorch's decompositions, and its products at full precision: symmetric, or through oneDNN."""

import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from pca_xp._backends.arrays import Array, DType, divide_rounding_up, split_range
from pca_xp._backends.base import Backend
from pca_xp._backends.cuda import IS_TF32_FORCED
from pca_xp._backends.linalg import LinearAlgebra, use_product_dtype
from pca_xp._backends.torch_autograd import is_plain_tensor, is_wrapped
from pca_xp._core.errors import SolverError

# PyTorch has no symmetric product, so panels of this many columns compute one triangle.
_PANEL_SIZE, _NARROW_PANEL_SIZE = 128, 48
_MIN_NARROW_PANEL_ELEMENTS = 1 << 18  # for fewer, the further calls cost more than they save
MIN_ONEDNN_ELEMENTS = 1 << 19  # each new shape costs a millisecond or two of code generation
_ONEDNN_OPERATION = "_linear_pointwise"  # private in PyTorch, so `is_onednn_valid` tests it
_MAX_ONEDNN_RUN_LENGTH = 1024  # longer sums exceed `RoundingError.from_bits(32)`

_SWITCHES = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]


class TorchLinearAlgebra(LinearAlgebra):
    has_writable_diagonal = True
    linalg_errors = (torch.linalg.LinAlgError,)  # type: ignore[attr-defined]

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._device_type: str = self.device.type
        self._is_cpu = self._device_type == "cpu"
        self._has_autocast = torch.amp.is_autocast_available(self._device_type)
        # On MPS, eigh and svd are unreliable, and qr forms an n × n factor.
        self.requires_host_linalg = self._device_type == "mps"

    def get_product_dtype(self, dtype: DType) -> DType:
        is_rounded = dtype == torch.float32 and is_reduced_precision_enabled(self._device_type)
        return self.backend.accumulation_dtype if is_rounded else dtype

    def reverse_rows(self, x: Array) -> Array:
        return x.flip(-2)

    @use_product_dtype
    def matmul(self, a: Array, b: Array) -> Array:
        if not (self._is_cpu and can_use_onednn(a, b)):
            return a @ b
        return (
            _multiply_with_onednn(a, b)
            if a.is_contiguous()
            else _multiply_with_onednn(b.mT, a.mT).mT
        )

    @use_product_dtype
    def multiply_add(self, x: Array, matrix: Array, bias: Array) -> Array:
        if self._is_cpu and can_use_onednn(x, matrix) and is_plain_tensor(bias):
            return _multiply_with_onednn(x, matrix, bias)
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
        if (
            self.backend.cost_model.read_seconds
            or type(result) is not torch.Tensor
            or is_wrapped(result)
        ):
            return result
        values = (result.detach() if result.requires_grad else result).numpy()  # not a copy
        return result if math.isfinite(np.vdot(values, values)) else None

    @use_product_dtype
    def multiply_subtract(self, x: Array, matrix: Array, subtrahend: Array) -> Array:
        return (torch.addmm if x.ndim == 2 else torch.baddbmm)(subtrahend, x, matrix, beta=-1)

    @use_product_dtype
    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        if x.ndim == right.ndim == 2 and not (self._is_cpu and can_use_onednn(left, right)):
            return torch.addmm(x, left, right, alpha=-1)
        return self.matmul(-left, right).add_(x)

    def compute_row_norms(self, rows: Array, order: int = 2) -> Array:
        return torch.linalg.vector_norm(rows, order, dim=-1)

    def compute_column_sums(self, x: Array) -> Array:
        # PyTorch adds in a cascade, and `dtype=` would first convert a copy of the whole block.
        return self.backend.cast(x.sum(-2), self.backend.accumulation_dtype)

    def get_diagonal(self, matrix: Array) -> Array:
        return matrix.diagonal(0, -2, -1)

    @use_product_dtype
    def apply_gram_matrix(self, x: Array, vectors: Array) -> Array:
        if not self._is_cpu or x.ndim > 2:
            return (vectors @ x.mT) @ x
        if can_use_onednn(x, vectors):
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
        size, runs, multiply = x.shape[-1], [x], self.multiply_columns
        is_narrow = size < 3 * _PANEL_SIZE
        if size < max(2 * _NARROW_PANEL_SIZE, self.backend.cost_model.min_symmetric_size) or (
            is_narrow and x.shape[-2] * size < _MIN_NARROW_PANEL_ELEMENTS
        ):
            return super().compute_gram_matrix(x)
        panel_size = _PANEL_SIZE * (1 if size < 12 * _PANEL_SIZE else 2)
        if is_narrow:
            panel_size = _NARROW_PANEL_SIZE * (1 if size < 4 * _NARROW_PANEL_SIZE else 2)
        elif self._is_cpu and can_use_onednn(x):
            runs, multiply = _split_into_runs(x), _multiply_columns_with_onednn
        elif self._is_cpu:
            multiply = _multiply_columns_directly
        elif x.shape[-2] < 8 * size:  # too little work for each launch
            return super().compute_gram_matrix(x)

        def multiply_panel(columns: slice) -> Array:
            parts = (multiply(run[..., columns.start :], run[..., columns]) for run in runs)
            return functools.reduce(torch.Tensor.add_, parts)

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
    return _multiply_with_onednn(left.mT, right)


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


@functools.cache
def is_onednn_preferred() -> bool:
    """Return whether oneDNN is faster than MKL, which does not use AVX-512 on AMD processors."""
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = capabilities.get("sse4a")
    return bool(is_amd and capabilities.get("avx512_f") and torch.backends.mkl.is_available())


@functools.cache
def is_onednn_valid() -> bool:
    """Return whether the private operation exists and matches a float64 product."""
    if any(name.endswith("_DEFAULT_FPMATH_MODE") for name in os.environ):  # rounds the operands
        return False
    values = torch.arange(64 * 48, dtype=torch.float32, device="cpu").sin().reshape(64, 48)
    expected = values.double() @ values.double().mT + values[:, 0]
    try:
        actual = _multiply_with_onednn(values, values.mT, values[:, 0])
        return torch.allclose(actual.double(), expected, rtol=0, atol=1e-4)
    except Exception:
        return False


def can_use_onednn(*operands: Array) -> bool:
    """Return whether the operands are large float32 matrices. The operation has no derivative."""
    return (
        max(x.numel() for x in operands) >= MIN_ONEDNN_ELEMENTS
        and is_onednn_preferred()
        and bool(torch.backends.mkldnn.enabled)
        and all(x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 for x in operands)
        and all(min(x.shape) > 1 and is_plain_tensor(x) for x in operands)
        and is_onednn_valid()
    )


def _multiply_with_onednn(a: Array, b: Array, bias: Array | None = None) -> Array:
    """Return `a @ b + bias`. It copies `a` unless that is in row-major order."""
    # A strided `b` would select a kernel that is hundreds of times slower.
    b = b if b.mT.is_contiguous() else b.contiguous()
    bias = None if bias is None else bias.flatten().contiguous()  # its strides are ignored
    linear = getattr(torch.ops.mkldnn, _ONEDNN_OPERATION)
    return linear(a.contiguous(), b.mT, bias, "none", [], "")


def _split_into_runs(x: Array) -> list[Array]:
    """Return the rows of `x` in runs that oneDNN adds accurately, each in column-major order."""
    return [
        run.mT.contiguous().mT
        for run in x.chunk(divide_rounding_up(len(x), _MAX_ONEDNN_RUN_LENGTH))
    ]
