"""Recovery of the small components that the rounding of a Gram product has lost."""

import numpy as np

from pca_xp._core.floating_point import is_true_for_all
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.basis import BasisSubspace, OrthogonalComplement
from pca_xp._solvers.problem import Abort, EigenProblem, EigenResult
from pca_xp._solvers.protocol import Solver

# The discarded sum of squares is a difference. With fewer than three digits, a pass recomputes it.
_MIN_DISCARDED_TO_ERROR_RATIO = 1000


def solve_and_refine(
    solver: Solver, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem
) -> EigenResult | Abort:
    """Return eigenpairs within the tolerance, deflating the large ones as often as necessary."""
    result = solver.solve(matrix, operand, problem)
    if isinstance(result, Abort) or matrix.source is None:
        return result
    eigenvalues, eigenvectors = result.eigenvalues, result.eigenvectors
    if problem.is_within_tolerance(eigenvalues, result.last_error_bound):
        return _refine_discarded_sum(matrix, result)
    if matrix.can_promote:
        # The root of float64's eps is below float32's floor, so one solve in float64 suffices.
        message = "The rounding of the products exceeds the tolerance of the smallest component."
        return Abort("insufficient_precision", message, result.iteration_count)
    if matrix.batch_shape:
        message = "The matrices of the batch require different deflations."
        return Abort("rank_deficient", message, result.iteration_count)

    # The next solve's rounding error scales with the largest eigenvalue that is not deflated.
    locked_count = problem.count_lockable(eigenvalues, float(result.error_bound))
    if locked_count == len(eigenvalues):
        return _refine_discarded_sum(matrix, result)
    locked_values, locked_vectors = eigenvalues[:locked_count], eigenvectors[:locked_count, :]
    is_mostly_locked = len(eigenvalues) == matrix.size <= 2 * locked_count
    subspace = (
        BasisSubspace(eigenvectors[locked_count:, :])
        if is_mostly_locked
        else OrthogonalComplement(matrix.backend, locked_vectors)
    )
    deflated_problem = problem.deflate_eigenvalues(locked_values)
    remainder = solve_and_refine(solver, matrix.restrict_to(subspace), operand, deflated_problem)
    iteration_count = result.iteration_count + remainder.iteration_count
    if isinstance(remainder, Abort):
        return remainder._replace(iteration_count=iteration_count)
    remaining_vectors = subspace.embed_coordinates(remainder.eigenvectors)
    return EigenResult(
        np.concatenate([locked_values, np.minimum(remainder.eigenvalues, locked_values[-1])]),
        matrix.backend.xp.concat([locked_vectors, remaining_vectors]),
        remainder.discarded_sum_of_squares,
        result.error_bound,
        remainder.last_error_bound,
        iteration_count,
    )


def _refine_discarded_sum(matrix: CenteredMatrix, result: EigenResult) -> EigenResult:
    discarded = result.discarded_sum_of_squares
    if is_true_for_all(discarded >= _MIN_DISCARDED_TO_ERROR_RATIO * result.error_bound):
        return result
    if result.eigenvalues.shape[-1] >= min(matrix.size, matrix.rank_bound):
        return result._replace(discarded_sum_of_squares=0 * discarded)
    return result._replace(
        discarded_sum_of_squares=matrix.compute_sum_of_squares(result.eigenvectors)
    )
