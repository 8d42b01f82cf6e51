"""Data that can be read repeatedly, and the passes over them, a block at a time."""

import abc
import copy
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Self

import numpy as np

from pca_xp._backends.arrays import (
    AffineTransform,
    Array,
    Block,
    DType,
    Preprocessing,
    divide_rounding_up,
    round_up,
    split_range,
)
from pca_xp._backends.base import Backend
from pca_xp._backends.cost_model import LAZY_SECONDS_PER_ELEMENT
from pca_xp._backends.kernels import BlockKernels, get_portable_kernels
from pca_xp._backends.linalg import MAX_RUN_LENGTH
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import NonFiniteError, RangeError

# Beyond this size BLAS parallelizes a product well, and one result for each thread is expensive.
_MAX_THREADED_GRAM_SIZE = 1200


class SourceTraits(NamedTuple):
    row_count: int
    feature_count: int
    bits: int  # of the dtype in which the data are fitted
    element_count: float  # dense elements that cost as much as one product with the data
    prefers_transposed: bool  # whether an iteration on the data should use XXᵀ instead of XᵀX
    batch_size: int = 1
    is_dense: bool = False  # whether its blocks are dense arrays on one device
    is_plain: bool = False  # see `Executor.can_use_fast_kernels`
    is_small: bool = False  # see `LocalSource.is_small`
    is_sparse: bool = False
    is_centered: bool = False  # whether the mean has been subtracted already
    is_lazy: bool = False  # each pass reads or computes the data again
    read_seconds_per_element: float = 0.0  # of loading the data again for each pass
    requires_centering: bool = True  # whether each product makes a centered copy of the data
    sparse_gram_flop_count: float = math.inf  # of XᵀX from sparse products


