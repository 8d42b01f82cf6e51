"""The 16-bit operations of PyTorch."""

import torch

from pca_xp._backends.base import Backend
from pca_xp._backends.cuda.split import ALIGNMENT, HalfDType
from pca_xp._backends.preprocessing import Array, Block, Preprocessing, preprocess
from pca_xp._core.slicing import round_up


class TorchHalfOps:
    split_bytes_per_element = 30

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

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
