"""The distances of rows from a fit, and their likelihood (Tipping and Bishop 1999)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array, Block, DType, Preprocessing, preprocess
from pca_xp._backends.registry import get_backend
from pca_xp._core.options import NO_WHITENING
from pca_xp._data.dispatch import get_result_dtype, is_dask_array
from pca_xp._data.source import LocalSource, Source
from pca_xp._data.validation import validate_memory
from pca_xp._model.model import Model, compute_significance_mask
from pca_xp._model.ranges import (
    compute_deviations,
    promote_variance_dtype,
    select_square_dtype,
    select_working_dtype,
    validate_whitening_range,
)
from pca_xp._model.transforms import (
    select_optimizations,
    whiten_scores,
)


def convert_for_source(model: Model, source: Source) -> Model:
    """Return `model` on the device of `source`, in the dtype in which it is applied there."""
    backend = source.backend
    return model.convert_arrays(backend, select_working_dtype(model, backend, source.dtype))


def compute_hotelling_t2(model: Model, source: Source) -> Array:
    model = convert_for_source(model, source)
    compute_norms = model.backend.linalg.compute_squared_norms
    validate_whitening_range(model)  # now, even if the result is lazy
    return map_centered_rows(
        model, source, lambda _, scores: compute_norms(whiten_scores(model, scores))
    )


def compute_reconstruction_error(model: Model, source: Source) -> Array:
    model = convert_for_source(model, source)
    return map_centered_rows(model, source, functools.partial(compute_squared_residuals, model))


def compute_residuals(model: Model, source: Source, indices: list[int] | None = None) -> Array:
    """Return the rows minus their reconstruction, or with `indices` minus only those components."""
    model = convert_for_source(model, source)
    subtract = create_subtraction(
        model.backend, _get_preprocessing(model), model.components, indices
    )
    return map_rows(model, source, subtract, model.feature_count, get_result_dtype(source))


def _get_preprocessing(model: Model) -> Preprocessing:
    """Omit `mean_low` where the mean is so small that even a bias could hold it."""
    if "can_fold_mean" not in model.transform_cache:
        model.transform_cache["can_fold_mean"] = select_optimizations(
            model, NO_WHITENING
        ).can_fold_mean
    is_constant = not model.backend.is_transformed(model.mean_low)
    if model.transform_cache["can_fold_mean"] and is_constant:
        return model.preprocessing._replace(mean_low=None)
    return model.preprocessing


def create_subtraction(
    ops: Any, preprocessing: Preprocessing, components: Array, indices: list[int] | None
) -> Callable[[Array], Array]:
    """Return `compute_residuals` as a function of a block. Stateless `ops` make it traceable."""
    scale = preprocessing.scale
    if indices is not None:
        # Slices, because indexing by a list would upload it to the device.
        selected = [components[..., index : index + 1, :] for index in indices]
        components = ops.xp.concat(selected or [components[..., :0, :]], axis=-2)

    def subtract_components(values: Array) -> Array:
        centered = preprocess(ops, Block(values), preprocessing)
        scores = ops.linalg.matmul(centered, components.mT)
        if indices is not None:  # from the raw values, which keep the mean
            directions = components if scale is None else components * scale
            return ops.linalg.subtract_product(ops.cast(values, scores.dtype), scores, directions)
        residuals = ops.linalg.subtract_product(centered, scores, components)
        return residuals if scale is None else residuals * scale

    return subtract_components


def compute_squared_residuals(
    model: Model, centered: Array, scores: Array, unit: Array | None = None
) -> Array:
    """Return the squared distance of each row from its reconstruction, measured in `unit`."""
    residuals = model.backend.linalg.subtract_product(centered, scores, model.components)
    return model.backend.linalg.compute_squared_norms(
        residuals if unit is None else residuals / unit
    )


def map_centered_rows(
    model: Model, source: Source, function: Callable[[Array, Array], Array]
) -> Array:
    """Return `function(centered_rows, scores)`, one value for each row of `source`."""

    def map_block(values: Array) -> Array:
        centered = preprocess(model.backend, Block(values), model.preprocessing)
        return function(centered, model.backend.linalg.matmul(centered, model.components.mT))[
            ..., None
        ]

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


def compute_covariance(model: Model) -> Array:
    with model.backend.enforce_full_precision():
        model = promote_variance_dtype(model, is_in_data_units=True)
        variances, noise_variance = model.standard_deviations**2, model.noise_deviation**2
        return _build_from_spectrum(model, variances, 2, noise_variance, model.scale)


def compute_precision(model: Model) -> Array:
    with model.backend.enforce_full_precision():
        _validate_invertible(model)
        model = _promote_precision_dtype(model)
        has_noise = model.component_count < model.feature_count
        noise_precision = model.noise_deviation**-2 if has_noise else model.discarded_norm * 0
        scale = None if model.scale is None else 1 / model.scale
        return _build_from_spectrum(
            model, model.standard_deviations**-2, -2, noise_precision, scale
        )


def compute_log_likelihood(model: Model, source: Source) -> Array:
    _validate_invertible(model)
    model = convert_for_source(model, source)
    backend, xp = source.backend, source.backend.xp
    discarded_count = model.feature_count - model.component_count
    deviations, noise_deviation = model.standard_deviations, model.noise_deviation
    log_volume = xp.sum(xp.log(deviations), axis=-1)
    log_volume = log_volume + model.feature_count * math.log(2 * math.pi) / 2
    if discarded_count:
        log_volume = log_volume + discarded_count * xp.log(noise_deviation[..., 0])
    if model.scale is not None:
        log_volume = log_volume + xp.sum(xp.log(model.scale), axis=-1)

    def evaluate_rows(centered: Array, scores: Array) -> Array:
        distances = backend.linalg.compute_squared_norms(whiten_scores(model, scores))
        if discarded_count:
            distances = distances + compute_squared_residuals(
                model, centered, scores, noise_deviation
            )
        return -distances / 2 - log_volume

    return map_centered_rows(model, source, evaluate_rows)


def _promote_precision_dtype(model: Model) -> Model:
    if model.is_traced:
        return model
    vectors, deviations = model.host_vectors, compute_deviations(model)
    if (count := model.feature_count - model.component_count) > 0:
        deviations = vectors.discarded_norm / np.sqrt((model.weight_sum - 1) * count)
    root = 1 / (deviations.min() * (1 if vectors.scale is None else vectors.scale.min()))
    backend = model.backend
    return model.convert_arrays(backend, select_square_dtype(backend, model.dtype, root, root))


def _build_from_spectrum(
    model: Model, eigenvalues: Array, exponent: int, other_eigenvalue: Array, scale: Array | None
) -> Array:
    """Return the matrix with `eigenvalues` along the components and one value elsewhere.

    The eigenvalues are proportional to the singular values to the power `exponent`.
    """
    backend, size, components = model.backend, model.feature_count, model.components
    validate_memory(
        backend,
        3 * math.prod(model.batch_shape) * size**2 * backend.get_bits(model.dtype) // 8,
        f"A matrix of {size:,} × {size:,}",
        "Use components_ and explained_variance_ instead.",
    )
    scaled = model.scale_by_spectrum(
        components.mT, eigenvalues - other_eigenvalue, exponent * eigenvalues
    )
    matrix = backend.linalg.matmul(scaled, components)
    matrix += backend.eye(size, model.dtype) * other_eigenvalue
    return matrix if scale is None else matrix * scale * scale.mT


def _validate_invertible(model: Model) -> None:
    validate_whitening_range(model)
    if model.is_traced:
        return
    vectors = model.host_vectors
    is_significant = compute_significance_mask(vectors, model.floor)
    reference = vectors.singular_values[..., 0 if vectors.significance_mask is None else -1, None]
    has_noise = (vectors.discarded_norm > model.floor * reference).all()
    if (model.component_count < model.feature_count and not has_noise) or not is_significant.all():
        rank = int(is_significant.sum(axis=-1).min())
        raise ValueError(
            f"The data span only {rank} of their {model.feature_count} dimensions, so the "
            "covariance is singular and the likelihood undefined. Drop constant and redundant "
            f"columns, or fit fewer than {rank} components."
        )


def compute_mean_score(scores: Array, *, is_batched: bool = False) -> Any:
    """Return the mean as a float. For a batch, or with a derivative, it is an array."""
    if is_dask_array(scores):
        return float(scores.mean(dtype=np.float64).compute())
    backend = get_backend(scores)
    with backend.enforce_full_precision():
        precise = backend.cast(scores, backend.accumulation_dtype)
        if is_batched:
            return backend.cast(backend.xp.mean(precise, axis=-1), scores.dtype)
        mean = backend.xp.mean(precise)
    return mean if backend.is_transformed(mean) else float(mean)
