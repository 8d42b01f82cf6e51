"""Chebyshev-filtered subspace iteration: a top-k solver that consists of matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pca_xp._backends.arrays import Array, DType, round_up
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.report import Operand
from pca_xp._data.centered import CenteredMatrix
from pca_xp._data.validation import can_allocate
from pca_xp._solvers.basis import apply_cholesky_qr, get_cholesky_shift
from pca_xp._solvers.costs import (
    MIN_OVERSAMPLING,
    OperatorTraits,
    estimate_subspace_round_seconds,
    select_subspace_block_size,
)
from pca_xp._solvers.operators import (
    SymmetricOperator,
    compute_max_residual_ratio,
    compute_ritz_error_bound,
    create_operator,
    estimate_component_count,
)
from pca_xp._solvers.problem import Abort, EigenProblem, EigenResult, Resources, Solver

MAX_ITERATIONS = 2000
_WORKSPACE_BLOCK_COUNT = 12
_MAX_ORTHONORMALIZATION_RETRIES = 2
# It exceeds that of a random vector, because the first cutoff is too low to be fully effective.
_INITIAL_RELATIVE_RESIDUAL = 2.0
_RESIDUAL_MARGIN = 10  # one more degree is cheaper than one more round


class SubspaceIteration(Solver):
    """Rounds of a polynomial filter on one block of vectors, each ending in a Rayleigh–Ritz step.

    The degrees of a round are fixed before it starts, so it needs no read from the device. Where
    the spectrum decays, one round suffices: more products than Lanczos, but one small `eigh`. See
    Zhou and Saad 2007, "A Chebyshev–Davidson algorithm for large symmetric eigenproblems", and Saad
    2011, "Numerical Methods for Large Eigenvalue Problems", chapters 5 and 7.
    """

    name = "subspace_iteration"
    operands = "covariance", "gram", "data"
    is_iterative = has_float64_vectors = True

    def estimate_resources(self, operator: OperatorTraits, problem: EigenProblem) -> Resources:
        seconds, block_size = select_subspace_block_size(
            operator, problem.stopping_tolerance, problem.initial_component_count
        )
        return Resources(
            seconds,
            element_count=_WORKSPACE_BLOCK_COUNT * block_size * operator.size,
            eigh_size=block_size,
        )

    def solve(
        self, matrix: CenteredMatrix, operand: Operand, problem: EigenProblem
    ) -> EigenResult | Abort:
        return _iterate_subspace(create_operator(matrix, operand), problem)


class _RitzPairs(NamedTuple):
    """The eigenpairs of the operator's projection on a basis V, in descending order."""

    values: HostArray
    residual_norms: HostArray
    image: Array  # V A, divided by `_Subspace.scale_factor`
    rotation: Array | None = None  # the vectors' coordinates in V; on the host for a small block
    orthogonality_error: float = 0.0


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

    def estimate_pairs(self) -> _RitzPairs | None:
        """Take the basis itself as the Ritz vectors, with one read. None if it may be singular."""
        image = self.apply_operator(self.basis)
        quotients = self._backend.to_host(
            self._backend.linalg.compute_row_products(image, self.basis)
        )
        values = np.sort(quotients * self.scale_factor, axis=-1)[..., ::-1]
        # Cholesky QR squares the condition number. The comparison is false for NaN, too.
        if not (
            values[..., -1] > 10 * self._backend.get_eps(self._dtype) ** 0.5 * values[..., 0]
        ).all():
            return None
        return _RitzPairs(values, residual_norms=_INITIAL_RELATIVE_RESIDUAL * values, image=image)

    def compute_ritz_pairs(self) -> _RitzPairs:
        """Multiply the basis, and apply the Rayleigh–Ritz method, with one read."""
        backend, basis = self._backend, self.basis
        image = self.apply_operator(basis)
        projection = image @ basis.mT
        residuals = backend.linalg.multiply_subtract(projection, basis, image)
        matrices: Sequence[Array] = projection, residuals @ residuals.mT, basis @ basis.mT
        if basis.ndim == 2 and self.size <= backend.cost_model.max_host_eigh_size:
            backend, matrices = NUMPY_BACKEND, backend.read_arrays(*matrices)
        projection, residual_products, overlaps = matrices
        # A failed Cholesky QR shows in `overlaps`, and must not reach `eigh` as NaN.
        ascending, vectors = backend.linalg.call_linalg("eigh", backend.zero_nonfinite(projection))
        values, squared_norms, row_sums = backend.read_arrays(
            ascending,
            backend.linalg.compute_row_products(vectors.mT @ residual_products, vectors.mT),
            backend.linalg.compute_row_norms(overlaps, order=1),
        )
        return _RitzPairs(
            values=values[..., ::-1].clip(0) * self.scale_factor,
            residual_norms=np.sqrt(abs(squared_norms[..., ::-1])) * self.scale_factor,
            rotation=backend.linalg.reverse_rows(vectors.mT),
            image=image,
            orthogonality_error=float(abs(row_sums - 1).max()),
        )

    def get_rotation(self, pairs: _RitzPairs, count: int) -> Array:
        """Return the coordinates of the first `count` Ritz vectors on the device."""
        assert pairs.rotation is not None
        rotation = pairs.rotation[..., :count, :]
        return self._backend.transfer_array(rotation, get_backend(rotation), self._dtype)

    def _sample_range(self, count: int) -> Array:
        operator = self._operator
        shape = *operator.trace.shape, count, operator.traits.size
        return self.apply_operator(
            self._backend.sample_normal(shape, operator.dtype, self._generator)
        )


