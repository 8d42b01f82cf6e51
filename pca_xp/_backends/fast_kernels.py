"""The fast kernels of a backend, each compared with the portable ones before its first use."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pca_xp._backends.arrays import AffineTransform, Array, Block, Preprocessing
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import BlockKernels, PortableKernels, get_portable_kernels
from pca_xp._core.dtype_limits import RoundingError

_SAMPLE_LENGTH = 1104  # more than two accumulation runs
_SAMPLE_SIZES = 64, 128, 144  # up to more than one tile of any kernel
# A product that omits its low terms, or rounds to TF32, differs by ten times as much.
_MAX_RELATIVE_DIFFERENCE = 3e-5


class _Sample(NamedTuple):
    """Small random arguments for each operation."""

    block: Block
    preprocessing: Preprocessing
    left_vectors: Array  # as long as a column
    right_vectors: Array  # as long as a row


class VerifiedKernels:
    """`fast` kernels until one fails on a sample, and the `portable` ones from then on."""

    def __init__(self, fast: BlockKernels, portable: PortableKernels) -> None:
        self._fast, self._portable, self.backend = fast, portable, portable.backend
        self._verified_operations: set[tuple[Any, ...]] = set()
        self.failure: str | None = None
        self.dtype, self.requires_scaling = fast.dtype, fast.requires_scaling
        self.estimate_gram_seconds = fast.estimate_gram_seconds
        self.estimate_product_seconds = fast.estimate_product_seconds
        self.estimate_gram_product_seconds = fast.estimate_gram_product_seconds

    @property
    def _active(self) -> BlockKernels:
        return self._portable if self.failure else self._fast

    @property
    def is_enabled(self) -> bool:
        return not self.failure and self._fast.is_enabled

    @property
    def name(self) -> str:
        return self._active.name

    def get_gram_block_bytes(self, shape: tuple[int, ...]) -> int:
        return self._active.get_gram_block_bytes(shape)

    @property
    def product_block_bytes(self) -> int:
        return self._active.product_block_bytes

    def get_error_bound(self, *, is_formed: bool) -> RoundingError:
        # After a failure, a pass may have used both implementations.
        bound = self._fast.get_error_bound(is_formed=is_formed)
        return bound.combine_with(self._active.get_error_bound(is_formed=is_formed))

    def compute_statistics(
        self, block: Block, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> tuple[Array, Array]:
        arguments = block, preprocessing
        return self._call_verified(
            "compute_statistics",
            arguments,
            lambda s: (s.block, s.preprocessing),
            with_gram_matrix=with_gram_matrix,
        )

    def compute_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, *, is_transposed: bool
    ) -> Array:
        arguments = block, preprocessing
        return self._call_verified(
            "compute_gram_matrix",
            arguments,
            lambda s: (s.block, s.preprocessing),
            is_transposed=is_transposed,
        )

    def apply_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, vectors: Array, *, is_transposed: bool
    ) -> Array:
        return self._call_verified(
            "apply_gram_matrix",
            (block, preprocessing, vectors),
            lambda s: (
                s.block,
                s.preprocessing,
                s.left_vectors if is_transposed else s.right_vectors,
            ),
            is_transposed=is_transposed,
        )

    def multiply_left(self, block: Block, preprocessing: Preprocessing, vectors: Array) -> Array:
        return self._call_verified(
            "multiply_left",
            (block, preprocessing, vectors),
            lambda s: (s.block, s.preprocessing, s.left_vectors),
        )

    def apply_affine_transform(self, values: Array, transform: AffineTransform) -> Array:
        def select_arguments(sample: _Sample) -> tuple[Any, ...]:
            mean, matrix = sample.preprocessing.mean_high, sample.right_vectors.mT
            return sample.block.values, AffineTransform(mean, matrix, None, matrix[:1, :])

        return self._call_verified("apply_affine_transform", (values, transform), select_arguments)

    def _call_verified(
        self,
        method_name: str,
        arguments: tuple[Any, ...],
        select_sample_arguments: Callable[[_Sample], tuple[Any, ...]],
        **options: bool,
    ) -> Any:
        block, preprocessing = arguments[:2]
        if not isinstance(block, Block):
            block, preprocessing = Block(block), Preprocessing(None)
        # The shape and the terms of the preprocessing select a kernel's code path.
        shape = _select_sample_shape(block.values.shape[1], options.get("is_transposed", False))
        has_terms = tuple(
            [
                term is not None
                for term in (preprocessing.mean_low, preprocessing.scale, block.sqrt_weights)
            ]
        )
        operation = method_name, shape, has_terms, *options.values()
        if operation not in self._verified_operations and not self.failure:
            sample = select_sample_arguments(self._create_sample(shape, has_terms))
            self.failure = self._find_failure(
                operator.methodcaller(method_name, *sample, **options)
            )
            self._verified_operations.add(operation)
        return getattr(self._active, method_name)(*arguments, **options)

    def _find_failure(self, call: Callable[[BlockKernels], Any]) -> str | None:
        try:
            self._compare_results(call(self._fast), call(self._portable))
        except self.backend.memory_errors:
            raise
        except Exception as error:  # such as a missing C compiler, which Triton requires
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            return f"The portable kernels replaced the {self._fast.name} kernels ({cause})."
        return None

    def _create_sample(self, shape: tuple[int, int], has_terms: tuple[bool, ...]) -> _Sample:
        generator, (row_count, column_count) = np.random.default_rng(0), shape

        def sample_array(*array_shape: int, low: float = -1.0) -> Array:
            return self.backend.from_host(generator.uniform(low, 1, array_shape), self.dtype)

        terms = [sample_array(1, column_count, low=0.5) for _ in range(3)]
        terms.append(sample_array(row_count, 1, low=0.5))
        mean_low, scale, sqrt_weights = (
            t if has else None for t, has in zip(terms[1:], has_terms, strict=True)
        )
        return _Sample(
            Block(sample_array(*shape), sqrt_weights),
            Preprocessing(terms[0], mean_low, scale),
            sample_array(16, row_count),
            sample_array(16, column_count),
        )

    def _compare_results(self, actual: Any, expected: Any) -> None:
        if not isinstance(expected, tuple):
            actual, expected = (actual,), (expected,)
        for parts in zip(actual, expected, strict=True):
            result, reference = map(self.backend.to_host, parts)
            difference = abs(result - reference).max() / abs(reference).max()
            if not difference <= _MAX_RELATIVE_DIFFERENCE:
                raise ArithmeticError(f"it differs from the portable result by {difference:.1e}")


def _select_sample_shape(column_count: int, is_transposed: bool) -> tuple[int, int]:
    if is_transposed:
        return _SAMPLE_SIZES[-1], _SAMPLE_LENGTH
    return _SAMPLE_LENGTH, next((n for n in _SAMPLE_SIZES if column_count <= n), _SAMPLE_SIZES[-1])


@functools.cache
def _get_verified_kernels(backend: Backend) -> tuple[VerifiedKernels, ...]:
    portable = get_portable_kernels(backend, backend.float32)
    return tuple(VerifiedKernels(fast, portable) for fast in backend.executor.create_fast_kernels())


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
    return (
        fastest if backend.executor.can_use_fast_kernels(values, matrix, transform.bias) else None
    )
