"""Dask arrays: each chunk is a `LocalSource`, and the results are merged in a tree."""

import copy
import functools
import itertools
import math
import uuid
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from dask.array.utils import meta_from_array

from pca_xp._backends.arrays import Array, DType, split_range
from pca_xp._backends.base import Backend
from pca_xp._backends.registry import get_backend, is_array
from pca_xp._core.errors import NonFiniteError
from pca_xp._data.dense import create_local_source
from pca_xp._data.source import LocalSource, Source, SourceTraits
from pca_xp._data.validation import validate_real_dtype

_FAN_IN = 4


class DaskSource(Source):
    is_scheduled = True

    def __init__(self, array: Any) -> None:
        if not hasattr(array, "to_delayed"):
            raise TypeError(
                "X is a Dask array of the experimental array.query-planning, whose chunks cannot "
                "be read separately. Disable that setting before importing dask.array."
            )
        if math.isnan(array.shape[1]):
            array = array.copy().compute_chunk_sizes()
        self._array, self.known_shape = array, array.shape
        meta = meta_from_array(array)
        self.is_sparse = hasattr(meta, "nnz")
        self.backend = get_backend(meta if is_array(meta) and not self.is_sparse else meta.data)
        validate_real_dtype(self.backend, array.dtype, "X")
        self.stored_dtype = array.dtype
        self.dtype = self.backend.get_working_dtype(array.dtype)

    @property
    def traits(self) -> SourceTraits:
        self._resolve_chunk_sizes()
        traits, (row_chunk_count, column_chunk_count) = super().traits, self._array.numblocks
        # Products against the direction of the chunks would shuffle the data in every step.
        is_by_columns = traits.prefers_transposed and row_chunk_count < column_chunk_count
        return traits._replace(prefers_transposed=is_by_columns)

    def reduce_chunks[T](
        self,
        function: Callable[[LocalSource], T],
        merge: Callable[[T, T], T],
        *,
        by_columns: bool = False,
        concatenate: Callable[[list[T]], T] | None = None,
    ) -> T:
        array = self._array if concatenate else self._rechunk(by_columns=by_columns)
        try:
            trees = self._create_trees(array, function, merge, int(by_columns))
            results = dask.compute(*trees)
        except NonFiniteError as error:
            # Another chunk may have an earlier value.
            raise self.find_nonfinite_value() or error from None
        present = [result for result in results if result is not None]
        if not present:
            return function(
                create_local_source(self.backend.zeros((0, array.shape[1]), self.dtype))
            )
        return concatenate(present) if concatenate and len(present) > 1 else present[0]

    def map_chunks(
        self, function: Callable[[LocalSource], Array], output_size: int, dtype: DType
    ) -> Array:
        empty, array = self.backend.zeros((0, output_size), dtype), self._rechunk(by_columns=False)
        row_offsets = [0, *itertools.accumulate(array.chunks[0])]

        def map_chunk(chunk: Any, block_id: tuple[int, int] = (0, 0)) -> Array:
            result = _process_chunk(function, chunk, None, (row_offsets[block_id[0]], 0))
            return empty if result is None else result

        chunks, name = (array.chunks[0], (output_size,)), _create_task_name("pca-rows")
        return array.map_blocks(map_chunk, chunks=chunks, meta=empty, name=name)

    def find_nonfinite_value(self) -> NonFiniteError | None:
        self._resolve_chunk_sizes()  # the error names a row, so the offsets must be known
        return super().find_nonfinite_value()

    def _resolve_chunk_sizes(self) -> None:
        if math.isnan(self._array.shape[0]):
            self._array = self._array.copy().compute_chunk_sizes()
            self.known_shape = self._array.shape

    def _rechunk(self, *, by_columns: bool) -> Any:
        """Return the array with whole rows (or whole columns) in each chunk."""
        split_axis, whole_axis = (1, 0) if by_columns else (0, 1)
        if self._array.numblocks[whole_axis] == 1:
            return self._array
        self._resolve_chunk_sizes()
        chunk_bytes = math.prod(map(max, self._array.chunks)) * self._array.dtype.itemsize
        max_bytes = max(chunk_bytes, 4 * self.backend.cost_model.block_bytes)
        return self._array.rechunk({split_axis: "auto", whole_axis: -1}, block_size_limit=max_bytes)

    def _create_trees[T](
        self,
        array: Any,
        function: Callable[[LocalSource], T],
        merge: Callable[[T, T], T],
        axis: int,
    ) -> list[Any]:
        """Return tasks that merge `function(chunk)` along `axis`, one for each line of chunks."""
        rows, columns = ([0, *itertools.accumulate(sizes)] for sizes in array.chunks)
        process = functools.partial(_process_chunk, function)
        process = dask.delayed(process, name=_create_task_name("pca-chunk"))
        combine = functools.partial(_merge_results, merge, self.backend)
        combine = dask.delayed(combine, name=_create_task_name("pca-merge"))
        tasks = array.to_delayed()
        for (i, j), chunk in np.ndenumerate(tasks):
            weights = None if self.weights is None else self.weights[rows[i] : rows[i + 1]]
            tasks[i, j] = process(chunk, weights, (rows[i], columns[j] if axis else 0))
        roots = []
        for line in tasks.T if axis == 0 else tasks:
            level = list(line)
            while len(level) > 1:
                level = [combine(*level[group]) for group in split_range(len(level), _FAN_IN)]
            roots.append(level[0])
        return roots


def _process_chunk[T](
    function: Callable[[LocalSource], T], chunk: Any, weights: Array | None, origin: tuple[int, int]
) -> T | None:
    if 0 in chunk.shape:
        return None
    source = create_local_source(chunk)
    source.origin = origin
    with source.backend.enforce_full_precision(), source.backend.executor.disable_threading():
        return function(source if weights is None else source.attach_weights(weights))


def _merge_results(merge: Callable[[Any, Any], Any], backend: Backend, *results: Any) -> Any:
    present = [result for result in results if result is not None]
    if not present:
        return None
    with backend.enforce_full_precision():
        # A task may run twice, and `merge` may modify its first argument.
        first = backend.copy(present[0]) if is_array(present[0]) else copy.copy(present[0])
        return functools.reduce(merge, present[1:], first)


def _create_task_name(prefix: str) -> str:
    """Return a unique name. Dask would otherwise hash the arrays in each closure."""
    return f"{prefix}-{uuid.uuid4().hex}"
