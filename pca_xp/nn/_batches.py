"""From a batch, its mask and its weights to a `Source`."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.errors import NonFiniteError
from pca_xp._data.dense import DenseSource, RowSubsetSource
from pca_xp._data.dispatch import create_training_source
from pca_xp._data.frames import FeatureNames, extract_values_and_names
from pca_xp._data.source import Source
from pca_xp._data.stored import create_row_source
from pca_xp._data.validation import convert_to_dense, validate_not_nested


class Batch(NamedTuple):
    values: Any
    mask: Any = None
    sample_weight: Any = None


class Rows(NamedTuple):
    source: Source
    feature_names: FeatureNames
    sample_weight: Any


def iterate_batches(data: Iterable[Any], extract: Callable[[Any], Any] | None) -> Iterator[Batch]:
    for item in data:
        if extract is None:
            yield Batch(item)
            continue
        with torch.no_grad():
            result = extract(item)
        items = result if isinstance(result, tuple | list) else [result]
        if not 1 <= len(items) <= len(Batch._fields):
            raise ValueError(
                f"extract returned {len(items)} items. It must return a tensor, (tensor, mask) or "
                "(tensor, mask, sample_weight)."
            )
        yield Batch(*items)


def validate_feature_axis(shape: tuple[int, ...], dim: int, length: int) -> None:
    if not -len(shape) <= dim < len(shape) or shape[dim] != length:
        raise ValueError(
            f"The input has the shape {tuple(shape)}, but axis {dim} must have the "
            f"length {length}. Set dim to the axis of the features."
        )


@contextmanager
def open_rows(batch: Batch, dim: int, feature_count: int, *, is_stream: bool) -> Iterator[Rows]:
    """Yield the rows that the mask keeps. An error for one of them names its index in the batch."""
    values, mask, weights = batch
    values, names = _extract_values(values)
    validate_feature_axis(values.shape, dim, feature_count)
    sample_shape = tuple(n for axis, n in enumerate(values.shape) if axis != dim % values.ndim)
    is_last = dim in (-1, values.ndim - 1)
    stored_rows = create_row_source(values) if is_last and mask is None else None
    if not (stored_rows or (values.ndim == 2 and is_last)):  # a matrix may be sparse or lazy
        values = convert_to_dense(values, "X")
        xp = get_backend(values).xp
        values = xp.reshape(xp.moveaxis(values, dim, -1), (math.prod(sample_shape), feature_count))
    source = stored_rows or create_training_source(values)
    if weights is not None:
        weights = _flatten_samples(weights, "sample_weight", sample_shape)
    if mask is None:
        yield Rows(source, feature_names=names, sample_weight=weights)
        return
    if source.array is None:
        raise ValueError("mask requires dense input. Select the rows, or pass sample_weight.")
    backend, indices = source.backend, _find_kept_rows(_flatten_samples(mask, "mask", sample_shape))
    weights = None if weights is None else weights[indices.to(weights.device)]
    is_tensor = isinstance(source.array, torch.Tensor)
    own_indices = (
        indices.to(backend.device)
        if is_tensor
        else backend.xp.asarray(indices.tolist(), dtype=backend.xp.int32, device=backend.device)
    )
    try:
        is_small = len(indices) * feature_count * 4 <= backend.cost_model.block_bytes
        if is_stream or is_small:
            source = DenseSource(backend.take_rows(source.array, own_indices), backend)
        else:
            source = RowSubsetSource(source.array, own_indices, backend)
        yield Rows(source, feature_names=names, sample_weight=weights)
    except NonFiniteError as error:
        row, column = error.index
        raise NonFiniteError((int(indices[row]), column), error.is_nan) from None


def _extract_values(batch: Any) -> tuple[Any, FeatureNames]:
    if isinstance(batch, tuple | list) and batch:
        batch = batch[0]
    validate_not_nested(batch)
    if not hasattr(batch, "shape"):
        raise TypeError(
            f"A batch is of type {type(batch).__name__}. Pass tensors, or tuples that begin with "
            "one; for anything else, give fit a function such as extract=lambda b: b['x']."
        )
    if isinstance(batch, torch.Tensor):
        return batch.detach(), None
    return extract_values_and_names(batch)


def _flatten_samples(values: Any, name: str, sample_shape: tuple[int, ...]) -> Array:
    values = convert_to_dense(values, name)
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(get_backend(values).to_host(values).copy())
    if tuple(values.shape) != sample_shape:
        raise ValueError(
            f"{name} has the shape {tuple(values.shape)}, but the sample axes of the input have "
            f"the shape {sample_shape}. Pass one value for each sample."
        )
    return values.detach().reshape(-1)


def _find_kept_rows(mask: Array) -> Array:
    validate_mask_values(mask)
    return mask.nonzero()[:, 0]


def validate_mask_values(mask: Array) -> None:
    if mask.dtype != torch.bool and (is_invalid := (mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"mask contains {mask[is_invalid][0].item()}, but it must be boolean, or 1 for each "
            "sample to keep and 0 for padding. Pass a comparison, such as mask > 0."
        )
