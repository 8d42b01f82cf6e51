"""One range of blocks for each thread, with BLAS limited to one thread.

BLAS parallelizes a narrow product poorly, and centering not at all. The thread count is the one
that BLAS would use, so `OMP_NUM_THREADS` and threadpoolctl apply.

With OpenBLAS's own threads the limit is process-wide, and threadpoolctl lets only the thread that
set it restore it. With MKL or OpenMP, the limit is thread-local. Both kinds are set here.
"""

import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from pca_xp._backends.arrays import split_range_evenly
from pca_xp._backends.executor import Executor, reduce_sequentially, track_progress

type Restore = Callable[[], object]


class RefCountedOverride:
    """A context whose first entry applies the override and whose last exit restores the setting."""

    def __init__(self, apply_override: Callable[[], Restore]) -> None:
        self._apply_override = apply_override
        self._restore: Restore = lambda: None
        self._reference_count = 0
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._restore = self._apply_override()
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._restore()

    def _reset_after_fork(self) -> None:
        # The threads that held references do not exist in a forked child.
        self._lock = threading.Lock()
        if self._reference_count:
            self._reference_count = 0
            self._restore()


_original_thread_counts: list[int] = []  # has one element while the limit is active
_thread_state = threading.local()


def _get_controller() -> Any:
    return _create_controller(has_scipy="scipy.linalg" in sys.modules)  # SciPy loads its own BLAS


@functools.cache
def _create_controller(*, has_scipy: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _get_thread_count() -> int:
    return min((library.num_threads for library in _get_controller().lib_controllers), default=1)


def _apply_process_limit() -> Restore:
    """Set the limit from a thread that outlives every fit that shares it."""
    active_limit: Future[Any] = Future()
    released, process_id = threading.Event(), os.getpid()

    def hold_limit() -> None:
        try:
            with _get_controller().limit(limits=1) as limit:
                active_limit.set_result(limit)
                released.wait()
        except Exception as error:
            active_limit.set_exception(error)

    def restore_limit() -> None:
        if os.getpid() == process_id:
            released.set()
            owner_thread.join()
        else:  # a forked child inherits the limit, but not its thread
            with active_limit.result():
                pass
        _original_thread_counts.clear()

    owner_thread = threading.Thread(target=hold_limit, name="pca_xp BLAS limit", daemon=True)
    _original_thread_counts[:] = [_get_thread_count()]
    try:
        owner_thread.start()
        active_limit.result()
    except BaseException:
        released.set()
        _original_thread_counts.clear()
        raise
    return restore_limit


_process_limit = RefCountedOverride(_apply_process_limit)


@contextmanager
def limit_blas_to_one_thread() -> Iterator[None]:
    if getattr(_thread_state, "is_limited", False):
        yield
        return
    with _process_limit, _get_controller().limit(limits=1):
        _thread_state.is_limited = True
        try:
            yield
        finally:
            _thread_state.is_limited = False


def get_available_thread_count() -> int:
    """Return the user's BLAS thread count, or 1 if the limit has no effect."""
    thread_count = _get_thread_count()
    if getattr(_thread_state, "is_limited", False) and thread_count > 1:
        return 1
    return max([thread_count, *_original_thread_counts])


_is_worker = contextvars.ContextVar("is_worker", default=False)


class _CancelledError(Exception):
    """Another thread raised an exception, or the user interrupted."""


def select_worker_count(block_count: int) -> int:
    """Return the thread count for `block_count` blocks; 1 if most cores would be idle."""
    if block_count < 2 or _is_worker.get():
        return 1
    available_count = get_available_thread_count()
    return min(block_count, available_count) if 2 * block_count > available_count else 1


@contextmanager
def disable_threading() -> Iterator[None]:
    token = _is_worker.set(True)
    try:
        with limit_blas_to_one_thread():
            yield
    finally:
        _is_worker.reset(token)


def reduce_in_threads[Item, T](
    function: Callable[[Item], T],
    items: Sequence[Item],
    merge: Callable[[T, T], T],
    advance: Callable[[], object],
    worker_count: int,
) -> T:
    """Reduce with a fixed range of `items` for each thread, so that results are repeatable."""
    cancelled, submitted = threading.Event(), threading.Event()

    def finish_item() -> None:
        advance()
        if cancelled.is_set():
            raise _CancelledError

    def reduce_range(indices: slice) -> T:
        # The pool does not join a thread whose start was interrupted, so none may begin before.
        submitted.wait()
        if cancelled.is_set():
            raise _CancelledError
        with disable_threading():
            return reduce_sequentially(function, items[indices], merge, finish_item)

    own_range, *other_ranges = split_range_evenly(len(items), worker_count)
    with disable_threading(), ThreadPoolExecutor(worker_count - 1) as pool:
        try:
            futures = [
                pool.submit(contextvars.copy_context().run, reduce_range, indices)
                for indices in other_ranges
            ]
            submitted.set()
            result = reduce_range(own_range)
            for future in futures:
                result = merge(result, future.result())
            return result
        finally:
            cancelled.set()
            submitted.set()


class ThreadedExecutor(Executor):
    def reduce_blocks[Item, T](
        self,
        function: Callable[[Item], T],
        items: Sequence[Item],
        merge: Callable[[T, T], T],
        *,
        max_workers: int | None = None,
    ) -> T:
        worker_count = select_worker_count(min(len(items), max_workers or len(items)))
        if worker_count == 1:
            return super().reduce_blocks(function, items, merge)
        with track_progress(len(items)) as advance:
            return reduce_in_threads(function, items, merge, advance, worker_count)

    def limit_blas_threads(self, max_workers: int) -> AbstractContextManager[object]:
        # BLAS threads spin after each call, and would occupy a core during the next pass.
        is_threaded = select_worker_count(max_workers) > 1
        return limit_blas_to_one_thread() if is_threaded else nullcontext()

    def disable_threading(self) -> AbstractContextManager[object]:
        return disable_threading()
