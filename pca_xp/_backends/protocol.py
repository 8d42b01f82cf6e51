"""The interface between the passes over the data and the arithmetic on one block."""

from typing import Protocol

from pca_xp._backends.base import Backend
from pca_xp._backends.preprocessing import AffineTransform, Array, Block, DType, Preprocessing
from pca_xp._core.floating_point import RoundingError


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
