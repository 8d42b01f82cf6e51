"""Conversions of the arguments of the public methods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend
from pca_xp._data.dense import create_local_source
from pca_xp._data.dispatch import create_source, is_dask_array
from pca_xp._data.frames import FeatureNames, extract_values_and_names
from pca_xp._data.source import LocalSource
from pca_xp._data.validation import (
    convert_to_dense,
    validate_real_dtype,
    validate_shape,
    validate_weights,
)
from pca_xp._model.model import Model

_ARRAY_ATTRIBUTES = "shape", "__array__", "__array_interface__", "columns"


def center_padding(model: Model, values: Any, sample_weight: Any) -> Array:
    """Replace the non-finite entries of rows of weight zero by the mean, whose scores are 0."""
    source = create_source(values)
    backend, array = source.backend, source.array
    assert array is not None  # as for every batched input
    if backend.describe_dtype(array.dtype)[0] != "float":
        return array
    weights = validate_weights(sample_weight, backend, source.known_shape[:-1])
    is_kept = backend.xp.isfinite(array) | (weights[..., None] > 0)
    return backend.xp.where(is_kept, array, backend.cast(model.mean_high, array.dtype))


def validate_component_indices(indices: Any, component_count: int) -> list[int]:
    """Return the distinct indices, counted from 0. A compiler can trace this for Python values."""
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(values, slice):
        values = range(component_count)[values]
    selected = set()
    for value in values if isinstance(values, Iterable) else [values]:
        index = value.item() if hasattr(value, "item") else value
        if type(index) is not int or not -component_count <= index < component_count:
            raise ValueError(
                f"indices contains {index!r}, but this fit has {component_count} components. Pass "
                f"integers from 0 to {component_count - 1}, or negative ones to count from the end."
            )
        selected.add(index % component_count)
    return sorted(selected)


def is_batch_iterable(x: Any, *, is_batched: Any = False) -> bool:
    """Return whether `x` yields matrices, like a generator or a list of shards. It reads none.

    With `is_batched`, a list of matrices is one array of three axes instead.
    """
    if isinstance(x, (list, tuple)):  # which may also be a matrix, given by its rows
        return bool(x and not is_batched) and len(getattr(_get_first_item(x[0]), "shape", ())) >= 2
    if hasattr(type(x), "shape") or any(hasattr(x, name) for name in _ARRAY_ATTRIBUTES):
        return False
    return isinstance(x, Iterable) and not isinstance(x, Sequence | Mapping | set | frozenset)


def iterate_matrices(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield each batch. Of a tuple such as (rows, labels), yield the first item."""
    index = -1
    for index, batch in enumerate(batches):
        matrix = _get_first_item(batch)
        if isinstance(matrix, Mapping) or len(getattr(matrix, "shape", (0, 0))) != 2:
            kind = (
                f"the shape {tuple(matrix.shape)}" if hasattr(matrix, "shape") else "named fields"
            )
            raise ValueError(
                f"Batch {index} (counting from 0) has {kind}, but each batch must be a matrix of "
                "the shape (n, d). Select and reshape it in a generator."
            )
        yield matrix
    if index < 0:
        raise ValueError("X yields no batch. If it is an exhausted iterator, create a new one.")


def _get_first_item(batch: Any) -> Any:
    is_tuple = (
        isinstance(batch, list | tuple) and batch and len(getattr(batch[0], "shape", ())) >= 2
    )
    return batch[0] if is_tuple else batch


def create_supplementary_source(
    other: Any, *, allows_missing: bool
) -> tuple[LocalSource, FeatureNames]:
    if is_dask_array(other):
        raise ValueError("other is a Dask array, which is not supported. Pass other.compute().")
    if hasattr(other, "to_frame"):  # a series
        other = other.to_frame()
    values, names = extract_values_and_names(other, allows_missing=allows_missing)
    if len(np.shape(values)) == 1:
        values = convert_to_dense(values, "other")[:, None]
    if not hasattr(values, "nnz"):
        values = convert_to_dense(values, "other")
        validate_real_dtype(get_backend(values), values.dtype, "other")
    source = create_local_source(values)
    validate_shape(source.shape, "other")
    with source.backend.enforce_full_precision():
        searched = source
        if allows_missing and (array := source.array) is not None:
            xp = source.backend.xp
            searched = create_local_source(xp.where(xp.isnan(array), xp.zeros_like(array), array))
        error = searched.find_nonfinite_value()
    if error:
        raise ValueError(str(error).replace("X contains", "other contains", 1))
    return source, names


def validate_same_rows(x: Any, other: Any, row_count: int, other_row_count: int) -> None:
    if row_count != other_row_count or row_count < 2:
        raise ValueError(
            f"X has {row_count} rows and other has {other_row_count}. "
            "Pass the same rows in both, and at least 2."
        )
    if hasattr(x, "iloc") and hasattr(other, "iloc") and not x.index.equals(other.index):
        raise ValueError(
            "X and other have different indices, so their rows may not correspond. "
            "Pass other.loc[X.index], or other.to_numpy() to match the rows by position."
        )
