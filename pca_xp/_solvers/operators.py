"""XᵀX as an iteration sees it, formed or as products with the data, and when to stop iterating."""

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
from pca_xp._solvers.problem import EigenProblem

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
        shifted = backend.linalg.update_diagonal(self.matrix * factor, shift=-shift)
        return lambda x, y: (
            backend.linalg.matmul(x, shifted)
            if y is None
            else backend.linalg.multiply_subtract(x, shifted, y)
        )


class DataOperator:
    """XᵀX as two products with the data, in one pass."""

    def __init__(self, matrix: CenteredMatrix) -> None:
        assert matrix.source is not None
        self.backend = matrix.backend
        self.dtype = matrix.dtype
        self.matmul = matrix.apply_gram_matrix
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


def compute_ritz_error_bound(operator: SymmetricOperator, ritz_values: HostArray) -> HostArray:
    """Return how far rounding may have moved Ritz values whose `eigh` ran in float64."""
    backend, largest = operator.backend, ritz_values[..., 0]
    # That rounds at most half as much as an `eigh` in the dtype of the operator.
    eps = max(backend.get_eps(operator.dtype) / 2, backend.get_eps(backend.accumulation_dtype))
    product_error = operator.rounding_error.compute_bound(operator.max_diagonal, largest)
    return compute_error_bound(product_error, eps, largest)


def compute_max_residual_ratio(
    operator: SymmetricOperator,
    problem: EigenProblem,
    ritz_values: HostArray,
    residual_norms: HostArray,
    gaps: HostArray,
) -> float:
    """Return the largest ratio of a residual norm to its tolerance. Up to 1 is converged.

    `gaps` estimates the distance from each Ritz value to the eigenvalues outside the basis.
    """
    max_eigenvalue = problem.get_max_eigenvalue(ritz_values)
    tolerance = problem.stopping_tolerance
    value_tolerances = tolerance.compute_eigenvalue_tolerance(ritz_values, max_eigenvalue)
    # The error of a Ritz value is at most its residual, and about residual²/gap.
    for_gaps = (value_tolerances * gaps / 12) ** 0.5
    for_values = np.maximum(for_gaps, value_tolerances / 40)
    for_vectors = 0.8 * tolerance.compute_residual_tolerance(ritz_values, max_eigenvalue)
    permitted = np.minimum(for_values, for_vectors)
    error_bound = compute_ritz_error_bound(operator, ritz_values)
    if not problem.tol and not problem.is_within_tolerance(ritz_values, error_bound):
        if ritz_values.ndim > 1 or operator.can_promote:
            # The result will be discarded.
            permitted = np.maximum(permitted, error_bound[..., None])
        else:
            # Refinement recomputes the small pairs, and must not see leakage from the locked ones.
            count = problem.count_lockable(ritz_values, float(error_bound))
            max_leakage = tolerance.floor * np.sqrt(max_eigenvalue * ritz_values) / 4
            residual_norms = residual_norms[:count]
            permitted = np.minimum(permitted, max_leakage)[:count]
    return float((residual_norms / np.maximum(permitted, np.finfo(float).tiny)).max())


def estimate_component_count(
    problem: EigenProblem, ritz_values: HostArray, trace: HostArray
) -> int:
    """Estimate how many components a variance ratio requires, if `ritz_values` do not suffice."""
    if problem.max_discarded_sum_of_squares is None:
        return problem.component_count
    # Extrapolate the leading Ritz values, which have converged best, as a power law.
    known_count = max(len(ritz_values) // 4, 2)
    middle, last = ritz_values[known_count // 2 - 1], ritz_values[known_count - 1]
    exponent = math.log2(middle / last) if last > 0 else 0.0
    tail = (
        last * (known_count / np.arange(known_count + 1, problem.component_count + 1)) ** exponent
    )
    extrapolated = np.concatenate([ritz_values[:known_count], tail])
    return max(
        problem.select_component_count(values, trace) for values in (extrapolated, ritz_values)
    )
