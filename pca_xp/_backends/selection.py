"""The kernels that are available on a backend."""

import functools

from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import PortableKernels
from pca_xp._backends.preprocessing import AffineTransform, Array, DType
from pca_xp._backends.protocol import BlockKernels
from pca_xp._backends.verification import VerifiedKernels


@functools.cache
def get_portable_kernels(backend: Backend, dtype: DType) -> PortableKernels:
    return PortableKernels(backend, dtype)


@functools.cache
def _get_verified_kernels(backend: Backend) -> tuple[VerifiedKernels, ...]:
    portable = get_portable_kernels(backend, backend.float32)
    return tuple(VerifiedKernels(fast, portable) for fast in backend.create_fast_kernels())


def get_fast_kernels(backend: Backend) -> tuple[BlockKernels, ...]:
    """Return the kernels for one dense matrix that is fitted in float32, except disabled ones."""
    return tuple([kernels for kernels in _get_verified_kernels(backend) if kernels.is_enabled])


def get_kernel_failures(backend: Backend) -> tuple[str, ...]:
    return tuple([kernels.failure for kernels in _get_verified_kernels(backend) if kernels.failure])


def select_fast_transform_kernels(
    backend: Backend, values: Array, transform: AffineTransform, *, is_mean_folded: bool
) -> BlockKernels | None:
    """Return the kernels that apply `transform` to `values` faster than the portable ones."""
    candidates, matrix = get_fast_kernels(backend), transform.matrix
    if not candidates or values.ndim != 2 or matrix.dtype != backend.float32:
        return None
    element_count = values.shape[0] * values.shape[1]
    sizes, model = (element_count, matrix.shape[1]), backend.cost_model
    if is_mean_folded and values.dtype == matrix.dtype:
        portable_seconds = model.estimate_product_seconds(*sizes, 32)
    else:
        portable_seconds = get_portable_kernels(backend, matrix.dtype).estimate_product_seconds(
            *sizes
        )
    seconds, _, fastest = min(
        (k.estimate_product_seconds(*sizes), i, k) for i, k in enumerate(candidates)
    )
    if seconds >= portable_seconds or backend.get_working_dtype(values.dtype) != backend.float32:
        return None
    return fastest if backend.can_use_fast_kernels(values, matrix, transform.bias) else None
