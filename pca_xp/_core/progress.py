"""Optional progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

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
