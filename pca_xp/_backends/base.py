"""The array primitives that the mathematics uses, each with a portable Array API default."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat as compat
import numpy as np

from pca_xp._backends import cost_model
from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.hardware import get_host_memory_bytes
from pca_xp._core.dtype_limits import LIMITS, HostArray
from pca_xp._core.errors import SolverError
from pca_xp._core.progress import track_progress
from pca_xp._core.slicing import round_up

# Rows that are accumulated in the working dtype before the sum moves to the accumulation dtype.
MAX_RUN_LENGTH = 4096
_DLPACK_CPU = 1
_ROW_ALIGNMENT = 4  # elements; a kernel loads 16 bytes at once only from an aligned address
_CONFLICTING_MULTIPLE = 256
_PADDING = 8


type CountSelector = Callable[[HostArray], int]
type Eigh = Callable[[Array, CountSelector | None], tuple[HostArray, Array]]


class Backend:
    """One array library on one device."""

    # Whether `transform` raises for NaN input. Elsewhere such rows get NaN scores on every device.
    rejects_nonfinite_rows = False
    can_assign_items = True
    linalg_errors: tuple[type[Exception], ...] = (np.linalg.LinAlgError,)
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device
        self.float32: DType = xp.float32
        self._dtype_descriptions: dict[DType, tuple[str, int]] = {}

    # The device

    @staticmethod
    def create_empty_array(device_name: str | None) -> Array:
        """Return an empty array on the device of that name."""
        raise NotImplementedError

    @functools.cached_property
    def cost_model(self) -> cost_model.CostModel:
        is_cpu = self.zeros((0,), self.float32).__dlpack_device__()[0] == _DLPACK_CPU
        return cost_model.select_cpu_cost_model() if is_cpu else cost_model.SLOW_FLOAT64_GPU

    def get_total_memory_bytes(self) -> float:
        """Return the memory that this process may use on the device; infinity if unknown."""
        return get_host_memory_bytes() if self.cost_model.name == "cpu" else math.inf

    def get_free_memory_bytes(self) -> float:
        """Return the memory that this process can still allocate there, as far as that is known."""
        return self.get_total_memory_bytes()

    def synchronize(self) -> None:
        """Wait for the current stream, so that any other stream may read its results."""

    def is_capturing(self) -> bool:
        """Return whether the current stream records a CUDA graph instead of running its work."""
        return False

    def create_stream_ops(self) -> Any:
        """Return the `StreamOps` of a CUDA device; otherwise None."""

    def select_device(self) -> AbstractContextManager[object]:
        """Return a context for arithmetic on this device."""
        # Overflow and NaN are detected in the results, with better messages than NumPy's warnings.
        return np.errstate(all="ignore")

    def enforce_full_precision(self) -> AbstractContextManager[object]:
        """Return `select_device`, with any thread-local setting that rounds products disabled."""
        return self.select_device()

    def create_fast_kernels(self) -> Sequence[Any]:
        """Return the `BlockKernels` for float32 that may be faster than the portable ones."""
        return ()

    def can_use_fast_kernels(self, *operands: Array) -> bool:
        """Return whether kernels that have no derivative and cannot be traced may read these."""
        return not self.is_capturing()  # their first use reads from the device

    # Dtypes

    @functools.cached_property
    def supports_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def accumulation_dtype(self) -> DType:
        """The most precise floating dtype of the device."""
        return self.xp.float64 if self.supports_float64 else self.float32

    def describe_dtype(self, dtype: DType) -> tuple[str, int]:
        """Return the kind ("float", "int", "bool", "complex" or "other") and the bits."""
        if dtype not in self._dtype_descriptions:
            self._dtype_descriptions[dtype] = self._inspect_dtype(dtype)
        return self._dtype_descriptions[dtype]

    def _inspect_dtype(self, dtype: DType) -> tuple[str, int]:
        xp = self.xp
        if xp.isdtype(dtype, "real floating"):
            return "float", xp.finfo(dtype).bits
        if xp.isdtype(dtype, "integral"):
            return "int", xp.iinfo(dtype).bits
        if xp.isdtype(dtype, "bool"):
            return "bool", 8
        return "complex" if xp.isdtype(dtype, "complex floating") else "other", 0

    def get_dtype_name(self, dtype: DType) -> str:
        return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]

    def get_float_dtype(self, bits: int) -> DType:
        """Return the floating dtype of this device that best holds results of `bits` bits."""
        return self.accumulation_dtype if bits == 64 else self.float32

    def get_working_dtype(self, dtype: DType) -> DType:
        """Return the dtype in which data of `dtype` are fitted."""
        kind, bits = self.describe_dtype(dtype)
        return self.accumulation_dtype if bits >= (32 if kind == "int" else 64) else self.float32

    def get_product_dtype(self, dtype: DType) -> DType:
        """Return the dtype in which a product has at least the full precision of `dtype`."""
        return dtype

    def get_bits(self, dtype: DType) -> int:
        return (self._dtype_descriptions.get(dtype) or self.describe_dtype(dtype))[1]

    def get_eps(self, dtype: DType) -> float:
        return LIMITS[self.get_bits(dtype)].eps

    # Creating and transferring arrays

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def copy(self, x: Array) -> Array:
        return self.xp.asarray(x, copy=True)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.zeros(shape, dtype=dtype, device=self.device)

    def eye(self, size: int, dtype: DType) -> Array:
        return self.xp.eye(size, dtype=dtype, device=self.device)

    def to_host(self, x: Array) -> HostArray:
        default_device = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(compat.to_device(x, default_device), device="cpu")

    def read_arrays(self, *arrays: Array) -> Sequence[HostArray]:
        """Return floating arrays of one shape on the host, with one read from the device."""
        if not self.cost_model.read_seconds:
            return [self.to_host(x) for x in arrays]
        packed = self.xp.concat(arrays) if arrays[0].ndim else self.xp.stack(arrays)
        return tuple(self.to_host(packed).reshape(len(arrays), *arrays[0].shape))

    def upload_rows(self, vectors: Sequence[HostArray | None], dtype: DType) -> list[Array]:
        """Return each vector as a row of shape (..., 1, length), with one upload. None remains."""
        if not self.cost_model.read_seconds:
            return [None if v is None else self.from_host(v[..., None, :], dtype) for v in vectors]
        sizes = [0 if v is None else round_up(v.size, _ROW_ALIGNMENT) for v in vectors]
        *starts, total_size = itertools.accumulate(sizes, initial=0)
        present = {i: (starts[i], v) for i, v in enumerate(vectors) if v is not None}
        packed = np.zeros(total_size, f"float{self.get_bits(dtype)}")
        for start, vector in present.values():
            packed[start : start + vector.size] = vector.ravel()
        uploaded, rows = self.from_host(packed, dtype), [None] * len(vectors)
        for index, (start, vector) in present.items():
            shape = *vector.shape[:-1], 1, vector.shape[-1]
            rows[index] = self.xp.reshape(uploaded[start : start + vector.size], shape)
        return rows

    def from_host(self, x: Any, dtype: DType) -> Array:
        rounded = np.asarray(x, dtype=f"float{self.get_bits(dtype)}")
        return self.xp.asarray(rounded, device=self.device)

    def transfer_array(self, x: Array, origin: "Backend", dtype: DType) -> Array:
        """Return an array of the backend `origin` on this backend."""
        if origin.xp is not self.xp:
            return self.from_host(origin.to_host(x), dtype)
        x = origin.cast(x, dtype)
        return x if origin is self else compat.to_device(x, self.device)

    def expose_array(self, x: Array) -> Array:
        """Return a fitted array in a form through which a caller cannot modify the model."""
        return self.copy(x)

    def create_generator(self, seed: int) -> Any:
        """Return the random state for `sample_normal`."""
        return np.random.default_rng(seed)

    def sample_normal(self, shape: tuple[int, ...], dtype: DType, generator: Any) -> Array:
        return self.from_host(generator.standard_normal(shape, dtype=np.float32), dtype)

    def compute_max_abs_without_sync(self, x: Array) -> float | None:
        """Return a bound on |x| that is finite if `x` is; None if that would synchronize."""
        if self.cost_model.read_seconds or self.is_traced(x):
            return None
        return compute_max_magnitude(self.to_host(x))

    def is_dense(self, x: Array) -> bool:
        return True

    def may_share_memory(self, first: Array, second: Array) -> bool:
        return hasattr(self.xp, "may_share_memory") and self.xp.may_share_memory(first, second)

    def can_slice_rows(self, x: Array) -> bool:
        """Return whether a function of the rows of `x` may be applied a block at a time."""
        return not self.is_transformed(x)  # autograd would retain every block anyway

    def create_shard_reader(self, x: Array) -> Callable[[slice, slice], Array] | None:
        """If `x` spans several devices, return a function that gathers a block on one of them."""
        return None

    # Gradients

    def validate_fit_input(self, x: Array) -> None:
        """Raise TypeError if `x` is under a transformation that a fit cannot follow."""

    def requires_gradient(self, x: Array) -> bool:
        return False

    def is_transformed(self, x: Array) -> bool:
        """Return whether `x` is traced, or carries a derivative of any mode."""
        return self.is_traced(x)

    def is_traced(self, x: Array) -> bool:
        """Return whether `x` stands for values that a compiler or a transformation will supply."""
        return False

    def detach(self, x: Array) -> Array:
        return x

    def attach_vjp(
        self, x: Array, outputs: Sequence[Array], vjp: Callable[..., Array]
    ) -> Sequence[Array]:
        """Make `outputs` depend on `x`, whose gradient is `vjp(x, *output_gradients)`.

        The gradient of an unused output is None.
        """
        raise NotImplementedError

    # Arithmetic

    def subtract(self, x: Array, mean: Array) -> Array:
        """Return `x - mean` as a new array in the dtype of `mean`."""
        return self.cast(x, mean.dtype) - mean

    def take_rows(self, x: Array, indices: Array) -> Array:
        return self.xp.take(x, indices, axis=x.ndim - 2)

    def to_contiguous(self, x: Array) -> Array:
        """Return `x` in row-major order."""
        return self.xp.reshape(self.xp.reshape(x, (-1,)), x.shape)

    def matmul(self, a: Array, b: Array) -> Array:
        """Return `a @ b`, where one operand may be large."""
        return a @ b

    def multiply_add(self, x: Array, matrix: Array, bias: Array) -> Array:
        product = x @ matrix
        product += bias
        return product

    def transform_few_rows(
        self, x: Array, mean: Array | None, matrix: Array, bias: Array
    ) -> Array | None:
        """Return `(x - mean) @ matrix + bias` in at most two operations, outside any context.

        The operands have one dtype. Return None if a library setting would round the product,
        or if the result is not finite, as far as that shows without a synchronization.
        """
        with self.enforce_full_precision():
            result = self.multiply_add(x if mean is None else x - mean, matrix, bias)
            bound = self.compute_max_abs_without_sync(result)
        return result if bound is None or bound < math.inf else None

    def multiply_add_large(self, x: Array, matrix: Array, bias: Array) -> Array:
        """Return `multiply_add` for a matrix `x` of any size."""
        return self.multiply_add(x, matrix, bias)

    def multiply_subtract(self, x: Array, matrix: Array, subtrahend: Array) -> Array:
        """Return `x @ matrix - subtrahend`."""
        product = x @ matrix
        product -= subtrahend
        return product

    def subtract_product(self, x: Array, left: Array, right: Array) -> Array:
        """Return `x - left @ right`."""
        difference = self.matmul(-left, right)
        difference += x
        return difference

    def apply_gram_matrix(self, x: Array, vectors: Array) -> Array:
        """Return `vectors @ xᵀx`."""
        return (x @ vectors.mT).mT @ x

    def compute_gram_matrix(self, x: Array) -> Array:
        """Return xᵀx."""
        return self.multiply_columns(x, x)

    def multiply_columns(self, left: Array, right: Array) -> Array:
        """Return `leftᵀ @ right` for two tall matrices."""
        *batch_shape, row_count, size = left.shape
        # Short runs round less, and give a narrow product independent work to parallelize.
        run_length = 512 if size <= 128 else MAX_RUN_LENGTH
        run_count = row_count // run_length
        if run_count < 2 or size > run_length:
            return left.mT @ right
        stop, shape = run_count * run_length, (*batch_shape, run_count, run_length, -1)
        left_runs, right_runs = (self.xp.reshape(x[..., :stop, :], shape) for x in (left, right))
        product = self.sum_batch(left_runs.mT @ right_runs)
        if stop < row_count:
            product += left[..., stop:, :].mT @ right[..., stop:, :]
        return product

    def sum_batch(self, matrices: Array) -> Array:
        """Add the matrices along the third axis from the end."""
        return self.xp.sum(matrices, axis=-3)

    def compute_column_sums(self, x: Array) -> Array:
        """Return sums in the accumulation dtype, accurate to a few roundings of `x.dtype`."""
        return self.xp.sum(x, axis=-2, dtype=self.accumulation_dtype)

    def compute_max_magnitudes(self, x: Array, axis: int) -> Array:
        """Return the largest magnitude along `axis`, which keeps a length of 1."""
        return self.xp.max(self.xp.abs(x), axis=axis, keepdims=True)

    def take_row_entries(self, rows: Array, indices: Array) -> Array:
        """Return one entry of each row. `indices` has the shape (..., k, 1)."""
        return self.xp.take_along_axis(rows, indices, axis=-1)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return self.xp.clip(x, low, high)

    def zero_nonfinite(self, x: Array) -> Array:
        return self.xp.where(self.xp.isfinite(x), x, 0.0)

    def get_diagonal(self, matrix: Array) -> Array:
        return self.xp.linalg.diagonal(matrix)

    def compute_row_norms(self, rows: Array, order: int = 2) -> Array:
        if order == 1:
            return self.xp.sum(self.xp.abs(rows), axis=-1)
        return self.xp.sqrt(self.compute_squared_norms(rows))

    def shift_diagonal(self, matrix: Array, shift: float) -> Array:
        """Return `matrix + shift·I`. It may modify `matrix`."""
        return matrix + shift * self.eye(matrix.shape[-1], matrix.dtype)

    def scale_diagonal(self, matrix: Array, factor: float) -> Array:
        """Return `matrix` with its diagonal multiplied by `factor`. It may modify `matrix`."""
        return matrix * (1 + (factor - 1) * self.eye(matrix.shape[-1], matrix.dtype))

    def compute_magnitude_bound(self, x: Array) -> float:
        """Return a bound on the magnitudes in a floating array, or NaN if it contains NaN."""
        return float(self.xp.max(self.xp.abs(x)))

    def compute_squared_norms(self, rows: Array) -> Array:
        return self.compute_row_products(rows, rows)

    def compute_row_products(self, left: Array, right: Array) -> Array:
        """Return the inner product of each row of `left` with that of `right`."""
        # NumPy's `vecdot` would wake the BLAS threads, which then spin during the next pass.
        return self.xp.sum(left * right, axis=-1)

    # Decompositions. Vectors are rows.

    def call_linalg(self, name: str, x: Array, **options: Any) -> Any:
        """Call a function of `xp.linalg`. Raises SolverError if it fails."""
        try:
            return getattr(self.xp.linalg, name)(x, **options)
        except self.linalg_errors as error:
            raise SolverError(f"{name} failed: {error}") from error

    def read_finite(self, values: Array) -> HostArray:
        """Return `values` on the host. Some libraries report a failed decomposition only by NaN."""
        host_values = self.to_host(values).astype(np.float64, copy=False)
        if not math.isfinite(host_values.sum()):
            raise SolverError("a decomposition returned values that are not finite")
        return host_values

    def eigh(
        self, matrix: Array, select_count: CountSelector | None = None
    ) -> tuple[HostArray, Array]:
        """Return all eigenvalues, descending, and the first `select_count(values)` eigenvectors."""
        dtype, max_jacobi_size = matrix.dtype, self.cost_model.max_jacobi_eigh_size
        if max_jacobi_size and (matrix.ndim > 2 or matrix.shape[-1] <= max_jacobi_size):
            # cuSOLVER's Jacobi method errs by 1e-4 in float32, and is about as fast in float64.
            matrix = self.cast(matrix, self.accumulation_dtype)
        ascending, vectors = self.call_linalg("eigh", matrix)
        values = self.read_finite(ascending)[..., ::-1]
        if select_count is not None:
            vectors = vectors[..., values.shape[-1] - select_count(values) :]
        vectors = self.reverse_rows(vectors.mT)
        return values, vectors if vectors.dtype == dtype else self.cast(vectors, dtype)

    def reverse_rows(self, x: Array) -> Array:
        return self.xp.flip(x, axis=-2)

    def svd(self, x: Array) -> tuple[HostArray, Array]:
        """Return the singular values and the right singular vectors."""
        _, values, vectors = self.call_linalg("svd", x, full_matrices=False)
        return self.read_finite(values), vectors

    def compute_r_factor(self, x: Array) -> Array:
        """Return R of x = QR."""
        return self.call_linalg("qr", x)[1]

    def solve_cholesky_factor(self, gram_matrix: Array, rows: Array) -> Array:
        """Return `L⁻¹ @ rows` for `gram_matrix = LLᵀ`, without a device synchronization.

        If `gram_matrix` is not positive definite, it raises SolverError or returns invalid rows.
        """
        return self.call_linalg("inv", self.call_linalg("cholesky", gram_matrix)) @ rows

    # Loops over blocks

    def reduce_blocks[Item, T](
        self,
        function: Callable[[Item], T],
        items: Sequence[Item],
        merge: Callable[[T, T], T],
        *,
        max_workers: int | None = None,
    ) -> T:
        """Merge `function(item)` over `items`, in order. `merge` may modify its first argument."""
        if len(items) == 1:
            return function(items[0])
        with track_progress(len(items)) as advance:
            return reduce_sequentially(function, items, merge, advance)

    def map_blocks(
        self,
        function: Callable[[slice], Array],
        slices: Sequence[slice],
        shape: tuple[int, ...],
        max_workers: int | None = None,
    ) -> Array:
        """Return the array of `shape` whose rows are `function(rows)` for each of `slices`."""
        result = self.xp.empty(shape, dtype=function(slice(0, 1)).dtype, device=self.device)

        def write_rows(rows: slice) -> None:
            result[..., rows, :] = function(rows)

        self.reduce_blocks(write_rows, slices, lambda *_: None, max_workers=max_workers)
        return result

    def limit_blas_threads(self, max_workers: int) -> AbstractContextManager[object]:
        """Return a context for small work that alternates with passes on `max_workers` threads."""
        return nullcontext()

    def disable_threading(self) -> AbstractContextManager[object]:
        """Return a context for work that a scheduler already runs on every core."""
        return nullcontext()


def compute_max_magnitude(x: HostArray) -> float:
    return float(
        max(np.maximum.reduce(x, None, initial=0), -float(np.minimum.reduce(x, None, initial=0)))
    )


def use_product_dtype(method: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a product of a backend, so that it runs in `get_product_dtype` of its operands."""

    @functools.wraps(method)
    def multiply(backend: Backend, *operands: Array) -> Array:
        dtype = operands[0].dtype
        product_dtype = backend.get_product_dtype(dtype)
        if product_dtype == dtype:
            return method(backend, *operands)
        product = method(backend, *(backend.cast(x, product_dtype) for x in operands))
        return backend.cast(product, dtype)

    return multiply


