"""NumPy: threads over blocks, and float32 LAPACK, which NumPy itself runs in float64."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from pca_xp._backends import cost_model
from pca_xp._backends.arrays import Array, DType, divide_rounding_up, split_range_evenly
from pca_xp._backends.base import Backend, compute_max_magnitude
from pca_xp._backends.linalg import CountSelector, LinearAlgebra
from pca_xp._backends.threads import ThreadedExecutor, limit_blas_to_one_thread
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import SolverError

_MIN_THREADED_LAPACK_SIZE = 1700
_SUM_RUN_LENGTH = 64
_ONES = np.ones(4096)
_DTYPE_KINDS = {"f": "float", "i": "int", "u": "int", "b": "bool", "c": "complex"}


@functools.cache
def describe_numpy_dtype(dtype: DType) -> tuple[str, int]:
    dtype = np.dtype(dtype)
    kind = _DTYPE_KINDS.get(dtype.kind) or ("float" if dtype.name == "bfloat16" else "other")
    return kind, 8 * dtype.itemsize


class NumPyLinearAlgebra(LinearAlgebra):
    has_writable_diagonal = True
    min_stepwise_eigh_size = 200  # a smaller matrix does not amortize the import of scipy.linalg

    def compute_column_sums(self, x: Array) -> Array:
        *batch_shape, row_count, column_count = x.shape
        if x.itemsize == 8 and row_count <= len(_ONES) and x.size < 1 << 13:
            return _ONES[:row_count] @ x  # a third of the overhead of `sum`
        if x.size < 1 << 14 or row_count < 2 * _SUM_RUN_LENGTH:
            return x.sum(axis=-2, dtype=np.float64)
        if x.strides[-2] == x.itemsize:  # contiguous columns are added pairwise
            return x.sum(axis=-2).astype(np.float64)
        # BLAS adds short runs in `x.dtype` several times faster than NumPy converts to float64.
        stop = row_count - row_count % _SUM_RUN_LENGTH
        runs = x[..., :stop, :].reshape(*batch_shape, _SUM_RUN_LENGTH, -1)
        run_sums = np.ones(_SUM_RUN_LENGTH, x.dtype) @ runs
        sums = run_sums.reshape(*batch_shape, -1, column_count).sum(axis=-2, dtype=np.float64)
        return sums + x[..., stop:, :].sum(axis=-2, dtype=np.float64)

    def get_diagonal(self, matrix: Array) -> Array:
        diagonal = matrix.diagonal(0, -2, -1)
        diagonal.setflags(write=matrix.flags.writeable)
        return diagonal

    def multiply_add_large(self, x: Array, matrix: Array, bias: Array) -> Array:
        # Each block gets its bias while it is in cache, and narrow products use every core.
        step = max(self.backend.cost_model.block_bytes // (max(matrix.shape) * x.itemsize), 256)
        if len(x) <= step:
            return self.multiply_add(x, matrix, bias)
        result, matrix = np.empty((len(x), matrix.shape[1]), x.dtype), np.ascontiguousarray(matrix)

        def write_rows(rows: slice) -> None:
            block = result[rows]
            np.matmul(x[rows], matrix, out=block)
            block += bias

        slices = split_range_evenly(len(x), 2 * divide_rounding_up(len(x), 2 * step))
        self.backend.executor.reduce_blocks(write_rows, slices, lambda *_: None)
        return result

    def apply_gram_matrix(self, x: Array, vectors: Array) -> Array:
        if x.strides[-2] == x.itemsize:  # OpenBLAS reads a column-major `x` faster on the left
            return (x.mT @ (x @ vectors.mT)).mT
        return super().apply_gram_matrix(x, vectors)

    def compute_gram_matrix(self, x: Array) -> Array:
        return x.mT @ x  # NumPy calls syrk, which accumulates short runs

    def reverse_rows(self, x: Array) -> Array:
        return x[..., ::-1, :].copy()  # BLAS cannot read a negative stride

    def _compute_stepwise_eigh(
        self, matrix: Array, select_count: CountSelector | None
    ) -> tuple[HostArray, Array]:
        from scipy.linalg.lapack import sormqr, sstevd, ssytrd  # the steps of LAPACK's syevd

        size = len(matrix)
        # With a leading column of zeros, the reflectors have the layout of a QR decomposition.
        packed = np.empty((size, size + 1), matrix.dtype, order="F")
        packed[:, 0], packed[:, 1:] = 0, matrix.T
        # The thread pools of SciPy's and NumPy's BLAS compete, which costs more at these sizes.
        with limit_blas_to_one_thread() if size < _MIN_THREADED_LAPACK_SIZE else nullcontext():
            _, diagonal, subdiagonal, tau, _ = ssytrd(packed[:, 1:], 1, 64 * size, overwrite_a=True)
            ascending, rotation, info = sstevd(diagonal, subdiagonal)
            if info:
                raise SolverError(f"eigh did not converge (LAPACK code {info})")
            values = self.read_finite(ascending)[::-1]
            selected = rotation[:, size - select_count(values) :] if select_count else rotation
            tau, work_size = np.insert(tau, 0, 0), 64 * (size + 65)
            vectors = sormqr("L", "N", packed[:, :-1], tau, selected, work_size, overwrite_c=1)[0]
        return values, self.reverse_rows(vectors.T)

    def compute_r_factor(self, x: Array) -> Array:
        return self.call_linalg("qr", x, mode="r")


class NumPyBackend(Backend):
    linalg_class = NumPyLinearAlgebra
    executor_class = ThreadedExecutor
    cost_model = cost_model.select_cpu_cost_model()
    supports_float64 = rejects_nonfinite_rows = True
    accumulation_dtype = np.dtype(np.float64)
    describe_dtype = staticmethod(describe_numpy_dtype)  # type: ignore[assignment]
    cast = to_host = from_host = staticmethod(np.asarray)  # type: ignore[assignment]
    to_contiguous = staticmethod(np.ascontiguousarray)  # type: ignore[assignment]

    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self.float32 = np.dtype(np.float32)

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        return np.empty(0, device=device_name)  # type: ignore[arg-type]

    def read_arrays(self, *arrays: Array) -> Sequence[HostArray]:
        return arrays

    def copy(self, x: Array) -> Array:
        return x.copy(order="K")

    def expose_array(self, x: Array) -> Array:
        view = x.view()
        view.flags.writeable = False
        return view

    def subtract(self, x: Array, mean: Array) -> Array:
        if x.itemsize > 8:  # a long double has more digits than `mean`
            return (x - mean).astype(mean.dtype)
        return np.subtract(x, mean, dtype=mean.dtype, casting="unsafe")

    def take_rows(self, x: Array, indices: Array) -> Array:
        return x[..., indices, :]  # `take` would first copy a whole strided array

    def compute_magnitude_bound(self, x: Array) -> float:
        return compute_max_magnitude(x)


NUMPY_BACKEND = NumPyBackend(np, "cpu")
