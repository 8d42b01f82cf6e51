"""The cells that every table format yields, and their conversion to numbers."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pca_xp._cli.reading.table import format_column
from pca_xp._core.dtype_limits import HostArray

_MISSING_VALUE_TOKENS = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", ".", "..", "***"]
)
_MINUS_SIGNS = "\u2212\u2013"
_GROUPING_CHARACTERS = "' \u00a0\u202f\u2019"
# Both are keyed by decimal mark. The syntax is valid for both `re` and Arrow.
_THOUSANDS_SEPARATORS = {".": f"[,{_GROUPING_CHARACTERS}]", ",": f"[.{_GROUPING_CHARACTERS}]"}
NUMBER_PATTERNS = {
    mark: (
        rf"^[-+{_MINUS_SIGNS}]?(([1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+|[0-9]+)(\{mark}[0-9]*)?"
        rf"|\{mark}[0-9]+)([eE][-+]?[0-9]+)?$"
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}
_ANY_NUMBER_PATTERN = "|".join(NUMBER_PATTERNS.values())
_INFINITY_PATTERN = r"^[-+]?(?i:inf(inity)?)$"
_match_number = re.compile(_ANY_NUMBER_PATTERN).match
_match_placeholder = re.compile(
    r"n\.? ?[ad]\.?|n/d|<? ?(bdl|lo[dq])|missing|unknown|error|-+|[-+]?inf(inity)?|#\S+[!?]"
    r"|[<>≤≥] ?[\d.,]+",
    re.IGNORECASE,
).fullmatch
_MAX_EXAMPLE_COUNT = 200


class Batch(NamedTuple):
    """Consecutive rows. Text is one flat array, so that a cell costs the same at any width."""

    row_numbers: HostArray  # in the file, counted from 1
    is_empty: HostArray  # True for a row of blank cells
    cells: Any = None  # the strings of a text format, row-major
    columns: Sequence[Any] = ()  # the arrays of a typed format

    def get_column(self, index: int) -> Any:
        return self.columns[index] if self.columns else self.get_text(np.array([index]))

    def get_text(self, indices: HostArray) -> Any:
        """Return the cells of these columns as strings, row-major."""
        if self.columns:
            cells = pa.concat_arrays([self.columns[index].cast(pa.string()) for index in indices])
            return cells.take(np.arange(len(cells)).reshape(len(indices), -1).T.ravel())
        column_count = len(self.cells) // len(self.row_numbers)
        if np.array_equal(indices, np.arange(column_count)):
            return self.cells
        row_starts = np.arange(0, len(self.cells), column_count)
        return self.cells.take((row_starts[:, None] + indices).ravel())


class TableSource(NamedTuple):
    """An open table of any format."""

    names: list[str] | None  # None if there is no header
    dtypes: list[Any]
    batches: Iterator[Batch]  # each has at least one row
    row_name_count: int = 0  # leading columns that the format marks as row names
    row_unit: str = "row"  # what `row_numbers` count
    delimiter: str = ""
    header_description: str = ""
    notes: tuple[str, ...] = ()  # for the report
    label_cells: list[str] | None = None  # the row that --label selects with --transpose


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING_VALUE_TOKENS


def is_number(cell: str) -> bool:
    return bool(_match_number(cell.strip()))


def is_name(cell: str) -> bool:
    """Return whether `cell` is text other than a substitute for a number, such as n.d. or <0.5."""
    return not (is_missing(cell) or is_number(cell) or _match_placeholder(cell.strip()))


def is_numeric_dtype(dtype: Any) -> bool:
    predicates = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean
    return pa.types.is_null(dtype) or any(predicate(dtype) for predicate in predicates)


def normalize_cells(text: Any) -> Any:
    """Return the strings without surrounding whitespace, and null for each missing value."""
    text = pc.utf8_trim_whitespace(text)
    is_token = pc.is_in(pc.ascii_lower(text), pa.array(_MISSING_VALUE_TOKENS))
    return pc.if_else(is_token, None, text)


def match_cells(text: Any, pattern: str) -> HostArray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


class ColumnParser:
    """Converts columns to float64, with NaN for missing values and for text, and counts both.

    A column that has text in `first_batch` cannot be a feature, so it is only counted. The first
    batch that contains a decimal mark determines it for all.
    """

    def __init__(
        self,
        source: TableSource,
        names: list[str],
        indices: list[int],
        first_batch: Batch,
        decimal_mark: str | None,
    ) -> None:
        self._source, self._names, self._decimal_mark = source, names, decimal_mark
        # The following are indexed by the file's column.
        is_numeric = {dtype: is_numeric_dtype(dtype) for dtype in set(source.dtypes)}
        self._is_typed = np.array([is_numeric[dtype] for dtype in source.dtypes])
        self.number_counts, self.text_counts = np.zeros((2, len(names)), int)
        self.offsets = np.full(len(names), np.nan)  # NaN until a column has a value
        self.first_text: dict[int, tuple[int, list[str]]] = {}  # its row number, and examples
        self._count_cells(first_batch, [index for index in indices if not self._is_typed[index]])
        self.number_counts[:] = self.text_counts[:] = 0  # `parse_batch` counts this batch again
        self.indices = np.array([index for index in indices if index not in self.first_text], int)

    def parse_batch(self, batch: Batch) -> HostArray:
        """Return the values of the columns at `indices`, less their `offsets`."""
        self._count_cells(batch, text_indices := list(self.first_text))
        is_typed = self._is_typed[self.indices]
        is_parsed = ~is_typed & np.isin(self.indices, text_indices, invert=True)
        if is_parsed.any() and is_parsed.all():
            block = self._parse_text(batch, self.indices)
        else:
            block = np.full((len(self.indices), len(batch.row_numbers)), np.nan).T
            if is_parsed.any():
                block[:, is_parsed] = self._parse_text(batch, self.indices[is_parsed])
            for position in np.flatnonzero(is_typed).tolist():
                column = batch.get_column(self.indices[position])
                block[:, position] = column.cast(pa.float64(), safe=False)
        self.number_counts[self.indices] += len(block)
        if not np.isfinite(block).all():
            self._reject_cells(batch, self.indices, np.isinf(block), "is infinite. Correct it.")
            self.number_counts[self.indices] -= np.isnan(block).sum(axis=0)
        return self._subtract_offsets(batch, block)

    def format_cell(self, row_number: int, index: int) -> str:
        return f"{self._source.row_unit} {row_number}, {format_column(self._names[index])}"

    def _count_cells(self, batch: Batch, indices: list[int]) -> None:
        """Count the numbers and the text of these columns, without converting them."""
        if indices:
            text = normalize_cells(batch.get_text(np.array(indices)))
            is_valid = self._find_text(batch, np.array(indices), text, _ANY_NUMBER_PATTERN)
            self.number_counts[indices] += is_valid.reshape(-1, len(indices)).sum(axis=0)

    def _parse_text(self, batch: Batch, indices: HostArray) -> HostArray:
        text = batch.get_text(indices)
        if self._decimal_mark is None and re.search(rb"[.,]", memoryview(text.buffers()[2])):
            self._decimal_mark = self._detect_decimal_mark(batch, indices, normalize_cells(text))
        if self._decimal_mark != ",":
            with suppress(pa.ArrowInvalid):  # it is raised unless all cells are plain numbers
                text[:1000].cast(pa.float64())  # a failing cast is slow, so a few cells go first
                return _cast_to_matrix(text, len(indices))
        text = normalize_cells(text)
        if self._decimal_mark != ",":
            with suppress(pa.ArrowInvalid):
                return _cast_to_matrix(text, len(indices))
        is_valid = self._find_text(batch, indices, text, NUMBER_PATTERNS[self._decimal_mark or "."])
        text = text if is_valid.all() else pc.if_else(is_valid, text, None)
        return _cast_to_matrix(self._convert_to_plain(text), len(indices))

    def _convert_to_plain(self, text: Any) -> Any:
        """Return the numbers with decimal points and no thousands separators."""
        text = pc.replace_substring_regex(
            text, _THOUSANDS_SEPARATORS[self._decimal_mark or "."], ""
        )
        text = pc.replace_substring_regex(text, f"^[{_MINUS_SIGNS}]", "-")
        return pc.replace_substring(text, ",", ".")

    def _find_text(self, batch: Batch, indices: HostArray, text: Any, pattern: str) -> HostArray:
        """Return which cells match the number `pattern`, and record the others that are present."""
        is_valid = match_cells(text, f"{pattern}|{_INFINITY_PATTERN}")
        is_text = (np.asarray(text.is_valid()) & ~is_valid).reshape(-1, len(indices))
        self.text_counts[indices] += is_text.sum(axis=0)
        for position in np.flatnonzero(is_text.any(axis=0)).tolist():
            if (index := int(indices[position])) not in self.first_text:
                rows = np.flatnonzero(is_text[:, position])
                rows = rows[:: len(rows) // _MAX_EXAMPLE_COUNT + 1]
                examples = text.take(rows * len(indices) + position).to_pylist()
                self.first_text[index] = int(batch.row_numbers[rows[0]]), examples
        return is_valid

    def _detect_decimal_mark(self, batch: Batch, indices: HostArray, text: Any) -> str | None:
        """Return the mark, if a number has one. Raises ValueError if 1.250 has two readings."""

        def match_matrix(pattern: str) -> HostArray:
            return match_cells(text, pattern).reshape(-1, len(indices))

        is_point, is_comma = (match_matrix(NUMBER_PATTERNS[mark]) for mark in ".,")
        point_majority = int(is_point.sum()) - int(is_comma.sum())
        if point_majority > 0:
            return "."
        has_point, is_either = match_matrix(r"\."), is_point & is_comma
        if point_majority < 0:  # programs write 1.250 in any locale, so its own column must decide
            is_ambiguous = is_either & has_point & ~(is_comma & ~is_point).any(axis=0)
        else:
            is_ambiguous = is_either & match_matrix(",")
            if self._source.delimiter != ",":  # 1.200 beside 950, or in a locale with semicolons
                is_grouped = (is_either & ~has_point).any(axis=0) | (self._source.delimiter == ";")
                is_ambiguous |= is_either & has_point & is_grouped
        if is_ambiguous.any():
            problem = (
                f"contains {text[int(is_ambiguous.argmax())].as_py()!r}, which may have a decimal "
                "mark or a thousands separator. Pass --decimal , or --decimal . to specify the "
                "decimal mark."
            )
            self._reject_cells(batch, indices, is_ambiguous, problem)
        return "," if point_majority else "." if (is_either & has_point).any() else None

    def _reject_cells(
        self, batch: Batch, indices: HostArray, is_invalid: HostArray, problem: str
    ) -> None:
        if is_invalid.any():
            row, position = divmod(int(is_invalid.argmax()), len(indices))
            location = self.format_cell(batch.row_numbers[row], indices[position])
            raise ValueError(f"{location} {problem}")

    def _subtract_offsets(self, batch: Batch, block: HostArray) -> HostArray:
        """Keep integers near 2**53 or beyond exact, as differences from one of their column."""
        if (is_unset := np.isnan(self.offsets[self.indices])).any():
            low, high = (bound.reduce(block[:, is_unset]) for bound in (np.fmin, np.fmax))
            is_large = (abs(low) >= 2.0**52) & (abs(low) <= 2.0**64)
            is_large &= high / 2 - low / 2 < abs(low) / 8
            self.offsets[self.indices[is_unset]] = low * is_large
        positions = np.flatnonzero(np.nan_to_num(self.offsets[self.indices]))
        block = block.copy() if len(positions) else block
        for position, index in zip(positions, self.indices[positions], strict=True):
            column, offset = batch.get_column(index), self.offsets[index]
            if not self._is_typed[index]:
                column = pc.utf8_ltrim(self._convert_to_plain(normalize_cells(column)), "+")
            block[:, position] -= offset
            for dtype in pa.int64(), pa.uint64():
                with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                    integers = column.cast(dtype).fill_null(0).to_numpy()
                    low_bits = integers & 2047  # without these, an integer is exact in float64
                    exact = (integers ^ low_bits).astype(np.float64) - offset + low_bits
                    block[:, position] = exact + 0 * block[:, position]  # NaN stays NaN
                    break
        return block


def _cast_to_matrix(text: Any, column_count: int) -> HostArray:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False).reshape(-1, column_count)
