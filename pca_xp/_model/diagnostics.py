"""The distances of each row from the center and from the components."""

import functools
from collections.abc import Callable
from typing import Any

from pca_xp._backends.preprocessing import Array, Block, DType, Preprocessing, preprocess
from pca_xp._core.options import NO_WHITENING
from pca_xp._data.dispatch import get_result_dtype
from pca_xp._data.local import LocalSource
from pca_xp._data.source import Source
from pca_xp._model.model import Model
from pca_xp._model.ranges import select_working_dtype, validate_whitening_range
from pca_xp._model.transforms import (
    select_shortcuts,
    whiten_scores,
)


def convert_for_source(model: Model, source: Source) -> Model:
    """Return `model` on the device of `source`, in the dtype in which it is applied there."""
    backend = source.backend
    return model.convert_arrays(backend, select_working_dtype(model, backend, source.dtype))


def compute_hotelling_t2(model: Model, source: Source) -> Array:
    model = convert_for_source(model, source)
    compute_norms = model.backend.compute_squared_norms
    validate_whitening_range(model)  # now, even if the result is lazy
    return map_centered_rows(
        model, source, lambda _, scores: compute_norms(whiten_scores(model, scores))
    )


def compute_reconstruction_error(model: Model, source: Source) -> Array:
    model = convert_for_source(model, source)
    return map_centered_rows(model, source, functools.partial(compute_squared_residuals, model))


def compute_residuals(model: Model, source: Source) -> Array:
    model = convert_for_source(model, source)
    preprocessing = _get_preprocessing(model)
    subtract = functools.partial(
        subtract_reconstruction, model.backend, preprocessing, model.components
    )
    return map_rows(model, source, subtract, model.feature_count, get_result_dtype(source))


def _get_preprocessing(model: Model) -> Preprocessing:
    """Omit `mean_low` where the mean is so small that even a bias could hold it."""
    if "can_fold_mean" not in model.transform_cache:
        model.transform_cache["can_fold_mean"] = select_shortcuts(model, NO_WHITENING).can_fold_mean
    is_constant = not model.backend.is_transformed(model.mean_low)
    if model.transform_cache["can_fold_mean"] and is_constant:
        return model.preprocessing._replace(mean_low=None)
    return model.preprocessing


def subtract_reconstruction(
    ops: Any, preprocessing: Preprocessing, components: Array, values: Array
) -> Array:
    """Return `values` minus their reconstruction. With stateless `ops`, it can be traced."""
    centered = preprocess(ops, Block(values), preprocessing)
    residuals = ops.subtract_product(centered, ops.matmul(centered, components.mT), components)
    return residuals if preprocessing.scale is None else residuals * preprocessing.scale


def compute_squared_residuals(
    model: Model, centered: Array, scores: Array, unit: Array | None = None
) -> Array:
    """Return the squared distance of each row from its reconstruction, measured in `unit`."""
    residuals = model.backend.subtract_product(centered, scores, model.components)
    return model.backend.compute_squared_norms(residuals if unit is None else residuals / unit)


def map_centered_rows(
    model: Model, source: Source, function: Callable[[Array, Array], Array]
) -> Array:
    """Return `function(centered_rows, scores)`, one value for each row of `source`."""

    def map_block(values: Array) -> Array:
        centered = preprocess(model.backend, Block(values), model.preprocessing)
        return function(centered, model.backend.matmul(centered, model.components.mT))[..., None]

    return map_rows(model, source, map_block, 1, source.dtype)[..., 0]


def map_rows(
    model: Model, source: Source, function: Callable[[Array], Array], size: int, dtype: DType
) -> Array:
    """Return `function(raw_rows)`, `size` values of `dtype` for each row, a block at a time."""

    def map_chunk(chunk: LocalSource) -> Array:
        result = chunk.map_blocks(
            lambda rows: chunk.backend.cast(function(rows), dtype), size, 8 * model.component_count
        )
        chunk.validate_result(result)
        return result

    return source.map_chunks(map_chunk, size, dtype)
