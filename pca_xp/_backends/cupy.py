"""CuPy: arithmetic on the array's own device, cuSOLVER's failures, streams and 16-bit products."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import cublas, cusolver
from cupyx.scipy.linalg import solve_triangular

from pca_xp._backends import cost_model
from pca_xp._backends.arrays import Array, Block, DType, Preprocessing, round_up
from pca_xp._backends.base import Backend
from pca_xp._backends.cuda import IS_TF32_FORCED
from pca_xp._backends.cuda.split import ALIGNMENT, MIN_COMPUTE_CAPABILITY, HalfDType, SplitKernels
from pca_xp._backends.executor import Executor
from pca_xp._backends.kernels import BlockKernels
from pca_xp._backends.linalg import LinearAlgebra, use_product_dtype
from pca_xp._backends.numpy import describe_numpy_dtype
from pca_xp._core.dtype_limits import HostArray

_EXACT_COMPUTE_TYPES = 1, 2, 4, 5  # default, pedantic, float32 and float64
_MIN_REDUCTION_OUTPUTS = 1 << 16  # CuPy parallelizes a reduction only over its outputs


class CuPyLinearAlgebra(LinearAlgebra):
    has_writable_diagonal = True
    linalg_errors = (np.linalg.LinAlgError, cusolver.CUSOLVERError)
    matmul = use_product_dtype(LinearAlgebra.matmul)
    multiply_add = use_product_dtype(LinearAlgebra.multiply_add)
    multiply_subtract = use_product_dtype(LinearAlgebra.multiply_subtract)
    apply_gram_matrix = use_product_dtype(LinearAlgebra.apply_gram_matrix)
    compute_gram_matrix = use_product_dtype(LinearAlgebra.compute_gram_matrix)

    def get_product_dtype(self, dtype: DType) -> DType:
        return (
            self.backend.accumulation_dtype if dtype == np.float32 and _is_tf32_enabled() else dtype
        )

    def sum_batch(self, matrices: Array) -> Array:
        if matrices.ndim > 3:
            return super().sum_batch(matrices)
        sums = _sum_rows(matrices.reshape(len(matrices), -1), matrices.dtype)
        return sums.reshape(matrices.shape[1:])

    def compute_column_sums(self, x: Array) -> Array:
        if x.ndim > 2 or not x.flags.c_contiguous:
            return super().compute_column_sums(x)
        return _sum_rows(x, np.float64)

    def solve_cholesky_factor(self, gram_matrix: Array, rows: Array) -> Array:
        with cupyx.errstate(linalg="ignore"):  # reading the status would synchronize
            return solve_triangular(cupy.linalg.cholesky(gram_matrix), rows, lower=True)


class CuPyExecutor(Executor):
    def get_total_memory_bytes(self) -> float:
        with self.backend.enforce_full_precision():
            return cupy.get_default_memory_pool().get_limit() or self.device.mem_info[1]

    def get_free_memory_bytes(self) -> float:
        with self.backend.enforce_full_precision():
            pool = cupy.get_default_memory_pool()
            available = self.device.mem_info[0] + pool.total_bytes()
            return min(available, self.get_total_memory_bytes()) - pool.used_bytes()

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream(self.device.id).synchronize()

    def is_capturing(self) -> bool:
        return cupy.cuda.get_current_stream(self.device.id).is_capturing()

    def create_stream_ops(self) -> Any:
        return CuPyStreamOps()

    def create_fast_kernels(self) -> Sequence[BlockKernels]:
        if (
            cupy.cuda.runtime.is_hip
            or _get_compute_capability(self.device) < MIN_COMPUTE_CAPABILITY
        ):
            return ()
        return [SplitKernels(self.backend, CuPyHalfOps())]


class CuPyBackend(Backend):
    linalg_class = CuPyLinearAlgebra
    executor_class = CuPyExecutor
    supports_float64 = True
    describe_dtype = staticmethod(describe_numpy_dtype)  # type: ignore[assignment]

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        kind, _, index = (device_name or "cuda").partition(":")
        if kind != "cuda":
            raise ValueError("its devices are named cuda or cuda:N")
        with cupy.cuda.Device(int(index or 0)):
            return cupy.empty(0)

    @functools.cached_property
    def cost_model(self) -> cost_model.CostModel:
        is_amd = cupy.cuda.runtime.is_hip
        model = cost_model.select_cuda_cost_model(
            _get_compute_capability(self.device), is_amd=is_amd
        )
        # Its calls take longer than PyTorch's, and its Gram products compute both triangles.
        return replace(model, call_seconds=1.5 * model.call_seconds, min_symmetric_size=2**31)

    @contextmanager
    def enforce_full_precision(self) -> Iterator[None]:
        # By default, CuPy ignores the failures of cuSOLVER.
        device, errors = cupy.cuda.Device(self.device.id), cupyx.errstate(linalg="raise")
        with device, errors, super().enforce_full_precision():
            yield

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with cupy.cuda.Device(self.device.id):
            return cupy.zeros(shape, dtype)

    def from_host(self, x: Any, dtype: DType) -> Array:
        with cupy.cuda.Device(self.device.id):
            return cupy.asarray(np.asarray(x, dtype=dtype))

    def to_host(self, x: Array) -> HostArray:
        return cupy.asnumpy(x)

    def sample_normal(self, shape: tuple[int, ...], dtype: DType, generator: Any) -> Array:
        seed = np.uint64(generator.integers(2**63))
        return self.cast(_sample_normal(seed, cupy.empty(shape, np.float32)), dtype)

    def to_contiguous(self, x: Array) -> Array:
        return cupy.ascontiguousarray(x)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return x.clip(low, high)


def _get_compute_capability(device: Any) -> tuple[int, int]:
    return divmod(int(device.compute_capability), 10)


def _is_tf32_enabled() -> bool:
    """CuPy caches CUPY_TF32 at its first product, and only a private function reports that."""
    if IS_TF32_FORCED:
        return True
    get_compute_type = getattr(getattr(cupy, "_core", None), "get_compute_type", None)
    return get_compute_type is None or get_compute_type(np.float32) not in _EXACT_COMPUTE_TYPES


def _sum_rows(x: Array, dtype: DType) -> Array:
    """Add the rows of a row-major matrix in two stages, the first of which has many outputs."""
    row_count, column_count = x.shape
    group_size = _MIN_REDUCTION_OUTPUTS // column_count
    if group_size < 2 or row_count < 4 * group_size:
        return x.sum(axis=0, dtype=dtype)
    stop = row_count - row_count % group_size
    groups = x[:stop].reshape(-1, group_size * column_count).sum(axis=0, dtype=dtype)
    groups = groups.reshape(group_size, column_count)
    groups[: row_count - stop] += x[stop:]
    return groups.sum(axis=0)


# Seeding a cuRAND generator takes longer than a small fit. This counter-based one has no state:
# it hashes the element's index (SplitMix64), and applies the Box-Muller transform.
_sample_normal = cupy.ElementwiseKernel(
    "uint64 seed",
    "float32 sample",
    """
    unsigned long long z = seed + (i + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    z ^= z >> 31;
    float radius = sqrtf(-2.0f * logf(((z >> 40) + 1) / 16777216.0f));
    sample = radius * cospif((z & 0xffffff) / 8388608.0f);
    """,
    "pca_xp_sample_normal",
)


# bfloat16 values are stored as their bits, because CuPy has the dtype only with ml_dtypes.
_STORAGE_DTYPES = {"float16": np.dtype(np.float16), "bfloat16": np.dtype(np.uint16)}
_CUDA_DATA_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 2, np.dtype(np.uint16): 14}
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)
_SPLIT_CODE = {
    "float16": "high = value; low = value - (float)high;",
    "bfloat16": """
        unsigned bits = __float_as_uint(value);
        bits = isnan(value) ? 0x7fc00000u : (bits + 0x8000u) & 0xffff0000u;
        high = bits >> 16;
        low = (__float_as_uint(value - __uint_as_float(bits)) + 0x8000u) >> 16;
    """,
}
_PREPROCESSING_OPERATORS = "-=", "-=", "/=", "*="  # as in `preprocess`


@functools.cache
def _create_split_kernel(dtype: HalfDType, term_indices: tuple[int, ...]) -> Any:
    storage = _STORAGE_DTYPES[dtype].name
    steps = [f"value {_PREPROCESSING_OPERATORS[i]} term{i};" for i in term_indices]
    return cupy.ElementwiseKernel(
        ", ".join(["T x", *(f"float32 term{i}" for i in term_indices)]),
        f"{storage} high, {storage} low",
        " ".join(["float value = (float)x;", *steps, _SPLIT_CODE[dtype]]),
        f"pca_xp_split_{dtype}",
    )


class CuPyHalfOps:
    """It calls cuBLAS directly, because `matmul` would round the products to 16 bits."""

    is_enabled = True
    split_bytes_per_element = 28  # it moves 8, but broadcasting makes it as slow as this

    def split_block(
        self, block: Block, preprocessing: Preprocessing | None, dtype: HalfDType
    ) -> tuple[Array, Array]:
        terms: dict[int, Array] = {}
        if preprocessing is not None:
            candidates = *preprocessing.select_columns(block.columns).rows, block.sqrt_weights
            terms = {i: term for i, term in enumerate(candidates) if term is not None}
        row_count, column_count = block.values.shape
        shape = round_up(row_count, ALIGNMENT), round_up(column_count, ALIGNMENT)
        allocate = cupy.empty if shape == block.values.shape else cupy.zeros
        parts = allocate((2, *shape), _STORAGE_DTYPES[dtype])
        _create_split_kernel(dtype, tuple(terms))(
            block.values,
            *(term.astype(np.float32, copy=False) for term in terms.values()),
            parts[0, :row_count, :column_count],
            parts[1, :row_count, :column_count],
        )
        return parts[0], parts[1]

    def multiply_batches(self, left: Array, right: Array) -> Array:
        batch_size, row_count, length = left.shape
        column_count = right.shape[2]
        product = cupy.empty((batch_size, row_count, column_count), np.float32)
        # cuBLAS is column-major, so it computes the transposed product, rightᵀ @ leftᵀ.
        right_operation, *right_layout = _describe_operand(right)
        left_operation, *left_layout = _describe_operand(left)
        cublas.gemmStridedBatchedEx(
            cupy.cuda.Device().cublas_handle,
            *(right_operation, left_operation, column_count, row_count, length),
            *(_ONE.ctypes.data, *right_layout, *left_layout),
            *(_ZERO.ctypes.data, *_describe_operand(product)[1:]),
            *(batch_size, cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
        )
        return product


class CuPyStreamOps:
    """Its methods use the current device."""

    def create_stream(self) -> Any:
        return cupy.cuda.Stream(non_blocking=True)

    def get_current_stream(self) -> Any:
        return cupy.cuda.get_current_stream()

    def record_event(self, stream: Any) -> Any:
        return stream.record(cupy.cuda.Event(disable_timing=True))

    def allocate_pinned(self, byte_count: int) -> HostArray:
        return cupyx.empty_pinned(byte_count, np.uint8)

    def copy_to_device(self, target: Array, pinned: HostArray, stream: Any) -> None:
        target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, stream)

    def copy_to_host(self, pinned: HostArray, source: Array) -> None:
        source.get(out=pinned)


def _describe_operand(x: Array) -> tuple[int, ...]:
    """Return the operation, pointer, data type, leading dimension and batch stride of xᵀ."""
    batch_stride, row_stride, column_stride = (stride // x.itemsize for stride in x.strides)
    operation = cublas.CUBLAS_OP_N if column_stride == 1 else cublas.CUBLAS_OP_T
    leading_dimension = max(row_stride, column_stride)
    return operation, x.data.ptr, _CUDA_DATA_TYPES[x.dtype], leading_dimension, batch_stride
