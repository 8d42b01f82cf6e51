"""The fit as a Gaussian model: probabilistic PCA (Tipping and Bishop 1999)."""

import math

import numpy as np

from pca_xp._backends.preprocessing import Array
from pca_xp._data.memory import validate_memory
from pca_xp._data.source import Source
from pca_xp._model.diagnostics import (
    compute_squared_residuals,
    convert_for_source,
    map_centered_rows,
)
from pca_xp._model.model import Model, get_resolved_mask
from pca_xp._model.ranges import (
    compute_deviations,
    select_square_dtype,
    validate_whitening_range,
    widen_for_squares,
)
from pca_xp._model.transforms import whiten_scores


def compute_covariance(model: Model) -> Array:
    with model.backend.enforce_full_precision():
        model = widen_for_squares(model, is_in_data_units=True)
        variances, noise_variance = model.standard_deviations**2, model.noise_deviation**2
        return _build_from_spectrum(model, variances, 2, noise_variance, model.scale)


def compute_precision(model: Model) -> Array:
    with model.backend.enforce_full_precision():
        _validate_invertible(model)
        model = _widen_for_precision(model)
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
        distances = backend.compute_squared_norms(whiten_scores(model, scores))
        if discarded_count:
            distances = distances + compute_squared_residuals(
                model, centered, scores, noise_deviation
            )
        return -distances / 2 - log_volume

    return map_centered_rows(model, source, evaluate_rows)


def _widen_for_precision(model: Model) -> Model:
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
    matrix = backend.matmul(scaled, components)
    matrix += backend.eye(size, model.dtype) * other_eigenvalue
    return matrix if scale is None else matrix * scale * scale.mT


def _validate_invertible(model: Model) -> None:
    validate_whitening_range(model)
    if model.is_traced:
        return
    vectors = model.host_vectors
    is_resolved = get_resolved_mask(vectors, model.floor)
    reference = vectors.singular_values[..., 0 if vectors.resolved is None else -1, None]
    has_noise = (vectors.discarded_norm > model.floor * reference).all()
    if (model.component_count < model.feature_count and not has_noise) or not is_resolved.all():
        rank = int(is_resolved.sum(axis=-1).min())
        raise ValueError(
            f"The data span only {rank} of their {model.feature_count} dimensions, so the "
            "covariance is singular and the likelihood undefined. Drop constant and redundant "
            f"columns, or fit fewer than {rank} components."
        )
