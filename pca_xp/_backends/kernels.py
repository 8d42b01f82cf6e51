"""The portable `BlockKernels`: the reference for every other implementation."""

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import (
    AffineTransform,
    Array,
    Block,
    DType,
    Preprocessing,
    center_input,
    preprocess,
)
from pca_xp._core.floating_point import RoundingError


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
        sums = backend.compute_column_sums(weighted)
        if with_gram_matrix:
            return sums, backend.compute_gram_matrix(centered)
        centered *= centered
        return sums, backend.compute_column_sums(centered)

    def compute_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, *, is_transposed: bool
    ) -> Array:
        centered = preprocess(self.backend, block, preprocessing)
        return self.backend.compute_gram_matrix(centered.mT if is_transposed else centered)

    def apply_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, vectors: Array, *, is_transposed: bool
    ) -> Array:
        centered = preprocess(self.backend, block, preprocessing)
        return self.backend.apply_gram_matrix(centered.mT if is_transposed else centered, vectors)

    def multiply_left(self, block: Block, preprocessing: Preprocessing, vectors: Array) -> Array:
        return self.backend.matmul(vectors, preprocess(self.backend, block, preprocessing))

    def apply_affine_transform(self, values: Array, transform: AffineTransform) -> Array:
        backend = self.backend
        centered = center_input(backend, values, transform)
        if transform.second_factor is None:
            return backend.multiply_add(centered, transform.matrix, transform.bias)
        coordinates = backend.matmul(centered, transform.matrix)
        return backend.multiply_add(coordinates, transform.second_factor, transform.bias)
