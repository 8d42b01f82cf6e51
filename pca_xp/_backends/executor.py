"""The resources of a device, and the loops over blocks that use them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from pca_xp._backends.arrays import Array
from pca_xp._backends.hardware import get_host_memory_bytes
from pca_xp._core.progress import track_progress

if TYPE_CHECKING:
    from pca_xp._backends.base import Backend


class Executor:
    """The `executor` of a backend. By default, it runs one block after another."""

    def __init__(self, backend: "Backend") -> None:
        self.backend, self.xp, self.device = backend, backend.xp, backend.device

    def get_total_memory_bytes(self) -> float:
        """Return the memory that this process may use on the device; infinity if unknown."""
        return get_host_memory_bytes() if self.backend.cost_model.name == "cpu" else math.inf

    def get_free_memory_bytes(self) -> float:
        """Return the memory that this process can still allocate there, as far as that is known."""
        return self.get_total_memory_bytes()

    def synchronize(self) -> None:
        """Wait for the current stream, so that any other stream may read its results."""

    def is_capturing(self) -> bool:
        """Return whether the current stream records a CUDA graph instead of running its work."""
        return False

    def create_stream_ops(self) -> Any:
        """Return the `StreamOps` of a CUDA device; otherwise None."""

    def create_fast_kernels(self) -> Sequence[Any]:
        """Return the `BlockKernels` for float32 that may be faster than the portable ones."""
        return ()

    def can_use_fast_kernels(self, *operands: Array) -> bool:
        """Return whether kernels that have no derivative and cannot be traced may read these."""
        return not self.is_capturing()  # their first use reads from the device

    def can_slice_rows(self, x: Array) -> bool:
        """Return whether a function of the rows of `x` may be applied a block at a time."""
        return not self.backend.is_transformed(x)  # autograd would retain every block anyway

    def create_shard_reader(self, x: Array) -> Callable[[slice, slice], Array] | None:
        """If `x` spans several devices, return a function that gathers a block on one of them."""
        return None

    def reduce_blocks[Item, T](
        self,
        function: Callable[[Item], T],
        items: Sequence[Item],
        merge: Callable[[T, T], T],
        *,
        max_workers: int | None = None,
    ) -> T:
        """Merge `function(item)` over `items`, in order. `merge` may modify its first argument."""
        if len(items) == 1:
            return function(items[0])
        with track_progress(len(items)) as advance:
            return reduce_sequentially(function, items, merge, advance)

    def map_blocks(
        self,
        function: Callable[[slice], Array],
        slices: Sequence[slice],
        shape: tuple[int, ...],
        max_workers: int | None = None,
    ) -> Array:
        """Return the array of `shape` whose rows are `function(rows)` for each of `slices`."""
        result = self.xp.empty(shape, dtype=function(slice(0, 1)).dtype, device=self.device)

        def write_rows(rows: slice) -> None:
            result[..., rows, :] = function(rows)

        self.reduce_blocks(write_rows, slices, lambda *_: None, max_workers=max_workers)
        return result

    def limit_blas_threads(self, max_workers: int) -> AbstractContextManager[object]:
        """Return a context for small work that alternates with passes on `max_workers` threads."""
        return nullcontext()

    def disable_threading(self) -> AbstractContextManager[object]:
        """Return a context for work that a scheduler already runs on every core."""
        return nullcontext()


def reduce_sequentially[Item, T](
    function: Callable[[Item], T],
    items: Sequence[Item],
    merge: Callable[[T, T], T],
    advance: Callable[[], object],
) -> T:
    result = function(items[0])
    advance()
    for item in items[1:]:
        result = merge(result, function(item))
        advance()
    return result
