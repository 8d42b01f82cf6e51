"""Chebyshev-filtered subspace iteration: a top-k solver that consists of matrix products."""

import math
from typing import NamedTuple

import numpy as np

from pca_xp._backends.preprocessing import Array
from pca_xp._core.floating_point import HostArray
from pca_xp._core.report import Operand
from pca_xp._core.slicing import round_up
from pca_xp._data.centered import CenteredMatrix
from pca_xp._data.memory import can_allocate
from pca_xp._solvers.chebyshev import ChebyshevFilter, apply_cholesky_qr
from pca_xp._solvers.convergence import (
    compute_max_residual_ratio,
    compute_ritz_error_bound,
    estimate_component_count,
)
from pca_xp._solvers.operators import OperatorTraits, SymmetricOperator, create_operator
from pca_xp._solvers.problem import Abort, EigenProblem, EigenResult
from pca_xp._solvers.protocol import Resources

MAX_ITERATIONS = 2000
_WORKSPACE_BLOCK_COUNT = 12
_MIN_OVERSAMPLING = 8
_OVERSAMPLING_FACTORS = 1.5, 2, 3, 5, 10
_MAX_ORTHONORMALIZATION_RETRIES = 2


class SubspaceIteration:
    """A polynomial filter on one block of vectors, with a Rayleigh–Ritz step only at the end.

    It needs more products than Lanczos, but few reads from the device and one small `eigh`. See
    Zhou and Saad 2007, "A Chebyshev–Davidson algorithm for large symmetric eigenproblems", and Saad
    2011, "Numerical Methods for Large Eigenvalue Problems", chapters 5 and 7.
    """

    name = "subspace_iteration"
    operands: tuple[Operand, ...] = ("covariance", "gram", "data")
    is_iterative = True

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        seconds, block_size = _select_block_size(operator, problem, problem.initial_component_count)
        return Resources(seconds, _WORKSPACE_BLOCK_COUNT * block_size * operator.size, block_size)

    def solve(
        self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem
    ) -> EigenResult | Abort:
        return _iterate_subspace(create_operator(matrix, operand), problem)


class _Projection(NamedTuple):
    """The operator on a basis V, divided by `_Subspace.scale_factor`."""

    image: Array  # V A
    matrix: Array  # V A Vᵀ
    residuals: Array  # the negative of the image's part outside the basis
    rayleigh_quotients: HostArray  # in the operator's own units, like `residual_norms`
    residual_norms: HostArray
    orthogonality_error: float


class _Subspace:
    """A block of orthonormal rows in the accumulation dtype, in descending order of dominance."""

    def __init__(self, operator: SymmetricOperator, block_size: int, seed: int) -> None:
        self._operator, self._backend = operator, operator.backend
        self._dtype = operator.backend.accumulation_dtype
        self._generator = operator.backend.create_generator(seed)
        self.scale_factor, self._inverse_scale = np.ones((*operator.trace.shape, 1)), None
        if not operator.backend.supports_float64:  # the squares of products could overflow
            self.scale_factor = np.where(operator.trace > 0, operator.trace, 1.0)[..., None]
            self._inverse_scale = self._backend.from_host(
                1 / self.scale_factor[..., None], self._dtype
            )
        self.product_count = 0
        self.basis = apply_cholesky_qr(self._backend, self._sample_range(block_size))

    @property
    def size(self) -> int:
        return self.basis.shape[-2]

    def apply_operator(self, vectors: Array) -> Array:
        self.product_count += 1
        product = self._operator.matmul(self._backend.cast(vectors, self._operator.dtype))
        product = self._backend.cast(product, self._dtype)
        return product if self._inverse_scale is None else product * self._inverse_scale

    def enlarge_basis(self, block_size: int) -> None:
        rows = self.basis, self._sample_range(block_size - self.size)
        self.basis = apply_cholesky_qr(self._backend, self._backend.xp.concat(rows, axis=-2))

    def project_operator(self) -> _Projection:
        """Multiply the basis, and measure its convergence with one read from the device."""
        backend, basis = self._backend, self.basis
        image = self.apply_operator(basis)
        transposed = basis.mT
        matrix = image @ transposed
        residuals = backend.multiply_subtract(matrix, basis, image)
        quotients, norms, row_sums = backend.read_arrays(
            backend.get_diagonal(matrix),
            backend.compute_row_norms(residuals),
            backend.compute_row_norms(basis @ transposed, order=1),
        )
        scale, error = self.scale_factor, float(abs(row_sums - 1).max())
        return _Projection(image, matrix, residuals, quotients * scale, norms * scale, error)

    def _sample_range(self, count: int) -> Array:
        operator = self._operator
        shape = *operator.trace.shape, count, operator.traits.size
        return self.apply_operator(
            self._backend.sample_normal(shape, operator.dtype, self._generator)
        )


