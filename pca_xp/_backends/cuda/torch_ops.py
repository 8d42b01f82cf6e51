"""The 16-bit operations and the CUDA streams of PyTorch."""

from typing import Any

import torch

from pca_xp._backends.arrays import Array, Block, Preprocessing, preprocess
from pca_xp._backends.base import Backend
from pca_xp._backends.cuda.split import ALIGNMENT, HalfDType
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.slicing import round_up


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
