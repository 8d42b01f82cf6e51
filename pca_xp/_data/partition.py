"""How a source describes itself to the planner, and how a pass divides it into blocks."""

import math
from collections.abc import Callable
from typing import NamedTuple

from pca_xp._backends.arrays import Array
from pca_xp._backends.base import Backend
from pca_xp._backends.linalg import MAX_RUN_LENGTH
from pca_xp._core.slicing import divide_rounding_up, round_up, split_range

# Beyond this size BLAS parallelizes a product well, and one result for each thread is expensive.
_MAX_THREADED_GRAM_SIZE = 1200


class SourceTraits(NamedTuple):
    row_count: int
    feature_count: int
    bits: int  # of the dtype in which the data are fitted
    element_count: float  # dense elements that cost as much as one product with the data
    prefers_transposed: bool  # whether an iteration on the data should use XXᵀ instead of XᵀX
    batch_size: int = 1
    is_dense: bool = False  # whether its blocks are dense arrays on one device
    is_plain: bool = False  # see `Executor.can_use_fast_kernels`
    is_small: bool = False  # see `LocalSource.is_small`
    is_sparse: bool = False
    is_centered: bool = False  # whether the mean has been subtracted already
    is_lazy: bool = False  # each pass reads or computes the data again
    read_seconds_per_element: float = 0.0  # of loading the data again for each pass
    requires_centering: bool = True  # whether each product makes a centered copy of the data
    sparse_gram_flop_count: float = math.inf  # of XᵀX from sparse products


class Partition(NamedTuple):
    by_columns: bool = False
    min_block_length: int = 64  # the fewest rows (or columns) that amortize a block's overhead
    max_workers: int | None = None
    block_bytes: int | None = None  # None for the cost model's

    @classmethod
    def for_gram_matrix(
        cls, size: int, length: int, *, by_columns: bool = False, block_bytes: int | None = None
    ) -> "Partition":
        """Return the partition of a pass that turns each block into a `size` × `size` matrix."""
        # Each worker holds a few such matrices, which must stay small relative to the data.
        max_workers = max(length // (4 * size), 1) if size <= _MAX_THREADED_GRAM_SIZE else 1
        return cls(by_columns, min(4 * size, MAX_RUN_LENGTH), max_workers, block_bytes)

    def split_axis(self, backend: Backend, length: int, line_bytes: int) -> list[slice]:
        """Return slices of similar sizes for `length` rows (or columns) of `line_bytes` each."""
        model = backend.cost_model
        block_length = (self.block_bytes or model.block_bytes) // max(line_bytes, 1)
        if length <= block_length:
            return [slice(0, length)]
        min_length = min(self.min_block_length, model.max_block_bytes // line_bytes)
        block_count = divide_rounding_up(length, max(block_length, min_length, 1))
        if block_count > 1 and self.max_workers != 1 and model.can_thread_blocks:
            block_count += block_count % 2
        step = divide_rounding_up(length, block_count)
        if step > 64:  # a round number divides evenly among threads
            step = round_up(step, 16 if step < 4096 else 512)
        return split_range(length, step)


BY_ROWS = Partition()


def add_in_place(total: Array, part: Array) -> Array:
    total += part
    return total


def select_product_merge(backend: Backend, length: int) -> Callable[[Array, Array], Array]:
    """Return the function that adds the products of blocks that have `length` rows in all."""
    if length <= 16 * MAX_RUN_LENGTH:
        return add_in_place
    return lambda total, part: add_in_place(backend.cast(total, backend.accumulation_dtype), part)
