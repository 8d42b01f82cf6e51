"""The mergeable statistics of a set of rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pca_xp._backends.arrays import Array, DType, Preprocessing
from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import (
    LIMITS,
    HostArray,
    RoundingError,
    split_mean,
)
from pca_xp._core.errors import RangeError

RANGE_FACTOR = 8  # a value this many constant thresholds from the mean is not rounding error
FLOAT64_ROUNDING = RoundingError.from_bits(64)


@dataclass(frozen=True, eq=False, kw_only=True)
class SufficientStatistics:
    backend: Backend  # of the results
    bits: int  # of the results' dtype
    weight_sum: HostArray
    row_count: int  # of the rows whose weight is positive
    # One float64 number cannot hold both a large mean and its last digits.
    mean_high: HostArray
    mean_low: HostArray
    sums_of_squares: HostArray  # of each centered column, divided by `scale_factors` first
    scatter_matrix: Array | None = None  # XᵀX of the same columns; on the host without float64
    scale_factors: HostArray | None = None  # None where the squares are in range without them
    rounding_error: RoundingError = FLOAT64_ROUNDING  # of `scatter_matrix`
    # The standard deviation, relative to the mean, up to which a column is constant apart from the
    # rounding of its stored values. One number, or one for each column: 0 if it is known to vary.
    constant_thresholds: HostArray | float = 0.0
    is_integer: HostArray | bool = False  # whether a column has only integers, which are exact
    pass_count: int = 1  # that computing these statistics took
    # Either of these two keeps the small components of a stream; see `factor.py`.
    lower_bounds: HostArray | None = None  # XᵀX exceeds the diagonal matrix of their squares
    factor: Array | None = None  # F with FᵀF = XᵀX, in the units of the data
    centering: Preprocessing | None = None  # the mean on the device, for further passes

    @classmethod
    def create_empty(cls, backend: Backend, bits: int, feature_count: int) -> Self:
        zeros = np.zeros(feature_count)
        return cls(
            backend=backend,
            bits=bits,
            weight_sum=np.zeros(()),
            row_count=0,
            mean_high=zeros,
            mean_low=zeros,
            sums_of_squares=zeros,
        )

    @property
    def dtype(self) -> DType:
        return self.backend.get_float_dtype(self.bits)

    @property
    def feature_count(self) -> int:
        return self.mean_high.shape[-1]

    @property
    def has_small_components(self) -> bool:
        """Whether the statistics determine the components as accurately as the rows do."""
        return self.lower_bounds is not None or self.factor is not None

    @property
    def is_constant(self) -> HostArray:
        """Whether each column is constant, up to the rounding of its stored values."""
        limits = np.where(
            self.is_integer, 0.0, self.constant_thresholds * np.abs(self.mean_high + self.mean_low)
        )
        return self.column_norms <= limits * self.weight_sum**0.5

    @property
    def column_norms(self) -> HostArray:
        norms = np.sqrt(self.sums_of_squares)
        return norms if self.scale_factors is None else norms * self.scale_factors

    @property
    def standard_deviations(self) -> HostArray:
        deviations = self.column_norms / (self.weight_sum - 1) ** 0.5
        if self.scale_factors is None:
            return deviations
        # Only a constant has 0.
        return np.maximum(deviations, LIMITS[64].smallest * (self.sums_of_squares > 0))

    def compute_scatter_matrix(self, divisors: HostArray | float) -> Array:
        """Return a new scatter matrix, of the data with each column divided by `divisors`."""
        assert self.scatter_matrix is not None
        factors = self._compute_conversion_factors(divisors)[..., None, :]
        row = get_backend(self.scatter_matrix).from_host(factors, self.scatter_matrix.dtype)
        scatter_matrix = self.scatter_matrix * row
        scatter_matrix *= row.mT
        return scatter_matrix

    def compute_scatter_contribution(self, total: Self) -> Array:
        """Return what these rows add to the scatter matrix of `total`, which includes them."""
        difference = (self.mean_high - total.mean_high) + (self.mean_low - total.mean_low)
        divisors = 1.0 if total.scale_factors is None else total.scale_factors
        scatter_matrix = self.compute_scatter_matrix(divisors)
        return add_outer_product(scatter_matrix, difference * self.weight_sum**0.5 / divisors)

    def move_scatter_matrix(self, backend: Backend) -> Self:
        """Return the statistics with their scatter matrix on `backend`, if that has float64."""
        if (matrix := self.scatter_matrix) is None or not backend.supports_float64:
            return self
        matrix, factor = (
            None
            if x is None
            else backend.transfer_array(x, get_backend(x), backend.accumulation_dtype)
            for x in (matrix, self.factor)
        )
        return replace(self, scatter_matrix=matrix, factor=factor)

    def compute_mean_difference_row(self, other: Self) -> HostArray:
        """Return the row whose outer product the distance between the means adds to the scatter."""
        weight = self.weight_sum / (self.weight_sum + other.weight_sum) * other.weight_sum
        return self._subtract_mean_from(other) * weight**0.5

    def _subtract_mean_from(self, other: Self) -> HostArray:
        return (other.mean_high - self.mean_high) + (other.mean_low - self.mean_low)

    def merge_with(self, other: Self) -> Self:
        """Return the statistics of the rows of both (Chan, Golub and LeVeque 1979)."""
        if not (self.row_count and other.row_count):
            return self if self.row_count else other
        with np.errstate(all="ignore"):
            merged = self._combine_with(other)
            if np.isfinite(merged.column_norms).all():
                return merged
        raise RangeError(
            "The differences between these rows overflow float64. Divide X by a large number."
        )

    def _combine_with(self, other: Self) -> Self:
        weight_sum = self.weight_sum + other.weight_sum
        difference = self._subtract_mean_from(other)
        heavier = self if self.weight_sum >= other.weight_sum else other
        signed_weight = other.weight_sum if heavier is self else -self.weight_sum
        mean_high, mean_low = split_mean(
            heavier.mean_high, heavier.mean_low + difference * (signed_weight / weight_sum)
        )
        between = self.compute_mean_difference_row(other)
        thresholds = np.minimum(self.constant_thresholds, other.constant_thresholds)
        norms = np.max([self.column_norms, other.column_norms, abs(between)], axis=0)
        scale_factors = LIMITS[64].select_scale_factors(norms)
        first, second = self.rescale_columns(scale_factors), other.rescale_columns(scale_factors)
        if scale_factors is not None:
            between = between / scale_factors
        return replace(
            self,
            bits=max(self.bits, other.bits) if self.backend.supports_float64 else self.bits,
            weight_sum=weight_sum,
            row_count=self.row_count + other.row_count,
            mean_high=mean_high,
            mean_low=mean_low,
            sums_of_squares=first.sums_of_squares + second.sums_of_squares + between**2,
            scatter_matrix=_add_scatter(first.scatter_matrix, second.scatter_matrix, between),
            scale_factors=scale_factors,
            lower_bounds=None,
            factor=None,
            centering=None,
            constant_thresholds=thresholds
            * (abs(difference) <= RANGE_FACTOR * thresholds * abs(mean_high)),
            is_integer=self.is_integer & other.is_integer,
        )

    def rescale_columns(self, scale_factors: HostArray | None) -> Self:
        """Return the same statistics with other `scale_factors`."""
        if scale_factors is None and self.scale_factors is None:
            return self
        divisors = 1.0 if scale_factors is None else scale_factors
        factors = self._compute_conversion_factors(divisors)
        has_scatter = self.scatter_matrix is not None
        return replace(
            self,
            sums_of_squares=self.sums_of_squares * factors * factors,
            scatter_matrix=self.compute_scatter_matrix(divisors) if has_scatter else None,
            scale_factors=scale_factors,
        )

    def _compute_conversion_factors(self, divisors: HostArray | float) -> HostArray:
        current_factors = 1.0 if self.scale_factors is None else self.scale_factors
        return np.where(self.sums_of_squares > 0, current_factors, 0.0) / divisors


def concatenate_statistics(parts: list[SufficientStatistics]) -> SufficientStatistics:
    """Join the statistics, without scatter matrices, of different columns of the same rows."""
    scale_factors = [
        np.ones(part.feature_count) if part.scale_factors is None else part.scale_factors
        for part in parts
    ]
    names = "mean_high", "mean_low", "sums_of_squares", "constant_thresholds", "is_integer"
    vectors: dict[str, Any] = {
        name: np.concatenate([np.broadcast_to(getattr(p, name), p.feature_count) for p in parts])
        for name in names
    }
    return replace(parts[0], scale_factors=np.concatenate(scale_factors), **vectors)


def add_outer_product(matrix: Array, vector: HostArray) -> Array:
    """Return `matrix + vector vectorᵀ` as a new array."""
    row = get_backend(matrix).from_host(vector[..., None, :], matrix.dtype)
    total = row.mT * row
    total += matrix
    return total


def _add_scatter(first: Array | None, second: Array | None, between: HostArray) -> Array | None:
    if first is None or second is None:
        return None
    backend = get_backend(first)
    with backend.enforce_full_precision():
        total = add_outer_product(first, between)
        total += backend.transfer_array(second, get_backend(second), first.dtype)
    return total


def merge_statistics(
    first: SufficientStatistics | None, second: SufficientStatistics
) -> SufficientStatistics:
    return second if first is None else first.merge_with(second)


def convert_to_sample_count(weight_sum: HostArray) -> Any:
    """Return what users see of `weight_sum`: an int if it is one, a float, or a batch's array."""
    if weight_sum.ndim:
        return weight_sum[..., 0].copy()
    return int(weight_sum) if float(weight_sum).is_integer() else float(weight_sum)
