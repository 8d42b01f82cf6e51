"""`BlockKernels` that launch the fused Triton kernels, for PyTorch and for CuPy."""

import functools
import importlib
import importlib.util
import math
from typing import Any, NamedTuple, Protocol

from pca_xp._backends.base import Backend
from pca_xp._backends.cuda.split import HalfDType, HalfOps, SplitKernels
from pca_xp._backends.preprocessing import Array, Block, Preprocessing
from pca_xp._backends.protocol import BlockKernels
from pca_xp._core.floating_point import RoundingError
from pca_xp._core.slicing import divide_rounding_up, round_up

_TILE = 128
_MAX_PART_LENGTH = 8192  # rows that one program adds in float32
_MIN_PART_LENGTH = 256
_LARGE_SHARED_MEMORY_BYTES = 200_000


class DeviceProperties(NamedTuple):
    compute_capability: tuple[int, int]
    processor_count: int
    shared_memory_bytes: int  # that one program may use


class LaunchOps(HalfOps, Protocol):
    """What Triton needs from the library that owns the arrays."""

    def get_device_properties(self) -> DeviceProperties: ...

    def allocate_array(self, shape: tuple[int, ...], dtype_name: str) -> Array: ...

    def get_strides(self, x: Array) -> tuple[int, ...]:
        """Return them in elements."""

    def get_pointer(self, x: Array, dtype_name: str) -> Any:
        """Return the kernel argument for an array from `allocate_array`."""

    def launch_kernel(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        """Launch on the current stream of the arrays' device."""


class FusedKernels(SplitKernels):
    """Split products whose operands are preprocessed as they are loaded."""

    name = "triton"
    is_enabled = True
    product_block_bytes = 4 << 30  # there is no copy
    _ops: LaunchOps

    def __init__(self, backend: Backend, ops: LaunchOps) -> None:
        super().__init__(backend, ops)
        capability, self._processor_count, shared_memory_bytes = ops.get_device_properties()
        self._step = 64 if shared_memory_bytes >= _LARGE_SHARED_MEMORY_BYTES else 32
        # On Blackwell, Triton 3.6 to 3.8 allocate one more buffer than there are stages.
        self._gram_stage_count = 2 if capability[0] == 10 else 3

    def get_gram_block_bytes(self, shape: tuple[int, ...]) -> int:
        # Only a wide block has a split copy, which is as large as it is in float32, plus padding.
        return self.product_block_bytes if shape[1] <= _TILE else 1 << 29

    def get_error_bound(self, *, is_formed: bool) -> RoundingError:
        bound = super().get_error_bound(is_formed=is_formed)
        return bound._replace(per_eigenvalue=2e-7) if is_formed else bound

    def estimate_gram_seconds(self, length: int, size: int, batch_size: int) -> float:
        model, padded_size = self.backend.cost_model, round_up(size, 64)
        flop_count = 3.6 * length * padded_size * (padded_size + _TILE)
        memory_seconds = model.estimate_memory_seconds(
            length * padded_size, 32 if size <= _TILE else 64
        )
        return flop_count / model.flop_rates[16] + memory_seconds + 8 * model.call_seconds

    def estimate_product_seconds(self, element_count: float, vector_count: int) -> float:
        model = self.backend.cost_model
        arithmetic_seconds = 10 * element_count * vector_count / model.flop_rates[16]
        memory_seconds = model.estimate_memory_seconds(element_count, 32)
        return max(arithmetic_seconds, memory_seconds) + 8 * model.call_seconds

    def estimate_gram_product_seconds(self, element_count: float, vector_count: int) -> float:
        return 2 * self.estimate_product_seconds(element_count, vector_count)

    def compute_statistics(
        self, block: Block, preprocessing: Preprocessing, *, with_gram_matrix: bool
    ) -> tuple[Array, Array]:
        size = block.values.shape[1]
        if with_gram_matrix and size <= _TILE:
            return self._compute_narrow_statistics(block, preprocessing)
        padded_rows, padded_size = _get_padded_shape(block, _TILE)
        shape = 1 if with_gram_matrix else 2, padded_rows // _TILE, padded_size
        partials = self._ops.allocate_array(shape, "float32")
        if not with_gram_matrix:
            self._split_and_sum(block, preprocessing, None, partials[0], partials[1])
            sums, squares = (self._sum_parts(partials[i], "float64")[:size] for i in range(2))
            return sums, squares
        high, low = self._split_and_sum(block, preprocessing, "float16", partials)
        gram_matrix = self._compute_split_gram_matrix(high, low)[:size, :size]
        return self._sum_parts(partials[0], "float64")[:size], gram_matrix

    def _split_for_gram_matrix(
        self, block: Block, preprocessing: Preprocessing
    ) -> tuple[Array, ...]:
        return self._split_and_sum(block, preprocessing, "float16")

    def _compute_split_gram_matrix(self, high: Array, low: Array) -> Array:
        length, size = high.shape
        assert length * size < 2**31  # the kernel's offsets are 32-bit integers
        tile_count = size // _TILE * (size // _TILE + 1) // 2
        part_count, part_length = _divide_length(length, tile_count, self._processor_count)
        partials = self._ops.allocate_array((part_count, size, size), "float32")
        self._launch_kernel(
            "multiply_gram_tiles",
            (tile_count, part_count),
            *(high, low, partials, length, size, *self._ops.get_strides(high)),
            *(part_length, _TILE, self._step),
            num_warps=8,
            num_stages=self._gram_stage_count,
        )
        return self._sum_parts(partials, "float32")

    def _compute_narrow_statistics(
        self, block: Block, preprocessing: Preprocessing
    ) -> tuple[Array, Array]:
        row_count, size = block.values.shape
        tile = 64 if size <= 64 else _TILE
        part_count, part_length = _divide_length(row_count, 1, 4 * self._processor_count)
        partials = self._ops.allocate_array((part_count, tile + 1, tile), "float32")
        self._launch_kernel(
            "multiply_narrow_gram",
            (part_count,),
            *self._list_block_arguments(block, preprocessing),
            *(partials, part_length, tile, self._step),
            num_warps=tile // 16,
        )
        total = self._sum_parts(partials, "float64")
        product = total[:size, :size]
        return total[tile, :size], (product + product.mT) / 2

    def _prepare_operand(self, block: Block, preprocessing: Preprocessing | None) -> Any:
        return block.values.shape, self._list_block_arguments(block, preprocessing)

    def _multiply_operand(
        self, operand: Any, matrix: Array, *, is_transposed: bool, bias: Array | None = None
    ) -> Array:
        (shape, arguments), (length, vector_count) = operand, matrix.shape
        output_count = shape[1 if is_transposed else 0]
        vector_tile = min(max(1 << (vector_count - 1).bit_length(), 16), _TILE)
        high, low = self._split_and_sum(Block(matrix), None, "bfloat16", column_tile=vector_tile)
        program_count = divide_rounding_up(output_count, _TILE) * (high.shape[1] // vector_tile)
        part_count, part_length = _divide_length(length, program_count, self._processor_count)
        partials = self._ops.allocate_array((part_count, output_count, vector_count), "float32")
        self._launch_kernel(
            "multiply_vectors",
            (program_count, part_count),
            *(*arguments, *(self._ops.get_pointer(part, "bfloat16") for part in (high, low))),
            *(None if bias is None else self.backend.to_contiguous(bias), partials),
            *(vector_count, part_length, is_transposed, _TILE, vector_tile, self._step),
            num_warps=8,
            num_stages=1 if part_length <= _TILE else 3,  # a short loop gains more from occupancy
        )
        return self._sum_parts(partials, "float32")

    def _split_and_sum(
        self,
        block: Block,
        preprocessing: Preprocessing | None,
        dtype: HalfDType | None,
        sums: Array | None = None,
        squares: Array | None = None,
        column_tile: int = _TILE,
    ) -> tuple[Array, ...]:
        """Return `high` and `low` in `dtype`, unless that is None, and fill the partial sums."""
        shape, ops = _get_padded_shape(block, column_tile), self._ops
        parts = () if dtype is None else tuple([ops.allocate_array(shape, dtype) for _ in range(2)])
        pointers = (None, None) if dtype is None else [ops.get_pointer(x, dtype) for x in parts]
        self._launch_kernel(
            "split_and_sum",
            (shape[0] // _TILE * (shape[1] // column_tile),),
            *(*self._list_block_arguments(block, preprocessing), *pointers, sums, squares),
            *(_TILE, column_tile, 16),
        )
        return parts

    def _sum_parts(self, partials: Array, dtype_name: str) -> Array:
        """Add along the first axis. CuPy's own reduction is slow, and PyTorch's copies to cast."""
        part_count, *shape = partials.shape
        if part_count == 1 and dtype_name == "float32":
            return partials[0]
        total, size = self._ops.allocate_array(tuple(shape), dtype_name), math.prod(shape)
        step, tile = (4, 512) if size >= 512 * self._processor_count else (64, 32)
        grid = (divide_rounding_up(size, tile),)
        self._launch_kernel("sum_parts", grid, partials, total, part_count, size, step, tile)
        return total

    def _list_block_arguments(
        self, block: Block, preprocessing: Preprocessing | None
    ) -> tuple[Any, ...]:
        rows = (
            (None,) * 3
            if preprocessing is None
            else preprocessing.select_columns(block.columns)[:3]
        )
        to_contiguous, values = self.backend.to_contiguous, block.values
        terms = (
            None if term is None else to_contiguous(term) for term in (*rows, block.sqrt_weights)
        )
        return values, *terms, *values.shape, *self._ops.get_strides(values)

    def _launch_kernel(
        self, name: str, grid: tuple[int, ...], *arguments: Any, **options: int
    ) -> None:
        # A fused multiply-add would make `high + low` differ from the rounded value.
        options["enable_fp_fusion"] = False
        self._ops.launch_kernel(_import_kernel(name), grid, arguments, options)


def create_tensor_core_kernels(backend: Backend, ops: LaunchOps) -> list[BlockKernels]:
    kernels: list[BlockKernels] = [SplitKernels(backend, ops)]
    return [*kernels, FusedKernels(backend, ops)] if importlib.util.find_spec("triton") else kernels


@functools.cache
def _import_kernel(name: str) -> Any:
    # Importing Triton takes longer than a small fit, which never calls this.
    return getattr(importlib.import_module(f"{__package__}.triton_kernels"), name)


def _get_padded_shape(block: Block, column_tile: int) -> tuple[int, int]:
    return round_up(block.values.shape[0], _TILE), round_up(block.values.shape[1], column_tile)


@functools.lru_cache(maxsize=256)
def _divide_length(length: int, program_count: int, processor_count: int) -> tuple[int, int]:
    """Return the count and the length of the parts that keep every processor busy."""
    min_count = divide_rounding_up(length, _MAX_PART_LENGTH)

    def estimate_duration(count: int) -> float:
        wave_count = divide_rounding_up(count * program_count, processor_count)
        return wave_count * (length / count + _MIN_PART_LENGTH)  # each part has a fixed cost

    counts = range(min_count, min_count + 2 * processor_count // program_count + 1)
    part_length = round_up(divide_rounding_up(length, min(counts, key=estimate_duration)), 64)
    return divide_rounding_up(length, part_length), part_length
