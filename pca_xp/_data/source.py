"""Data that can be read repeatedly, and the passes over them, a block at a time."""

import abc
import copy
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self

import numpy as np

from pca_xp._backends.arrays import AffineTransform, Array, Block, DType, Preprocessing
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import BlockKernels, get_portable_kernels
from pca_xp._core.dtype_limits import WeightSum
from pca_xp._core.errors import NonFiniteError, RangeError
from pca_xp._data.partition import (
    BY_ROWS,
    Partition,
    SourceTraits,
    add_in_place,
    select_product_merge,
)


class TransformVariants(NamedTuple):
    """One affine map in the forms that the kernels require."""

    portable: AffineTransform
    # It subtracts the mean first. None if scores require more than the 16 bits of split products.
    split: AffineTransform | None


type TransformProvider = Callable[[Backend, DType], TransformVariants]


class ColumnSums(NamedTuple):
    """Weighted sums over the rows of the preprocessed data X."""

    sums: Array
    sums_of_squares: Array
    gram_matrix: Array | None  # XᵀX


class Source(abc.ABC):
    """Raw data of shape (..., n, d), as one or more chunks, each of which is a `LocalSource`."""

    backend: Backend
    stored_dtype: DType
    dtype: DType  # in which the data are fitted
    # The shape, with NaN for a row count that only a pass over the data can determine.
    known_shape: tuple[int, ...]
    weights: Array | None = None
    array: Array | None = None  # the data, if they are one dense array
    is_lazy = True  # whether each pass reads or computes the data again
    is_scheduled = False  # whether a scheduler's workers process the chunks

    @property
    def is_transformed(self) -> bool:
        """Whether the data are traced, or carry a derivative."""
        return self.array is not None and self.backend.is_transformed(self.array)

    @property
    @abc.abstractmethod
    def traits(self) -> SourceTraits:
        """The description for the planner. It counts the rows if they are not known."""

    @abc.abstractmethod
    def reduce_chunks[T](
        self,
        function: Callable[["LocalSource"], T],
        merge: Callable[[T, T], T],
        *,
        by_columns: bool = False,
        concatenate: Callable[[list[T]], T] | None = None,
    ) -> T:
        """Merge `function(chunk)` in order, over chunks of whole rows, or else of whole columns.

        With `concatenate`, a chunk may be a matrix of only some columns, and that function joins
        the results for the column ranges. `merge` may modify its first argument.
        """

    @abc.abstractmethod
    def map_chunks(
        self, function: Callable[["LocalSource"], Array], output_size: int, dtype: DType
    ) -> Array:
        """Stack `function(chunk)`, which has `output_size` values of `dtype` for each row."""

    def attach_weights(self, weights: Array) -> Self:
        """Return a copy with validated weights of shape (..., n) in the accumulation dtype."""
        weighted = copy.copy(self)
        weighted.weights = weights
        return weighted

    def detach_gradients(self) -> Self:
        """Return the source outside any autograd graph; itself if it is in none."""
        return self

    def limit_blas_threads(self, partition: Partition) -> AbstractContextManager[object]:
        """Return a context for small work that alternates with passes of this `partition`."""
        return nullcontext()

    def find_nonfinite_value(self) -> NonFiniteError | None:
        """Return the error for the first NaN or infinity, if there is one."""
        search = operator.methodcaller("find_nonfinite_value")
        return self.reduce_chunks(search, lambda first, second: first or second)

    def validate_finite(self) -> None:
        if error := self.find_nonfinite_value():
            raise error


