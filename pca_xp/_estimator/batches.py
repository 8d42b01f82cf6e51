"""An iterable of batches as the argument of `fit`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pca_xp._backends.registry import is_array

_ARRAY_ATTRIBUTES = "shape", "__array__", "__array_interface__", "columns"


def is_batch_iterable(x: Any) -> bool:
    """Return whether `x` yields matrices, like a generator or a list of shards. It reads none."""
    if isinstance(x, list | tuple):  # or else it is a matrix, given by its rows
        return bool(x) and len(getattr(_get_first_item(x[0]), "shape", ())) >= 2
    if is_array(x) or any(hasattr(x, name) for name in _ARRAY_ATTRIBUTES):
        return False
    return isinstance(x, Iterable) and not isinstance(x, Sequence | Mapping | set | frozenset)


def iterate_matrices(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield each batch. Of a tuple such as (rows, labels), yield the first item."""
    index = -1
    for index, batch in enumerate(batches):
        matrix = _get_first_item(batch)
        if isinstance(matrix, Mapping) or len(getattr(matrix, "shape", (0, 0))) != 2:
            kind = (
                f"the shape {tuple(matrix.shape)}" if hasattr(matrix, "shape") else "named fields"
            )
            raise ValueError(
                f"Batch {index} (counting from 0) has {kind}, but each batch must be a matrix of "
                "the shape (n, d). Select and reshape it in a generator."
            )
        yield matrix
    if index < 0:
        raise ValueError("X yields no batch. If it is an exhausted iterator, create a new one.")


def _get_first_item(batch: Any) -> Any:
    is_tuple = (
        isinstance(batch, list | tuple) and batch and len(getattr(batch[0], "shape", ())) >= 2
    )
    return batch[0] if is_tuple else batch
