"""Arrays that are read by slices and may exceed memory: Zarr, HDF5, xarray and datasets."""

import functools
import math
import operator
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array, DType, divide_rounding_up, split_range
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._core.errors import NonFiniteError
from pca_xp._data.dense import create_local_source
from pca_xp._data.source import LocalSource, Source, SourceTraits
from pca_xp._data.validation import convert_to_dense, validate_shape

_BLOCKS_PER_READ = 2
_MAX_BLOCKS_PER_READ = 8  # to which a read grows, so that it decodes each stored chunk only once
_MAX_LOADED_BYTES = 1 << 22  # a smaller container is converted whole
_MAX_BAND_BYTES = 1 << 25  # of one row of chunks that is read into memory


class SlicedSource(Source):
    """`read_block(rows, columns)` returns an array. `chunk_shape` is the unit of the storage."""

    def __init__(
        self,
        read_block: Callable[[slice, slice], Array],
        shape: tuple[int, ...],
        chunk_shape: tuple[int, ...] = (1, 1),
    ) -> None:
        self._read_block, self._chunk_shape, self.known_shape = read_block, chunk_shape, shape
        first_value = create_local_source(read_block(slice(0, 1), slice(0, 1)))
        self.backend = first_value.backend
        self.stored_dtype, self.dtype = first_value.stored_dtype, first_value.dtype

    @property
    def traits(self) -> SourceTraits:
        traits = super().traits
        can_read_columns = self._select_step(1) >= self._chunk_shape[1] < traits.feature_count
        return traits._replace(prefers_transposed=traits.prefers_transposed and can_read_columns)

    def read_block(self, rows: slice, columns: slice) -> Array:
        return self._read_block(rows, columns)

    def read_sample_rows(self) -> Array:
        """Return the first rows, because rows from all over the data would decode every chunk."""
        (row_count, feature_count), model = self.known_shape, self.backend.cost_model
        sample_size = min(row_count, model.mean_sample_row_count, self._select_step(0))
        return self.read_block(slice(0, sample_size), slice(0, feature_count))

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
                chunk.origin = 0, 0  # `concatenate` joins results that are not offset
                return [function(chunk)]

            return concatenate(self.reduce_chunks(process_columns, operator.iadd, by_columns=True))
        axis = int(by_columns)
        slices = split_range(self.known_shape[axis], self._select_step(axis))
        process = functools.partial(self._process_range, function, axis)
        try:
            return self.backend.executor.reduce_blocks(process, slices, merge, max_workers=1)
        except NonFiniteError:
            if by_columns:  # report the first one, with its column in the whole matrix
                self.validate_finite()
            raise

    def map_chunks(
        self, function: Callable[[LocalSource], Array], output_size: int, dtype: DType
    ) -> Array:
        process = functools.partial(self._process_range, function, 0)
        slices = split_range(self.known_shape[0], self._select_step(0))
        return self.backend.executor.map_blocks(
            process, slices, (self.known_shape[0], output_size), 1
        )

    def _select_step(self, axis: int) -> int:
        line_bytes = self.known_shape[1 - axis] * self.backend.get_bits(self.stored_dtype) // 8
        lines_per_block = self.backend.cost_model.block_bytes / line_bytes
        step, chunk_length = int(_BLOCKS_PER_READ * lines_per_block), self._chunk_shape[axis]
        max_step = max(int(_MAX_BLOCKS_PER_READ * lines_per_block), 1)
        return step - step % chunk_length if step >= chunk_length else min(chunk_length, max_step)

    def _process_range[T](
        self, function: Callable[[LocalSource], T], axis: int, indices: slice
    ) -> T:
        rows, columns = (indices if i == axis else slice(0, self.known_shape[i]) for i in range(2))
        chunk = create_local_source(self.read_block(rows, columns)).detach_gradients()
        chunk.origin = rows.start, columns.start
        with self.backend.enforce_full_precision():
            if self.weights is not None:
                chunk = chunk.attach_weights(self.weights[rows])
            return function(chunk)


def unwrap_labeled_array(x: Any) -> Any:
    """Return the array inside an xarray object, unless that would load a file."""
    xarray = sys.modules.get("xarray")
    if not (xarray and isinstance(x, xarray.DataArray | xarray.Variable)):
        return x
    # Without this private attribute, data in memory are read by slices, which is only slower.
    is_in_memory = getattr(x, "_in_memory", False)
    return x.data if is_in_memory or x.chunks is not None else x


def create_sliced_source(x: Any) -> SlicedSource | None:
    """Return the source for a stored array (Zarr, HDF5, NetCDF) or a dataset; otherwise None."""
    if is_array(x) or isinstance(x, np.ndarray):
        return None
    datasets = sys.modules.get("torch.utils.data")
    if datasets and isinstance(x, datasets.Dataset) and not isinstance(x, datasets.IterableDataset):
        return _create_dataset_source(x)
    return create_row_source(x) if len(getattr(x, "shape", ())) == 2 else None


