"""What each table format yields: column names, and batches of rows as Arrow arrays."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pca_xp._core.dtype_limits import HostArray


class TextBatch(NamedTuple):
    """One flat array of strings, so that the time for each cell is the same at any column count."""

    row_numbers: HostArray  # in the file, counted from 1
    cells: Any  # row-major

    def get_column(self, index: int) -> Any:
        return self.get_cells([index])

    def get_cells(self, indices: Sequence[int] | HostArray) -> Any:
        """Return the cells of these columns, row-major."""
        column_count = len(self.cells) // len(self.row_numbers)
        if np.array_equal(indices, np.arange(column_count)):
            return self.cells
        row_starts = np.arange(0, len(self.cells), column_count)
        return self.cells.take((row_starts[:, None] + np.asarray(indices, int)).ravel())


class TypedBatch(NamedTuple):
    row_numbers: HostArray
    columns: list[Any]

    def get_column(self, index: int) -> Any:
        return self.columns[index]

    def get_cells(self, indices: Sequence[int] | HostArray) -> Any:
        columns = [self.columns[index].cast(pa.string()) for index in indices]
        cells = pa.concat_arrays(columns or [pa.array([], pa.string())])
        return cells.take(np.arange(len(cells)).reshape(-1, len(self.row_numbers)).T.ravel())


type Batch = TextBatch | TypedBatch


class BatchReader(NamedTuple):
    names: list[str] | None  # None if there is no header
    dtypes: list[Any]
    batches: Iterator[Batch]  # none of them is empty
    row_name_count: int = 0  # leading columns that the format marks as row names
    row_unit: str = "row"  # what `row_numbers` count
    delimiter: str = ""
    header_number: int | None = None  # in `row_unit`; 0 for no header; None for a typed format
    notes: tuple[str, ...] = ()  # for the report
    label_cells: list[str] | None = None  # the row that --label selects with --transpose
