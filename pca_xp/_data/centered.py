"""The centered, scaled and weighted data: all that a solver sees."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np

from pca_xp._backends.arrays import Array, Block, DType, Preprocessing, preprocess
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import BlockKernels
from pca_xp._core.dtype_limits import (
    FLOAT16_MAGNITUDES,
    LIMITS,
    HostArray,
    RoundingError,
    round_to_power_of_two,
    split_mean,
)
from pca_xp._core.errors import RangeError
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.source import LocalSource, Partition, Source, add_in_place, select_product_merge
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
        self._is_raw = is_raw and LIMITS[32].is_safe(self.max_diagonal, 2)
        if not self._is_raw:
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
        if self._is_raw:
            return statistics.scatter_matrix
        divisors = 1.0 if self._divisors is None else self._divisors
        matrix = statistics.compute_scatter_matrix(divisors)
        if self.is_centered:
            return matrix
        if self.uncentered_error:
            matrix = statistics.backend.cast(matrix, statistics.backend.accumulation_dtype)
        mean = (statistics.mean_high + statistics.mean_low) / divisors
        return add_outer_product(matrix, mean * statistics.weight_sum**0.5)


class Subspace(Protocol):
    """Orthonormal coordinates on a subspace."""

    @property
    def size(self) -> int: ...
    def project_rows(self, rows: Array) -> Array: ...
    def embed_coordinates(self, coordinates: Array) -> Array: ...


def reduce_tall_rows(backend: Backend, rows: Array) -> Array:
    """Return rows that have the same Gram matrix, and at most 1.5 times as many as columns."""
    return backend.linalg.compute_r_factor(rows) if rows.shape[-2] > 1.5 * rows.shape[-1] else rows


class PassCounter:
    count = 0


@dataclass(eq=False)
class CenteredMatrix:
    """A matrix of `length` × `size`, whose right singular vectors are requested.

    It is the preprocessed data or their transpose, projected onto each of `subspaces` in turn.
    """

    source: Source | None  # None for a stream, of which only the scatter matrix remains
    standardization: Standardization
    kernels: BlockKernels
    is_transposed: bool = False
    subspaces: tuple[Subspace, ...] = ()
    passes: PassCounter = field(default_factory=PassCounter)  # shared with derived matrices

    def __post_init__(self) -> None:
        self.backend: Backend = self.kernels.backend
        self.dtype: DType = self.kernels.dtype
        # Whether the device has a more precise dtype than that of the kernels.
        self.can_promote: bool = self.dtype != self.backend.accumulation_dtype
        # Whether the statistics already contain the Gram matrix of this matrix.
        self.has_scatter_matrix = not (self.is_transposed or self.subspaces) and (
            self.standardization.statistics.scatter_matrix is not None
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.standardization.trace.shape

    @property
    def length(self) -> int:
        return self._get_axis_length(is_row_axis=not self.is_transposed)

    @property
    def size(self) -> int:
        if self.subspaces:
            return self.subspaces[-1].size
        return self._get_axis_length(is_row_axis=self.is_transposed)

    @property
    def rank_bound(self) -> int:
        """The largest possible number of singular values that are not zero."""
        locked_count = self._get_axis_length(is_row_axis=self.is_transposed) - self.size
        return max(self.standardization.rank_bound - locked_count, 1)

    def restrict_to(self, subspace: Subspace) -> Self:
        return replace(self, subspaces=(*self.subspaces, subspace))

    @functools.cached_property
    def gram_matrix(self) -> Array:
        """XᵀX. It is cached, so that a fallback solver does not form it again."""
        if self.has_scatter_matrix:
            return self.standardization.compute_scatter_matrix()
        backend, kernels, is_transposed = self.backend, self.kernels, self.is_transposed
        partition = Partition.for_gram_matrix(
            self.size,
            self.length,
            block_bytes=kernels.get_gram_block_bytes(self._get_source().known_shape),
        )
        merge = select_product_merge(backend, self.length)
        if self.subspaces:
            return self._reduce_centered(backend.linalg.compute_gram_matrix, merge, partition)
        divisor, preprocessing = 1.0, self._product_preprocessing
        if kernels.requires_scaling:  # no element exceeds the largest column norm
            max_norm = round_to_power_of_two(self.standardization.max_diagonal**0.5)
            divisor = float(2 * max_norm / FLOAT16_MAGNITUDES[1])
            mean, scale = preprocessing.mean_high, preprocessing.scale
            scale = backend.xp.full_like(mean, divisor) if scale is None else scale * divisor
            preprocessing = preprocessing._replace(scale=scale)

        def multiply_block(block: Block) -> Array:
            return kernels.compute_gram_matrix(block, preprocessing, is_transposed=is_transposed)

        gram_matrix = self._reduce_blocks(multiply_block, merge, partition)
        return gram_matrix if divisor == 1 else gram_matrix * divisor**2

    def apply_gram_matrix(self, vectors: Array) -> Array:
        """Return `vectors @ XᵀX`, without forming XᵀX."""
        for subspace in reversed(self.subspaces):
            vectors = subspace.embed_coordinates(vectors)
        if self._centered_data is not None:
            product = self.backend.linalg.apply_gram_matrix(self._centered_data, vectors)
        else:
            multiply = operator.methodcaller(
                "apply_gram_matrix",
                self.kernels,
                self._product_preprocessing,
                vectors,
                is_transposed=self.is_transposed,
            )
            product = self._reduce_chunks(multiply, operator.add)
        for subspace in self.subspaces:
            product = subspace.project_rows(product)
        return product

    def get_product_error(self, max_diagonal: HostArray) -> RoundingError:
        """Return the rounding of `apply_gram_matrix`, given the largest diagonal entry of XᵀX."""
        error, source = self.kernels.get_error_bound(is_formed=False), self._get_source()
        backend, preprocessing = self.backend, self._product_preprocessing
        if not (source.is_sparse and can_center_implicitly(backend, preprocessing, source.dtype)):
            return error
        # Subtracting the mean after a product rounds at the size of the mean.
        ratio = float(np.nan_to_num(np.sqrt(self.standardization.max_diagonal / max_diagonal)))
        mean_error = 2 * backend.get_eps(backend.accumulation_dtype) * ratio
        mean_error *= preprocessing.mean_to_deviation_ratio
        return RoundingError(error.per_diagonal + mean_error, error.per_eigenvalue)

    def multiply_left(self, vectors: Array) -> Array:
        """Return `vectors @ Xᵀ`, for a transposed matrix without subspaces."""
        kernels, preprocessing, xp = self.kernels, self._exact_preprocessing, self.backend.xp
        parts = self._reduce_chunks(
            lambda chunk: [chunk.multiply_left(kernels, preprocessing, vectors)], operator.iadd
        )
        return parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1)

    def compute_r_factor(self) -> Array:
        """Return R of X = QR, in the accumulation dtype."""
        backend = self.backend

        def factorize_block(block: Array) -> Array:
            return reduce_tall_rows(backend, backend.cast(block, backend.accumulation_dtype))

        def merge_factors(first: Array, second: Array) -> Array:
            return factorize_block(backend.xp.concat([first, second], axis=-2))

        partition = Partition.for_gram_matrix(self.size, self.length)
        return self._reduce_centered(factorize_block, merge_factors, partition)

    def compute_sum_of_squares(self, excluded_basis: Array | None = None) -> HostArray:
        """Return the sum of all squares, outside the orthonormal rows of `excluded_basis`."""
        if excluded_basis is None and not self.subspaces:
            return self.standardization.trace
        backend = self.backend

        def sum_block(block: Array) -> Array:
            if excluded_basis is not None:
                basis = backend.cast(excluded_basis, block.dtype)
                block = backend.linalg.subtract_product(
                    block, backend.linalg.matmul(block, basis.mT), basis
                )
            return backend.xp.sum(backend.linalg.compute_column_sums(block * block), axis=-1)

        total = self._reduce_centered(sum_block, add_in_place, Partition(min_block_length=256))
        return backend.to_host(total).astype(np.float64)

    def _get_source(self) -> Source:
        assert self.source is not None
        return self.source

    def _get_axis_length(self, *, is_row_axis: bool) -> int:
        if is_row_axis:
            return self._get_source().traits.row_count
        return self.standardization.statistics.feature_count

    @functools.cached_property
    def _exact_preprocessing(self) -> Preprocessing:
        return self._create_preprocessing(4 * self.backend.get_eps(self.dtype))

    @functools.cached_property
    def _product_preprocessing(self) -> Preprocessing:
        """In float32, omit a `mean_low` of up to sqrt(eps); precision promotion recomputes it."""
        if not self.can_promote or self.kernels.requires_scaling:
            return self._exact_preprocessing
        return self._create_preprocessing(self.backend.get_eps(self.dtype) ** 0.5)

    def _create_preprocessing(self, max_omitted_norm: float) -> Preprocessing:
        source, on_device = self._get_source(), self.standardization.get_device_preprocessing()
        if on_device and self.kernels.requires_scaling:
            return on_device  # such kernels subtract `mean_low` at no cost
        is_sparse = source.is_lazy or source.is_sparse  # a lazy source may have such chunks
        preprocessing = self.standardization.create_preprocessing(
            self.backend, self.dtype, max_omitted_norm, is_sparse=is_sparse
        )
        if source.is_lazy or not source.traits.is_centered:
            return preprocessing
        return Preprocessing(0 * preprocessing.mean_high, scale=preprocessing.scale)

    @functools.cached_property
    def _centered_data(self) -> Array | None:
        """Dense data of one block, centered once for all portable products."""
        traits = self._get_source().traits
        if not traits.is_dense or traits.requires_centering or self.kernels.requires_scaling:
            return None
        center = functools.partial(
            preprocess, self.backend, preprocessing=self._product_preprocessing
        )
        centered = self._reduce_blocks(center, add_in_place, Partition())
        return centered.mT if self.is_transposed else centered

    def _reduce_chunks[T](
        self, function: Callable[[LocalSource], T], merge: Callable[[T, T], T]
    ) -> T:
        self.passes.count += 1
        return self._get_source().reduce_chunks(function, merge, by_columns=self.is_transposed)

    def _reduce_blocks[T](
        self, function: Callable[[Block], T], merge: Callable[[T, T], T], partition: Partition
    ) -> T:
        partition = partition._replace(by_columns=self.is_transposed)
        return self._reduce_chunks(
            lambda chunk: chunk.reduce_blocks(function, merge, partition), merge
        )

    def _reduce_centered[T](
        self, function: Callable[[Array], T], merge: Callable[[T, T], T], partition: Partition
    ) -> T:
        """Merge `function(rows)` over blocks of the rows of this matrix."""
        # The closure must not capture `self`: Dask would send the whole graph to each worker.
        backend, preprocessing = self.backend, self._exact_preprocessing
        is_transposed, subspaces = self.is_transposed, self.subspaces

        def process_block(block: Block) -> T:
            rows = preprocess(backend, block, preprocessing)
            rows = rows.mT if is_transposed else rows
            for subspace in subspaces:
                rows = subspace.project_rows(rows)
            return function(rows)

        return self._reduce_blocks(process_block, merge, partition)