def create_row_source(x: Any) -> SlicedSource | None:
    """Return the rows of a large stored array, with its leading axes flattened; otherwise None."""
    dtype, shape = getattr(x, "dtype", None), tuple(getattr(x, "shape", ()))
    is_stored = isinstance(dtype, np.dtype) and hasattr(x, "__array__") and len(shape) > 1
    if not is_stored or is_array(x) or isinstance(x, np.ndarray) or hasattr(x, "to_scipy_sparse"):
        return None
    if math.prod(shape) * x.dtype.itemsize <= _MAX_LOADED_BYTES:
        return None
    reader = _StoredRows(x)
    return SlicedSource(reader.read_block, reader.shape, reader.chunk_shape)


class _StoredRows:
    """A stored array as a matrix, read so that a pass over its rows decodes each chunk once."""

    def __init__(self, array: Any) -> None:
        self._array, self._inner_count = array, math.prod(array.shape[1:-1])
        self.shape = array.shape[0] * self._inner_count, array.shape[-1]
        chunks = _get_chunk_shape(array)
        self.chunk_shape = chunks[0] * self._inner_count, chunks[-1]
        self._band: tuple[slice, Array] | None = None

    def read_block(self, rows: slice, columns: slice) -> Array:
        (height, width), (row_count, column_count) = self.chunk_shape, self.shape
        band_bytes = min(height, row_count) * column_count * self._array.dtype.itemsize
        is_whole = columns.stop - columns.start == column_count
        if band_bytes <= _MAX_BAND_BYTES or width >= column_count or not is_whole:
            return self._read_directly(rows, columns)
        parts = []
        for start in range(rows.start - rows.start % height, rows.stop, height):
            band = self._get_band(slice(start, min(start + height, row_count)))
            parts.append(band[max(rows.start - start, 0) : rows.stop - start])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _read_directly(self, rows: slice, columns: slice) -> Array:
        count = self._inner_count
        first, stop = rows.start // count, divide_rounding_up(rows.stop, count)
        block = convert_to_dense(self._array[first:stop, ..., columns], "X")
        offset = first * count
        return block.reshape(-1, block.shape[-1])[rows.start - offset : rows.stop - offset]

    def _get_band(self, rows: slice) -> Array:
        """Return one row of chunks, decoded into a temporary file because it may exceed memory."""
        if self._band is None or self._band[0] != rows:
            shape, dtype = (rows.stop - rows.start, self.shape[1]), self._array.dtype
            with tempfile.TemporaryFile() as file:
                width = self.chunk_shape[1]
                step = width * max(_MAX_BAND_BYTES // (shape[0] * width * dtype.itemsize), 1)
                for columns in split_range(shape[1], step):
                    block = self._read_directly(rows, columns)
                    file.write(np.ascontiguousarray(block.T, dtype).view(np.uint8))
                file.flush()
                self._band = rows, np.asarray(np.memmap(file, dtype, "r", shape=shape, order="F"))
        return self._band[1]


def _get_chunk_shape(x: Any) -> tuple[int, ...]:
    if sizes := getattr(x, "read_chunk_sizes", None):  # Zarr, whose chunks may differ in size
        return tuple(map(max, sizes))
    if sizes := getattr(x, "encoding", {}).get("preferred_chunks"):  # xarray, in any axis order
        return tuple(int(np.max(sizes.get(dimension, 1))) for dimension in x.dims)
    return getattr(x, "chunks", None) or (1, 1)


def _create_dataset_source(dataset: Any) -> SlicedSource:
    if not len(dataset):
        raise ValueError("X is an empty dataset. Pass at least 2 rows.")
    shape = len(dataset), *_read_item(dataset, 0).shape
    validate_shape(shape, "A dataset")
    return SlicedSource(functools.partial(_read_items, dataset, shape[1]), shape, (1, shape[1]))


def _read_item(dataset: Any, index: int) -> Array:
    """Of a tuple such as (row, label), return the first element."""
    item = dataset[index]
    if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
        item = item[0]
    return convert_to_dense(item, f"Item {index} of the dataset")


def _read_items(dataset: Any, feature_count: int, rows: slice, columns: slice) -> Array:
    items = []
    for index in range(rows.start, rows.stop):
        if (item := _read_item(dataset, index)).shape != (feature_count,):
            raise ValueError(
                f"Item {index} of the dataset has the shape {tuple(item.shape)}, but item 0 has "
                f"({feature_count},). Return one row of the same length for each item."
            )
        is_whole = columns.stop - columns.start == feature_count
        items.append(item if is_whole else get_backend(item).copy(item[columns]))
    return get_backend(items[0]).xp.stack(items)
