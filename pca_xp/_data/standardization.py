"""The mean and the column scales that turn raw values into the matrix that is decomposed."""

import math

import numpy as np

from pca_xp._backends.arrays import Array, DType, Preprocessing
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import (
    LIMITS,
    HostArray,
    RoundingError,
    round_to_power_of_two,
    split_mean,
)
from pca_xp._core.errors import RangeError
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.statistics import FLOAT64_ROUNDING, SufficientStatistics, add_outer_product


def upload_preprocessing(
    backend: Backend,
    dtype: DType,
    mean_high: HostArray,
    mean_low: HostArray | None = None,
    scale: HostArray | None = None,
    mean_to_deviation_ratio: float = 0.0,
) -> Preprocessing:
    """Return the `Preprocessing` with these host vectors as rows on `backend`."""
    if (
        scale is not None
        and backend.get_bits(dtype) == 32
        and not (scale.min() >= LIMITS[32].smallest and scale.max() < LIMITS[32].largest)
    ):
        raise RangeError("The scale of a column is outside the range of float32. Rescale X.")
    high_row, low_row, scale_row = backend.upload_rows((mean_high, mean_low, scale), dtype)
    requires_split = bool(max(mean_high.max(), -mean_high.min()) * backend.get_eps(dtype) > 0.5)
    return Preprocessing(
        mean_high=high_row,
        mean_low=low_row,
        scale=scale_row,
        requires_integer_split=requires_split,
        mean_to_deviation_ratio=mean_to_deviation_ratio,
    )


def can_center_implicitly(backend: Backend, preprocessing: Preprocessing, dtype: DType) -> bool:
    """Return whether a fit in `dtype` may subtract the mean after an accumulation-dtype product."""
    error = backend.get_eps(backend.accumulation_dtype) * preprocessing.mean_to_deviation_ratio
    return error <= get_tolerance(backend.get_bits(dtype)).floor / 2


def compute_column_scales(statistics: SufficientStatistics, *, center: bool) -> HostArray:
    """Return the divisors of `standardize=True`. Rounding error is not scaled up."""
    deviations = statistics.standard_deviations
    if isinstance(statistics.constant_thresholds, float) and not statistics.constant_thresholds:
        return deviations
    # The rounding error of a large constant is scaled down to below the floor.
    floor = get_tolerance(statistics.bits).floor
    neutral_scales = round_to_power_of_two((deviations / floor * 4).clip(1)) if center else 1
    return np.where(statistics.is_constant, neutral_scales, deviations)


