"""The arithmetic on one block of data: its interface, its portable reference, and its selection."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pca_xp._backends.arrays import (
    AffineTransform,
    Array,
    Block,
    DType,
    Preprocessing,
    center_input,
    preprocess,
)
from pca_xp._backends.base import Backend
from pca_xp._core.dtype_limits import RoundingError

_SAMPLE_LENGTH = 1104  # more than two accumulation runs
_SAMPLE_SIZES = 64, 128, 144  # up to more than one tile of any kernel
# A product that omits its low terms, or rounds to TF32, differs by ten times as much.
_MAX_RELATIVE_DIFFERENCE = 3e-5
_OPERATION_NAMES = {
    *("compute_statistics", "compute_gram_matrix", "apply_gram_matrix"),
    *("multiply_left", "apply_affine_transform"),
}


class BlockKernels(Protocol):
    """Arithmetic on a raw block. Below, X is the block after `preprocessing`; vectors are rows.

    A kernel receives the raw values, so that it can center and multiply in one read.
    """

    @property
    def name(self) -> str: ...

    @property
    def backend(self) -> Backend: ...

    @property
    def dtype(self) -> DType:
        """The dtype of the preprocessing and of the vectors."""

    @property
    def is_enabled(self) -> bool:
        """Whether the current settings of the library permit these kernels."""

    @property
    def requires_scaling(self) -> bool:
        """Whether Gram matrices require X within `FLOAT16_MAGNITUDES`."""

    def get_gram_block_bytes(self, shape: tuple[int, ...]) -> int:
        """Return the preferred size of a block for a Gram matrix of data of this `shape`."""

    @property
    def product_block_bytes(self) -> int:
        """The preferred size of a block for the other operations."""

    def get_error_bound(self, *, is_formed: bool) -> RoundingError:
        """Return the rounding of `compute_gram_matrix`, or else that of products with vectors."""

    def estimate_gram_seconds(self, length: int, size: int, batch_size: int) -> float:
        """Estimate a pass that forms the Gram matrices of `size` vectors of `length` elements."""

    def estimate_product_seconds(self, element_count: float, vector_count: int) -> float:
        """Estimate a pass of `multiply_left` or `apply_affine_transform`."""

    def estimate_gram_product_seconds(self, element_count: float, vector_count: int) -> float:
        """Estimate a pass of `apply_gram_matrix`."""

    def compute_statistics(
        self, block: Block, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> tuple[Array, Array]:
        """Return the weighted column sums of X, and either XᵀX or its diagonal."""

    def compute_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, *, is_transposed: bool
    ) -> Array:
        """Return XᵀX, or XXᵀ if `is_transposed`, in `dtype` or a more precise one."""

    def apply_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, vectors: Array, *, is_transposed: bool
    ) -> Array:
        """Return `vectors @ XᵀX`, or `vectors @ XXᵀ` if `is_transposed`."""

    def multiply_left(self, block: Block, preprocessing: Preprocessing, vectors: Array) -> Array:
        """Return `vectors @ X`."""

    def apply_affine_transform(self, values: Array, transform: AffineTransform) -> Array:
        """Return the image of each row of `values`."""


class PortableKernels:
    """Preprocess a block into a temporary array of `dtype`, and multiply that."""

    name = "portable"
    requires_scaling = False

    def __init__(self, backend: Backend, dtype: DType) -> None:
        self.backend, self.dtype = backend, dtype
        self._bits = backend.get_bits(dtype)
        self._error_bound = RoundingError.from_bits(self._bits)

    @property
    def is_enabled(self) -> bool:
        return True

    @property
    def product_block_bytes(self) -> int:
        return self.backend.cost_model.block_bytes

    def get_gram_block_bytes(self, shape: tuple[int, ...]) -> int:
        return self.backend.cost_model.block_bytes

    def get_error_bound(self, *, is_formed: bool) -> RoundingError:
        return self._error_bound

    def estimate_gram_seconds(self, length: int, size: int, batch_size: int) -> float:
        model, element_count = self.backend.cost_model, batch_size * length * size
        flop_count = element_count * size * (1 if size >= model.min_symmetric_size else 2)
        memory_seconds = 3.5 * model.estimate_memory_seconds(element_count, self._bits)
        return flop_count / model.flop_rates[self._bits] + memory_seconds

    def estimate_product_seconds(self, element_count: float, vector_count: int) -> float:
        model = self.backend.cost_model
        centering_seconds = 2 * model.estimate_memory_seconds(element_count, self._bits)
        return centering_seconds + self._estimate_matmul_seconds(element_count, vector_count)

    def estimate_gram_product_seconds(self, element_count: float, vector_count: int) -> float:
        first_seconds = self.estimate_product_seconds(element_count, vector_count)
        return first_seconds + self._estimate_matmul_seconds(element_count, vector_count)

    def _estimate_matmul_seconds(self, element_count: float, vector_count: int) -> float:
        model = self.backend.cost_model
        return model.estimate_product_seconds(element_count, vector_count, self._bits)

    def compute_statistics(
        self, block: Block, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> tuple[Array, Array]:
        backend = self.backend
        weighted = centered = preprocess(backend, block, preprocessing)
        if block.sqrt_weights is not None:
            weighted = centered * backend.cast(block.sqrt_weights, centered.dtype)
        sums = backend.linalg.compute_column_sums(weighted)
        if with_gram_matrix:
            return sums, backend.linalg.compute_gram_matrix(centered)
        centered *= centered
        return sums, backend.linalg.compute_column_sums(centered)

    def compute_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, *, is_transposed: bool
    ) -> Array:
        centered = preprocess(self.backend, block, preprocessing)
        return self.backend.linalg.compute_gram_matrix(centered.mT if is_transposed else centered)

    def apply_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, vectors: Array, *, is_transposed: bool
    ) -> Array:
        centered = preprocess(self.backend, block, preprocessing)
        return self.backend.linalg.apply_gram_matrix(
            centered.mT if is_transposed else centered, vectors
        )

    def multiply_left(self, block: Block, preprocessing: Preprocessing, vectors: Array) -> Array:
        return self.backend.linalg.matmul(vectors, preprocess(self.backend, block, preprocessing))

    def apply_affine_transform(self, values: Array, transform: AffineTransform) -> Array:
        backend = self.backend
        centered = center_input(backend, values, transform)
        if transform.second_factor is None:
            return backend.linalg.multiply_add(centered, transform.matrix, transform.bias)
        coordinates = backend.linalg.matmul(centered, transform.matrix)
        return backend.linalg.multiply_add(coordinates, transform.second_factor, transform.bias)


@functools.cache
def get_portable_kernels(backend: Backend, dtype: DType) -> PortableKernels:
    return PortableKernels(backend, dtype)


class VerifiedKernels:
    """`fast` kernels until one fails on a sample, and the `portable` ones from then on.

    Each code path is verified at its first use, because compiling all of them would take seconds.
    """

    def __init__(self, fast: BlockKernels, portable: PortableKernels) -> None:
        self._fast, self._portable, self.requires_scaling = fast, portable, fast.requires_scaling
        self._verified_paths: set[tuple[Any, ...]] = set()
        self.failure: str | None = None

    def __getattr__(self, name: str) -> Any:
        if name in _OPERATION_NAMES:
            return functools.partial(self._call_verified, name)
        return getattr(self._portable if self.failure else self._fast, name)

    def get_error_bound(self, *, is_formed: bool) -> RoundingError:
        bound = self._fast.get_error_bound(is_formed=is_formed)
        if not self.failure:
            return bound
        # A pass may have used both implementations.
        return bound.combine_with(self._portable.get_error_bound(is_formed=is_formed))

    def _call_verified(self, name: str, *arguments: Any, **options: bool) -> Any:
        block, preprocessing = arguments[:2]
        if name == "apply_affine_transform":
            block, preprocessing = Block(block), Preprocessing(mean_high=None)
        # The shape and the terms of the preprocessing select a kernel's code path.
        is_transposed = options.get("is_transposed", False)
        size = next((n for n in _SAMPLE_SIZES if block.values.shape[1] <= n), _SAMPLE_SIZES[-1])
        shape = (_SAMPLE_SIZES[-1], _SAMPLE_LENGTH) if is_transposed else (_SAMPLE_LENGTH, size)
        terms = preprocessing.mean_low, preprocessing.scale, block.sqrt_weights
        has_terms = tuple([term is not None for term in terms])
        path = name, shape, has_terms, *options.values()
        if path not in self._verified_paths and not self.failure:
            sample = self._create_sample(name, shape, has_terms, is_transposed)
            self.failure = self._find_failure(operator.methodcaller(name, *sample, **options))
            self._verified_paths.add(path)
        return getattr(self._portable if self.failure else self._fast, name)(*arguments, **options)

    def _create_sample(
        self, name: str, shape: tuple[int, int], has_terms: tuple[bool, ...], is_transposed: bool
    ) -> tuple[Any, ...]:
        """Return small random arguments for the operation `name`."""
        generator, (row_count, column_count) = np.random.default_rng(0), shape

        def sample_array(*array_shape: int, low: float = -1.0) -> Array:
            return self.backend.from_host(generator.uniform(low, 1, array_shape), self.dtype)

        values, mean = sample_array(*shape), sample_array(1, column_count, low=0.5)
        if name == "apply_affine_transform":
            matrix = sample_array(16, column_count).mT
            return values, AffineTransform(mean, matrix, second_factor=None, bias=matrix[:1, :])
        term_shapes = (1, column_count), (1, column_count), (row_count, 1)
        mean_low, scale, sqrt_weights = (
            sample_array(*term_shape, low=0.5) if has_term else None
            for term_shape, has_term in zip(term_shapes, has_terms, strict=True)
        )
        arguments = (
            Block(values, sqrt_weights),
            Preprocessing(mean_high=mean, mean_low=mean_low, scale=scale),
        )
        if name in ("compute_statistics", "compute_gram_matrix"):
            return arguments
        is_left = is_transposed or name == "multiply_left"
        return *arguments, sample_array(16, row_count if is_left else column_count)

    def _find_failure(self, call: Callable[[BlockKernels], Any]) -> str | None:
        try:
            results = call(self._fast), call(self._portable)
            pairs = zip(*results, strict=True) if isinstance(results[0], tuple) else [results]
            for actual, expected in (map(self.backend.to_host, pair) for pair in pairs):
                error = abs(actual - expected).max() / abs(expected).max()
                if not error <= _MAX_RELATIVE_DIFFERENCE:
                    raise ArithmeticError(f"it differs from the portable result by {error:.1e}")
        except self.backend.memory_errors:
            raise
        except Exception as failure:  # such as a missing C compiler, which Triton requires
            cause = " ".join(f"{type(failure).__name__}: {failure}".split())[:300]
            return f"The portable kernels replaced the {self._fast.name} kernels ({cause})."
        return None


@functools.cache
def _get_verified_kernels(backend: Backend) -> tuple[VerifiedKernels, ...]:
    portable = get_portable_kernels(backend, backend.float32)
    return tuple(VerifiedKernels(fast, portable) for fast in backend.executor.create_fast_kernels())


def get_fast_kernels(backend: Backend) -> tuple[BlockKernels, ...]:
    """Return the kernels for one dense matrix that is fitted in float32, except disabled ones."""
    return tuple([k for k in _get_verified_kernels(backend) if k.is_enabled and not k.failure])


def get_kernel_failures(backend: Backend) -> tuple[str, ...]:
    return tuple([kernels.failure for kernels in _get_verified_kernels(backend) if kernels.failure])


def select_fast_transform_kernels(
    backend: Backend, values: Array, transform: AffineTransform, *, is_mean_folded: bool
) -> BlockKernels | None:
    """Return the kernels that apply `transform` to `values` faster than the portable ones."""
    candidates, matrix = get_fast_kernels(backend), transform.matrix
    if not candidates or values.ndim != 2 or matrix.dtype != backend.float32:
        return None
    sizes = math.prod(values.shape), matrix.shape[1]
    portable = get_portable_kernels(backend, backend.float32)
    if is_mean_folded and values.dtype == matrix.dtype:
        portable_seconds = backend.cost_model.estimate_product_seconds(*sizes, 32)
    else:
        portable_seconds = portable.estimate_product_seconds(*sizes)
    fastest = min(candidates, key=lambda kernels: kernels.estimate_product_seconds(*sizes))
    is_faster = fastest.estimate_product_seconds(*sizes) < portable_seconds
    if not is_faster or backend.get_working_dtype(values.dtype) != backend.float32:
        return None
    is_plain = backend.executor.can_use_fast_kernels(values, matrix, transform.bias)
    return fastest if is_plain else None