def _iterate_subspace(operator: SymmetricOperator, problem: EigenProblem) -> EigenResult | Abort:
    backend, traits, count = operator.backend, operator.traits, problem.initial_component_count
    subspace = _Subspace(
        operator,
        select_subspace_block_size(traits, problem.stopping_tolerance, count)[1],
        problem.seed,
    )
    chebyshev, spent_seconds = None, 0.0
    while subspace.product_count < MAX_ITERATIONS:
        # A block with new random vectors is not worth an `eigh`.
        pairs = None if chebyshev else subspace.estimate_pairs()
        chebyshev = chebyshev or ChebyshevFilter(operator, subspace.size, problem.tolerance.rtol)
        if not (pairs := pairs or _compute_orthonormal_ritz_pairs(subspace, operator, problem)):
            message = f"The rank is below the block size {subspace.size}."
            return Abort("rank_deficient", message, iteration_count=subspace.product_count)
        values, image, is_projected = pairs.values, pairs.image, pairs.rotation is not None
        count = problem.select_component_count(values, operator.trace)
        if subspace.size >= min(count + MIN_OVERSAMPLING, traits.size):
            ratio = _compute_residual_ratio(
                operator, problem, values, pairs.residual_norms[..., :count]
            )
        elif is_projected:
            count = estimate_component_count(problem, values, operator.trace)
            seconds, block_size = select_subspace_block_size(
                traits, problem.stopping_tolerance, count
            )
            spent_seconds += seconds
            byte_count = 8 * _WORKSPACE_BLOCK_COUNT * block_size * traits.size
            if spent_seconds >= problem.budget_seconds or not can_allocate(backend, byte_count):
                message = f"The variance ratio requires about {count} components."
                return Abort("budget_exceeded", message, iteration_count=subspace.product_count)
            subspace.enlarge_basis(block_size)
            chebyshev = None
            continue
        else:  # the first estimates are too low to extrapolate
            count, ratio = subspace.size // 2, 100.0
        if is_projected and ratio <= 1:
            vectors = subspace.get_rotation(pairs, count) @ subspace.basis
            error_bound = compute_ritz_error_bound(operator, values)
            return EigenResult.create(
                values, vectors, operator.trace, error_bound, subspace.product_count
            )

        # Extra products may cost a fifth of the round that they are likely to save.
        extra_seconds = estimate_subspace_round_seconds(traits, subspace.size, [1]) / 5
        max_extra_degree = int(extra_seconds / traits.estimate_product_seconds(subspace.size))
        schedule = chebyshev.create_schedule(values, count, ratio, max_extra_degree)
        seconds = estimate_subspace_round_seconds(traits, subspace.size, schedule.degrees)
        spent_seconds += seconds
        # The first Rayleigh quotients do not show the gaps yet.
        forecast = seconds * schedule.remaining_fraction if is_projected else 0.0
        if spent_seconds + forecast > problem.budget_seconds:
            message = f"Eigenvalues {count} and {subspace.size} are too close to separate."
            return Abort("budget_exceeded", message, iteration_count=subspace.product_count)
        if is_projected:
            rotation = subspace.get_rotation(pairs, subspace.size)
            subspace.basis, image = rotation @ subspace.basis, rotation @ image
        subspace.basis = chebyshev.apply_schedule(
            schedule, subspace.basis, image, subspace.scale_factor
        )
        subspace.product_count += sum(schedule.degrees) - 1
    return Abort(
        "budget_exceeded",
        message=f"No convergence in {MAX_ITERATIONS} products.",
        iteration_count=MAX_ITERATIONS,
    )


