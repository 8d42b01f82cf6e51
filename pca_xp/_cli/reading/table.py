"""The result of reading a file: a memory-mapped matrix with its metadata."""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pca_xp._backends.arrays import split_range
from pca_xp._backends.executor import create_progress_bar
from pca_xp._cli.reading.options import ReadOptions, select_columns
from pca_xp._core.dtype_limits import HostArray
from pca_xp._data.frames import format_names

_CACHED_BLOCK_ELEMENTS = 1 << 17
_MAX_PENDING_ITEMS = 3


@dataclass(frozen=True)
class Table:
    values: HostArray  # (n, d), less `offsets`
    feature_names: list[str] | None
    format_row: Callable[[int], str]  # from an index to its location in the file, such as "line 5"
    format_feature: Callable[[int], str]  # likewise, such as "column 'a'"
    # (d,). Integers beyond 2**53 are exact in float64 only relative to a nearby value.
    offsets: HostArray | None = None
    has_header: bool = False  # if False, `feature_names` are generated
    passthrough_columns: Any = None  # an Arrow table of row names and labels, copied to the scores
    label_name: str | None = None
    is_empty_row: HostArray | None = None  # (n,): True if every cell of the file's row is blank
    skip_reasons: dict[str, str] = field(default_factory=dict)  # by column name
    header_description: str = ""
    notes: tuple[str, ...] = ()

    def format_location(self, row: int, feature: int) -> str:
        parts = self.format_row(row), self.format_feature(feature)
        return ", ".join(sorted(parts, key=lambda part: part.startswith("column")))

    def transpose_axes(self) -> Self:
        return replace(
            self,
            values=self.values.T,
            feature_names=None,
            format_row=self.format_feature,
            format_feature=self.format_row,
            is_empty_row=None,
            header_description=f"transposed, {self.header_description}".removesuffix(", "),
        )

    def select_features(self, indices: Sequence[int], dtype: Any = None) -> Self:
        """Return the features at `indices`. A range of them in the same `dtype` is not copied."""
        format_feature, dtype = self.format_feature, dtype or self.values.dtype
        values, positions = self.values[:, indices[0] : indices[-1] + 1], np.array(indices)
        if (np.diff(positions) != 1).any() or dtype != values.dtype:
            values = write_memmap(
                self.iterate_row_slices("selecting"),
                lambda rows: self.values[rows].take(positions, axis=1).astype(dtype, copy=False),
            )
        return replace(
            self,
            values=values,
            feature_names=self.feature_names and [self.feature_names[i] for i in indices],
            format_feature=lambda feature: format_feature(indices[feature]),
            offsets=None if self.offsets is None else self.offsets[positions],
        )

    def drop_rows(self, is_dropped: HostArray, *notes: str) -> Self:
        """Return the other rows, with `notes` if any row is dropped. A range is not copied."""
        if not is_dropped.any():
            return self
        format_row, passthrough = self.format_row, self.passthrough_columns
        indices = np.flatnonzero(is_kept := ~is_dropped)
        values = self.values[indices[0] : indices[-1] + 1]
        if len(values) > len(indices):
            slices = self.iterate_row_slices("selecting")
            values = write_memmap(slices, lambda rows: self.values[rows][is_kept[rows]])
        return replace(
            self,
            values=values,
            format_row=lambda row: format_row(int(indices[row])),
            passthrough_columns=passthrough.filter(is_kept) if passthrough else None,
            is_empty_row=None if self.is_empty_row is None else self.is_empty_row[is_kept],
            notes=(*self.notes, *notes),
        )

    def count_missing_values(self) -> HostArray:
        """Return the count of each row."""
        blocks = (self.values[rows] for rows in self.iterate_row_slices("checking"))
        return np.concatenate([np.isnan(block).sum(axis=1) for block in blocks])

    def iterate_row_slices(
        self, description: str, max_elements: int = _CACHED_BLOCK_ELEMENTS
    ) -> Iterator[slice]:
        """Yield the rows of each block, with a progress bar."""
        row_count, feature_count = self.values.shape
        with create_row_progress_bar(description, row_count) as progress_bar:
            for rows in split_range(row_count, max(max_elements // feature_count, 1)):
                yield rows
                progress_bar.update(rows.stop - rows.start)

    def format_report(self) -> str:
        """Return the shape, the used and skipped columns, and what else was left out."""
        row_count, feature_count = self.values.shape
        suffix = f" ({self.header_description})" if self.header_description else ""
        lines = [f"{row_count:,} rows, {feature_count:,} columns{suffix}"]
        if self.feature_names:
            lines.append(f"Used: {format_names(self.feature_names, 40)}")
        names_by_reason = defaultdict(list)
        for name, reason in self.skip_reasons.items():
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            lines.append(f"Skipped ({reason}): {format_names(names, len(names))}")
        return "\n".join([*lines, *self.notes])


def create_array_table(values: HostArray, options: ReadOptions) -> Table:
    """Return the table of an array, all of whose cells are data. The fit rejects any NaN."""
    if options.label_column:
        raise ValueError("--label requires a table. All columns of an array are data.")
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"the array has the shape {values.shape} and the dtype {values.dtype}. Pass real "
            "numbers in the shape (n, d)."
        )
    table = Table(
        values=values,
        feature_names=None,
        format_row=lambda row: f"row {row + 1}",
        format_feature=lambda index: f"column {index + 1}",
    )
    if options.selected_columns or options.skipped_columns:
        names = make_names_unique([""] * values.shape[1])
        indices, reasons = select_columns(names, options)
        skip_reasons = {names[index]: reason for index, reason in reasons.items()}
        table = replace(table, feature_names=names, skip_reasons=skip_reasons)
        table = table.select_features(indices)
    table = table.transpose_axes() if options.transpose else table
    return table if options.missing_policy == "error" else apply_missing_policy(table, options)


def apply_missing_policy(table: Table, options: ReadOptions) -> Table:
    """Keep, drop or reject the rows that have missing values. An empty row is never rejected."""
    counts = table.count_missing_values()
    if not (is_incomplete := counts > 0).any():
        return table
    if options.missing_policy == "drop":
        if is_incomplete.all():
            raise ValueError("every row has a missing value. Exclude such columns with --skip.")
        note = f"Dropped {is_incomplete.sum():,} row(s) with missing values"
        return table.drop_rows(is_incomplete, note)
    unobserved_rows = np.flatnonzero(counts == table.values.shape[1])
    if options.missing_policy == "keep":
        notes = [f"Imputed {counts.sum():,} missing value(s) in {is_incomplete.sum():,} row(s)"]
        outcome = "row(s) have no observed value and get the column means"
    else:
        if table.is_empty_row is not None:
            is_incomplete &= ~table.is_empty_row
        if is_incomplete.any():
            row = int(is_incomplete.argmax())
            feature = int(np.isnan(table.values[row]).argmax())
            raise ValueError(format_nonfinite_value(table, row, feature, options))
        notes, outcome = [], "empty row(s) have NaN as scores"
    if len(unobserved_rows):
        location = table.format_row(int(unobserved_rows[0]))
        notes.append(f"{len(unobserved_rows):,} {outcome}; the first is {location}")
    return replace(table, notes=(*table.notes, *notes))


def format_nonfinite_value(table: Table, row: int, feature: int, options: ReadOptions) -> str:
    """Return the error message for a value that is missing or infinite."""
    location = table.format_location(row, feature)
    if np.isinf(table.values[row, feature]):
        return f"{location} is infinite. Correct it."
    return (
        f"{location} has a missing value. Pass --drop-missing to drop such rows, or --skip to "
        f"exclude the column. {options.imputation_hint}"
    ).strip()


def write_memmap[T](items: Iterable[T], create_block: Callable[[T], HostArray]) -> HostArray:
    """Return the stacked blocks of `items`, mapped from a temporary file that has no name.

    A second thread creates and writes each block, in order, while the next items are read.
    """

    def write_block(item: T) -> tuple[tuple[int, ...], Any]:
        block = np.ascontiguousarray(create_block(item))
        file.write(block.ravel().data)
        return block.shape, block.dtype

    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as executor:
        futures = []
        for item in items:
            futures.append(executor.submit(write_block, item))
            if len(futures) > _MAX_PENDING_ITEMS:
                futures[-1 - _MAX_PENDING_ITEMS].result()
        shapes, dtypes = zip(*(future.result() for future in futures), strict=True)
        file.flush()
        shape = sum(shape[0] for shape in shapes), shapes[0][1]
        return np.memmap(file, dtypes[0], "r", shape=shape) if all(shape) else np.empty(shape)


def create_row_progress_bar(description: str, row_count: int | None = None) -> Any:
    """Return a progress bar that counts rows. It is disabled unless stderr is a terminal."""
    return create_progress_bar(desc=description, total=row_count, unit=" rows", disable=None)


def format_column(name: str) -> str:
    return name if re.fullmatch(r"column \d+", name) else f"column {name!r}"


def make_names_unique(names: list[str], default_name: str = "column") -> list[str]:
    """Append the number of each name that is empty or repeated, until all names differ."""
    counts, unique_names = Counter(names), list(names)
    used_names = {name for name, count in counts.items() if count == 1}
    for index, name in enumerate(names):
        if not name or counts[name] > 1:
            unique_name = f"{name or default_name} {index + 1}"
            while unique_name in used_names:
                unique_name += f" {index + 1}"
            used_names.add(unique_name)
            unique_names[index] = unique_name
    return unique_names
