"""The CUDA streams and 16-bit operations of CuPy, whose `matmul` would round to 16 bits."""

import functools
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import cublas

from pca_xp._backends.arrays import Array, Block, Preprocessing, round_up
from pca_xp._backends.cuda.split import ALIGNMENT, HalfDType
from pca_xp._core.dtype_limits import HostArray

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
