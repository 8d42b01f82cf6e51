"""PyTorch on CUDA: its 16-bit operations, the launches of the Triton kernels, and its streams."""

import functools
import importlib
from contextlib import nullcontext
from typing import Any

import torch

from pca_xp._backends.arrays import (
    Array,
    Block,
    Preprocessing,
    divide_rounding_up,
    preprocess,
    round_up,
)
from pca_xp._backends.base import Backend
from pca_xp._backends.cuda.split import ALIGNMENT, HalfDType, SplitKernels
from pca_xp._core.dtype_limits import HostArray, RoundingError

_TILE = 128
_MAX_PART_LENGTH = 8192  # rows that one program adds in float32
_MIN_PART_LENGTH = 256
_LARGE_SHARED_MEMORY_BYTES = 200_000


class TorchHalfOps:
    split_bytes_per_element = 30

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def is_enabled(self) -> bool:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation  # with it, `bmm` raises

    def split_block(
        self, block: Block, preprocessing: Preprocessing | None, dtype: HalfDType
    ) -> tuple[Array, Array]:
        values = block.values
        if preprocessing is not None:
            values = preprocess(self._backend, block, preprocessing)
        row_count, column_count = values.shape
        shape = round_up(row_count, ALIGNMENT), round_up(column_count, ALIGNMENT)
        allocate = values.new_empty if shape == values.shape else values.new_zeros
        parts = allocate((2, *shape), dtype=getattr(torch, dtype))
        high, low = parts[:, :row_count, :column_count]
        high.copy_(values)
        torch.sub(values.float(), high, out=low)
        return parts[0], parts[1]

    def multiply_batches(self, left: Array, right: Array) -> Array:
        return torch.bmm(left, right, out_dtype=torch.float32)


