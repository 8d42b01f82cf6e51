"""Products and decompositions, each with a portable Array API default. Vectors are rows."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pca_xp._backends.arrays import Array, DType
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import SolverError

if TYPE_CHECKING:
    from pca_xp._backends.base import Backend

# Rows that are accumulated in the working dtype before the sum moves to the accumulation dtype.
MAX_RUN_LENGTH = 4096
_CONFLICTING_MULTIPLE = 256  # the rows of a matrix of such a size compete for the same cache sets
_PADDING = 8

type CountSelector = Callable[[HostArray], int]


class LinearAlgebra:
    """The `linalg` of a backend."""

    linalg_errors: tuple[type[Exception], ...] = (np.linalg.LinAlgError,)
    has_writable_diagonal = False  # whether `get_diagonal` returns a view that can be modified
    min_stepwise_eigh_size: float = math.inf

    def __init__(self, backend: "Backend") -> None:
        self.backend, self.xp, self.device = backend, backend.xp, backend.device

    def get_product_dtype(self, dtype: DType) -> DType:
        """Return the dtype in which a product has at least the full precision of `dtype`."""
        return dtype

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
        with self.backend.enforce_full_precision():
            result = self.multiply_add(x if mean is None else x - mean, matrix, bias)
            bound = self.backend.compute_max_abs_without_sync(result)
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
        return self.xp.sum(x, axis=-2, dtype=self.backend.accumulation_dtype)

    def get_diagonal(self, matrix: Array) -> Array:
        return self.xp.linalg.diagonal(matrix)

    def compute_row_norms(self, rows: Array, order: int = 2) -> Array:
        if order == 1:
            return self.xp.sum(self.xp.abs(rows), axis=-1)
        return self.xp.sqrt(self.compute_squared_norms(rows))

    def update_diagonal(self, matrix: Array, *, factor: float = 1.0, shift: float = 0.0) -> Array:
        """Return `matrix` with `factor * diagonal + shift` on its diagonal. It may modify it."""
        if not self.has_writable_diagonal:
            identity = self.backend.eye(matrix.shape[-1], matrix.dtype)
            return matrix * (1 + (factor - 1) * identity) + shift * identity
        diagonal = self.get_diagonal(matrix)
        if factor != 1:
            diagonal *= factor
        if shift:
            diagonal += shift
        return matrix

    def compute_squared_norms(self, rows: Array) -> Array:
        return self.compute_row_products(rows, rows)

    def compute_row_products(self, left: Array, right: Array) -> Array:
        """Return the inner product of each row of `left` with that of `right`."""
        # NumPy's `vecdot` would wake the BLAS threads, which then spin during the next pass.
        return self.xp.sum(left * right, axis=-1)

    def call_linalg(self, name: str, x: Array, **options: Any) -> Any:
        """Call a function of `xp.linalg`. Raises SolverError if it fails."""
        try:
            return getattr(self.xp.linalg, name)(x, **options)
        except self.linalg_errors as error:
            raise SolverError(f"{name} failed: {error}") from error

    def read_finite(self, values: Array) -> HostArray:
        """Return `values` on the host. Some libraries report a failed decomposition only by NaN."""
        host_values = self.backend.to_host(values).astype(np.float64, copy=False)
        if not math.isfinite(host_values.sum()):
            raise SolverError("a decomposition returned values that are not finite")
        return host_values

    def eigh(
        self, matrix: Array, select_count: CountSelector | None = None
    ) -> tuple[HostArray, Array]:
        """Return all eigenvalues, descending, and the first `select_count(values)` eigenvectors."""
        backend, model = self.backend, self.backend.cost_model
        dtype, size, is_batch = matrix.dtype, matrix.shape[-1], matrix.ndim > 2
        if not is_batch and size <= model.max_host_eigh_size:
            ascending, vectors = np.linalg.eigh(self.read_finite(matrix))
            count = select_count(ascending[::-1]) if select_count else size
            return ascending[::-1], backend.from_host(vectors.T[::-1][:count].copy(), dtype)
        if not (is_batch or model.read_seconds or size % _CONFLICTING_MULTIPLE):
            return self._compute_padded_eigh(matrix, select_count)
        if not is_batch and dtype == backend.float32 and size >= self.min_stepwise_eigh_size:
            return self._compute_stepwise_eigh(matrix, select_count)
        if model.max_jacobi_eigh_size and (is_batch or size <= model.max_jacobi_eigh_size):
            # cuSOLVER's Jacobi method errs by 1e-4 in float32, and is about as fast in float64.
            matrix = backend.cast(matrix, backend.accumulation_dtype)
        ascending, vectors = self.call_linalg("eigh", matrix)
        values = self.read_finite(ascending)[..., ::-1]
        if select_count is not None:
            vectors = vectors[..., size - select_count(values) :]
        return values, backend.cast(self.reverse_rows(vectors.mT), dtype)

    def _compute_padded_eigh(
        self, matrix: Array, select_count: CountSelector | None
    ) -> tuple[HostArray, Array]:
        # The added diagonal entries are negative, so their eigenvalues sort last.
        backend, xp, dtype, size = self.backend, self.xp, matrix.dtype, matrix.shape[-1]
        max_diagonal = xp.max(self.get_diagonal(matrix))
        corner = backend.eye(_PADDING, dtype) * xp.where(max_diagonal > 0, -max_diagonal, -1.0)
        border = backend.zeros((size, _PADDING), dtype)
        rows = xp.concat([matrix, border], axis=1), xp.concat([border.mT, corner], axis=1)
        values, vectors = self.eigh(
            xp.concat(rows), lambda values: select_count(values[:size]) if select_count else size
        )
        return values[:size], vectors[:, :size]

    def _compute_stepwise_eigh(
        self, matrix: Array, select_count: CountSelector | None
    ) -> tuple[HostArray, Array]:
        """Decompose a float32 matrix, and back-transform only the selected eigenvectors."""
        raise NotImplementedError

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


def use_product_dtype(method: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a product, so that it runs in `get_product_dtype` of its operands."""

    @functools.wraps(method)
    def multiply(linalg: LinearAlgebra, *operands: Array) -> Array:
        dtype = operands[0].dtype
        product_dtype = linalg.get_product_dtype(dtype)
        if product_dtype == dtype:
            return method(linalg, *operands)
        product = method(linalg, *(linalg.backend.cast(x, product_dtype) for x in operands))
        return linalg.backend.cast(product, dtype)

    return multiply
