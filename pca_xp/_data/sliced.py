"""Data that are read by slices, such as a Zarr array: each range is a `LocalSource` in turn."""

import copy
import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from pca_xp._backends.cost_model import LAZY_SECONDS_PER_ELEMENT
from pca_xp._backends.preprocessing import Array, DType
from pca_xp._core.errors import NonFiniteError
from pca_xp._core.slicing import split_range
from pca_xp._data.local import LocalSource
from pca_xp._data.local_dispatch import create_local_source
from pca_xp._data.partition import Partition
from pca_xp._data.traits import SourceTraits

_BLOCKS_PER_READ = 2
_MAX_BLOCKS_PER_READ = 8  # to which a read grows, so that it decodes each stored chunk only once


class SlicedSource:
    """`read_block(rows, columns)` returns an array. `chunk_shape` is the unit of the storage."""

    is_lazy = True

    def __init__(
        self,
        read_block: Callable[[slice, slice], Array],
        shape: tuple[int, ...],
        chunk_shape: tuple[int, ...] = (1, 1),
    ) -> None:
        self.read_block, self._chunk_shape, self._shape = read_block, chunk_shape, shape
        first_value = create_local_source(read_block(slice(0, 1), slice(0, 1)))
        self.backend, self.weights = first_value.backend, None
        self.stored_dtype, self.dtype = first_value.stored_dtype, first_value.dtype

    @property
    def known_shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def traits(self) -> SourceTraits:
        row_count, feature_count = self._shape
        can_read_columns = self._select_step(1) >= self._chunk_shape[1] < feature_count
        return SourceTraits(
            *(1, row_count, feature_count, self.backend.get_bits(self.dtype)),
            element_count=row_count * feature_count,
            prefers_transposed=row_count < feature_count and can_read_columns,
            is_lazy=True,
            read_seconds_per_element=LAZY_SECONDS_PER_ELEMENT,
        )

    def read_sample_rows(self) -> Array:
        """Return the first rows, because rows from all over the data would decode every chunk."""
        (row_count, feature_count), model = self._shape, self.backend.cost_model
        sample_size = min(row_count, model.mean_sample_row_count, self._select_step(0))
        return self.read_block(slice(0, sample_size), slice(0, feature_count))

    def attach_weights(self, weights: Array) -> Self:
        weighted = copy.copy(self)
        weighted.weights = weights
        return weighted

    def detach_gradients(self) -> Self:
        return self

    def limit_blas_threads(self, partition: Partition) -> AbstractContextManager[object]:
        return nullcontext()

    def reduce_chunks[T](
        self,
        function: Callable[[LocalSource], T],
        merge: Callable[[T, T], T],
        *,
        by_columns: bool = False,
        concatenate: Callable[[list[T]], T] | None = None,
    ) -> T:
        if concatenate and self.traits.prefers_transposed:

            def process_columns(chunk: LocalSource) -> list[T]:
                chunk.origin = 0, 0  # it is a matrix of its own
                return [function(chunk)]

            return concatenate(self.reduce_chunks(process_columns, operator.iadd, by_columns=True))
        axis = int(by_columns)
        slices = split_range(self._shape[axis], self._select_step(axis))
        process = functools.partial(self._process_range, function, axis)
        try:
            return self.backend.reduce_blocks(process, slices, merge, max_workers=1)
        except NonFiniteError:
            if by_columns:  # report the first one, with its column in the whole matrix
                self.reduce_chunks(LocalSource.validate_finite, lambda *_: None)
            raise

    def map_chunks(
        self, function: Callable[[LocalSource], Array], output_size: int, dtype: DType
    ) -> Array:
        process = functools.partial(self._process_range, function, 0)
        slices = split_range(self._shape[0], self._select_step(0))
        return self.backend.map_blocks(process, slices, (self._shape[0], output_size), 1)

    def _select_step(self, axis: int) -> int:
        line_bytes = self._shape[1 - axis] * self.backend.get_bits(self.stored_dtype) // 8
        lines_per_block = self.backend.cost_model.block_bytes / line_bytes
        step, chunk_length = int(_BLOCKS_PER_READ * lines_per_block), self._chunk_shape[axis]
        max_step = max(int(_MAX_BLOCKS_PER_READ * lines_per_block), 1)
        return step - step % chunk_length if step >= chunk_length else min(chunk_length, max_step)

    def _process_range[T](
        self, function: Callable[[LocalSource], T], axis: int, indices: slice
    ) -> T:
        rows, columns = (indices if i == axis else slice(0, self._shape[i]) for i in range(2))
        chunk = create_local_source(self.read_block(rows, columns)).detach_gradients()
        chunk.origin = rows.start, columns.start
        with self.backend.select_device():
            if self.weights is not None:
                chunk = chunk.attach_weights(self.weights[rows])
            return function(chunk)