class Partition(NamedTuple):
    by_columns: bool = False
    min_block_length: int = 64  # the fewest rows (or columns) that amortize a block's overhead
    max_workers: int | None = None
    block_bytes: int | None = None  # None for the cost model's

    @classmethod
    def for_gram_matrix(
        cls, size: int, length: int, *, by_columns: bool = False, block_bytes: int | None = None
    ) -> "Partition":
        """Return the partition of a pass that turns each block into a `size` × `size` matrix."""
        # Each worker holds a few such matrices, which must stay small relative to the data.
        max_workers = max(length // (4 * size), 1) if size <= _MAX_THREADED_GRAM_SIZE else 1
        return cls(by_columns, min(4 * size, MAX_RUN_LENGTH), max_workers, block_bytes)

    def split_axis(self, backend: Backend, length: int, line_bytes: int) -> list[slice]:
        """Return slices of similar sizes for `length` rows (or columns) of `line_bytes` each."""
        model = backend.cost_model
        block_length = (self.block_bytes or model.block_bytes) // max(line_bytes, 1)
        if length <= block_length:
            return [slice(0, length)]
        min_length = min(self.min_block_length, model.max_block_bytes // line_bytes)
        block_count = divide_rounding_up(length, max(block_length, min_length, 1))
        if block_count > 1 and self.max_workers != 1 and model.can_thread_blocks:
            block_count += block_count % 2
        step = divide_rounding_up(length, block_count)
        if step > 64:  # a round number divides evenly among threads
            step = round_up(step, 16 if step < 4096 else 512)
        return split_range(length, step)


BY_ROWS = Partition()


def add_in_place(total: Array, part: Array) -> Array:
    total += part
    return total


def select_product_merge(backend: Backend, length: int) -> Callable[[Array, Array], Array]:
    """Return the function that adds the products of blocks that have `length` rows in all."""
    if length <= 16 * MAX_RUN_LENGTH:
        return add_in_place
    return lambda total, part: add_in_place(backend.cast(total, backend.accumulation_dtype), part)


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
    is_sparse = False  # whether its chunks are sparse matrices
    is_lazy = True  # whether each pass reads or computes the data again
    is_scheduled = False  # whether a scheduler's workers process the chunks

    @property
    def is_transformed(self) -> bool:
        """Whether the data are traced, or carry a derivative."""
        return self.array is not None and self.backend.is_transformed(self.array)

    @property
    def byte_count(self) -> int:
        """The size of the data as a dense array."""
        return math.prod(self.known_shape) * self.backend.get_bits(self.stored_dtype) // 8

    @property
    def traits(self) -> SourceTraits:
        """The description for the planner. It counts the rows if they are not known."""
        row_count, feature_count = self.known_shape
        return SourceTraits(
            row_count=row_count,
            feature_count=feature_count,
            bits=self.backend.get_bits(self.dtype),
            element_count=row_count * feature_count,
            prefers_transposed=row_count < feature_count,
            is_sparse=self.is_sparse,
            is_lazy=self.is_lazy,
            read_seconds_per_element=LAZY_SECONDS_PER_ELEMENT * self.is_lazy,
        )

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

    def read_block(self, rows: slice, columns: slice) -> Array:
        """Return those rows and columns as a dense array, unless the source `is_scheduled`."""
        raise NotImplementedError

    def read_sample_rows(self) -> Array | None:
        """Return a few rows of positive weight from all over the data, if that is cheap."""
        return None

    def transfer_to(
        self, backend: Backend, upload_block: Callable[[Array], Array]
    ) -> "LocalSource":
        """Return a copy of an unweighted array or sparse matrix on `backend`."""
        raise NotImplementedError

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
        # It has no axis, or the shape (..., 1) if each matrix of a batch has its own weights.
        self.weight_sum: HostArray = np.float64(shape[-2])  # type: ignore[assignment]
        self.positive_weight_row_count = shape[-2]
        self.origin = 0, 0  # the first row and column of a chunk within a larger matrix

    def select_rows(self, rows: slice) -> "LocalSource":
        """Return a range of the rows of an unweighted matrix in memory, without copying them."""
        raise NotImplementedError

    @property
    def is_small(self) -> bool:
        """Whether one float64 block is the fastest way to the scatter matrix."""
        return False

    def attach_weights(self, weights: Array) -> Self:
        backend, xp, weighted = self.backend, self.backend.xp, super().attach_weights(weights)
        is_positive = backend.cast(weights > 0, weights.dtype)
        sums, counts = backend.read_arrays(xp.sum(weights, axis=-1), xp.sum(is_positive, axis=-1))
        weighted.weight_sum = np.array(sums[..., None] if sums.ndim else sums, np.float64)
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
                values=self.read_block(rows, columns),
                sqrt_weights=None if self.sqrt_weights is None else self.sqrt_weights[..., rows, :],
                row_offset=first_row + rows.start,
                columns=slice(first_column + columns.start, first_column + columns.stop),
            )
            return function(block)

        slices = self.split_blocks(partition)
        max_workers = self.max_workers or partition.max_workers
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
        partition = Partition(
            min_block_length=min(max(min_block_length, 128), 1024),
            block_bytes=block_bytes,
        )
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
            return ColumnSums(
                sums,
                sums_of_squares=backend.linalg.get_diagonal(second_moments),
                gram_matrix=second_moments,
            )
        return ColumnSums(sums, sums_of_squares=second_moments, gram_matrix=None)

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
            by_columns=is_transposed,
            min_block_length=4 * vectors.shape[-2],
            block_bytes=kernels.product_block_bytes,
        )
        return self.backend.cast(
            self.reduce_blocks(multiply_block, merge, partition), vectors.dtype
        )

    def multiply_left(
        self, kernels: BlockKernels, preprocessing: Preprocessing, vectors: Array
    ) -> Array:
        """Return `vectors @ X` for the preprocessed X."""
        min_length = min(max(8 * vectors.shape[-2], 64), 1024)
        partition = Partition(
            by_columns=True,
            min_block_length=min_length,
            block_bytes=kernels.product_block_bytes,
        )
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
