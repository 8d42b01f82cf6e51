"""Small singular values of a matrix whose columns differ greatly in scale.

Such values are determined to high relative accuracy by the matrix with unit columns (Demmel and
Veselić 1992, "Jacobi's method is more accurate than QR"). No array library has a suitable SVD, so
the triangular factor is decomposed on the host (Drmač and Veselić 2008, "New fast and accurate
Jacobi SVD algorithm").
"""

from typing import NamedTuple

import numpy as np

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._core.dtype_limits import LIMITS, HostArray
from pca_xp._core.errors import SolverError
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix, Standardization
from pca_xp._solvers.basis import sample_orthonormal_rows
from pca_xp._solvers.costs import JACOBI_SECONDS_PER_CUBE, OperatorTraits
from pca_xp._solvers.problem import EigenProblem, EigenResult, Resources, Solver

# Of the column norms. Below it, squares (in float64) or loadings (in float32) underflow.
_MIN_NORM_RATIOS = {32: 1e-28, 64: 1e-140}
_MAX_GRADED_NORM_RATIO = 1e-2  # of the smallest column's norm to σ₁


class _Decomposition(NamedTuple):
    singular_values: HostArray
    vectors: HostArray
    is_significant: HostArray
    accurate_count: int | None


class GradedSvd(Solver):
    """The solver that replaces another one's result if `is_graded` holds for that result."""

    name = "full"
    operands = "covariance", "data"
    resolves_each_column = True

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        size = operator.size
        rank = min(size, operator.source.row_count) if operator.source else size
        seconds = JACOBI_SECONDS_PER_CUBE * operator.batch_size * rank**2 * size
        return Resources(seconds, element_count=12 * rank * size, eigh_size=rank)

    def solve(self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem) -> EigenResult:
        standardization, batch_shape = matrix.standardization, matrix.batch_shape
        raw_norms = standardization.compute_unscaled_norms()
        unit_columns = Standardization(
            standardization.statistics, center=standardization.is_centered, column_scales=raw_norms
        )
        equilibrated = CenteredMatrix(
            matrix.source,
            standardization=unit_columns,
            kernels=matrix.kernels,
            passes=matrix.passes,
        )
        is_formed = operand == "covariance"
        factors = equilibrated.gram_matrix if is_formed else equilibrated.compute_r_factor()
        factors = matrix.backend.to_host(factors).astype(np.float64)
        norms, is_constant = _compute_norms(standardization), _find_constant(standardization)
        parts = []
        for index in np.ndindex(batch_shape):
            factor = _compute_cholesky_factor(factors[index]) if is_formed else factors[index]
            parts.append(_decompose_factor(factor, norms[index], is_constant[index], problem))

        def stack_parts(name: str) -> HostArray:
            arrays = [getattr(part, name) for part in parts]
            return np.reshape(arrays, (*batch_shape, *arrays[0].shape))

        eigenvalues, no_error = stack_parts("singular_values") ** 2, np.zeros(batch_shape)
        vectors, is_significant = stack_parts("vectors"), stack_parts("is_significant")
        count = problem.select_component_count(eigenvalues, eigenvalues.sum(axis=-1))
        limits = (part.accurate_count for part in parts if part.accurate_count is not None)
        return EigenResult(
            eigenvalues=eigenvalues[..., :count],
            eigenvectors=matrix.backend.from_host(vectors[..., :count, :], matrix.dtype),
            discarded_sum_of_squares=eigenvalues[..., count:].sum(axis=-1),
            error_bound=no_error,
            last_error_bound=no_error,
            significance_mask=is_significant[..., :count].astype(np.float64),
            max_whitening_count=min(limits, default=None),
        )


def is_graded(
    result: EigenResult,
    standardization: Standardization,
    problem: EigenProblem,
    *,
    is_iterative: bool,
    requires_relative_accuracy: bool,
) -> bool:
    """Return whether small or constant columns may account for a component that looks like noise.

    With `requires_relative_accuracy`, also if such a component is inexact relative to its size.
    """
    statistics, tolerance = standardization.statistics, problem.tolerance
    count = max(min(result.eigenvalues.shape[-1], standardization.rank_bound), 1)
    largest, smallest = result.eigenvalues[..., 0], result.eigenvalues[..., count - 1]
    if result.eigenvalues.ndim == 1 and smallest > 1e-4 * largest:  # a sufficient, cheap test
        rounding = standardization.scale_row(statistics.mean_high * statistics.constant_thresholds)
        if smallest > 8 * statistics.weight_sum * np.add.reduce(rounding * rounding):
            return False
    norms = _compute_norms(standardization)
    is_constant, floor = _find_constant(standardization), tolerance.floor
    constant_squares = np.sum(norms**2, axis=-1, where=is_constant)
    if ((smallest <= 4 * constant_squares) & (4 * constant_squares > floor**2 * largest)).any():
        return True
    # The squares of a column of tiny values may have underflowed.
    magnitudes = abs(statistics.mean_high + statistics.mean_low)
    is_underflow = (norms == 0) & (magnitudes > 0) & (magnitudes < 1e-130)
    min_norm = norms.min(axis=-1, where=~is_constant & (norms > 0) | is_underflow, initial=np.inf)
    # Whitening magnifies an error of eps in a loading by σ₁/σ.
    min_ratio = max(100 * floor if is_iterative else 2 * floor, 1e-8 * requires_relative_accuracy)
    is_inexact = smallest <= min_ratio**2 * largest
    is_inexact |= result.last_error_bound > 100 * tolerance.rtol * smallest
    max_ratio = _MAX_GRADED_NORM_RATIO if requires_relative_accuracy else 4 * floor
    return bool((is_inexact & (min_norm < max_ratio * np.sqrt(largest))).any())


