"""XᵀX as an iteration sees it: a formed matrix, or products with the data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import CostModel
from pca_xp._backends.kernels import BlockKernels
from pca_xp._core.dtype_limits import HostArray, RoundingError
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._data.partition import SourceTraits

type Recurrence = Callable[[Array, Array | None], Array]


class OperatorTraits(NamedTuple):
    """What the cost of a solver depends on. It is known before the operator exists."""

    cost_model: CostModel
    size: int
    batch_size: int
    bits: int  # of the vectors
    data: tuple[SourceTraits, BlockKernels] | None = None  # None for a formed matrix

    @classmethod
    def for_formed_matrix(
        cls, kernels: BlockKernels, size: int, batch_size: int
    ) -> "OperatorTraits":
        bits = kernels.backend.get_bits(_get_formed_dtype(kernels))
        return cls(kernels.backend.cost_model, size, batch_size, bits)

    @classmethod
    def for_data(cls, kernels: BlockKernels, size: int, traits: SourceTraits) -> "OperatorTraits":
        backend = kernels.backend
        bits = backend.get_bits(kernels.dtype)
        return cls(backend.cost_model, size, traits.batch_size, bits, (traits, kernels))

    def estimate_product_seconds(self, vector_count: int) -> float:
        """Estimate one product of the operator with a block of vectors."""
        if self.data is None:
            return self.estimate_matmul_seconds(self.size, vector_count)
        (traits, kernels), model = self.data, self.cost_model
        if traits.requires_centering or kernels.requires_scaling:
            seconds = kernels.estimate_gram_product_seconds(traits.element_count, vector_count)
        else:
            seconds = 2 * model.estimate_product_seconds(
                traits.element_count, vector_count, self.bits
            )
        seconds += traits.read_seconds_per_element * traits.element_count
        return seconds + 8 * model.call_seconds

    def estimate_matmul_seconds(self, row_count: float, vector_count: int) -> float:
        """Estimate the product of a block of vectors with `row_count` vectors."""
        element_count = self.batch_size * row_count * self.size
        return self.cost_model.estimate_product_seconds(element_count, vector_count, self.bits)

    def estimate_eigh_seconds(self, size: int) -> float:
        return self.cost_model.estimate_eigh_seconds(size, self.bits, self.batch_size)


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
        self.dtype = _get_formed_dtype(matrix.kernels)
        self.matrix = backend.cast(matrix.gram_matrix, self.dtype)
        self.product_eps, self.can_promote = backend.get_eps(self.dtype), matrix.can_promote
        self._kernels, standardization = matrix.kernels, matrix.standardization
        if matrix.has_scatter_matrix:
            self.trace, self.max_diagonal = standardization.trace, standardization.max_diagonal
            self.rounding_error = standardization.statistics.rounding_error
        else:
            diagonal = backend.to_host(backend.get_diagonal(self.matrix)).astype(np.float64)
            self.trace, self.max_diagonal = diagonal.sum(axis=-1), diagonal.max(axis=-1)
            self.rounding_error = matrix.kernels.get_error_bound(is_formed=True)

    @property
    def traits(self) -> OperatorTraits:
        *batch_shape, _, size = self.matrix.shape
        return OperatorTraits.for_formed_matrix(self._kernels, size, math.prod(batch_shape))

    def matmul(self, vectors: Array) -> Array:
        return self.backend.matmul(vectors, self.matrix)

    def create_recurrence(self, factor: Array | float, shift: float) -> Recurrence:
        backend, model = self.backend, self.backend.cost_model
        # With a shifted copy each step is one call, which matters where calls cost more than that.
        copy_seconds = model.estimate_memory_seconds(math.prod(self.matrix.shape), self.traits.bits)
        if copy_seconds > 2 * model.call_seconds:
            return _create_stepwise_recurrence(self.matmul, factor, shift)
        shifted = backend.shift_diagonal(self.matrix * factor, -shift)
        return lambda x, y: (
            backend.matmul(x, shifted) if y is None else backend.multiply_subtract(x, shifted, y)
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


def _get_formed_dtype(kernels: BlockKernels) -> DType:
    backend = kernels.backend
    if backend.cost_model.min_solver_bits == 64:
        return backend.accumulation_dtype
    return backend.get_product_dtype(kernels.dtype)


def _create_stepwise_recurrence(
    matmul: Callable[[Array], Array], factor: Array | float, shift: float
) -> Recurrence:
    def compute_next_term(x: Array, y: Array | None) -> Array:
        product = matmul(x)
        product *= factor
        product -= shift * x if y is None else shift * x + y
        return product

    return compute_next_term
