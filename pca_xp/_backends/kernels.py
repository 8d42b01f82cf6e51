"""The arithmetic on one block of data: its interface, and the portable reference for it."""

import functools
from typing import Protocol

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