def _compute_orthonormal_ritz_pairs(
    subspace: _Subspace, operator: SymmetricOperator, problem: EigenProblem
) -> _RitzPairs | None:
    """Repeat the Cholesky QR until the basis is orthonormal. Return None if it does not get so."""
    backend, tolerance = operator.backend, problem.tolerance
    # A small vector's overlap with a dominant one adds that fraction of λ₁ to its residual.
    eps = backend.get_eps(backend.accumulation_dtype)
    max_overlap = min(max(tolerance.floor / 8, 8 * subspace.size * eps), tolerance.rtol / 2)
    is_one_pass_inexact = tolerance.bits == backend.get_bits(backend.accumulation_dtype)
    for retry_count in range(_MAX_ORTHONORMALIZATION_RETRIES + 1):
        for _ in range(is_one_pass_inexact + bool(retry_count)):
            subspace.basis = apply_cholesky_qr(backend, subspace.basis)
        pairs = subspace.compute_ritz_pairs()
        if pairs.orthogonality_error <= max_overlap:
            return pairs
        if not math.isfinite(pairs.orthogonality_error):
            break
    return None


def estimate_eigenvalue_lower_bounds(operator: SymmetricOperator, count: int) -> HostArray:
    """Return `count` Ritz values after a few power steps. None of them exceeds its eigenvalue."""
    subspace = _Subspace(operator, min(round_up(count + count // 8, 16), operator.traits.size), 0)
    subspace.basis = apply_cholesky_qr(operator.backend, subspace.apply_operator(subspace.basis))
    pairs = subspace.compute_ritz_pairs()
    return pairs.values[:count] if pairs.orthogonality_error < 1e-3 else np.zeros(count)


def _compute_residual_ratio(
    operator: SymmetricOperator, problem: EigenProblem, values: HostArray, norms: HostArray
) -> float:
    count = norms.shape[-1]
    # The last values of the block converge slowly and underestimate the eigenvalues outside it.
    middle = (count + values.shape[-1] - 1) // 2
    gaps = values[..., :count] - values[..., middle : middle + 1]
    return compute_max_residual_ratio(operator, problem, values[..., :count], norms, gaps.clip(0))


class Schedule(NamedTuple):
    """The filtering between two reads from the device."""

    cutoff: HostArray  # eigenvalues in [0, cutoff] are damped
    degrees: list[int]  # of each polynomial; an orthonormalization follows each one
    remaining_fraction: float  # the degree that is estimated to be left afterwards, over this one


class ChebyshevFilter:
    """Amplifies the eigenvalues above a cutoff, as far as the block stays well conditioned.

    In an ordered basis the later vectors have tiny components along the dominant eigenvectors. A
    polynomial amplifies those the most, so its degree is limited by how small they have become.
    """

    def __init__(self, operator: SymmetricOperator, block_size: int, rtol: float) -> None:
        self._operator, backend = operator, operator.backend
        eps, shift = operator.product_eps, get_cholesky_shift(backend, block_size)
        # The condition number multiplies the products' error, and its square that of Cholesky QR.
        # Only the last basis of a round must be accurate; the next polynomial corrects the others.
        qr_limit = (0.002 * rtol / backend.get_eps(backend.accumulation_dtype)) ** 0.5
        self._log_final_condition = math.log(max(min(0.1 * rtol / eps, qr_limit), 1.0))
        self._log_max_condition = math.log(max(min(10 * rtol / eps, (0.01 / shift) ** 0.5), 1.0))
        self._log_max_damping, self._log_shift = -math.log(eps), math.log(shift)
        self._total_degree, self._log_condition = 1, 0.0

    def create_schedule(
        self, values: HostArray, count: int, residual_ratio: float, max_extra_degree: int
    ) -> Schedule:
        """Plan the next round from the estimated eigenvalues of the block, in descending order.

        The forecast may be too low, so up to `max_extra_degree` is added where that costs no QR.
        """
        # Limiting the growth lets a dominant eigenvalue be estimated while the block is regular.
        last, cutoff = values[..., count - 1], values[..., -1]
        is_decaying = bool((values[..., 0] > 2 * cutoff).all())
        max_degree = 2 * self._total_degree + (12 if is_decaying else 2)
        # Where the block ends in a tie, a lower cutoff still damps the eigenvalues below the tie.
        cutoff = np.minimum(cutoff, last / (1 + (1.5 / max_degree) ** 2))
        cutoff = np.maximum(cutoff, values[..., 0] * math.exp(-self._log_max_damping) + 1e-300)
        last_rate = math.acosh(max(2 * float((last / cutoff).min()) - 1, 1.001))
        # The first estimate of λ₁, after one product, is the furthest below it.
        largest = values[..., 0] * (4 if self._total_degree == 1 else 1.2)
        top_rate = math.acosh(max(2 * float((largest / cutoff).max()) - 1, 1.001))
        required_degree = (
            math.acosh(_RESIDUAL_MARGIN * min(max(residual_ratio, 1), 1e30)) / last_rate
        )
        degree = min(math.ceil(required_degree), max_degree)
        last_degree = min(degree + min(max_extra_degree, (degree + 1) // 2), max_degree)
        candidates = [self._split_degree(d, top_rate) for d in range(last_degree, degree - 1, -1)]
        degrees, self._log_condition = min(candidates, key=lambda candidate: len(candidate[0]))
        self._total_degree += sum(degrees)
        return Schedule(
            cutoff, degrees, remaining_fraction=max(required_degree / sum(degrees) - 1, 0.0)
        )

    def _split_degree(self, total: int, top_rate: float) -> tuple[list[int], float]:
        """Return the degrees of the fewest polynomials, and the log of the last condition number.

        Each degree amplifies the first eigenvector by a factor of exp(`top_rate`).
        """
        degrees, log_condition = list[int](), self._log_condition
        while degree := total - sum(degrees):
            log_damping = min(
                (self._total_degree + sum(degrees) - 0.5) * top_rate,
                self._log_max_damping,
                -self._log_shift - log_condition,  # what the shift of the last QR has left
            )
            if degree * top_rate > log_damping + self._log_final_condition:
                max_degree = int((log_damping + self._log_max_condition) / top_rate)
                degree = max(min(max_degree, 2 * degree // 3), 1)
            log_condition = max(degree * top_rate - log_damping, 0.0)
            degrees.append(degree)
        return degrees, log_condition

    def apply_schedule(
        self, schedule: Schedule, basis: Array, image: Array, scale_factor: HostArray
    ) -> Array:
        """Return the filtered, orthonormal basis. `image` is its product with A/`scale_factor`."""
        operator, backend = self._operator, self._operator.backend

        def convert_factors(factors: HostArray, dtype: DType) -> Array | float:
            return (
                backend.from_host(factors[..., None, None], dtype)
                if factors.ndim
                else float(factors)
            )

        # With B = 4A/cutoff − 2I, the polynomials satisfy T₁ = B/2 and Tₙ₊₁ = Tₙ B − Tₙ₋₁.
        cutoff, dtype = schedule.cutoff, operator.dtype
        compute_next_term = operator.create_recurrence(convert_factors(4 / cutoff, dtype), 2.0)
        first_term = image * convert_factors(2 * scale_factor[..., 0] / cutoff, image.dtype) - basis
        for index, degree in enumerate(schedule.degrees):
            previous = backend.cast(basis, dtype)
            if index:
                first_term = compute_next_term(previous, None) / 2
            current = backend.cast(first_term, dtype)
            for _ in range(degree - 1):
                previous, current = current, compute_next_term(current, previous)
            basis = apply_cholesky_qr(backend, backend.cast(current, basis.dtype))
        return basis
