"""Conversions of the arguments of the public methods."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend, is_array, select_compute_backend
from pca_xp._core.options import Options, validate_parameters
from pca_xp._data.dense import DenseSource
from pca_xp._data.dispatch import create_source, prepare_for_fit
from pca_xp._data.source import Source
from pca_xp._data.validation import validate_weights
from pca_xp._estimator.output_array import flatten_output
from pca_xp._model.blockwise import apply_into_array, apply_on_device
from pca_xp._model.model import Model
from pca_xp._model.transforms import MAX_SMALL_INPUT_ELEMENTS
from pca_xp._solvers.registry import SOLVER_NAMES

type RowFunction = Callable[[Model, Source], Array]


def create_options(parameters: Mapping[str, Any]) -> Options:
    return validate_parameters(parameters, SOLVER_NAMES)


def create_training_source(
    values: Any, *, is_batched: bool = False, is_stream: bool = False
) -> Source:
    source = prepare_for_fit(create_source(values))
    shape = source.known_shape
    if len(shape) > 2 and not is_batched:
        alternative = "" if is_stream else " To fit each matrix separately, pass batched=True."
        raise ValueError(
            f"X has the shape {shape}, but one PCA takes rows and columns. If the last axis has "
            f"the features, pass X.reshape(-1, {shape[-1]}). If the first axis has the samples, as "
            f"in a series of images or fields, pass X.reshape(len(X), -1).{alternative}"
        )
    if is_batched and not isinstance(source, DenseSource):
        raise ValueError(
            "batched=True requires a dense array of shape (..., n, d). Set it to False."
        )
    return source


def center_padding(model: Model, values: Any, sample_weight: Any) -> Array:
    """Replace the non-finite entries of rows of weight zero by the mean, whose scores are 0."""
    source = create_source(values)
    assert isinstance(source, DenseSource)  # as every batched input is
    backend, array = source.backend, source.array
    if backend.describe_dtype(array.dtype)[0] != "float":
        return array
    weights = validate_weights(sample_weight, backend, source.shape[:-1])
    is_kept = backend.xp.isfinite(array) | (weights[..., None] > 0)
    return backend.xp.where(is_kept, array, backend.cast(model.mean_high, array.dtype))


def is_mapped_row(values: Any) -> bool:
    """Return whether `values` is one row, as `vmap` passes it. Elsewhere, one axis is ambiguous."""
    is_vector = getattr(values, "ndim", None) == 1 and is_array(values)
    return is_vector and get_backend(values).is_transformed(values)


def apply_rowwise(
    model: Model, source: Source, function: RowFunction, device: Any = None, out: Any = None
) -> Array:
    """Apply a function of the rows of one matrix to data with any leading axes."""
    backend, (*sample_shape, feature_count) = source.backend, source.known_shape
    batch_shape = model.batch_shape
    if batch_shape and tuple(sample_shape[:-1]) != batch_shape:
        raise ValueError(
            f"X has the shape {source.known_shape}, but this PCA was fitted on a batch of the "
            f"shape {batch_shape}. Pass a dense array with the same leading axes."
        )
    # A few rows are transformed in less time than their transfer takes.
    is_small = math.prod(source.known_shape) <= MAX_SMALL_INPUT_ELEMENTS
    target = backend if is_small else select_backend(device, source)
    is_stacked, apply = (
        not batch_shape and len(sample_shape) > 1,
        functools.partial(function, model),
    )
    with backend.enforce_full_precision():
        if is_stacked:
            assert isinstance(source, DenseSource)  # no other source has more than two axes
            rows = backend.xp.reshape(source.array, (math.prod(sample_shape), feature_count))
            source = DenseSource(rows, backend)
        if out is not None:
            apply_into_array(apply, source, target, flatten_output(out, source.known_shape))
            return out
        result = apply_on_device(apply, source, target, model.feature_count)
        if not is_stacked:
            return result
        return backend.xp.reshape(result, (*sample_shape, *result.shape[1:]))


def select_backend(device: Any, source: Source) -> Backend:
    return select_compute_backend(device, source.backend, source.stored_dtype)
