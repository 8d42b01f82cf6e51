"""Float32-accurate products from 16-bit ones, written over one primitive.

Each operand is split into `high + low`, and the product of the two low terms is dropped (Ootomo
and Yokota 2022, "Recovering single precision accuracy from Tensor Cores while surpassing the FP32
theoretical peak performance"). Gram matrices use float16, which keeps 22 bits but requires scaled
input. Products with vectors use bfloat16, which keeps 16 bits and has the range of float32.

Tensor cores truncate when they accumulate, so their error grows linearly with the length of a
product. Long products are therefore computed in short runs, which are added with rounding.
"""

from typing import Any, Literal, Protocol

from pca_xp._backends.arrays import (
    AffineTransform,
    Array,
    Block,
    Preprocessing,
    divide_rounding_up,
    split_range,
)
from pca_xp._backends.base import Backend
from pca_xp._backends.kernels import PortableKernels
from pca_xp._core.dtype_limits import RoundingError

MIN_COMPUTE_CAPABILITY = (8, 0)  # the first with bfloat16 tensor cores
GRAM_RUN_LENGTH = 512
VECTOR_RUN_LENGTH = 1024
ALIGNMENT = 8  # cuBLAS uses its fastest kernels only for multiples of 16 bytes
_LOW_TERM_RUN_LENGTH = 16_384  # these terms are 2,048 times smaller, and so is their error
_MAX_PARTIAL_ELEMENTS = 1 << 27
_MAX_BATCH_SIZE = 32_768

type HalfDType = Literal["float16", "bfloat16"]


class HalfOps(Protocol):
    """The 16-bit operations of one library."""

    @property
    def split_bytes_per_element(self) -> int:
        """The memory traffic of `split_block`."""

    @property
    def is_enabled(self) -> bool:
        """Whether the current settings of the library permit `multiply_batches`."""

    def split_block(
        self, block: Block, preprocessing: Preprocessing | None, dtype: HalfDType
    ) -> tuple[Array, Array]:
        """Return `high` and `low` in row-major order, zero-padded to multiples of `ALIGNMENT`."""

    def multiply_batches(self, left: Array, right: Array) -> Array:
        """Return `left @ right` in float32, for two 16-bit arrays with three axes."""


