"""The systems (λᵢ − XᵀX) aᵢ = bᵢ, whose solutions are the derivatives of eigenvectors.

A Krylov space does not depend on the shift, so one block Lanczos basis serves all systems.
"""

import functools
import math

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._solvers.basis import orthonormalize_block
from pca_xp._solvers.lanczos import KrylovBasis

_MIN_BLOCK_SIZE = 8  # further vectors cost little, and separate the nearest eigenvalues sooner
_STEPS_PER_DIGIT = 2.5  # on a decaying spectrum
_CHECK_INTERVAL = 2


def solve_shifted_systems(
    backend: Backend, x: Array, rows: Array, shifts: HostArray, min_gaps: HostArray, rtol: float
) -> Array:
    """Return `rows[i] @ (shifts[i] − xᵀx)⁺` for each i, in the dtype of `x`.

    `shifts` and `min_gaps` have the shape (..., k, 1). A gap below `min_gaps` counts as zero.
    """
    invert = functools.partial(_invert_shifted_values, shifts, min_gaps)
    *batch_shape, row_count, size = x.shape
    model, bits, rank = backend.cost_model, backend.get_bits(x.dtype), min(row_count, size)
    element_count = math.prod(x.shape)
    direct_seconds = model.estimate_product_seconds(element_count, rank, bits) / 2
    direct_seconds += model.estimate_eigh_seconds(rank, bits, math.prod(batch_shape))
    block_size = max(rows.shape[-2], _MIN_BLOCK_SIZE)
    step_count = math.ceil(-_STEPS_PER_DIGIT * math.log10(rtol))
    element_count += 3 * math.prod(batch_shape) * step_count * block_size * size  # of the basis
    step_seconds = 2 * model.estimate_product_seconds(element_count, block_size, bits)
    step_seconds += model.estimate_eigh_seconds(step_count * block_size // 2, 64)
    max_step_count = min(int(direct_seconds / step_seconds), rank // block_size - 2)
    if max_step_count >= step_count:
        solutions = _iterate_lanczos(backend, x, rows, invert, rtol, block_size, max_step_count)
        if solutions is not None:
            return solutions
    values, vectors = _compute_all_eigenpairs(backend, x)
    null_factors = invert(np.zeros_like(values[..., :1]))
    factors = backend.from_host(invert(values) - null_factors, x.dtype)
    null_part = rows * backend.from_host(null_factors, x.dtype)
    return null_part + ((rows @ vectors.mT) * factors) @ vectors


def _invert_shifted_values(shifts: HostArray, min_gaps: HostArray, values: HostArray) -> HostArray:
    gaps = shifts - values[..., None, :]
    return 1 / np.where(abs(gaps) > min_gaps, gaps, np.inf)


def _iterate_lanczos(
    backend: Backend,
    x: Array,
    rows: Array,
    invert: functools.partial[HostArray],
    rtol: float,
    block_size: int,
    max_step_count: int,
) -> Array | None:
    """Return the Galerkin solutions, or None if their residuals are still above `rtol`."""
    xp, generator, count = backend.xp, backend.create_generator(0), rows.shape[-2]
    magnitudes = backend.compute_max_magnitudes(rows, -1)
    rows = rows / xp.where(magnitudes > 0, magnitudes, 1.0)  # their squares could underflow
    norms = backend.to_host(backend.linalg.compute_row_norms(rows))
    padding = backend.sample_normal(
        (*x.shape[:-2], block_size - count, x.shape[-1]), x.dtype, generator
    )
    start = xp.concat([rows, padding], axis=-2) / math.sqrt(block_size * x.shape[-1])
    start = orthonormalize_block(backend, start, None, generator)
    multiply = functools.partial(backend.linalg.apply_gram_matrix, x)
    basis = KrylovBasis(backend, multiply, np.ones(x.shape[:-2]), start, generator)
    for step in range(1, max_step_count + 1):
        basis.multiply_last_block()
        if step % _CHECK_INTERVAL == 0:
            values, rotation = basis.compute_ritz_pairs()
            factors = backend.from_host(invert(values), x.dtype)
            coordinates = (((rows @ basis.vectors.mT) @ rotation.mT) * factors) @ rotation
            if (basis.compute_residual_norms(coordinates) <= rtol * norms).all():
                return (coordinates @ basis.vectors) * magnitudes
        basis.extend(None)
    return None


def _compute_all_eigenpairs(backend: Backend, x: Array) -> tuple[HostArray, Array]:
    """Return the eigenpairs of xᵀx, up to the possible rank of `x`."""
    if x.shape[-2] >= x.shape[-1]:
        return backend.linalg.eigh(backend.linalg.compute_gram_matrix(x))
    # The vector of a small eigenvalue is inexact, but its factor is as small as that eigenvalue.
    values, left_vectors = backend.linalg.eigh(backend.linalg.compute_gram_matrix(x.mT))
    is_nonzero = values > backend.get_eps(x.dtype) * values[..., :1]
    factors = np.where(is_nonzero, values, np.inf)[..., None] ** -0.5
    return values, backend.linalg.matmul(left_vectors * backend.from_host(factors, x.dtype), x)
