"""The limits of the floating dtypes, and error-free transformations on host arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type HostArray = NDArray[Any]  # a few numbers for each column or component, in NumPy


class DTypeLimits(NamedTuple):
    """The magnitudes within which a floating dtype keeps the accuracy guarantee."""

    eps: float
    smallest: float  # positive number
    largest: float  # finite number
    # Between these, sums of squares over all rows do not overflow, and the squares of the smallest
    # components do not underflow.
    min_safe: float
    max_safe: float
    # Those of a result, which leave a margin for reciprocals and partial sums.
    min_divisor: float
    max_result: float
    min_deviation: float  # below it, subnormal numbers have too few digits
    # Between these, the square of a number is a normal number.
    min_root: float
    max_root: float

    def is_safe(self, magnitudes: Any, power: int = 1) -> bool:
        """Return whether all NumPy `magnitudes`, which are to this `power`, are safe."""
        is_safe = (magnitudes > self.min_safe**power) & (magnitudes < self.max_safe**power)
        return bool(is_safe.all() if is_safe.ndim else is_safe)  # `all` is slow for a scalar

    def select_scale_factors(
        self, magnitudes: HostArray, *, is_per_column: bool = True, row_count: float = 1.0
    ) -> HostArray | None:
        """Return the powers of two that divide columns into the safe range; None if they are in it.

        Without `is_per_column`, only the largest column must be safe. A magnitude must be safe
        also when it is spread over `row_count` rows.
        """
        largest = magnitudes.max(axis=-1, keepdims=True)
        relevant = magnitudes if is_per_column else largest
        relevant = relevant[relevant != 0]
        if self.is_safe(relevant) and (row_count <= 1 or self.is_safe(relevant / row_count**0.5)):
            return None
        return round_to_power_of_two(np.where(magnitudes > 0, magnitudes, largest))


LIMITS = {
    32: DTypeLimits(
        eps=2.0**-23,
        smallest=2.0**-149,
        largest=float(np.finfo(np.float32).max),
        min_safe=1e-8,
        max_safe=1e12,
        min_divisor=1e-36,
        max_result=1e34,
        min_deviation=1e-31,
        min_root=1e-15,
        max_root=1e19,
    ),
    64: DTypeLimits(
        eps=2.0**-52,
        smallest=2.0**-1074,
        largest=float(np.finfo(np.float64).max),
        min_safe=1e-100,
        max_safe=1e100,
        min_divisor=1e-305,
        max_result=1e305,
        min_deviation=1e-311,
        min_root=1e-150,
        max_root=1.3e154,
    ),
}
# A column whose root mean square and largest magnitude lie in this range has the precision of
# float32 as the sum of two float16 numbers.
FLOAT16_MAGNITUDES = (2.0**-4, 2.0**15)


class RoundingError(NamedTuple):
    """A bound on how far the rounding of a Gram product moves any eigenvalue."""

    per_diagonal: float  # relative to the largest diagonal entry
    per_eigenvalue: float  # relative to the largest eigenvalue

    @classmethod
    def from_bits(cls, bits: int) -> "RoundingError":
        """Return the bound of a product that rounds to nearest and accumulates short runs."""
        # The factors allow for data with few distinct values, whose errors do not cancel.
        return cls(64 * LIMITS[bits].eps, LIMITS[bits].eps)

    def compute_bound(self, max_diagonal: Any, max_eigenvalue: Any) -> Any:
        diagonal_term = self.per_diagonal * max_diagonal
        return (diagonal_term**2 + (self.per_eigenvalue * max_eigenvalue) ** 2) ** 0.5

    def combine_with(self, other: "RoundingError") -> "RoundingError":
        """Return a bound that holds for both products."""
        return RoundingError._make(map(max, self, other))


def split_mean(high: HostArray, low: HostArray, bits: int = 64) -> tuple[HostArray, HostArray]:
    """Return `high + low` as the nearest number of `bits` bits, and the remainder."""
    nearest = high + low
    if bits == 32:
        nearest = nearest.astype(np.float32).astype(np.float64)
    return nearest, (high - nearest) + low


def round_to_power_of_two(values: Any) -> HostArray:
    """Round down to a power of two, by which a division is exact."""
    return np.ldexp(0.5, np.frexp(values)[1])