def _iterate_subspace(operator: SymmetricOperator, problem: EigenProblem) -> EigenResult | Abort:
    backend, traits, count = operator.backend, operator.traits, problem.initial_component_count
    subspace = _Subspace(operator, _select_block_size(traits, problem, count)[1], problem.seed)
    chebyshev, retry_count = ChebyshevFilter(operator, problem.tolerance.rtol), 0
    # A small vector's overlap with a dominant one adds that fraction of λ₁ to its residual.
    eps, spent_seconds = backend.get_eps(backend.accumulation_dtype), 0.0
    max_overlap = min(
        max(problem.tolerance.floor / 8, 8 * subspace.size * eps), problem.tolerance.rtol / 2
    )
    while subspace.product_count < MAX_ITERATIONS:
        if problem.tolerance.bits == backend.get_bits(backend.accumulation_dtype):
            subspace.basis = apply_cholesky_qr(backend, subspace.basis)  # one pass is too inexact
        projection = subspace.project_operator()
        if not projection.orthogonality_error <= max_overlap:
            retry_count += 1
            is_finite = math.isfinite(projection.orthogonality_error)
            if retry_count > _MAX_ORTHONORMALIZATION_RETRIES or not is_finite:
                message = f"The rank is below the block size {subspace.size}."
                return Abort("rank_deficient", message, subspace.product_count)
            subspace.basis = apply_cholesky_qr(backend, subspace.basis)
            continue
        retry_count, image = 0, projection.image
        values = np.sort(projection.rayleigh_quotients.clip(0), axis=-1)[..., ::-1]
        count = problem.select_component_count(values, operator.trace)
        if subspace.size < min(count + _MIN_OVERSAMPLING, traits.size):
            if subspace.product_count > 2:  # the first estimates are too low to extrapolate
                count = estimate_component_count(problem, values, operator.trace)
                seconds, block_size = _select_block_size(traits, problem, count)
                spent_seconds += seconds
                byte_count = 8 * _WORKSPACE_BLOCK_COUNT * block_size * traits.size
                if spent_seconds >= problem.budget_seconds or not can_allocate(backend, byte_count):
                    message = f"The variance ratio requires about {count} components."
                    return Abort("budget_exceeded", message, subspace.product_count)
                subspace.enlarge_basis(block_size)
                chebyshev = ChebyshevFilter(operator, problem.tolerance.rtol)
                continue
            count, ratio = subspace.size // 2, 100.0
        else:
            ratio = _compute_residual_ratio(
                operator, problem, values, projection.residual_norms[..., :count]
            )
        if ratio <= 1:
            values, rotation = backend.eigh(projection.matrix)
            values = values.clip(0) * subspace.scale_factor
            count = min(problem.select_component_count(values, operator.trace), subspace.size)
            requested = rotation[..., :count, :]
            norms = backend.to_host(backend.compute_row_norms(requested @ projection.residuals))
            norms = norms * subspace.scale_factor
            ratio = _compute_residual_ratio(operator, problem, values, norms)
            if ratio <= 1:
                vectors = backend.cast(requested @ subspace.basis, operator.dtype)
                error_bound = compute_ritz_error_bound(operator, values)
                return EigenResult.create(
                    values, vectors, operator.trace, error_bound, subspace.product_count
                )
            subspace.basis, image = rotation @ subspace.basis, rotation @ image

        schedule = chebyshev.create_schedule(values, count, ratio)
        seconds = _estimate_filter_seconds(traits, subspace.size, schedule.degrees)
        spent_seconds += seconds
        # The first Rayleigh quotients do not show the gaps yet.
        forecast = seconds * schedule.remaining_fraction if subspace.product_count > 2 else 0.0
        if spent_seconds + forecast > problem.budget_seconds:
            message = f"Eigenvalues {count} and {subspace.size} are too close to separate."
            return Abort("budget_exceeded", message, subspace.product_count)
        subspace.basis = chebyshev.apply_schedule(
            schedule, subspace.basis, image, subspace.scale_factor
        )
        subspace.product_count += sum(schedule.degrees) - 1
    return Abort("budget_exceeded", f"No convergence in {MAX_ITERATIONS} products.", MAX_ITERATIONS)


