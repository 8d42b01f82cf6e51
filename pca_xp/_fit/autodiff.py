"""Gradients of a fit with respect to its data.

Every solver runs without a graph. First-order perturbation theory then gives the derivative of the
result, which does not depend on how the result was computed.
"""

import functools
from dataclasses import replace

import numpy as np

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import Array, Block, Preprocessing, preprocess
from pca_xp._backends.registry import get_backend
from pca_xp._core.options import Options
from pca_xp._data.dense import DenseSource
from pca_xp._model.model import Model, get_resolved_mask


def attach_gradients(model: Model, source: DenseSource, options: Options) -> Model:
    """Return `model` with the same values, connected to the array of `source`."""
    backend, xp = source.backend, source.backend.xp
    sqrt_weights, weight_sum = source.sqrt_weights, source.weight_sum
    if isinstance(weight_sum, np.ndarray):
        weight_sum = backend.from_host(weight_sum[..., None], model.dtype)

    def apply_weights(x: Array) -> Array:
        return x if sqrt_weights is None else x * backend.cast(sqrt_weights, x.dtype)

    def isolate_gradient(x: Array) -> Array:
        """Return zero, with the gradient of `x`."""
        return x - backend.detach(x)

    def compute_mean(x: Array) -> Array:
        return xp.sum(apply_weights(apply_weights(x)), axis=-2, keepdims=True) / weight_sum

    mean_low, scale = model.mean_low, model.scale
    data = preprocess(backend, Block(source.array), Preprocessing(model.mean_high, mean_low))
    if options.center:
        mean_change = isolate_gradient(compute_mean(data))
        mean_low, data = mean_low + mean_change, data - mean_change
    if scale is not None:
        deviations = apply_weights((data if options.center else data - compute_mean(data)) / scale)
        variances = xp.sum(deviations**2, axis=-2, keepdims=True) / (weight_sum - 1)
        # This is exact to first order only, so a second derivative must raise.
        (scale,) = backend.attach_vjp(
            variances, (scale,), lambda _, gradient: gradient * model.scale / 2
        )
        data = data / scale
    components, singular_values, discarded_norm = backend.attach_vjp(
        apply_weights(data),
        (model.components, model.singular_values, model.discarded_norm),
        functools.partial(_compute_vjp, model),
    )
    return replace(
        model,
        mean_low=mean_low,
        scale=scale,
        components=components,
        singular_values=singular_values,
        discarded_norm=discarded_norm,
    )


def _compute_vjp(
    model: Model, data: Array, vector_gradient: Array, value_gradient: Array, norm_gradient: Array
) -> Array:
    """Return the gradient of the centered data, from those of the three fitted arrays.

    With C = XᵀX, an eigenvector changes by (λ − C)⁺ dC v. Only gaps between a kept eigenvalue and
    another one appear, so ties among the discarded ones have no effect.
    """
    vectors_on_host = model.host_vectors
    is_above_floor = get_resolved_mask(vectors_on_host._replace(resolved=None), model.floor)
    if (get_resolved_mask(vectors_on_host, model.floor) & ~is_above_floor).any():
        raise RuntimeError(
            f"A component is below {model.floor:g} of the first, which is too small for an "
            "accurate gradient. Use standardize=True, float64 or fewer components."
        )
    backend = get_backend(data)
    xp, dtype, floor = backend.xp, backend.accumulation_dtype, model.floor

    def invert_gaps(gaps: Array, min_gap: Array | float) -> Array:
        is_separated = xp.abs(gaps) > min_gap
        return xp.where(is_separated, 1 / xp.where(is_separated, gaps, 1.0), 0.0)

    with backend.enforce_full_precision():
        largest = backend.cast(model.singular_values[..., :1], dtype)
        unit = xp.where(largest > 0, largest, 1.0)
        x = backend.cast(data, dtype) / unit
        vectors = backend.cast(model.components, dtype)
        # One Newton step: the rounding of a large component must not leak into the small ones.
        vectors = 1.5 * vectors - (vectors @ vectors.mT / 2) @ vectors
        vector_gradient = backend.cast(vector_gradient, dtype)
        singular_values = (model.singular_values / unit).mT
        eigenvalues, scores = singular_values**2, x @ vectors.mT
        discarded = x - scores @ vectors

        # The rounding of an eigenvalue scales with the columns that its vector loads on.
        column_norms = xp.sqrt(vectors**2 @ xp.sum(x**2, axis=-2)[..., None])
        min_gaps = floor * xp.clip(singular_values, min=floor) * xp.clip(10 * column_norms, max=1.0)
        kept_part = vector_gradient @ vectors.mT
        outside_part = vector_gradient - kept_part @ vectors
        discarded_values, discarded_vectors = _compute_all_eigenpairs(backend, discarded)
        null_factors = invert_gaps(eigenvalues, floor**2)
        discarded_factors = invert_gaps(eigenvalues - discarded_values, min_gaps) - null_factors
        kept_factors = invert_gaps(eigenvalues - eigenvalues.mT, xp.maximum(min_gaps, min_gaps.mT))
        adjoint = outside_part * null_factors
        adjoint += ((outside_part @ discarded_vectors.mT) * discarded_factors) @ discarded_vectors
        # Project again, since X magnifies any rounding that is left along a large component.
        adjoint -= (adjoint @ vectors.mT) @ vectors
        adjoint += (kept_part * kept_factors) @ vectors
        adjoint += value_gradient.mT * unit * invert_gaps(2 * singular_values, floor) * vectors
        gradient = (x @ adjoint.mT) @ vectors + scores @ adjoint
        gradient += (
            norm_gradient * unit * invert_gaps(model.discarded_norm / unit, floor) * discarded
        )
        return backend.cast(gradient / unit, data.dtype)


def _compute_all_eigenpairs(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of xᵀx as a row and their vectors, up to the possible rank of x."""
    if x.shape[-2] >= x.shape[-1]:
        eigenvalues, eigenvectors = backend.eigh(backend.compute_gram_matrix(x))
    else:
        singular_values, eigenvectors = backend.svd(x)
        eigenvalues = singular_values**2
    return backend.from_host(eigenvalues[..., None, :], x.dtype), eigenvectors
