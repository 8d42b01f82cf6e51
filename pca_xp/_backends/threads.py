"""One run of blocks for each thread, with BLAS held to one thread.

BLAS threads a narrow product badly and cannot help with centring at all. The number of threads is
the one that BLAS would use, so `OMP_NUM_THREADS` and threadpoolctl govern these too.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pca_xp._backends.base import Item, T, fold
from pca_xp._backends.blas_limit import available_threads, one_blas_thread

_in_worker = contextvars.ContextVar("in_worker", default=False)


class _AbandonedError(Exception):
    """Another thread failed, or the user interrupted."""


def workers_for(blocks: int) -> int:
    """Threads for that many blocks; 1 where they would leave most cores to stand idle."""
    if blocks < 2 or _in_worker.get():
        return 1
    available = available_threads()
    return min(blocks, available) if 2 * blocks > available else 1


@contextmanager
def single_threaded() -> Iterator[None]:
    token = _in_worker.set(True)
    try:
        with one_blas_thread():
            yield
    finally:
        _in_worker.reset(token)


def fold_in_threads(
    function: Callable[[Item], T],
    items: Sequence[Item],
    merge: Callable[[T, T], T],
    advance: Callable[[], object],
    workers: int,
) -> T:
    """`fold`, with a fixed share of `items` for each thread so that results repeat exactly."""
    abandoned = threading.Event()

    def after_item() -> None:
        advance()
        if abandoned.is_set():
            raise _AbandonedError

    def work(run: Sequence[Item]) -> T:
        with single_threaded():
            return fold(function, run, merge, after_item)

    edges = [len(items) * worker // workers for worker in range(workers + 1)]
    own, *others = (items[start:stop] for start, stop in itertools.pairwise(edges))
    with single_threaded(), ThreadPoolExecutor(workers - 1) as pool:
        try:
            futures = [pool.submit(contextvars.copy_context().run, work, run) for run in others]
            result = work(own)
            for future in futures:
                result = merge(result, future.result())
            return result
        finally:
            abandoned.set()