def reduce_sequentially[Item, T](
    function: Callable[[Item], T],
    items: Sequence[Item],
    merge: Callable[[T, T], T],
    advance: Callable[[], object],
) -> T:
    result = function(items[0])
    advance()
    for item in items[1:]:
        result = merge(result, function(item))
        advance()
    return result


def call_padded_eigh(
    backend: Backend, eigh: Eigh, matrix: Array, select_count: CountSelector | None
) -> tuple[HostArray, Array]:
    """Call `eigh` on a positive semidefinite `matrix`, padded if its size causes conflicts."""
    size = matrix.shape[-1]
    if size % _CONFLICTING_MULTIPLE or matrix.ndim > 2:
        return eigh(matrix, select_count)
    # The added diagonal entries are negative, so their eigenvalues sort last.
    xp, dtype = backend.xp, matrix.dtype
    max_diagonal = xp.max(xp.linalg.diagonal(matrix))
    corner = backend.eye(_PADDING, dtype) * xp.where(max_diagonal > 0, -max_diagonal, -1.0)
    border = backend.zeros((size, _PADDING), dtype)
    rows = xp.concat([matrix, border], axis=1), xp.concat([border.mT, corner], axis=1)
    values, vectors = eigh(
        xp.concat(rows), lambda values: select_count(values[:size]) if select_count else size
    )
    return values[:size], vectors[:, :size]
