"""The solvers that decompose a whole matrix."""

import math
from typing import Any

import numpy as np

from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.costs import OperatorTraits
from pca_xp._solvers.operators import FormedOperator, compute_error_bound
from pca_xp._solvers.problem import EigenProblem, EigenResult, Resources, Solver


class DenseEigh(Solver):
    """The library's `eigh`, then Rayleigh–Ritz refinement of the eigenvalues that it left inexact.

    See Golub and Van Loan 2013, "Matrix Computations", sections 8.3 and 8.4.
    """

    def __init__(self, name: str, operand: Operand) -> None:
        self.name, self.operands = name, (operand,)

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        size = operator.size
        return Resources(
            seconds=operator.estimate_eigh_seconds(size), element_count=3 * size**2, eigh_size=size
        )

    def solve(self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem) -> EigenResult:
        operator = FormedOperator(matrix)
        backend = operator.backend
        trace = operator.trace
        eps = operator.product_eps
        unresolved_range: slice | None = None
        product_error: Any = None
        error_bound: Any = None

        def select_vector_count(eigenvalues: HostArray) -> int:
            nonlocal unresolved_range, product_error, error_bound
            count = problem.select_component_count(eigenvalues, trace)
            largest = eigenvalues[..., 0]
            product_error = operator.rounding_error.compute_bound(operator.max_diagonal, largest)
            error_bound = compute_error_bound(product_error, eps, largest)
            if not problem.is_within_tolerance(eigenvalues[..., :count], error_bound):
                unresolved_range = _find_unresolved_range(
                    problem, eigenvalues, count, eps, product_error
                )
            return unresolved_range.stop if unresolved_range else count

        eigenvalues, eigenvectors = backend.linalg.eigh(operator.matrix, select_vector_count)
        if not unresolved_range:
            return EigenResult.create(eigenvalues, eigenvectors, trace, error_bound)
        # Within their own span the small eigenvalues are the largest, so `eigh` resolves them.
        first, basis = unresolved_range.start, eigenvectors[..., unresolved_range, :]
        refined_eigenvalues, rotation = backend.linalg.eigh(
            backend.linalg.matmul(operator.matmul(basis), basis.mT)
        )
        eigenvalues = np.concatenate([eigenvalues[..., :first], refined_eigenvalues], axis=-1)
        eigenvalues = np.minimum.accumulate(eigenvalues, axis=-1)
        parts = [eigenvectors[..., :first, :], backend.linalg.matmul(rotation, basis)]
        count = min(problem.select_component_count(eigenvalues, trace), unresolved_range.stop)
        eigenvectors = backend.xp.concat(parts, axis=-2)[..., :count, :]
        refined_error = compute_error_bound(product_error, eps, refined_eigenvalues[..., 0])
        result = EigenResult.create(eigenvalues, eigenvectors, trace, error_bound)
        return result._replace(last_error_bound=refined_error)


def _find_unresolved_range(
    problem: EigenProblem, eigenvalues: HostArray, count: int, eps: float, product_error: Any
) -> slice | None:
    """Return the eigenvalues that are accurate in the matrix, but not after `eigh`'s rounding."""
    error_bound = compute_error_bound(product_error, eps, eigenvalues[..., 0])[..., None]
    tolerances = problem.compute_eigenvalue_tolerance(eigenvalues)
    first = int(np.count_nonzero(tolerances >= error_bound, axis=-1).min())
    refined_error = compute_error_bound(product_error, eps, eigenvalues[..., first])
    if not problem.is_within_tolerance(eigenvalues[..., :count], refined_error):
        return None
    # Include the next smaller neighbors: an excluded one shifts an eigenvalue by error²/gap.
    last = np.s_[..., count - 1 : count]
    is_included = eigenvalues >= eigenvalues[last] - 4 * error_bound**2 / tolerances[last]
    return slice(first, int(np.count_nonzero(is_included, axis=-1).max()))


class Svd(Solver):
    """Tall-skinny QR by blocks, then an SVD of the triangular factor, in float64.

    It never forms a Gram matrix, so it is slow and serves as the last fallback. Without rows it
    decomposes the scatter matrix. See Demmel, Grigori, Hoemmen and Langou 2012,
    "Communication-optimal parallel and sequential QR and LU factorizations".
    """

    name = "full"

    def __init__(self, operand: Operand) -> None:
        self.operands = (operand,)

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        return Resources(
            seconds=math.inf,
            element_count=12 * operator.size**2,
            eigh_size=math.ceil(1.42 * operator.size),
        )

    def solve(self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem) -> EigenResult:
        if matrix.source is not None:
            singular_values, eigenvectors = matrix.backend.linalg.svd(matrix.compute_r_factor())
            eigenvalues = singular_values**2
        else:
            eigenvalues, eigenvectors = matrix.backend.linalg.svd(matrix.gram_matrix)
        count = problem.select_component_count(eigenvalues, eigenvalues.sum(axis=-1))
        no_error = np.zeros(matrix.batch_shape)
        return EigenResult(
            eigenvalues=eigenvalues[..., :count],
            eigenvectors=eigenvectors[..., :count, :],
            discarded_sum_of_squares=eigenvalues[..., count : matrix.rank_bound].sum(axis=-1),
            error_bound=no_error,
            last_error_bound=no_error,
        )
