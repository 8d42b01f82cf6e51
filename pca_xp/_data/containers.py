"""Containers that are not arrays, and that may be larger than memory."""

import functools
import math
import sys
from typing import Any

import numpy as np

from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._core.slicing import divide_rounding_up
from pca_xp._data.sliced import SlicedSource
from pca_xp._data.validation import convert_to_dense, validate_shape

_MAX_LOADED_BYTES = 1 << 22  # a smaller container is converted whole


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
    encoding, inner_count = getattr(x, "encoding", {}), math.prod(shape[1:-1])
    chunks = getattr(x, "chunks", None) or encoding.get("chunksizes") or encoding.get("chunks")
    chunks = chunks if chunks and isinstance(chunks[0], int) else (1, 1)

    def read_block(rows: slice, columns: slice) -> Array:
        first, stop = rows.start // inner_count, divide_rounding_up(rows.stop, inner_count)
        block = convert_to_dense(x[first:stop, ..., columns], "X")
        offset = first * inner_count
        return block.reshape(-1, block.shape[-1])[rows.start - offset : rows.stop - offset]

    chunk_shape = chunks[0] * inner_count, chunks[-1]
    return SlicedSource(read_block, (shape[0] * inner_count, shape[-1]), chunk_shape)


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
