"""Orthonormal bases and subspaces. Vectors are rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import SolverError

_MAX_GRAM_CONDITION_NUMBER = 30
_MAX_ORTHONORMALIZATION_PASSES = 10
_MAX_UNTHREADED_EIGH_SIZE = 25


def orthonormalize_block(
    backend: Backend, block: Array, basis: Array | None, generator: Any
) -> Array:
    """Return orthonormal rows that are orthogonal to `basis` and span `block` together with it.

    `block` has a norm of at most about 1 and is nearly orthogonal to `basis`. Random directions
    replace dependent rows. This is SVQB (Stathopoulos and Wu 2002).
    """
    eps = backend.get_eps(block.dtype)
    min_eigenvalue = (100 * eps) ** 2  # below this, the projection left only its own rounding
    for attempt in range(_MAX_ORTHONORMALIZATION_PASSES):
        if basis is not None:
            block = block - (block @ basis.mT) @ basis
        eigenvalues, rotation = _compute_host_eigenpairs(backend, block @ block.mT)
        largest, smallest = eigenvalues[..., :1], eigenvalues[..., -1:]
        lower_limit = eps * np.maximum(largest, min_eigenvalue)
        norms = np.maximum(eigenvalues, lower_limit) ** 0.5
        block = backend.from_host(rotation / norms[..., None], block.dtype) @ block
        if (smallest > np.maximum(largest / _MAX_GRAM_CONDITION_NUMBER, min_eigenvalue)).all():
            return block
        if attempt and (smallest < eps).any():
            block += eps * backend.sample_normal(tuple(block.shape), block.dtype, generator)
        min_eigenvalue = 0.01
    raise SolverError(f"a block was not orthonormal after {_MAX_ORTHONORMALIZATION_PASSES} passes")


def _compute_host_eigenpairs(backend: Backend, matrix: Array) -> tuple[HostArray, HostArray]:
    """NumPy decomposes a small matrix in less time than a device needs to start."""
    if backend.cost_model.read_seconds or matrix.shape[-1] <= _MAX_UNTHREADED_EIGH_SIZE:
        return NUMPY_BACKEND.linalg.eigh(backend.to_host(matrix))
    # NumPy's threads would compete with its own.
    eigenvalues, eigenvectors = backend.linalg.eigh(matrix)
    return eigenvalues, backend.to_host(eigenvectors)


def sample_orthonormal_rows(backend: Backend, basis: Array, count: int, generator: Any) -> Array:
    """Return `count` random orthonormal rows that are orthogonal to `basis`."""
    *batch_shape, basis_size, size = basis.shape
    block = backend.sample_normal((*batch_shape, count, size), basis.dtype, generator) / size**0.5
    if not basis_size:
        return orthonormalize_block(backend, block, None, generator)
    return orthonormalize_block(backend, block - (block @ basis.mT) @ basis, basis, generator)


@dataclass(frozen=True)
class BasisSubspace:
    """The span of a few orthonormal rows."""

    basis: Array

    @property
    def size(self) -> int:
        return self.basis.shape[0]

    def project_rows(self, rows: Array) -> Array:
        return rows @ self.basis.mT

    def embed_coordinates(self, coordinates: Array) -> Array:
        return coordinates @ self.basis


class OrthogonalComplement:
    """The complement of k orthonormal rows, at the cost of products with those rows alone.

    Rotate the rows within their span into [S, T], with S symmetric and positive semidefinite. Then
    the rows of [−Tᵀ, I − Tᵀ(I + S)⁻¹T] complete them to an orthogonal matrix.
    """

    def __init__(self, backend: Backend, basis: Array) -> None:
        self._backend = backend
        self._count = count = basis.shape[0]
        self.size: int = basis.shape[1] - count
        precise = backend.cast(basis, backend.accumulation_dtype)
        left, cosines, right = backend.linalg.call_linalg(
            "svd", precise[:, :count], full_matrices=False
        )
        rotated = left.mT @ precise[:, count:]
        self._tail = backend.cast(right.mT @ rotated, basis.dtype)
        self._scaled_tail = backend.cast(right.mT @ (rotated / (1 + cosines[:, None])), basis.dtype)

    def project_rows(self, rows: Array) -> Array:
        head, tail = rows[:, : self._count], rows[:, self._count :]
        return tail - (head + tail @ self._scaled_tail.mT) @ self._tail

    def embed_coordinates(self, coordinates: Array) -> Array:
        head = coordinates @ self._tail.mT
        return self._backend.xp.concat([-head, coordinates - head @ self._scaled_tail], axis=-1)


def apply_cholesky_qr(backend: Backend, rows: Array) -> Array:
    """Orthonormalize each row against the earlier ones, without a device synchronization.

    The diagonal shift keeps the factorization from failing (Fukaya et al. 2020, "Shifted Cholesky
    QR for computing the QR factorization of ill-conditioned matrices"). The loss of orthogonality
    is about eps times the squared condition number, so the caller must check it.
    """
    gram_matrix = rows @ rows.mT
    shift = get_cholesky_shift(backend, gram_matrix.shape[-1])
    gram_matrix = backend.linalg.update_diagonal(gram_matrix, factor=1 + shift)
    return backend.linalg.solve_cholesky_factor(gram_matrix, rows)


def get_cholesky_shift(backend: Backend, block_size: int) -> float:
    return 4 * block_size**0.5 * backend.get_eps(backend.accumulation_dtype)