def _compute_norms(standardization: Standardization) -> HostArray:
    """Return the column norms of the preprocessed data. Only an empty column's is zero."""
    norms = standardization.compute_unscaled_norms()
    return np.where(norms > 0, np.maximum(standardization.scale_row(norms), 1e-300), 0.0)


def _find_constant(standardization: Standardization) -> HostArray:
    """Return which columns of the preprocessed data contain only rounding error."""
    return standardization.statistics.is_constant & standardization.is_centered


def _compute_cholesky_factor(matrix: HostArray) -> HostArray:
    """Return F with FᵀF = `matrix`, which is semidefinite with a diagonal of ones and zeros."""
    from scipy.linalg.lapack import dpstrf

    factor, pivots, rank, _ = dpstrf(matrix, tol=8 * LIMITS[64].eps)
    return np.triu(factor[:rank])[:, np.argsort(pivots)]


def _decompose_factor(
    factor: HostArray, norms: HostArray, is_constant: HostArray, problem: EigenProblem
) -> _Decomposition:
    """Return the SVD of `factor * norms`, with at least `problem.component_count` vectors."""
    floor, unit = problem.tolerance.floor, norms.max() or 1.0
    is_underflowed = (
        ~is_constant & (norms > 0) & (norms < _MIN_NORM_RATIOS[problem.tolerance.bits] * unit)
    )
    norms = np.where(is_underflowed, 0.0, norms / unit)
    if np.linalg.norm(norms[is_constant]) <= floor / 2:
        norms[is_constant] = 0.0
    rows = _reveal_rank(factor * norms, norms, floor)
    singular_values, vectors = _compute_jacobi_svd(rows)
    count = min(problem.component_count, len(rows))
    vectors, errors = _decorrelate_scores(rows, singular_values[:count], vectors[:count])
    varying, constant = (
        np.linalg.norm(vectors * (norms * mask), axis=-1) for mask in (~is_constant, is_constant)
    )
    is_significant = (singular_values[:count] > floor * varying) & (varying > constant / 2)
    is_failed = np.append(is_significant & ~(errors < 1e-3), is_underflowed.any())
    size, missing_count = min(len(norms), problem.component_count), problem.component_count - count
    if missing_count:  # any directions in the null space serve
        generator = NUMPY_BACKEND.create_generator(problem.seed)
        null_vectors = sample_orthonormal_rows(NUMPY_BACKEND, vectors, missing_count, generator)
        vectors = np.concatenate([vectors, null_vectors])
    return _Decomposition(
        singular_values=np.pad(unit * singular_values, (0, len(norms) - len(rows))),
        vectors=vectors,
        is_significant=np.pad(is_significant, (0, size - count)),
        accurate_count=int(is_failed.argmax()) if is_failed.any() else None,
    )


def _reveal_rank(matrix: HostArray, norms: HostArray, floor: float) -> HostArray:
    """Return R of a QR decomposition with column pivoting, without each column's rounding error.

    The rounding error of a large column could otherwise displace a small column.
    """
    from scipy.linalg import qr

    accepted, threshold = [matrix[:0]], None
    while matrix.any():
        triangle, pivots = qr(matrix, mode="r", pivoting=True, check_finite=False)
        triangle = triangle[: len(norms)]
        if threshold is None:  # all that is removed stays below the floor
            threshold = floor / 2 * min(np.linalg.norm(triangle[0]) / np.linalg.norm(norms), 1)
        squares = (triangle / np.where(norms > 0, norms, 1)[pivots]) ** 2
        triangle[np.cumsum(squares[::-1], axis=0)[::-1] <= threshold**2] = 0
        rank = int(np.append(triangle.diagonal() == 0, True).argmax())
        rows = triangle[:, np.argsort(pivots)]
        accepted.append(rows[:rank])
        matrix = rows[rank:]
    return np.concatenate(accepted)


def _compute_jacobi_svd(rows: HostArray) -> tuple[HostArray, HostArray]:
    from scipy.linalg.lapack import dgejsv

    if not len(rows):
        return np.zeros(0), rows
    values, vectors, _, work, _, info = dgejsv(rows.T, joba=0, jobu=0, jobv=3, jobr=0, jobp=0)
    if info:
        raise SolverError(f"the Jacobi SVD did not converge (LAPACK code {info})")
    return values * (work[0] / work[1]), vectors.T


def _decorrelate_scores(
    rows: HostArray, singular_values: HostArray, vectors: HostArray
) -> tuple[HostArray, HostArray]:
    """Correct the loadings below eps that matter on a large column. Also return what is left.

    Each correction subtracts from a vector the multiples of earlier ones that its scores contain.
    """
    ratios = np.tril(singular_values[:, None] / singular_values, -1)
    for _ in range(12):
        scores = vectors @ rows.T / singular_values[:, None]
        triangle = np.linalg.qr(scores.T, mode="r")
        multiples: HostArray = triangle / triangle.diagonal()[:, None]
        overlaps = np.triu(multiples, 1).T
        if abs(overlaps).max(initial=0) < 1e-11:
            break
        vectors = vectors - (overlaps * ratios) @ vectors
    errors = abs(np.tril(scores @ scores.T) - np.eye(len(scores)))
    return vectors, errors.max(axis=-1, initial=0)
