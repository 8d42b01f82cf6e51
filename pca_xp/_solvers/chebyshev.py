"""The Chebyshev filter of subspace iteration, and its orthonormalization."""

import math
from typing import NamedTuple

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import Array, DType
from pca_xp._core.floating_point import HostArray
from pca_xp._solvers.operators import SymmetricOperator

_RESIDUAL_MARGIN = 10  # one more degree is cheaper than one more round


class Schedule(NamedTuple):
    """The filtering between two reads from the device."""

    cutoff: HostArray  # eigenvalues in [0, cutoff] are damped
    degrees: list[int]  # of each polynomial; an orthonormalization follows each one
    remaining_fraction: float  # the degree that is estimated to be left afterwards, over this one


def apply_cholesky_qr(backend: Backend, rows: Array) -> Array:
    """Orthonormalize each row against the earlier ones, without a device synchronization.

    The diagonal shift keeps the factorization from failing (Fukaya et al. 2020, "Shifted Cholesky
    QR for computing the QR factorization of ill-conditioned matrices"). The loss of orthogonality
    is about eps times the squared condition number, so the caller must check it.
    """
    gram_matrix = rows @ rows.mT
    shift = _get_shift(backend, gram_matrix.shape[-1])
    return backend.solve_cholesky_factor(backend.scale_diagonal(gram_matrix, 1 + shift), rows)


def _get_shift(backend: Backend, block_size: int) -> float:
    return 4 * block_size**0.5 * backend.get_eps(backend.accumulation_dtype)


class ChebyshevFilter:
    """Amplifies the eigenvalues above a cutoff, as far as the block stays well conditioned.

    In an ordered basis the later vectors have tiny components along the dominant eigenvectors. A
    polynomial amplifies those the most, so its degree is limited by how small they have become.
    """

    def __init__(self, operator: SymmetricOperator, block_size: int, rtol: float) -> None:
        self._operator, backend = operator, operator.backend
        eps, shift = operator.product_eps, _get_shift(backend, block_size)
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
        return Schedule(cutoff, degrees, max(required_degree / sum(degrees) - 1, 0.0))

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
