"""The affine maps between data and scores, and the left singular vectors that they give."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.arrays import AffineTransform, Array, DType
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import get_fast_kernels
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import find_dense_backend
from pca_xp._core.dtype_limits import LIMITS
from pca_xp._core.options import Whitening
from pca_xp._core.tolerance import get_tolerance
from pca_xp._data.dispatch import get_result_dtype
from pca_xp._data.source import LocalSource, Source, TransformVariants
from pca_xp._model.model import Model, compute_significance_mask
from pca_xp._model.ranges import (
    bound_reconstruction,
    select_working_dtype,
    validate_whitening_range,
)

MAX_SMALL_INPUT_ELEMENTS = 1 << 16
# A whitened score may err by this many times what the guarantee permits an unwhitened one.
_WHITENED_ERROR_FACTOR = 30
_SPLIT_PRODUCT_ERROR = 1e-5  # relative to the length of a centered row
# Where every σ exceeds this multiple of floor·σ₁, the vectors Av/σ are nearly orthonormal.
_MIN_CHOLESKY_FLOOR_MULTIPLE = 200


class TransformOptimizations(NamedTuple):
    """Which faster evaluations of a transform keep the accuracy guarantee."""

    can_fold_mean: bool  # into the bias, so that it is subtracted after the product
    can_split: bool  # the operands into 16-bit terms
    can_fold_scale: bool = True  # into the matrix, which must not overflow


def select_optimizations(model: Model, whitening: Whitening) -> TransformOptimizations:
    if model.is_traced:
        return TransformOptimizations(can_fold_mean=False, can_split=False)
    mean, _, scale, singular_values, discarded_norm, _ = model.host_vectors
    largest = singular_values[..., :1]
    if scale is not None and scale.min() < LIMITS[64].min_root:
        return TransformOptimizations(can_fold_mean=False, can_split=False, can_fold_scale=False)
    if not largest.all():
        return TransformOptimizations(not mean.any(), can_split=False)
    compute_squared_norms = NUMPY_BACKEND.linalg.compute_squared_norms
    values = singular_values / largest
    relative_mean = (mean if scale is None else mean / scale) / largest
    mean_norm = np.sqrt(compute_squared_norms(relative_mean)[..., None] * model.weight_sum)[..., 0]
    data_norm = np.sqrt(compute_squared_norms(values) + (discarded_norm / largest)[..., 0] ** 2)
    reference = data_norm
    if whitening.kind:  # which magnifies the error of the smallest component that it keeps
        is_significant = compute_significance_mask(model.host_vectors, model.floor)
        smallest = values.min(axis=-1, where=is_significant, initial=1.0)
        reference = np.minimum(data_norm, _WHITENED_ERROR_FACTOR * smallest)
    backend = model.backend
    max_error = 10 * get_tolerance(backend.get_bits(model.dtype)).floor * reference
    # At worst a component is parallel to the mean, and every partial sum rounds at its size.
    fold_error = backend.get_eps(model.dtype) * (4 + math.sqrt(model.feature_count) / 2) * mean_norm
    split_error = _SPLIT_PRODUCT_ERROR * data_norm
    return TransformOptimizations(
        bool((fold_error <= max_error).all()), bool((split_error <= max_error).all())
    )


def whiten_scores(model: Model, scores: Array, eps: float = 0.0) -> Array:
    """Divide each score by the root of its variance plus `eps`. Rounding error gives 0."""
    validate_whitening_range(model)
    xp, is_kept = model.backend.xp, model.is_significant
    factors = xp.where(
        is_kept, 1 / xp.where(is_kept, _compute_whitening_scales(model, eps), 1.0), 0.0
    )
    exponents = -((model.standard_deviations * factors) ** 2) if eps else -1.0
    return model.scale_by_spectrum(scores, factors, exponents * factors)


def unwhiten_scores(model: Model, scores: Array, eps: float = 0.0) -> Array:
    deviations, scales = model.standard_deviations, _compute_whitening_scales(model, eps)
    return model.scale_by_spectrum(
        scores, scales, deviations * (deviations / scales) if eps else scales
    )


def _compute_whitening_scales(model: Model, eps: float) -> Array:
    if not eps:
        return model.standard_deviations
    xp = model.backend.xp
    return xp.hypot(model.standard_deviations, xp.full_like(model.discarded_norm, eps**0.5))


def create_forward_transform(
    model: Model, whitening: Whitening, *, fold_scale: bool = True
) -> AffineTransform:
    """Return the map from rows to scores. It subtracts the mean before the product."""
    matrix, second_factor, multiply = model.components.mT, None, model.backend.linalg.matmul
    mean_low = model.mean_low
    if model.scale is not None and fold_scale:
        matrix = matrix / model.scale.mT
    elif model.scale is not None:
        mean_low = mean_low / model.scale
    if whitening.kind:
        matrix = whiten_scores(model, matrix, whitening.eps)
    if model.unmixing is not None:
        matrix = multiply(matrix, model.unmixing)
    bias = -multiply(mean_low, matrix)
    if whitening.kind == "zca":
        bias = multiply(bias, model.components)
        matrix, second_factor = _combine_factors(model.backend, matrix, model.components)
    scale = None if fold_scale else model.scale
    return AffineTransform(
        mean=model.mean_high, matrix=matrix, second_factor=second_factor, bias=bias, scale=scale
    )


def fold_mean_into_bias(backend: Backend, transform: AffineTransform) -> AffineTransform:
    """Return the same map without a subtraction, which is accurate only for a small mean."""
    image = backend.linalg.matmul(transform.mean, transform.matrix)
    if transform.second_factor is not None:
        image = backend.linalg.matmul(image, transform.second_factor)
    return transform._replace(mean=None, bias=transform.bias - image)


def create_inverse_transform(model: Model, whitening: Whitening) -> AffineTransform:
    matrix, second_factor = model.components, None
    if whitening.kind:
        matrix = unwhiten_scores(model, matrix.mT, whitening.eps).mT
    if model.mixing is not None:
        matrix = model.backend.linalg.matmul(model.mixing, matrix)
    if model.scale is not None:
        matrix = matrix * model.scale
    if whitening.kind == "zca":
        matrix, second_factor = _combine_factors(model.backend, model.components.mT, matrix)
    return AffineTransform(
        mean=None, matrix=matrix, second_factor=second_factor, bias=model.mean_high + model.mean_low
    )


def apply_transform(
    model: Model, source: Source, whitening: Whitening, *, is_inverse: bool = False
) -> Array:
    """Return the scores of the rows of `source`, or the rows that have those scores."""
    get_transform = functools.partial(_get_cached_transform, model, whitening, is_inverse)
    dtype, is_feature_space = get_result_dtype(source), is_inverse or whitening.kind == "zca"
    output_size = model.feature_count if is_feature_space else model.component_count

    def transform_chunk(chunk: LocalSource) -> Array:
        result = chunk.apply_affine_transform(get_transform, dtype)
        if not (is_inverse and _is_reconstruction_finite(model, whitening, chunk, dtype)):
            chunk.validate_result(result)
        return result

    return source.map_chunks(transform_chunk, output_size, dtype)


def _is_reconstruction_finite(
    model: Model, whitening: Whitening, scores: LocalSource, dtype: DType
) -> bool:
    """Return whether that follows from the scores, which are faster to read than the result."""
    backend = scores.backend
    if model.is_traced or scores.array is None or backend.get_bits(dtype) < 32:
        return False
    if (max_score := backend.compute_max_abs_without_sync(scores.array)) is None:
        return False
    offset, gain = bound_reconstruction(model, whitening)
    return offset + gain * max_score < LIMITS[32].max_result


def transform_small_input(
    model: Model, x: Any, whitening: Whitening, *, is_inverse: bool = False
) -> Array | None:
    """Return the finite result for a few rows whose transform is cached; otherwise None."""
    backend = find_dense_backend(x)
    variants = backend and model.transform_cache.get((backend, x.dtype, whitening, is_inverse))
    if not (backend and variants) or model.backend.is_transformed(model.components):
        return None
    return apply_to_few_rows(backend, x, variants.portable)


def apply_to_few_rows(backend: Backend, x: Array, transform: AffineTransform) -> Array | None:
    """Return the image of `x`, or None if it requires blocks, a cast or an error message."""
    mean, matrix, second_factor, bias, scale = transform
    shape, matrix_shape = x.shape, matrix.shape
    if second_factor is not None or scale is not None or len(matrix_shape) > 2 or len(shape) < 2:
        return None
    size, count = matrix_shape
    element_count = math.prod(shape) * (count / size if count > size else 1)
    is_small = (
        element_count <= MAX_SMALL_INPUT_ELEMENTS
        or element_count <= backend.cost_model.max_small_input_elements
    )
    if is_small and shape[-1] == size and x.dtype == matrix.dtype:
        return backend.linalg.transform_few_rows(x, mean, matrix, bias)
    return None


def _get_cached_transform(
    model: Model, whitening: Whitening, is_inverse: bool, backend: Backend, dtype: DType
) -> TransformVariants:
    key = backend, dtype, whitening, is_inverse
    # A transform that is part of an autograd graph serves only one backward pass.
    is_constant = not model.backend.is_transformed(model.components)
    if is_constant and key in model.transform_cache:
        return model.transform_cache[key]
    with model.backend.enforce_full_precision():
        converted = model.convert_arrays(backend, select_working_dtype(model, backend, dtype))
    can_fold_mean, can_split, fold_scale = select_optimizations(converted, whitening)
    can_split = can_split and bool(get_fast_kernels(backend))
    if is_inverse:
        portable = split = create_inverse_transform(converted, whitening)
    else:
        portable = split = create_forward_transform(converted, whitening, fold_scale=fold_scale)
        if can_fold_mean and fold_scale:
            portable = fold_mean_into_bias(backend, split)
    variants = TransformVariants(portable, split if can_split else None)
    if is_constant and not backend.executor.is_capturing():  # a capture has not computed the arrays
        backend.executor.synchronize()  # the next call may be on another stream
        model.transform_cache[key] = variants
    return variants


def multiply_components(model: Model, source: Source) -> Array:
    """Return AV in the dtype of the fit, where `transform` would round it to that of `source`."""
    bits = model.backend.get_bits(model.dtype)
    result_dtype = source.backend.get_float_dtype(bits)

    @functools.cache
    def get_transform(backend: Backend, dtype: DType) -> TransformVariants:
        dtype = backend.get_float_dtype(max(bits, backend.get_bits(dtype)))
        matrix = backend.transfer_array(model.components, model.backend, dtype).mT
        bias = backend.zeros((*model.batch_shape, 1, model.component_count), dtype)
        transform = AffineTransform(mean=None, matrix=matrix, second_factor=None, bias=bias)
        return TransformVariants(portable=transform, split=None)

    return source.map_chunks(
        lambda chunk: chunk.apply_affine_transform(get_transform, result_dtype),
        model.component_count,
        result_dtype,
    )


def compute_left_vectors(model: Model, images: Array) -> Array:
    """Return the columns Av/σ, each orthonormalized against the earlier ones."""
    backend, xp, is_significant = model.backend, model.backend.xp, model.is_significant
    largest = model.singular_values[..., :1]
    divisors = xp.where(is_significant, model.singular_values, xp.where(largest > 0, largest, 1.0))
    columns = images / divisors
    constants, values = backend.detach(columns), model.host_vectors.singular_values
    if (values[..., -1] > _MIN_CHOLESKY_FLOOR_MULTIPLE * model.floor * values[..., 0]).all():
        identity = backend.eye(model.component_count, model.dtype)
        gram_matrix = backend.linalg.compute_gram_matrix(constants)
        left = backend.linalg.matmul(
            constants, backend.linalg.solve_cholesky_factor(gram_matrix, identity).mT
        )
    else:  # Householder QR also completes the basis beyond the rank
        basis, factor = backend.linalg.call_linalg("qr", constants)
        left = xp.where(backend.linalg.get_diagonal(factor)[..., None, :] < 0, -basis, basis)
    if not backend.requires_gradient(columns):
        return left
    # Orthonormalizing only corrects rounding errors, so the derivative is that of Av/σ.
    return left + xp.where(is_significant, columns - constants, 0.0)


def _combine_factors(backend: Backend, first: Array, second: Array) -> tuple[Array, Array | None]:
    """Return the product of two matrices, or both if their product has more elements."""
    size, rank = first.shape[-2:]
    return (backend.linalg.matmul(first, second), None) if 2 * rank >= size else (first, second)
