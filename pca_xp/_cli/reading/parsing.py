"""From the feature columns of a batch to float64, with NaN for missing values."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pca_xp._cli.reading import cells
from pca_xp._cli.reading.batches import Batch
from pca_xp._cli.reading.matrix import compute_offsets, subtract_offsets
from pca_xp._core.dtype_limits import HostArray

_MISSING_VALUE_TOKENS = pa.array(sorted(cells.MISSING_VALUE_TOKENS))


class CellError(Exception):
    """The arguments are the index of the cell, row-major, and what is wrong with it."""


def normalize_cells(text: Any) -> Any:
    """Return the strings without surrounding whitespace, and null for each missing value."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING_VALUE_TOKENS), None, text)


def match_cells(text: Any, pattern: str) -> HostArray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


class BlockParser:
    """Parses the columns at `indices`, and subtracts an offset from those with large integers.

    The first batch that contains a decimal mark determines it for all.
    """

    def __init__(
        self, indices: list[int], is_text: HostArray, decimal_mark: str | None, delimiter: str
    ) -> None:
        self._indices, self._is_text = np.array(indices), is_text
        self._decimal_mark, self._delimiter = decimal_mark, delimiter
        self.offsets = np.full(len(indices), np.nan)  # NaN until a column has a value

    def parse_batch(self, batch: Batch, is_active: HostArray) -> HostArray:
        """Return the values, with NaN in columns that are not active. Raises CellError."""
        shape = len(batch.row_numbers), len(self._indices)
        positions = np.flatnonzero(self._is_text & is_active)
        if len(positions) == shape[1]:
            block = self._parse_text_columns(batch, positions)
        else:
            block = np.full(shape[::-1], np.nan).T
            if len(positions):
                block[:, positions] = self._parse_text_columns(batch, positions)
            for position in np.flatnonzero(~self._is_text).tolist():
                column = batch.get_column(int(self._indices[position]))
                block[:, position] = column.cast(pa.float64(), safe=False)
        if (is_infinite := np.isinf(block)).any():
            raise CellError(int(is_infinite.argmax()), "is infinite. Correct the value.")
        if len(unset := np.flatnonzero(np.isnan(self.offsets))):
            self.offsets[unset] = compute_offsets(block[:, unset])
        if len(large_positions := np.flatnonzero(np.nan_to_num(self.offsets))):
            block = block.copy()
        for position in large_positions.tolist():
            block[:, position] = self._subtract_offset(batch, position, block[:, position])
        return block

    def _parse_text_columns(self, batch: Batch, positions: HostArray) -> HostArray:
        try:
            values = self._parse_cells(batch.get_cells(self._indices[positions]))
        except CellError as error:
            row, column = divmod(error.args[0], len(positions))
            raise CellError(row * len(self._indices) + positions[column], error.args[1]) from None
        return values.reshape(-1, len(positions))

    def _subtract_offset(self, batch: Batch, position: int, rounded: HostArray) -> HostArray:
        column, offset = batch.get_column(int(self._indices[position])), self.offsets[position]
        if self._is_text[position]:
            column = pc.utf8_ltrim(self._convert_to_plain(column), "+")
        for dtype in pa.int64(), pa.uint64():
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                integers = column.cast(dtype).fill_null(0).to_numpy()
                return subtract_offsets(integers, offset) + 0 * rounded
        return rounded - offset

    def _parse_cells(self, text: Any) -> HostArray:
        """Return the values of an array of strings. Raises CellError."""
        if self._decimal_mark is None and any(
            mark in text.buffers()[2].to_pybytes() for mark in (b".", b",")
        ):
            self._decimal_mark = self._detect_decimal_mark(normalize_cells(text))
        if self._decimal_mark != ",":
            with suppress(pa.ArrowInvalid):  # it is raised unless all cells are plain numbers
                text[:1000].cast(pa.float64())  # a failing cast is slow, so a few cells go first
                return _cast_to_numpy(text)
            with suppress(pa.ArrowInvalid):
                return _cast_to_numpy(normalize_cells(text))
        return _cast_to_numpy(self._convert_to_plain(text))

    def _convert_to_plain(self, text: Any) -> Any:
        """Return the strings with decimal points and no thousands separators. Raises CellError."""
        text, mark = normalize_cells(text), self._decimal_mark or "."
        is_invalid = np.asarray(text.is_valid()) & ~match_cells(text, cells.NUMBER_PATTERNS[mark])
        if is_invalid.any():
            value = text[index := int(is_invalid.argmax())].as_py()
            suffix = f" with the decimal mark {mark!r} (--decimal)" * cells.is_number(value)
            raise CellError(
                index,
                f"contains {value[:60]!r}, not a number{suffix}. Correct the cell, or exclude the "
                "column with --skip.",
            )
        text = pc.replace_substring_regex(text, cells.THOUSANDS_SEPARATORS[mark], "")
        text = pc.replace_substring_regex(text, f"^[{cells.MINUS_SIGNS}]", "-")
        return pc.replace_substring(text, ",", ".")

    def _detect_decimal_mark(self, text: Any) -> str | None:
        is_point, is_comma = (match_cells(text, cells.NUMBER_PATTERNS[mark]) for mark in ".,")
        if point_majority := int(is_point.sum()) - int(is_comma.sum()):
            return "." if point_majority > 0 else ","
        # A point is a decimal mark, unless semicolons suggest a locale with decimal commas.
        is_ambiguous = is_point & match_cells(text, "[.,]" if self._delimiter == ";" else ",")
        if (is_ambiguous := is_ambiguous & is_comma).any():
            index = int(is_ambiguous.argmax())
            raise CellError(
                index,
                f"contains {text[index].as_py()!r}, which may have a decimal mark or a thousands "
                "separator. Pass --decimal , or --decimal . to specify the decimal mark.",
            )
        return "." if match_cells(text, r"\d\.").any() else None


def _cast_to_numpy(text: Any) -> HostArray:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
