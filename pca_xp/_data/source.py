"""The interface of data that can be read repeatedly."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, Self

from pca_xp._backends.arrays import Array, DType
from pca_xp._backends.base import Backend
from pca_xp._data.local import LocalSource
from pca_xp._data.partition import Partition, SourceTraits


class Source(Protocol):
    """Raw data of shape (..., n, d), as one or more chunks, each of which is a `LocalSource`."""

    backend: Backend
    stored_dtype: DType
    dtype: DType  # in which the data are fitted

    @property
    def known_shape(self) -> tuple[int, ...]:
        """The shape, with NaN for a row count that only a pass over the data can determine."""

    @property
    def traits(self) -> SourceTraits:
        """The description for the planner. It counts the rows if they are not known."""

    @property
    def is_lazy(self) -> bool:
        """Whether each pass reads or computes the data again."""

    def attach_weights(self, weights: Array) -> Self:
        """Return a copy with validated weights of shape (..., n) in the accumulation dtype."""

    def detach_gradients(self) -> Self:
        """Return the source outside any autograd graph; itself if it is in none."""

    def reduce_chunks[T](
        self,
        function: Callable[[LocalSource], T],
        merge: Callable[[T, T], T],
        *,
        by_columns: bool = False,
        concatenate: Callable[[list[T]], T] | None = None,
    ) -> T:
        """Merge `function(chunk)` in order, over chunks of whole rows, or else of whole columns.

        With `concatenate`, a chunk may be a matrix of only some columns, and that function joins
        the results for the column ranges. `merge` may modify its first argument.
        """

    def map_chunks(
        self, function: Callable[[LocalSource], Array], output_size: int, dtype: DType
    ) -> Array:
        """Stack `function(chunk)`, which has `output_size` values of `dtype` for each row."""

    def limit_blas_threads(self, partition: Partition) -> AbstractContextManager[object]:
        """Return a context for small work that alternates with passes of this `partition`."""
