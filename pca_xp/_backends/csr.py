"""The sparse matrices of SciPy, CuPy and PyTorch behind one CSR interface."""

import functools
import importlib
import sys
import warnings
from typing import Any, Self

import array_api_compat as compat

from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend


class Csr:
    """A CSR matrix without duplicate entries. This class uses SciPy's API, which CuPy shares."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.shape: tuple[int, int] = tuple(matrix.shape)
        self.row_starts, self.column_indices, self.values = self._get_arrays()
        self.backend: Backend = get_backend(self.values)

    @classmethod
    def from_sparse(cls, matrix: Any) -> Self:
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()  # the caller's matrix must not change
            csr.sum_duplicates()
        return cls(csr)

    def _get_arrays(self) -> tuple[Array, Array, Array]:
        return self.matrix.indptr, self.matrix.indices, self.matrix.data

    def _build_matrix(self, row_starts: Array, column_indices: Array, values: Array) -> Any:
        shape = row_starts.shape[0] - 1, self.shape[1]
        if self.backend is not NUMPY_BACKEND:
            return type(self.matrix)((values, column_indices, row_starts), shape=shape)
        matrix = type(self.matrix)(shape, dtype=values.dtype)  # SciPy's constructor copies a view
        matrix.indptr, matrix.indices, matrix.data = row_starts, column_indices, values
        return matrix

    def select_rows(self, rows: slice) -> Self:
        starts = self.row_starts[rows.start : rows.stop + 1]
        first, stop = int(starts[0]), int(starts[-1])
        entries = self.column_indices[first:stop], self.values[first:stop]
        return type(self)(self._build_matrix(starts - first, *entries))

    def astype(self, dtype: DType) -> Self:
        if self.values.dtype == dtype:
            return self
        return self.replace_values(self.backend.cast(self.values, dtype))

    def replace_values(self, values: Array) -> Self:
        return type(self)(self._build_matrix(self.row_starts, self.column_indices, values))

    def transfer_to(self, backend: Backend) -> "Csr":
        """Return the matrix in the sparse format of `backend`, with floating values."""
        bits = self.backend.get_bits(self.backend.get_working_dtype(self.values.dtype))
        values = backend.transfer_array(self.values, self.backend, backend.get_float_dtype(bits))
        starts, indices = (
            backend.xp.asarray(self.backend.to_host(x), device=backend.device)
            for x in (self.row_starts, self.column_indices)
        )
        if compat.is_torch_array(values):
            return TorchCsr.from_arrays(starts, indices, values, self.shape)
        module_name = "cupyx.scipy.sparse" if compat.is_cupy_array(values) else "scipy.sparse"
        matrix_class = importlib.import_module(module_name).csr_matrix
        return Csr(matrix_class((values, indices, starts), shape=self.shape))

    def transpose(self) -> Self:
        return type(self)(self.matrix.T.tocsr())

    def to_dense(self) -> Array:
        return self.matrix.toarray()

    def multiply_dense(self, dense: Array) -> Array:
        return self.matrix @ dense

    def multiply_transposed(self, dense: Array) -> Array:
        return self.matrix.T @ dense

    def multiply_sparse(self, other: "Csr") -> Array:
        """Return the product as a dense array."""
        return type(self)(self.matrix @ other.matrix).to_dense()

    def broadcast_to_entries(self, row_values: Array) -> Array:
        """Repeat the value of each row for each of its stored entries."""
        xp, starts = self.backend.xp, self.row_starts
        entry_indices = xp.cumsum(xp.ones_like(self.column_indices), 0, dtype=starts.dtype) - 1
        return row_values[xp.searchsorted(starts, entry_indices, side="right") - 1]

    def sum_by_column(self, entry_values: Array) -> Array:
        """Add one value for each stored entry, by column."""
        backend, column_count = self.backend, self.shape[1]
        if not entry_values.shape[0]:
            return backend.zeros((column_count,), entry_values.dtype)
        return backend.xp.bincount(
            self.column_indices, weights=entry_values, minlength=column_count
        )


class TorchCsr(Csr):
    @classmethod
    def from_sparse(cls, matrix: Any) -> Self:
        if matrix.requires_grad:
            raise ValueError(
                "The sparse tensor requires grad, but only dense input is differentiable. "
                "Pass x.detach() or x.to_dense()."
            )
        if matrix.is_mkldnn or matrix.dense_dim():
            raise ValueError(
                f"X has the layout {matrix.layout} with dense axes. Pass X.to_dense()."
            )
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            is_blocked = matrix.layout in (_get_torch().sparse_bsr, _get_torch().sparse_bsc)
            csr = cls((matrix.to_sparse_coo() if is_blocked else matrix).to_sparse_csr())
        return cls.from_arrays(csr.row_starts, csr.column_indices, csr.values, csr.shape)

    @classmethod
    def from_arrays(
        cls, row_starts: Array, column_indices: Array, values: Array, shape: tuple[int, int]
    ) -> Self:
        # PyTorch warns once that CSR is in beta, and version 2.11 once that it skips the invariant
        # checks when a tensor is built. Both are triggered here, where they are suppressed.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return cls(_create_csr_tensor(row_starts, column_indices, values, shape))

    def _get_arrays(self) -> tuple[Array, Array, Array]:
        return self.matrix.crow_indices(), self.matrix.col_indices(), self.matrix.values()

    def _build_matrix(self, row_starts: Array, column_indices: Array, values: Array) -> Any:
        shape = row_starts.shape[0] - 1, self.shape[1]
        return _create_csr_tensor(row_starts, column_indices, values, shape)

    def sum_by_column(self, entry_values: Array) -> Array:
        if not entry_values.is_cuda:
            return super().sum_by_column(entry_values)
        # On CUDA, `bincount` adds atomically in any order, whereas this sorts the entries first.
        sums = entry_values.new_zeros(self.shape[1])
        return sums.index_put_((self.column_indices,), entry_values, accumulate=True)

    def transpose(self) -> Self:
        return type(self)(self.matrix.mT.to_sparse_csr())

    def to_dense(self) -> Array:
        return self.matrix.to_dense()

    def multiply_transposed(self, dense: Array) -> Array:
        return self._cached_transpose.multiply_dense(dense)

    @functools.cached_property
    def _cached_transpose(self) -> Self:
        return self.transpose()  # PyTorch would convert it again for each product


def _create_csr_tensor(*arguments: Any) -> Any:
    return _get_torch().sparse_csr_tensor(*arguments, check_invariants=False)


def _get_torch() -> Any:
    return sys.modules["torch"]


def get_sparse_adapter(x: Any) -> tuple[type[Csr], Backend] | None:
    """Return the adapter class and the backend of a sparse matrix, or None for anything else."""
    if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(x):
        return Csr, NUMPY_BACKEND
    if (cupyx := sys.modules.get("cupyx.scipy.sparse")) and cupyx.issparse(x):
        return Csr, get_backend(x.data)
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and x.layout != torch.strided:
        return TorchCsr, get_backend(x)
    return None
