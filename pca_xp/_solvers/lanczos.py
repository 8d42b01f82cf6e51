"""Block Lanczos with full reorthogonalization, for eigenpairs and for shifted linear systems."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._solvers.basis import orthonormalize_block, sample_orthonormal_rows
from pca_xp._solvers.costs import (
    OperatorTraits,
    count_shifted_steps,
    estimate_lanczos_check_seconds,
    estimate_lanczos_seconds,
    estimate_lanczos_step_seconds,
    select_lanczos_block_size,
)
from pca_xp._solvers.operators import (
    SymmetricOperator,
    compute_max_residual_ratio,
    compute_ritz_error_bound,
    create_operator,
    estimate_component_count,
)
from pca_xp._solvers.problem import Abort, EigenProblem, EigenResult, Resources, Solver

MAX_ITERATIONS = 5000
_MIN_BLOCK_SIZE = 8  # further vectors cost little, and separate the nearest eigenvalues sooner
_CHECK_INTERVAL = 2


class BlockLanczos(Solver):
    """A Krylov iteration that stops when the residuals meet the tolerance.

    It needs the fewest products, but reads from the device in each step. See Golub and Underwood
    1977, "The block Lanczos method for computing eigenvalues", and Wu and Simon 2000,
    "Thick-restart Lanczos method for large symmetric eigenvalue problems".
    """

    name = "randomized"
    is_iterative = True
    slow_decay_factor = 1.7

    def __init__(self, *operands: Operand) -> None:
        self.operands = operands

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        count, size = problem.initial_component_count, operator.size
        can_fit = count + 3 * select_lanczos_block_size(operator, count) <= size
        seconds = (
            estimate_lanczos_seconds(operator, count, problem.tolerance.bits)
            if can_fit
            else math.inf
        )
        basis_size = min(4 * count + 256, size)
        return Resources(seconds, element_count=2 * basis_size * size, eigh_size=basis_size)

    def solve(
        self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem
    ) -> EigenResult | Abort:
        operator = create_operator(matrix, operand)
        block_size = select_lanczos_block_size(operator.traits, problem.initial_component_count)
        return run_block_lanczos(operator, problem, block_size)


class KrylovBasis:
    """An orthonormal basis, and the projection on it of the operator `multiply`.

    `start` is its first block. `norms` has the order of magnitude of each operator of a batch.
    """

    def __init__(
        self,
        backend: Backend,
        multiply: Callable[[Array], Array],
        norms: HostArray,
        start: Array,
        generator: Any,
    ) -> None:
        self._backend, self._multiply, self._generator = backend, multiply, generator
        self._block, self._block_size = start, start.shape[-2]
        # In these units, the squares of products neither overflow nor underflow.
        self._scale_factor = np.where(norms > 0, norms, 1.0)[..., None]
        self._inverse_scale = backend.from_host(1 / self._scale_factor[..., None], start.dtype)
        self.vectors, self._projection = start, start[..., :0, :0]
        self._remainder = self._block  # the part of the last product outside the basis

    @property
    def size(self) -> int:
        return self.vectors.shape[-2]

    def multiply_last_block(self) -> None:
        xp = self._backend.xp
        self._remainder = self._multiply(self._block) * self._inverse_scale
        coefficients = self._remainder @ self.vectors.mT
        self._remainder -= coefficients @ self.vectors
        new_columns = coefficients[..., : self.size - self._block_size].mT
        upper_rows = xp.concat([self._projection, new_columns], axis=-1)
        self._projection = xp.concat([upper_rows, coefficients], axis=-2)

    def compute_ritz_pairs(self) -> tuple[HostArray, Array]:
        """Return the Ritz values, and the coordinates of their vectors in the basis."""
        backend = self._backend
        # In float32, this small `eigh` would round more than all the products together.
        values, coordinates = backend.linalg.eigh(
            backend.cast(self._projection, backend.accumulation_dtype)
        )
        return np.maximum(values, 0.0) * self._scale_factor, backend.cast(
            coordinates, self._block.dtype
        )

    def compute_residual_norms(self, coordinates: Array) -> HostArray:
        # Only the product of the last block has a part outside the basis.
        residuals = coordinates[..., self.size - self._block_size :] @ self._remainder
        squared_norms = self._backend.to_host(self._backend.linalg.compute_squared_norms(residuals))
        return np.sqrt(squared_norms) * self._scale_factor

    def extend(self, restart_pairs: tuple[HostArray, Array] | None) -> None:
        """Append the next block. With `restart_pairs`, only those Ritz vectors precede it."""
        backend, dtype = self._backend, self._block.dtype
        self._block = orthonormalize_block(backend, self._remainder, self.vectors, self._generator)
        if restart_pairs:
            values, coordinates = restart_pairs
            self.vectors = coordinates @ self.vectors
            diagonal = backend.from_host((values / self._scale_factor)[..., None, :], dtype)
            self._projection = backend.eye(self.size, dtype) * diagonal
        self.vectors = backend.xp.concat([self.vectors, self._block], axis=-2)


def run_block_lanczos(
    operator: SymmetricOperator, problem: EigenProblem, block_size: int, first_iteration: int = 1
) -> EigenResult | Abort:
    size, count = operator.traits.size, problem.initial_component_count
    if count + 3 * block_size > size:
        message = (
            f"{count} components and 3 blocks of {block_size} exceed the operator size {size}."
        )
        return Abort("budget_exceeded", message, iteration_count=first_iteration - 1)
    backend, generator = operator.backend, operator.backend.create_generator(problem.seed)
    empty = backend.zeros((*operator.trace.shape, 0, size), operator.dtype)
    start = sample_orthonormal_rows(backend, empty, block_size, generator)
    basis = KrylovBasis(backend, operator.matmul, operator.trace, start, generator)
    monitor = ConvergenceMonitor(operator.traits, block_size, problem.budget_seconds)
    for iteration in range(first_iteration, MAX_ITERATIONS):
        basis.multiply_last_block()
        max_size = min(size - block_size, max(4 * count + 8 * block_size, 24 * block_size))
        is_full, restart_pairs = basis.size + block_size > max_size, None
        is_check_scheduled = (
            monitor.record_step(basis.size)
            and basis.size >= max(count, 2 * block_size) + block_size
        )
        if is_check_scheduled or is_full:
            values, coordinates = basis.compute_ritz_pairs()
            count = problem.select_component_count(values, operator.trace)
            if count + block_size <= basis.size:
                requested = coordinates[..., :count, :]
                norms = basis.compute_residual_norms(requested)
                gaps = _estimate_gaps(values, count, block_size)
                ratio = compute_max_residual_ratio(
                    operator, problem, values[..., :count], norms, gaps
                )
                if ratio <= 1 and basis.size >= 3 * block_size:
                    error_bound = compute_ritz_error_bound(operator, values)
                    if _can_hide_multiplicity(
                        problem, values[..., :count], error_bound, block_size
                    ):
                        return run_block_lanczos(operator, problem, count + 4, iteration + 1)
                    vectors = requested @ basis.vectors
                    return EigenResult.create(
                        values, vectors, operator.trace, error_bound, iteration
                    )
                rate = estimate_convergence_rate(values, count, block_size)
                is_within_budget = monitor.schedule_check(ratio, basis.size, rate)
            else:
                count = estimate_component_count(problem, values, operator.trace)
                is_within_budget = monitor.schedule_growth(count, basis.size)
            if not is_within_budget:
                return Abort(
                    "budget_exceeded",
                    message="A direct solver is estimated to be faster.",
                    iteration_count=iteration,
                )
            if is_full and 2 * (count + block_size) <= basis.size:
                kept_count = count + max((basis.size - count) // 3, block_size)
                restart_pairs = values[..., :kept_count], coordinates[..., :kept_count, :]
        if basis.size + block_size > size:
            message = (
                f"basis_size={basis.size} plus block_size={block_size} exceeds the size {size}."
            )
            return Abort("budget_exceeded", message, iteration_count=iteration)
        basis.extend(restart_pairs)
    return Abort(
        "budget_exceeded",
        message=f"No convergence in {MAX_ITERATIONS} steps.",
        iteration_count=MAX_ITERATIONS,
    )


def _estimate_gaps(ritz_values: HostArray, count: int, block_size: int) -> HostArray:
    """Return the narrowest range of `block_size` consecutive values around each requested one.

    A block resolves that many neighbors, and a cluster that fills the range may have more members.
    """
    ranges = ritz_values[..., :count] - ritz_values[..., block_size - 1 : block_size - 1 + count]
    range_indices = np.arange(count)[:, None] - np.arange(block_size)
    return ranges[..., np.maximum(range_indices, 0)].min(axis=-1)


def _can_hide_multiplicity(
    problem: EigenProblem, ritz_values: HostArray, error_bound: HostArray, block_size: int
) -> bool:
    """Return whether a repeated eigenvalue fills a block, which cannot find further copies."""
    if ritz_values.shape[-1] <= block_size:
        return False
    first, last = ritz_values[..., :-block_size], ritz_values[..., block_size - 1 : -1]
    error_bound = error_bound[..., None]
    max_difference = 10 * problem.tolerance.compute_residual_tolerance(first, 0.0) + error_bound
    is_above_last = first - ritz_values[..., -1:] > 2 * error_bound
    return bool(((first - last <= max_difference) & is_above_last).any())


def estimate_convergence_rate(ritz_values: HostArray, count: int, block_size: int) -> float:
    """Estimate the decrease of the log of the residuals in each step, by Chebyshev's bound.

    The relevant gap lies one block beyond the requested values, where Ritz values are inaccurate,
    so the decay of the last requested ones is extrapolated.
    """
    last = max(count, 4)
    earlier = 3 * last // 4
    ratio = float(np.min(ritz_values[..., earlier - 1] / ritz_values[..., last - 1]))
    exponent = min(math.log(ratio) / math.log(last / earlier), 4.0) if ratio >= 1 else 4.0
    return 2 * math.asinh(math.sqrt((1 + block_size / last) ** exponent - 1))


class ConvergenceMonitor:
    """Schedules the convergence checks, each of which costs an `eigh`, within a budget."""

    def __init__(self, operator: OperatorTraits, block_size: int, budget_seconds: float) -> None:
        self._operator, self._block_size = operator, block_size
        self._budget_seconds = budget_seconds
        self._spent_seconds = 0.0
        self._step_count = 0
        self._next_check_step = 0
        self._last_check: tuple[int, float] | None = None

    def record_step(self, basis_size: int) -> bool:
        """Count a step, and return whether a check is due."""
        self._step_count += 1
        self._spent_seconds += estimate_lanczos_step_seconds(
            self._operator, self._block_size, basis_size
        )
        return self._step_count >= self._next_check_step

    def schedule_check(self, residual_ratio: float, basis_size: int, rate: float) -> bool:
        """Plan the next check after a failed one. Return whether convergence is affordable."""
        log_ratio = math.log(max(residual_ratio, 1.0))
        if self._last_check is not None:
            last_step, last_log_ratio = self._last_check
            rate = max(rate / 2, (last_log_ratio - log_ratio) / (self._step_count - last_step))
        self._last_check = self._step_count, log_ratio
        # Convergence accelerates as the basis grows.
        return self._schedule_steps(log_ratio / max(1.3 * rate, 0.3), basis_size)

    def schedule_growth(self, component_count: int, basis_size: int) -> bool:
        """Plan the next check for a basis that is too small. Return whether that is affordable."""
        step_count = max((2 * component_count - basis_size) / self._block_size, 1)
        return self._schedule_steps(step_count, max(basis_size, component_count))

    def _schedule_steps(self, step_count: float, basis_size: int) -> bool:
        operator = self._operator
        step_seconds = estimate_lanczos_step_seconds(operator, self._block_size, basis_size)
        check_seconds = estimate_lanczos_check_seconds(operator, basis_size)
        self._spent_seconds += check_seconds
        interval = min(round(step_count), round(10 * check_seconds / step_seconds))
        self._next_check_step = self._step_count + max(interval, 1)
        # Add half of the spent time: a large one indicates that earlier estimates were too low.
        remaining_seconds = step_count * step_seconds + check_seconds + self._spent_seconds / 2
        return remaining_seconds <= self._budget_seconds


def solve_shifted_systems(
    backend: Backend, x: Array, rows: Array, shifts: HostArray, min_gaps: HostArray, rtol: float
) -> Array:
    """Return `rows[i] @ (shifts[i] − xᵀx)⁺` for each i: the derivatives of eigenvectors.

    A Krylov space does not depend on the shift, so one block Lanczos basis serves all systems.
    `shifts` and `min_gaps` have the shape (..., k, 1). A gap below `min_gaps` counts as zero.
    """
    invert = functools.partial(_invert_shifted_values, shifts, min_gaps)
    block_size = max(rows.shape[-2], _MIN_BLOCK_SIZE)
    bits = backend.get_bits(x.dtype)
    if max_step_count := count_shifted_steps(backend.cost_model, x.shape, bits, block_size, rtol):
        solutions = _iterate_lanczos(backend, x, rows, invert, rtol, block_size, max_step_count)
        if solutions is not None:
            return solutions
    values, vectors = _compute_all_eigenpairs(backend, x)
    null_factors = invert(np.zeros_like(values[..., :1]))
    factors = backend.from_host(invert(values) - null_factors, x.dtype)
    null_part = rows * backend.from_host(null_factors, x.dtype)
    return null_part + ((rows @ vectors.mT) * factors) @ vectors


def _invert_shifted_values(shifts: HostArray, min_gaps: HostArray, values: HostArray) -> HostArray:
    gaps = shifts - values[..., None, :]
    return 1 / np.where(abs(gaps) > min_gaps, gaps, np.inf)


def _iterate_lanczos(
    backend: Backend,
    x: Array,
    rows: Array,
    invert: functools.partial[HostArray],
    rtol: float,
    block_size: int,
    max_step_count: int,
) -> Array | None:
    """Return the Galerkin solutions, or None if their residuals are still above `rtol`."""
    xp, generator, count = backend.xp, backend.create_generator(0), rows.shape[-2]
    magnitudes = backend.compute_max_magnitudes(rows, -1)
    rows = rows / xp.where(magnitudes > 0, magnitudes, 1.0)  # their squares could underflow
    norms = backend.to_host(backend.linalg.compute_row_norms(rows))
    padding = backend.sample_normal(
        (*x.shape[:-2], block_size - count, x.shape[-1]), x.dtype, generator
    )
    start = xp.concat([rows, padding], axis=-2) / math.sqrt(block_size * x.shape[-1])
    start = orthonormalize_block(backend, start, None, generator)
    multiply = functools.partial(backend.linalg.apply_gram_matrix, x)
    basis = KrylovBasis(backend, multiply, np.ones(x.shape[:-2]), start, generator)
    for step in range(1, max_step_count + 1):
        basis.multiply_last_block()
        if step % _CHECK_INTERVAL == 0:
            values, rotation = basis.compute_ritz_pairs()
            factors = backend.from_host(invert(values), x.dtype)
            coordinates = (((rows @ basis.vectors.mT) @ rotation.mT) * factors) @ rotation
            if (basis.compute_residual_norms(coordinates) <= rtol * norms).all():
                return (coordinates @ basis.vectors) * magnitudes
        basis.extend(None)
    return None


def _compute_all_eigenpairs(backend: Backend, x: Array) -> tuple[HostArray, Array]:
    """Return the eigenpairs of xᵀx, up to the possible rank of `x`."""
    if x.shape[-2] >= x.shape[-1]:
        return backend.linalg.eigh(backend.linalg.compute_gram_matrix(x))
    # The vector of a small eigenvalue is inexact, but its factor is as small as that eigenvalue.
    values, left_vectors = backend.linalg.eigh(backend.linalg.compute_gram_matrix(x.mT))
    is_nonzero = values > backend.get_eps(x.dtype) * values[..., :1]
    factors = np.where(is_nonzero, values, np.inf)[..., None] ** -0.5
    return values, backend.linalg.matmul(left_vectors * backend.from_host(factors, x.dtype), x)
