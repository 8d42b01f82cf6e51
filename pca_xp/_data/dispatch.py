"""From the caller's arguments to a `Source`."""

import math
import sys
from typing import Any

from pca_xp._backends.arrays import DType
from pca_xp._backends.registry import find_dense_backend
from pca_xp._data.dense import create_local_source
from pca_xp._data.source import Source
from pca_xp._data.stored import SlicedSource, create_sliced_source, unwrap_labeled_array
from pca_xp._data.validation import validate_shape, validate_weights


def is_dask_array(x: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(x, sys.modules["dask.array"].Array)


def create_source(x: Any) -> Source:
    """Wrap real-valued data with at least two axes, without copying or moving them."""
    if backend := find_dense_backend(x):
        return create_local_source(x, backend)
    x = unwrap_labeled_array(x)
    if not is_dask_array(x):
        return create_sliced_source(x) or create_local_source(x)
    from pca_xp._data.dask import DaskSource  # imports Dask, an optional dependency

    validate_shape(x.shape, "A Dask array")
    return DaskSource(x)


def prepare_for_fit(source: Source) -> Source:
    """Return a source that a fit can read on one device, or raise TypeError."""
    if source.array is None:
        return source
    source.backend.validate_fit_input(source.array)
    if not (read_block := source.backend.executor.create_shard_reader(source.array)):
        return source
    if len(shape := source.known_shape) == 2 and shape[0]:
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


def is_row_count_known(source: Source) -> bool:
    return not math.isnan(source.known_shape[-2])


def get_result_dtype(source: Source) -> DType:
    """Return the dtype of scores: 16-bit floating input keeps its own."""
    kind, bits = source.backend.describe_dtype(source.stored_dtype)
    return source.stored_dtype if kind == "float" and bits < 32 else source.dtype
