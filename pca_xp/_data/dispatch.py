"""From the caller's arguments to a `Source`."""

import sys
from typing import Any

from pca_xp._backends.arrays import DType
from pca_xp._backends.registry import find_dense_backend
from pca_xp._data.dense import DenseSource, create_local_source
from pca_xp._data.source import Source
from pca_xp._data.stored import SlicedSource, create_sliced_source, unwrap_labeled_array
from pca_xp._data.validation import validate_shape, validate_weights


def is_dask_array(x: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(x, sys.modules["dask.array"].Array)


def create_source(x: Any) -> Source:
    """Wrap real-valued data with at least two axes, without copying or moving them."""
    if backend := find_dense_backend(x):
        return DenseSource(x, backend)
    x = unwrap_labeled_array(x)
    if not is_dask_array(x):
        return create_sliced_source(x) or create_local_source(x)
    from pca_xp._data.dask import DaskSource  # imports Dask, an optional dependency

    validate_shape(x.shape, "A Dask array")
    return DaskSource(x)


def create_training_source(
    values: Any, *, is_batched: bool = False, is_stream: bool = False
) -> Source:
    """Return a source that a fit can read on one device."""
    source = create_source(values)
    backend, array, shape = source.backend, source.array, source.known_shape
    if len(shape) > 2 and not is_batched:
        alternative = "" if is_stream else " To fit each matrix separately, pass batched=True."
        raise ValueError(
            f"X has the shape {shape}, but one PCA takes rows and columns. If the last axis has "
            f"the features, pass X.reshape(-1, {shape[-1]}). If the first axis has the samples, as "
            f"in a series of images or fields, pass X.reshape(len(X), -1).{alternative}"
        )
    if array is None:
        if is_batched:
            raise ValueError(
                "batched=True requires a dense array of shape (..., n, d). Set it to False."
            )
        return source
    backend.validate_fit_input(array)
    if not backend.is_sharded:
        return source
    read_block = backend.executor.create_shard_reader(array)
    if len(shape) == 2 and shape[0] and not is_batched:
        return SlicedSource(read_block, shape)
    return create_local_source(read_block(slice(None), slice(None)))


def attach_sample_weight(source: Source, sample_weight: Any) -> Source:
    """Return `source` with the validated `sample_weight`, if there is one."""
    if sample_weight is None:
        return source
    if is_dask_array(sample_weight):
        sample_weight = sample_weight.compute()
    sample_shape = *source.known_shape[:-2], source.traits.row_count
    return source.attach_weights(validate_weights(sample_weight, source.backend, sample_shape))


def get_result_dtype(source: Source) -> DType:
    """Return the dtype of scores: 16-bit floating input keeps its own."""
    kind, bits = source.backend.describe_dtype(source.stored_dtype)
    return source.stored_dtype if kind == "float" and bits < 32 else source.dtype