class TorchStreamOps:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def create_stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def get_current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def record_event(self, stream: Any) -> Any:
        return stream.record_event()

    def allocate_pinned(self, byte_count: int) -> HostArray:
        return torch.empty(byte_count, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def copy_to_device(self, target: Array, pinned: HostArray, stream: Any) -> None:
        with torch.cuda.stream(stream):
            target.copy_(torch.from_numpy(pinned), non_blocking=True)

    def copy_to_host(self, pinned: HostArray, source: Array) -> None:
        torch.from_numpy(pinned).copy_(source)


class FusedKernels(SplitKernels):
    """Split products whose operands are preprocessed as they are loaded."""

    name = "triton"
    is_enabled = True
    product_block_bytes = 4 << 30  # there is no copy

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, TorchHalfOps(backend))
        properties = torch.cuda.get_device_properties(backend.device)
        self._processor_count = properties.multi_processor_count
        has_large_shared_memory = (
            properties.shared_memory_per_block_optin >= _LARGE_SHARED_MEMORY_BYTES
        )
        self._step = 64 if has_large_shared_memory else 32
        # On Blackwell, Triton 3.6 to 3.8 allocate one more buffer than there are stages.
        self._gram_stage_count = 2 if properties.major == 10 else 3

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
        partials = self._allocate_tensor(shape, torch.float32)
        if not with_gram_matrix:
            self._split_and_sum(block, preprocessing, None, *partials)
            sums, squares = partials.sum(1, dtype=torch.float64)[:, :size]
            return sums, squares
        high, low = self._split_and_sum(block, preprocessing, torch.float16, partials)
        gram_matrix = self._compute_split_gram_matrix(high, low)[:size, :size]
        return partials[0].sum(0, dtype=torch.float64)[:size], gram_matrix

    def _split_for_gram_matrix(
        self, block: Block, preprocessing: Preprocessing
    ) -> tuple[Array, ...]:
        return self._split_and_sum(block, preprocessing, torch.float16)

    def _compute_split_gram_matrix(self, high: Array, low: Array) -> Array:
        length, size = high.shape
        assert length * size < 2**31  # the kernel's offsets are 32-bit integers
        tile_count = size // _TILE * (size // _TILE + 1) // 2
        part_count, part_length = _divide_length(length, tile_count, self._processor_count)
        partials = self._allocate_tensor((part_count, size, size), torch.float32)
        self._launch_kernel(
            "multiply_gram_tiles",
            (tile_count, part_count),
            *(high, low, partials, length, size, *high.stride(), part_length, _TILE, self._step),
            num_warps=8,
            num_stages=self._gram_stage_count,
        )
        return partials[0] if part_count == 1 else partials.sum(0)

    def _compute_narrow_statistics(
        self, block: Block, preprocessing: Preprocessing
    ) -> tuple[Array, Array]:
        row_count, size = block.values.shape
        tile = 64 if size <= 64 else _TILE
        part_count, part_length = _divide_length(row_count, 1, 4 * self._processor_count)
        partials = self._allocate_tensor((part_count, tile + 1, tile), torch.float32)
        self._launch_kernel(
            "multiply_narrow_gram",
            (part_count,),
            *_list_block_arguments(block, preprocessing),
            *(partials, part_length, tile, self._step),
            num_warps=tile // 16,
        )
        total = partials.sum(0, dtype=torch.float64)
        product = total[:size, :size]
        return total[tile, :size], (product + product.mT) / 2

    def _prepare_operand(self, block: Block, preprocessing: Preprocessing | None) -> Any:
        return block.values.shape, _list_block_arguments(block, preprocessing)

    def _multiply_operand(
        self, operand: Any, matrix: Array, *, is_transposed: bool, bias: Array | None = None
    ) -> Array:
        (shape, arguments), (length, vector_count) = operand, matrix.shape
        output_count = shape[1 if is_transposed else 0]
        vector_tile = min(max(1 << (vector_count - 1).bit_length(), 16), _TILE)
        high, low = self._split_and_sum(
            Block(matrix), None, torch.bfloat16, column_tile=vector_tile
        )
        program_count = divide_rounding_up(output_count, _TILE) * (high.shape[1] // vector_tile)
        part_count, part_length = _divide_length(length, program_count, self._processor_count)
        partials = self._allocate_tensor((part_count, output_count, vector_count), torch.float32)
        self._launch_kernel(
            "multiply_vectors",
            (program_count, part_count),
            *(*arguments, high, low, None if bias is None else bias.contiguous(), partials),
            *(vector_count, part_length, is_transposed, _TILE, vector_tile, self._step),
            num_warps=8,
            num_stages=1 if part_length <= _TILE else 3,  # a short loop gains more from occupancy
        )
        return partials[0] if part_count == 1 else partials.sum(0)

    def _split_and_sum(
        self,
        block: Block,
        preprocessing: Preprocessing | None,
        dtype: torch.dtype | None,
        sums: Array | None = None,
        squares: Array | None = None,
        column_tile: int = _TILE,
    ) -> tuple[Array, ...]:
        """Return `high` and `low` in `dtype`, unless that is None, and fill the partial sums."""
        shape = _get_padded_shape(block, column_tile)
        parts = (
            (None, None) if dtype is None else self._allocate_tensor((2, *shape), dtype).unbind()
        )
        self._launch_kernel(
            "split_and_sum",
            (shape[0] // _TILE * (shape[1] // column_tile),),
            *(*_list_block_arguments(block, preprocessing), *parts, sums, squares),
            *(_TILE, column_tile, 16),
        )
        return parts

    def _allocate_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
        return torch.empty(shape, dtype=dtype, device=self.backend.device)

    def _launch_kernel(
        self, name: str, grid: tuple[int, ...], *arguments: Any, **options: int
    ) -> None:
        is_current = torch.cuda.current_device() == self.backend.device.index
        with nullcontext() if is_current else torch.cuda.device(self.backend.device):
            # A fused multiply-add would make `high + low` differ from the rounded value.
            _import_kernel(name)[grid](*arguments, **options, enable_fp_fusion=False)


@functools.cache
def _import_kernel(name: str) -> Any:
    # Importing Triton takes longer than a small fit, which never calls this.
    return getattr(importlib.import_module(f"{__package__}.triton_kernels"), name)


def _get_padded_shape(block: Block, column_tile: int) -> tuple[int, int]:
    return round_up(block.values.shape[0], _TILE), round_up(block.values.shape[1], column_tile)


def _list_block_arguments(block: Block, preprocessing: Preprocessing | None) -> tuple[Any, ...]:
    rows = (
        (None,) * 3 if preprocessing is None else preprocessing.select_columns(block.columns).rows
    )
    terms = (None if term is None else term.contiguous() for term in (*rows, block.sqrt_weights))
    return block.values, *terms, *block.values.shape, *block.values.stride()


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
