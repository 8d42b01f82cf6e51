"""What surrounds every solver: the recovery of small components, and transposition."""

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.basis import (
    BasisSubspace,
    OrthogonalComplement,
    apply_cholesky_qr,
    sample_orthonormal_rows,
)
from pca_xp._solvers.problem import Abort, EigenProblem, EigenResult, Solver

# The discarded sum of squares is a difference. With fewer than three digits, a pass recomputes it.
_MIN_DISCARDED_TO_ERROR_RATIO = 1000
_MAX_OVERLAP = 0.01  # of two right singular vectors, up to which one Cholesky QR suffices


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
        return Abort(
            "insufficient_precision", message, result.iteration_count, remedy="float64_products"
        )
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
    remaining_values = remainder.eigenvalues.clip(max=locked_values[-1])
    return EigenResult(
        eigenvalues=np.concatenate([locked_values, remaining_values]),
        eigenvectors=matrix.backend.xp.concat([locked_vectors, remaining_vectors]),
        discarded_sum_of_squares=remainder.discarded_sum_of_squares,
        error_bound=result.error_bound,
        last_error_bound=remainder.last_error_bound,
        iteration_count=iteration_count,
    )


def _refine_discarded_sum(matrix: CenteredMatrix, result: EigenResult) -> EigenResult:
    discarded = result.discarded_sum_of_squares
    if (discarded >= _MIN_DISCARDED_TO_ERROR_RATIO * result.error_bound).all():
        return result
    if result.eigenvalues.shape[-1] >= min(matrix.size, matrix.rank_bound):
        return result._replace(discarded_sum_of_squares=0 * discarded)
    return result._replace(
        discarded_sum_of_squares=matrix.compute_sum_of_squares(result.eigenvectors)
    )


def solve_transposed(
    solver: Solver, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem
) -> EigenResult | Abort:
    """Return the eigenpairs of XᵀX, given the transposed `matrix` Xᵀ."""
    backend, batch_shape, dtype = matrix.backend, matrix.batch_shape, matrix.dtype
    # Centering removes one dimension, whose eigenvalue is known to be zero.
    left_problem = problem._replace(component_count=min(problem.component_count, matrix.rank_bound))
    left = solve_and_refine(solver, matrix, operand, left_problem)
    if isinstance(left, Abort):
        return left
    eigenvalues = left.eigenvalues
    missing_count = problem.component_count - eigenvalues.shape[-1]
    if problem.max_discarded_sum_of_squares is None and missing_count > 0:
        eigenvalues = np.concatenate(
            [eigenvalues, np.zeros((*batch_shape, missing_count))], axis=-1
        )

    is_nonzero = eigenvalues > (problem.tolerance.floor / 2) ** 2 * eigenvalues[..., :1]
    rank = int(is_nonzero.sum(axis=-1).max())
    left_vectors = backend.cast(left.eigenvectors[..., :rank, :], dtype)
    product_error = matrix.kernels.get_error_bound(is_formed=False).per_eigenvalue * eigenvalues
    error_bound = max(float(left.error_bound.max()), float(product_error.max()))
    is_full_rank = not batch_shape and rank == len(eigenvalues)
    is_nearly_orthogonal = is_full_rank and error_bound < _MAX_OVERLAP * eigenvalues[-1]
    if is_nearly_orthogonal and backend.cost_model.read_seconds and backend.supports_float64:
        # One Cholesky QR scales and corrects such vectors, with neither an upload nor a read.
        vectors = backend.cast(matrix.multiply_left(left_vectors), backend.accumulation_dtype)
        return left._replace(eigenvectors=apply_cholesky_qr(backend, vectors))
    factors = np.where(is_nonzero, eigenvalues, np.inf)[..., :rank, None] ** -0.5
    if rank:
        vectors = matrix.multiply_left(left_vectors * backend.from_host(factors, dtype))
    else:
        vectors = backend.zeros((*batch_shape, 0, matrix.length), dtype)
    dtype = backend.linalg.get_product_dtype(dtype)
    vectors = backend.cast(vectors, dtype)
    null_count = eigenvalues.shape[-1] - rank
    if batch_shape:  # the matrices differ in rank, which only Householder QR tolerates
        padding = backend.zeros((*batch_shape, null_count, matrix.length), dtype)
        vectors = backend.linalg.call_linalg(
            "qr", backend.xp.concat([vectors, padding], axis=-2).mT
        )[0].mT
        return left._replace(eigenvalues=eigenvalues, eigenvectors=vectors)

    accurate_count = _count_accurate_vectors(problem, eigenvalues[:rank], error_bound)
    vectors = _correct_vectors(backend, vectors, accurate_count)
    if null_count:  # any directions in the null space serve
        generator = backend.create_generator(problem.seed)
        null_vectors = sample_orthonormal_rows(backend, vectors, null_count, generator)
        vectors = backend.xp.concat([vectors, null_vectors])
    return left._replace(eigenvalues=eigenvalues, eigenvectors=vectors)


def _count_accurate_vectors(
    problem: EigenProblem, eigenvalues: HostArray, error_bound: float
) -> int:
    """Count the vectors Xᵀu/σ that need no correction. X magnifies an error of u by σ₁/σ."""
    largest, tolerance = eigenvalues[:1], problem.tolerance
    is_orthogonal = error_bound <= tolerance.rtol * eigenvalues
    residuals = error_bound * np.sqrt(largest / eigenvalues)
    is_accurate = residuals <= tolerance.compute_residual_tolerance(eigenvalues, largest) / 2
    return int(np.count_nonzero(is_orthogonal & is_accurate))


def _correct_vectors(backend: Backend, vectors: Array, accurate_count: int) -> Array:
    """Orthonormalize each row after the first `accurate_count` against all rows before it."""
    if accurate_count == vectors.shape[0]:
        return vectors
    accurate, inexact = vectors[:accurate_count, :], vectors[accurate_count:, :]
    identity = backend.eye(inexact.shape[0], vectors.dtype)
    for _ in range(3):
        inexact = inexact - (inexact @ accurate.mT) @ accurate
        factor = backend.linalg.call_linalg(
            "cholesky", backend.linalg.compute_gram_matrix(inexact.mT)
        )
        squared_distance = backend.linalg.read_finite(backend.xp.sum((factor - identity) ** 2))
        inexact = backend.linalg.call_linalg("inv", factor) @ inexact
        if squared_distance < 0.1:  # nearly orthonormal before this pass, so orthonormal after it
            break
    return backend.xp.concat([accurate, inexact])
