"""Gradients of a fit with respect to its data.

Every solver runs without a graph. First-order perturbation theory then gives the derivative of the
result, which does not depend on how the result was computed.
"""

import functools
from dataclasses import replace

import numpy as np

from pca_xp._backends.arrays import Array, Block, DType, preprocess
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.dense import DenseSource
from pca_xp._model.model import Model, compute_significance_mask
from pca_xp._solvers.lanczos import solve_shifted_systems

# Of the last singular value to the first. Below it, the backward pass multiplies in float64.
_MIN_FLOAT32_RATIO = 0.03

type _Gradients = dict[str, Array]  # by the field of `Model`; one that is absent is zero


def attach_gradients(model: Model, source: DenseSource, *, is_centered: bool) -> Model:
    """Return `model` with the same values, connected to the array of `source`."""
    count = model.component_count
    outputs = {
        "components": model.components,
        "singular_values": model.singular_values,
        "discarded_norm": model.discarded_norm,
        "tie_coupling": source.backend.zeros((*model.batch_shape, count, count), model.dtype),
        **({"mean_low": model.mean_low} if is_centered else {}),
        **({} if model.scale is None else {"scale": model.scale}),
    }
    # The closure must not hold the array, which autograd saves and releases itself.
    compute_gradient = functools.partial(
        _compute_input_gradient, model, source.sqrt_weights, source.weight_sum, is_centered
    )

    def compute_vjp(x: Array, *gradients: Array | None) -> Array:
        present = {name: g for name, g in zip(outputs, gradients, strict=True) if g is not None}
        with model.backend.enforce_full_precision():
            return model.backend.cast(compute_gradient(x, present), x.dtype)

    attached = source.backend.attach_vjp(source.array, tuple(outputs.values()), compute_vjp)
    return replace(model, **dict(zip(outputs, attached, strict=True)))


def _compute_input_gradient(
    model: Model,
    sqrt_weights: Array | None,
    weight_sum: HostArray,
    is_centered: bool,
    x: Array,
    gradients: _Gradients,
) -> Array:
    """Apply the chain rule to the centering, the scaling and the weights."""
    backend, xp, dtype = model.backend, model.backend.xp, _select_dtype(model)
    first_values = model.host_vectors.singular_values[..., None, :1]
    scale_factors = np.where(first_values > 0, first_values, 1.0)  # the data are divided by these
    converted = model.convert_arrays(backend, dtype)
    scale_factor = backend.from_host(scale_factors, dtype)
    data = preprocess(backend, Block(x, sqrt_weights), converted.preprocessing)
    data /= scale_factor
    gradients = {name: backend.cast(g, backend.accumulation_dtype) for name, g in gradients.items()}
    gradient = _compute_data_gradient(model, data, scale_factors, gradients)

    weight_sums = backend.upload_scalars(weight_sum, dtype)
    roots = 1.0 if sqrt_weights is None else backend.cast(sqrt_weights, dtype)
    if (scale := converted.scale) is not None:
        log_scale_gradient = -xp.sum(gradient * data, axis=-2, keepdims=True)
        if "scale" in gradients:
            log_scale_gradient += backend.cast(gradients["scale"] * scale, dtype)
        if not is_centered:  # the scale is still a deviation from the mean
            data -= roots * xp.sum(data * roots, axis=-2, keepdims=True) / weight_sums
        data *= log_scale_gradient * scale_factor**2 / (weight_sums - 1)
        gradient += data
        gradient /= scale
    gradient /= scale_factor
    if sqrt_weights is not None:
        gradient *= roots
    # Each column of `gradient` sums to zero, so the mean has an effect only as an output.
    if "mean_low" in gradients:
        gradient += backend.cast(gradients["mean_low"], dtype) / weight_sums * roots**2
    return gradient


def _select_dtype(model: Model) -> DType:
    backend, vectors = model.backend, model.host_vectors
    is_above_floor = compute_significance_mask(
        vectors._replace(significance_mask=None), model.floor
    )
    if (compute_significance_mask(vectors, model.floor) & ~is_above_floor).any():
        raise RuntimeError(
            f"A component is below {model.floor:g} of the first, which is too small for an "
            "accurate gradient. Use standardize=True, float64 or fewer components."
        )
    values = vectors.singular_values
    is_well_conditioned = (values[..., -1] >= _MIN_FLOAT32_RATIO * values[..., 0]).all()
    return (
        backend.linalg.get_product_dtype(model.dtype)
        if is_well_conditioned
        else backend.accumulation_dtype
    )


