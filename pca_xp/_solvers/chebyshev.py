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
    shift = 4 * gram_matrix.shape[-1] ** 0.5 * backend.get_eps(rows.dtype)
    return backend.solve_cholesky_factor(backend.scale_diagonal(gram_matrix, 1 + shift), rows)


class ChebyshevFilter:
    """Amplifies the eigenvalues above a cutoff, as far as the block stays well conditioned.

    In an ordered basis the later vectors have tiny components along the dominant eigenvectors. A
    polynomial amplifies those the most, so its degree is limited by how small they have become.
    """

    def __init__(self, operator: SymmetricOperator, rtol: float) -> None:
        self._operator, backend = operator, operator.backend
        eps = operator.product_eps
        # The condition number multiplies the products' error, and its square that of Cholesky QR.
        qr_limit = (0.002 * rtol / backend.get_eps(backend.accumulation_dtype)) ** 0.5
        self._log_max_condition = math.log(max(min(0.1 * rtol / eps, qr_limit), 1.0))
        self._log_max_damping = -math.log(eps)
        self._total_degree = 1

    def create_schedule(self, values: HostArray, count: int, residual_ratio: float) -> Schedule:
        """Plan the next round from the estimated eigenvalues of the block, in descending order."""
        # Limiting the growth lets a dominant eigenvalue be estimated while the block is regular.
        last, cutoff = values[..., count - 1], values[..., -1]
        is_decaying = bool((values[..., 0] > 4 * cutoff).all())
        max_degree = 2 * self._total_degree + (12 if is_decaying else 2)
        # Where the block ends in a tie, a lower cutoff still damps the eigenvalues below the tie.
        cutoff = np.minimum(cutoff, last / (1 + (1.5 / max_degree) ** 2))
        cutoff = np.maximum(cutoff, values[..., 0] * math.exp(-self._log_max_damping) + 1e-300)
        last_rate = math.acosh(max(2 * float((last / cutoff).min()) - 1, 1.001))
        top_rate = math.acosh(max(2.4 * float((values[..., 0] / cutoff).max()) - 1, 1.001))
        required_degree = (
            math.acosh(_RESIDUAL_MARGIN * min(max(residual_ratio, 1), 1e30)) / last_rate
        )
        degrees: list[int] = []
        remaining_degree = min(math.ceil(required_degree), max_degree)
        while remaining_degree:
            log_damping = min((self._total_degree - 0.5) * top_rate, self._log_max_damping)
            degree = int((log_damping + self._log_max_condition) / top_rate)
            degrees.append(min(max(degree, 1), remaining_degree))
            remaining_degree -= degrees[-1]
            self._total_degree += degrees[-1]
        return Schedule(cutoff, degrees, max(required_degree / sum(degrees) - 1, 0.0))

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
                first_term = compute_next_term(previous, 0 * previous) / 2
            current = backend.cast(first_term, dtype)
            for _ in range(degree - 1):
                previous, current = current, compute_next_term(current, previous)
            basis = apply_cholesky_qr(backend, backend.cast(current, basis.dtype))
        return basis
