"""The memory of a device, the loops over blocks that use it, and their progress bars."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pca_xp._backends.arrays import Array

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

    def create_shard_reader(self, x: Array) -> Callable[[slice, slice], Array]:
        """Return a function that gathers a block of `x` on one device, if `is_sharded`."""
        raise NotImplementedError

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


_bar_options: ContextVar[dict[str, Any] | None] = ContextVar("bar_options", default=None)


def create_progress_bar(**options: Any) -> Any:
    """Return a `tqdm` bar that by default appears after half a second and clears itself."""
    from tqdm.auto import tqdm  # its import would slow every start

    return tqdm(**{"delay": 0.5, "leave": False, **options})


@contextmanager
def progress(**options: Any) -> Iterator[None]:
    """Show a bar for each long pass over the data inside a `with` block.

    Parameters
    ----------
    **options
        Arguments of `tqdm`. By default a bar appears after half a second, and clears itself.
    """
    token = _bar_options.set({"unit": "block", **options})
    try:
        yield
    finally:
        _bar_options.reset(token)


@contextmanager
def track_progress(block_count: int) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each block."""
    options = _bar_options.get()
    if options is None:
        yield lambda: None
        return
    token = _bar_options.set(None)  # a nested pass draws no bar
    try:
        with create_progress_bar(total=block_count, **options) as bar:
            yield bar.update
    finally:
        _bar_options.reset(token)


def get_host_memory_bytes(root: Path = Path("/")) -> float:
    """Return the size of the physical memory, or a lower limit of a Linux control group."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _list_limit_files(root):
        with suppress(OSError, ValueError):  # the file is absent, or contains "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _list_limit_files(root: Path) -> list[Path]:
    """Return the files of this process's groups and their ancestors, in cgroup v2 and v1."""
    membership, paths = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            relative = Path(group.lstrip("/"))
            paths += [mount / directory / name for directory in (relative, *relative.parents)]
    return paths