def _compute_data_gradient(
    model: Model, data: Array, scale_factors: HostArray, gradients: _Gradients
) -> Array:
    """Return the gradient of `data`, the preprocessed rows divided by `scale_factors`.

    With C = XᵀX, each output changes by Σᵢ aᵢᵀ dC vᵢ for some adjoint vectors aᵢ. An eigenvector
    changes by (λ − C)⁺ dC v, so ties among the discarded eigenvalues have no effect.
    """
    backend, floor, dtype = model.backend, model.floor, model.backend.accumulation_dtype
    values = model.host_vectors.singular_values[..., None] / scale_factors
    precise_vectors = backend.cast(model.components, dtype)
    # One Newton step: the rounding of a large component must not leak into the small ones.
    precise_vectors = (
        1.5 * precise_vectors - (precise_vectors @ precise_vectors.mT / 2) @ precise_vectors
    )
    vectors = backend.cast(precise_vectors, data.dtype)
    scores = backend.linalg.matmul(data, vectors.mT)
    discarded = functools.cache(lambda: backend.linalg.subtract_product(data, scores, vectors))

    def upload(factors: HostArray) -> Array:
        return backend.from_host(factors, dtype)

    adjoint = backend.zeros(tuple(vectors.shape), dtype)
    if "singular_values" in gradients:
        factors = upload(scale_factors * _invert_gaps(2 * values, floor))
        adjoint += gradients["singular_values"].mT * factors * precise_vectors
    if gradients.keys() & {"components", "tie_coupling"}:
        min_gaps = _compute_min_gaps(backend, model, data, precise_vectors, values)
        gaps, min_pair_gaps = values**2 - values.mT**2, np.maximum(min_gaps, min_gaps.mT)
    if "tie_coupling" in gradients:
        is_tied = (abs(gaps) <= min_pair_gaps) & ~np.eye(model.component_count, dtype=bool)
        inverses = _invert_gaps(values, floor)
        factors = upload(is_tied * inverses * inverses.mT / 2)
        adjoint += (gradients["tie_coupling"] * factors) @ precise_vectors
    if "components" in gradients:
        kept_part = gradients["components"] @ precise_vectors.mT
        adjoint += (kept_part * upload(_invert_gaps(gaps, min_pair_gaps))) @ precise_vectors
        if model.component_count < model.feature_count:
            outside_part = backend.cast(
                gradients["components"] - kept_part @ precise_vectors, data.dtype
            )
            rtol = get_tolerance(backend.get_bits(model.dtype)).rtol
            solutions = solve_shifted_systems(
                backend, discarded(), outside_part, values**2, min_gaps, rtol
            )
            # Project again, since X magnifies any rounding that is left along a large component.
            solutions = backend.cast(solutions, dtype)
            adjoint += solutions - (solutions @ precise_vectors.mT) @ precise_vectors

    adjoint, concat = backend.cast(adjoint, data.dtype), backend.xp.concat
    left = concat([backend.linalg.matmul(data, adjoint.mT), scores], axis=-1)
    gradient = backend.linalg.matmul(left, concat([vectors, adjoint], axis=-2))
    if "discarded_norm" in gradients:
        norms = model.host_vectors.discarded_norm[..., None] / scale_factors
        factor = gradients["discarded_norm"] * upload(scale_factors * _invert_gaps(norms, floor))
        gradient += backend.cast(factor, data.dtype) * discarded()
    return gradient


def _compute_min_gaps(
    backend: Backend, model: Model, data: Array, vectors: Array, values: HostArray
) -> HostArray:
    """Return the distance from each eigenvalue up to which another one counts as tied with it."""
    # The rounding of an eigenvalue scales with the columns that its vector loads on.
    column_squares = backend.cast(backend.linalg.compute_squared_norms(data.mT), vectors.dtype)
    column_norms = np.sqrt(backend.to_host(vectors**2 @ column_squares[..., None]))
    rounding = model.floor * values.clip(model.floor) * (10 * column_norms).clip(max=1.0)
    # The guarantee does not tell closer eigenvalues apart.
    return np.maximum(rounding, get_tolerance(backend.get_bits(model.dtype)).rtol * values**2)


def _invert_gaps(gaps: HostArray, min_gap: HostArray | float) -> HostArray:
    return 1 / np.where(abs(gaps) > min_gap, gaps, np.inf)