class SplitKernels(PortableKernels):
    """`BlockKernels` for one matrix in float32, from library calls alone."""

    name = "split"
    requires_scaling = True

    def __init__(
        self, backend: Backend, ops: HalfOps, gram_run_length: int = GRAM_RUN_LENGTH
    ) -> None:
        super().__init__(backend, backend.float32)
        self._ops, self._gram_run_length = ops, gram_run_length

    @property
    def is_enabled(self) -> bool:
        return self._ops.is_enabled

    def get_error_bound(self, *, is_formed: bool) -> RoundingError:
        # Truncation shrinks all entries by similar factors. Only the differences between those
        # factors, about a third of them, move a small eigenvalue by more than its own rtol.
        truncation = RoundingError(per_diagonal=0.0, per_eigenvalue=1e-6 if is_formed else 2e-6)
        return super().get_error_bound(is_formed=is_formed).combine_with(truncation)

    def estimate_gram_seconds(self, length: int, size: int, batch_size: int) -> float:
        model, element_count = self.backend.cost_model, length * size
        partial_bytes = 8 * size / self._gram_run_length
        byte_count = element_count * (self._ops.split_bytes_per_element + 10 + partial_bytes)
        arithmetic_seconds = 4 * element_count * size / model.flop_rates[16]
        return arithmetic_seconds + byte_count / model.bandwidth + 30 * model.call_seconds

    def estimate_product_seconds(self, element_count: float, vector_count: int) -> float:
        model = self.backend.cost_model
        split_seconds = element_count * self._ops.split_bytes_per_element / model.bandwidth
        return split_seconds + self._estimate_matmul_seconds(element_count, vector_count)

    def _estimate_matmul_seconds(self, element_count: float, vector_count: int) -> float:
        model = self.backend.cost_model
        seconds = 3 * model.estimate_product_seconds(element_count, vector_count, 16)
        return seconds + 25 * model.call_seconds

    def compute_statistics(
        self, block: Block, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> tuple[Array, Array]:
        if not with_gram_matrix:
            return super().compute_statistics(block, preprocessing, with_gram_matrix=False)
        size = block.values.shape[1]
        high, low = self._split_for_gram_matrix(block, preprocessing)
        sums = self._compute_weighted_sums(block, high, low)[:size]
        return sums, self._compute_split_gram_matrix(high, low)[:size, :size]

    def compute_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, *, is_transposed: bool
    ) -> Array:
        size = block.values.shape[0 if is_transposed else 1]
        high, low = self._split_for_gram_matrix(block, preprocessing)
        if is_transposed:
            high, low = high.mT, low.mT
        return self._compute_split_gram_matrix(high, low)[:size, :size]

    def apply_gram_matrix(
        self, block: Block, preprocessing: Preprocessing, vectors: Array, *, is_transposed: bool
    ) -> Array:
        operand = self._prepare_operand(block, preprocessing)
        images = self._multiply_operand(operand, vectors.mT, is_transposed=is_transposed)
        return self._multiply_operand(operand, images, is_transposed=not is_transposed).mT

    def multiply_left(self, block: Block, preprocessing: Preprocessing, vectors: Array) -> Array:
        operand = self._prepare_operand(block, preprocessing)
        return self._multiply_operand(operand, vectors.mT, is_transposed=True).mT

    def apply_affine_transform(self, values: Array, transform: AffineTransform) -> Array:
        mean, matrix, second_factor, bias, _ = transform
        operand = self._prepare_operand(
            Block(values), None if mean is None else Preprocessing(mean)
        )
        if second_factor is None:
            return self._multiply_operand(operand, matrix, is_transposed=False, bias=bias)
        coordinates = self._multiply_operand(operand, matrix, is_transposed=False)
        return self.backend.linalg.multiply_add(coordinates, second_factor, bias)

    def _split_for_gram_matrix(
        self, block: Block, preprocessing: Preprocessing
    ) -> tuple[Array, ...]:
        return self._ops.split_block(block, preprocessing, "float16")

    def _prepare_operand(self, block: Block, preprocessing: Preprocessing | None) -> Any:
        """Return X in the form that `_multiply_operand` takes."""
        return block.values.shape, *self._ops.split_block(block, preprocessing, "bfloat16")

    def _multiply_operand(
        self, operand: Any, matrix: Array, *, is_transposed: bool, bias: Array | None = None
    ) -> Array:
        """Return `X @ matrix + bias`, or `Xᵀ @ matrix + bias` if `is_transposed`."""
        shape, high, low = operand
        if not is_transposed:
            high, low = high.mT, low.mT
        matrix_high, matrix_low = self._ops.split_block(Block(matrix), None, "bfloat16")
        product = self._multiply_in_runs(low, matrix_high, _LOW_TERM_RUN_LENGTH)
        product += self._multiply_in_runs(high, matrix_low, _LOW_TERM_RUN_LENGTH)
        product += self._multiply_in_runs(high, matrix_high, VECTOR_RUN_LENGTH)
        product = product[: shape[1 if is_transposed else 0], : matrix.shape[1]]
        return product if bias is None else product + bias

    def _compute_split_gram_matrix(self, high: Array, low: Array) -> Array:
        cross_term = self._multiply_in_runs(high, low, _LOW_TERM_RUN_LENGTH)
        gram_matrix = cross_term + cross_term.mT
        gram_matrix += self._multiply_in_runs(high, high, self._gram_run_length)
        return gram_matrix

    def _compute_weighted_sums(self, block: Block, high: Array, low: Array) -> Array:
        backend, factors = self.backend, block.sqrt_weights
        if factors is None:
            factors = backend.zeros((block.values.shape[0], 1), self.dtype) + 1
        max_factor = backend.xp.max(factors) + 2.0**-100  # float16 holds only a narrow range
        normalized = Block(backend.cast(factors / max_factor, self.dtype))
        factors_high, factors_low = self._ops.split_block(normalized, None, "float16")
        sums = self._multiply_in_runs(factors_high, high, self._gram_run_length)
        sums += self._multiply_in_runs(factors_high, low, _LOW_TERM_RUN_LENGTH)
        if block.sqrt_weights is not None:
            sums += self._multiply_in_runs(factors_low, high, _LOW_TERM_RUN_LENGTH)
        return backend.cast(sums[0, :], backend.accumulation_dtype) * max_factor

    def _multiply_in_runs(self, left: Array, right: Array, run_length: int) -> Array:
        """Return `leftᵀ @ right`, accumulating at most `run_length` rows in one 16-bit product."""
        backend, length = self.backend, left.shape[0]
        shape = left.shape[1], right.shape[1]
        batch_size = min(max(_MAX_PARTIAL_ELEMENTS // (shape[0] * shape[1]), 1), _MAX_BATCH_SIZE)
        stop = length - length % run_length
        remainder = [slice(stop, length)] if stop < length else []
        total = None
        for rows in [*split_range(stop, batch_size * run_length), *remainder]:
            run_count = divide_rounding_up(rows.stop - rows.start, run_length)
            left_runs = left[rows].reshape(run_count, -1, shape[0])
            right_runs = right[rows].reshape(run_count, -1, shape[1])
            partials = self._ops.multiply_batches(left_runs.mT, right_runs)
            part = partials[0] if run_count == 1 else backend.linalg.sum_batch(partials)
            if total is None:
                total = part
            else:
                total += part
        return total