class LocalSource(Source):
    """A `Source` in the memory of one process, which is its own only chunk."""

    is_lazy = False
    max_workers: int | None = None  # the threads that may read blocks at once

    def __init__(self, backend: Backend, shape: tuple[int, ...], stored_dtype: DType) -> None:
        self.backend = backend
        self.shape = self.known_shape = shape
        self.stored_dtype = stored_dtype
        self.dtype = backend.get_working_dtype(stored_dtype)
        self.sqrt_weights: Array | None = None  # shape (..., n, 1)
        self.weight_sum: WeightSum = float(shape[-2])
        self.positive_weight_row_count = shape[-2]
        self.origin = 0, 0  # the first row and column of a chunk within a larger matrix

    @abc.abstractmethod
    def read_block(self, rows: slice, columns: slice) -> Array:
        """Return those rows and columns as a dense array."""

    @abc.abstractmethod
    def read_sample_rows(self) -> Array | None:
        """Return a few rows of positive weight from all over the data, if that is cheap."""

    def select_rows(self, rows: slice) -> "LocalSource":
        """Return a range of the rows of an unweighted matrix in memory, without copying them."""
        raise NotImplementedError

    @property
    def byte_count(self) -> int:
        """The size of the data as a dense array."""
        return math.prod(self.shape) * self.backend.get_bits(self.stored_dtype) // 8

    @property
    def is_small(self) -> bool:
        """Whether one float64 block is the fastest way to the scatter matrix."""
        return False

    def attach_weights(self, weights: Array) -> Self:
        backend, xp, weighted = self.backend, self.backend.xp, super().attach_weights(weights)
        is_positive = backend.cast(weights > 0, weights.dtype)
        sums, counts = backend.read_arrays(xp.sum(weights, axis=-1), xp.sum(is_positive, axis=-1))
        weighted.weight_sum = sums[..., None].astype(np.float64) if sums.ndim else float(sums)
        weighted.positive_weight_row_count = int(counts.max())
        weighted.sqrt_weights = xp.sqrt(weights)[..., None]
        return weighted

    def reduce_chunks[T](
        self,
        function: Callable[["LocalSource"], T],
        merge: Callable[[T, T], T],
        *,
        by_columns: bool = False,
        concatenate: Callable[[list[T]], T] | None = None,
    ) -> T:
        return function(self)

    def map_chunks(
        self, function: Callable[["LocalSource"], Array], output_size: int, dtype: DType
    ) -> Array:
        return function(self)

    def limit_blas_threads(self, partition: Partition) -> AbstractContextManager[object]:
        block_count = len(self.split_blocks(partition))
        return self.backend.executor.limit_blas_threads(
            min(block_count, partition.max_workers or block_count)
        )

    def split_blocks(self, partition: Partition, line_length: int | None = None) -> list[slice]:
        """Return the ranges of rows (or columns), counting `line_length` elements for each."""
        *batch_shape, length, size = self.shape
        if partition.by_columns:
            length, size = size, length
        line_bits = (
            math.prod(batch_shape) * (line_length or size) * self.backend.get_bits(self.dtype)
        )
        return partition.split_axis(self.backend, length, line_bits // 8)

    def reduce_blocks[T](
        self,
        function: Callable[[Block], T],
        merge: Callable[[T, T], T],
        partition: Partition = BY_ROWS,
    ) -> T:
        """Merge `function(block)` over the blocks, in order."""
        all_rows, all_columns = slice(0, self.shape[-2]), slice(0, self.shape[-1])
        first_row, first_column = self.origin

        def process_slice(indices: slice) -> T:
            rows, columns = (all_rows, indices) if partition.by_columns else (indices, all_columns)
            block = Block(
                self.read_block(rows, columns),
                None if self.sqrt_weights is None else self.sqrt_weights[..., rows, :],
                first_row + rows.start,
                slice(first_column + columns.start, first_column + columns.stop),
            )
            return function(block)

        slices, max_workers = (
            self.split_blocks(partition),
            self.max_workers or partition.max_workers,
        )
        return self.backend.executor.reduce_blocks(
            process_slice, slices, merge, max_workers=max_workers
        )

    def map_blocks(
        self,
        function: Callable[[Array], Array],
        output_size: int,
        min_block_length: int,
        block_bytes: int | None = None,
    ) -> Array:
        """Apply `function`, which turns each raw row into `output_size` values."""
        *batch_shape, row_count, feature_count = self.shape
        partition = Partition(False, min(max(min_block_length, 128), 1024), None, block_bytes)
        slices = self.split_blocks(partition, max(output_size, feature_count))
        all_columns = slice(0, feature_count)
        if len(slices) == 1:
            return function(self.read_block(slices[0], all_columns))
        return self.backend.executor.map_blocks(
            lambda rows: function(self.read_block(rows, all_columns)),
            slices,
            (*batch_shape, row_count, output_size),
            self.max_workers,
        )

    def sum_columns(
        self, kernels: BlockKernels, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> ColumnSums:
        backend, (row_count, feature_count) = self.backend, self.shape[-2:]

        def sum_block(block: Block) -> tuple[Array, Array]:
            return kernels.compute_statistics(
                block, preprocessing, with_gram_matrix=with_gram_matrix
            )

        merge = select_product_merge(backend, row_count) if with_gram_matrix else add_in_place
        partition = Partition(row_count < feature_count, block_bytes=kernels.product_block_bytes)
        if with_gram_matrix:
            partition = Partition.for_gram_matrix(
                feature_count, row_count, block_bytes=kernels.get_gram_block_bytes(self.shape)
            )
        if partition.by_columns:
            sums, second_moments = map(
                self._concatenate_columns,
                zip(*self._map_to_list(sum_block, partition), strict=True),
            )
        else:
            sums, second_moments = self.reduce_blocks(
                sum_block, lambda a, b: (a[0] + b[0], merge(a[1], b[1])), partition
            )
        if with_gram_matrix:
            return ColumnSums(sums, backend.linalg.get_diagonal(second_moments), second_moments)
        return ColumnSums(sums, second_moments, None)

    def apply_gram_matrix(
        self,
        kernels: BlockKernels,
        preprocessing: Preprocessing,
        vectors: Array,
        *,
        is_transposed: bool,
    ) -> Array:
        """Return `vectors @ XᵀX` for the preprocessed X, or `vectors @ XXᵀ` if `is_transposed`."""

        def multiply_block(block: Block) -> Array:
            return kernels.apply_gram_matrix(
                block, preprocessing, vectors, is_transposed=is_transposed
            )

        merge = select_product_merge(self.backend, self.shape[-1 if is_transposed else -2])
        partition = Partition(
            is_transposed, 4 * vectors.shape[-2], None, kernels.product_block_bytes
        )
        return self.backend.cast(
            self.reduce_blocks(multiply_block, merge, partition), vectors.dtype
        )

    def multiply_left(
        self, kernels: BlockKernels, preprocessing: Preprocessing, vectors: Array
    ) -> Array:
        """Return `vectors @ X` for the preprocessed X."""
        min_length = min(max(8 * vectors.shape[-2], 64), 1024)
        partition = Partition(True, min_length, None, kernels.product_block_bytes)
        return self._concatenate_columns(
            self._map_to_list(
                lambda block: kernels.multiply_left(block, preprocessing, vectors), partition
            )
        )

    def apply_affine_transform(self, get_transform: TransformProvider, dtype: DType) -> Array:
        """Return the image of each row, in `dtype`."""
        with self.limit_blas_threads(BY_ROWS):
            variants = get_transform(self.backend, self.dtype)
        return self.map_transform(*self.select_transform_kernels(variants), dtype)

    def map_transform(
        self, kernels: BlockKernels, transform: AffineTransform, dtype: DType
    ) -> Array:
        return self.map_blocks(
            lambda rows: self.backend.cast(kernels.apply_affine_transform(rows, transform), dtype),
            transform.output_size,
            8 * min(transform.matrix.shape[-2:]),
            kernels.product_block_bytes,
        )

    def select_transform_kernels(
        self, variants: TransformVariants
    ) -> tuple[BlockKernels, AffineTransform]:
        return get_portable_kernels(self.backend, self.dtype), variants.portable

    def validate_result(self, result: Array) -> None:
        """Raise if `result` is not finite, unless checking that would synchronize a device."""
        magnitude = self.backend.compute_max_abs_without_sync(result)
        if magnitude is None or magnitude < math.inf:
            return
        if not (error := self.find_nonfinite_value()):
            raise RangeError(
                f"The input is finite, but its result overflows {result.dtype}. Convert the input "
                "to a dtype with a larger range, or scale it down."
            )
        if self.backend.rejects_nonfinite_rows:
            raise error

    def find_nonfinite_value(self) -> NonFiniteError | None:
        backend, xp = self.backend, self.backend.xp

        def search_block(block: Block) -> NonFiniteError | None:
            is_nonfinite = ~xp.isfinite(block.values)
            if not xp.any(is_nonfinite):
                return None
            *batch_index, row, column = (int(axis[0]) for axis in xp.nonzero(is_nonfinite))
            value = float(backend.detach(block.values)[*batch_index, row, column])
            index = *batch_index, block.row_offset + row, self.origin[1] + column
            return NonFiniteError(index, math.isnan(value))

        return self.reduce_blocks(search_block, lambda first, second: first or second)

    def _map_to_list[T](self, function: Callable[[Block], T], partition: Partition) -> list[T]:
        return self.reduce_blocks(lambda block: [function(block)], operator.iadd, partition)

    def _concatenate_columns(self, parts: list[Array] | tuple[Array, ...]) -> Array:
        return parts[0] if len(parts) == 1 else self.backend.xp.concat(parts, axis=-1)