def estimate_eigenvalue_lower_bounds(operator: SymmetricOperator, count: int) -> HostArray:
    """Return `count` Ritz values after a few power steps. None of them exceeds its eigenvalue."""
    backend = operator.backend
    subspace = _Subspace(operator, min(round_up(count + count // 8, 16), operator.traits.size), 0)
    subspace.basis = apply_cholesky_qr(backend, subspace.apply_operator(subspace.basis))
    projection = subspace.project_operator()
    if not projection.orthogonality_error < 1e-3:
        return np.zeros(count)
    return backend.eigh(projection.matrix, lambda _: 1)[0][:count].clip(0) * subspace.scale_factor


def _compute_residual_ratio(
    operator: SymmetricOperator, problem: EigenProblem, values: HostArray, norms: HostArray
) -> float:
    count = norms.shape[-1]
    # The last values of the block converge slowly and underestimate the eigenvalues outside it.
    middle = (count + values.shape[-1] - 1) // 2
    gaps = values[..., :count] - values[..., middle : middle + 1]
    return compute_max_residual_ratio(operator, problem, values[..., :count], norms, gaps.clip(0))


def _select_block_size(
    operator: OperatorTraits, problem: EigenProblem, count: int
) -> tuple[float, int]:
    """Return the estimated seconds and the size of the best block, for eigenvalues like 1/i."""
    rtol = max(problem.tolerance.rtol, problem.tol)
    sizes = {
        round_up(max(int(f * count), count + _MIN_OVERSAMPLING), 16) for f in _OVERSAMPLING_FACTORS
    }
    candidates = []
    for block_size in (size for size in sizes if size < operator.size):
        degree = math.ceil(math.log(1 + 20 / rtol) / math.acosh(2 * block_size / count - 1))
        cycle_count = (
            min(degree, 3) if operator.bits > problem.tolerance.bits else (degree + 1) // 2
        )
        degrees = [1.0, 1.0, *[degree / cycle_count] * cycle_count]
        seconds = _estimate_filter_seconds(operator, block_size, degrees)
        seconds += operator.cost_model.estimate_eigh_seconds(block_size, 64, operator.batch_size)
        candidates.append(
            (seconds + 2 * _estimate_projection_seconds(operator, block_size), block_size)
        )
    return min(candidates, default=(math.inf, operator.size))


def _estimate_filter_seconds(
    operator: OperatorTraits, block_size: int, degrees: list[int] | list[float]
) -> float:
    model = operator.cost_model
    product_seconds = operator.estimate_product_seconds(block_size) + 2 * model.call_seconds
    qr_seconds = 2 * _estimate_block_product_seconds(operator, block_size) + 6 * model.call_seconds
    qr_seconds += model.cholesky_seconds_per_row * block_size
    # A small factorization reaches about a tenth of the rate of a large product.
    qr_seconds += 20 * operator.batch_size * block_size**3 / model.flop_rates[64]
    filter_seconds = sum(degrees) * product_seconds + len(degrees) * qr_seconds
    return filter_seconds + _estimate_projection_seconds(operator, block_size)


def _estimate_projection_seconds(operator: OperatorTraits, block_size: int) -> float:
    model = operator.cost_model
    overhead_seconds = 18 * model.call_seconds + model.read_seconds
    return 3 * _estimate_block_product_seconds(operator, block_size) + overhead_seconds


def _estimate_block_product_seconds(operator: OperatorTraits, block_size: int) -> float:
    return operator._replace(bits=64).estimate_matmul_seconds(block_size, block_size)
