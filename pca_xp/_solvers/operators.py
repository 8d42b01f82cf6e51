"""XᵀX as an iteration sees it: a formed matrix, or products with the data."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray, RoundingError
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.costs import OperatorTraits, get_formed_dtype

type Recurrence = Callable[[Array, Array | None], Array]


class SymmetricOperator(Protocol):
    """A positive semidefinite matrix A. Vectors are rows, and scalars have the batch shape."""

    backend: Backend
    dtype: DType
    trace: HostArray
    max_diagonal: HostArray
    rounding_error: RoundingError
    product_eps: float  # the relative error of one `matmul`
    can_promote: bool  # whether an inexact result is recomputed in float64 instead of refined

    @property
    def traits(self) -> OperatorTraits: ...

    def matmul(self, vectors: Array) -> Array:
        """Return `vectors @ A`."""

    def create_recurrence(self, factor: Array | float, shift: float) -> Recurrence:
        """Return the function `(x, y) -> x @ (factor·A − shift·I) − y`. None stands for zero."""


class FormedOperator:
    """XᵀX as a dense matrix."""

    def __init__(self, matrix: CenteredMatrix) -> None:
        self.backend = backend = matrix.backend
        self._kernels, standardization = matrix.kernels, matrix.standardization
        uncentered_error = standardization.uncentered_error if matrix.has_scatter_matrix else None
        self.dtype = (
            backend.accumulation_dtype if uncentered_error else get_formed_dtype(matrix.kernels)
        )
        self.matrix = backend.cast(matrix.gram_matrix, self.dtype)
        self.product_eps, self.can_promote = backend.get_eps(self.dtype), matrix.can_promote
        if matrix.has_scatter_matrix:
            self.trace, self.max_diagonal = standardization.trace, standardization.max_diagonal
            self.rounding_error = uncentered_error or standardization.statistics.rounding_error
        else:
            diagonal = backend.to_host(backend.linalg.get_diagonal(self.matrix)).astype(np.float64)
            self.trace, self.max_diagonal = diagonal.sum(axis=-1), diagonal.max(axis=-1)
            self.rounding_error = matrix.kernels.get_error_bound(is_formed=True)

    @property
    def traits(self) -> OperatorTraits:
        *batch_shape, _, size = self.matrix.shape
        return OperatorTraits.for_formed_matrix(self._kernels, size, math.prod(batch_shape))

    def matmul(self, vectors: Array) -> Array:
        return self.backend.linalg.matmul(vectors, self.matrix)

    def create_recurrence(self, factor: Array | float, shift: float) -> Recurrence:
        backend, model = self.backend, self.backend.cost_model
        # With a shifted copy, each step is one call. That pays if a call costs as much.
        copy_seconds = model.estimate_memory_seconds(math.prod(self.matrix.shape), self.traits.bits)
        if copy_seconds > 2 * model.call_seconds:
            return _create_stepwise_recurrence(self.matmul, factor, shift)
        shifted = backend.linalg.shift_diagonal(self.matrix * factor, -shift)
        return lambda x, y: (
            backend.linalg.matmul(x, shifted)
            if y is None
            else backend.linalg.multiply_subtract(x, shifted, y)
        )


class DataOperator:
    """XᵀX as two products with the data, in one pass."""

    def __init__(self, matrix: CenteredMatrix) -> None:
        assert matrix.source is not None
        self.backend, self.dtype, self.matmul = (
            matrix.backend,
            matrix.dtype,
            matrix.apply_gram_matrix,
        )
        self.traits = OperatorTraits.for_data(matrix.kernels, matrix.size, matrix.source.traits)
        self.can_promote = matrix.can_promote
        self.trace = matrix.compute_sum_of_squares()
        self.max_diagonal = np.minimum(matrix.standardization.max_diagonal, self.trace)
        self.rounding_error = matrix.get_product_error(self.max_diagonal)
        self.product_eps = self.rounding_error.per_eigenvalue

    def create_recurrence(self, factor: Array | float, shift: float) -> Recurrence:
        return _create_stepwise_recurrence(self.matmul, factor, shift)


def create_operator(matrix: CenteredMatrix, operand: Operand) -> SymmetricOperator:
    return DataOperator(matrix) if operand == "data" else FormedOperator(matrix)


def compute_error_bound(product_error: Any, eps: float, max_eigenvalue: Any) -> Any:
    """Add the error of `eigh`, a few `eps` of the largest eigenvalue, to that of the products."""
    return (product_error**2 + (8 * eps * max_eigenvalue) ** 2) ** 0.5


def _create_stepwise_recurrence(
    matmul: Callable[[Array], Array], factor: Array | float, shift: float
) -> Recurrence:
    def compute_next_term(x: Array, y: Array | None) -> Array:
        product = matmul(x)
        product *= factor
        product -= shift * x if y is None else shift * x + y
        return product

    return compute_next_term