class Standardization:
    """What is subtracted from each column and what it is divided by. It lives on the host."""

    def __init__(
        self, statistics: SufficientStatistics, *, center: bool, column_scales: HostArray | None
    ) -> None:
        self.statistics, self.is_centered = statistics, center
        self.rank_bound = min(statistics.row_count - center, statistics.mean_high.shape[-1])
        self.mean_high, self.mean_low = statistics.mean_high, statistics.mean_low
        self.scale = (
            None if column_scales is None else np.where(column_scales > 0, column_scales, 1)
        )
        # A further divisor of all columns that keeps squares in range while solving.
        self.scale_factor: HostArray | None = None
        self._divisors = self.scale
        self._rounded_means: dict[int, tuple[HostArray, HostArray]] = {}
        squares = statistics.sums_of_squares
        self.max_diagonal: HostArray = squares.max(axis=-1)
        is_raw = center and self.scale is None and statistics.scale_factors is None
        if not (is_raw and LIMITS[32].is_safe(self.max_diagonal, 2)):
            squares = self._scale_columns() ** 2
            self.max_diagonal = squares.max(axis=-1)
        self.trace: HostArray = squares.sum(axis=-1)
        # Present if XᵀX is a float32 scatter matrix plus a dominant mean, added in float64.
        self.uncentered_error = None if center else self._bound_uncentered_error()

    def _bound_uncentered_error(self) -> RoundingError | None:
        """The products are of centered rows, so their rounding does not grow with the mean."""
        statistics, error = self.statistics, self.statistics.rounding_error
        if not statistics.backend.supports_float64 or error.per_eigenvalue < LIMITS[32].eps / 2:
            return None
        squares = self.scale_row(statistics.column_norms) ** 2
        centered_trace = squares.sum(axis=-1)  # a bound on the largest centered eigenvalue
        if not (self.trace > 2 * centered_trace).all():
            return None
        bound = error.compute_bound(squares.max(axis=-1), centered_trace) / self.max_diagonal
        return FLOAT64_ROUNDING._replace(
            per_diagonal=FLOAT64_ROUNDING.per_diagonal + float(np.max(bound))
        )

    def _scale_columns(self) -> HostArray:
        """Set the divisors, and return the norms of the resulting columns."""
        norms = self.compute_unscaled_norms()
        if not self.is_centered:
            self.mean_high = self.mean_low = np.zeros_like(norms)
        if self.scale is not None:
            norms = norms / self.scale
        max_norm = norms.max(axis=-1, keepdims=True)
        if not (max_norm < math.inf).all():
            raise RangeError("The norm of a column overflows float64. Divide X by a large number.")
        self.scale_factor = LIMITS[32].select_scale_factors(max_norm)
        if self.scale_factor is None:
            return norms
        scale = np.ones_like(norms) if self.scale is None else self.scale
        self._divisors = self.scale_factor * scale
        return norms / self.scale_factor

    def compute_unscaled_norms(self) -> HostArray:
        """Return the norm of each column before it is divided."""
        statistics = self.statistics
        if self.is_centered:
            return statistics.column_norms
        mean = statistics.mean_high + statistics.mean_low
        return np.hypot(statistics.column_norms, mean * statistics.weight_sum**0.5)

    def scale_row(self, row: HostArray) -> HostArray:
        """Return a row in the units of the data, divided as the data are."""
        return row if self._divisors is None else row / self._divisors

    def get_rounded_mean(self, bits: int) -> tuple[HostArray, HostArray]:
        """Return the mean rounded to `bits` bits, and the remainder."""
        if bits not in self._rounded_means:  # for wide data, this takes as long as a pass on a GPU
            self._rounded_means[bits] = split_mean(self.mean_high, self.mean_low, bits)
        return self._rounded_means[bits]

    def create_preprocessing(
        self, backend: Backend, dtype: DType, max_omitted_norm: float, *, is_sparse: bool
    ) -> Preprocessing:
        """Omit `mean_low` if its norm, over the largest column's, is within `max_omitted_norm`."""
        mean_high, mean_low = self.get_rounded_mean(backend.get_bits(dtype))
        is_omitted = self._compute_relative_norm(mean_low) <= max_omitted_norm
        ratio = self._compute_relative_norm(mean_high) if is_sparse else math.inf
        return upload_preprocessing(
            backend, dtype, mean_high, None if is_omitted else mean_low, self._divisors, ratio
        )

    def get_device_preprocessing(self) -> Preprocessing | None:
        """Return the rows that the first pass has left on the device, unless others are needed."""
        is_unchanged = self.is_centered and self._divisors is None
        return self.statistics.centering if is_unchanged else None

    def _compute_relative_norm(self, row: HostArray) -> float:
        scaled = self.scale_row(row)
        squares = np.einsum("...i,...i", scaled, scaled)[..., None] * self.statistics.weight_sum
        squares = squares[..., 0]
        return float(np.where(squares > 0, squares / self.max_diagonal, 0.0).max()) ** 0.5

    def compute_scatter_matrix(self) -> Array:
        """Return XᵀX of the preprocessed data, from the scatter matrix of the statistics."""
        statistics = self.statistics
        if self.is_centered and self._divisors is None and statistics.scale_factors is None:
            return statistics.scatter_matrix
        divisors = 1.0 if self._divisors is None else self._divisors
        matrix = statistics.compute_scatter_matrix(divisors)
        if self.is_centered:
            return matrix
        if self.uncentered_error:
            matrix = statistics.backend.cast(matrix, statistics.backend.accumulation_dtype)
        mean = (statistics.mean_high + statistics.mean_low) / divisors
        return add_outer_product(matrix, mean * statistics.weight_sum**0.5)
