"""Which rows of a text table or a sheet are titles, names, annotations and data."""

import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pca_xp._cli.reading.cells import Batch, TableSource, is_name, is_number
from pca_xp._cli.reading.options import WHITESPACE, ReadOptions
from pca_xp._core.dtype_limits import HostArray

_MAX_SAMPLE_ROWS, _MAX_SAMPLE_COLUMNS = 500, 200


class TextRows(NamedTuple):
    numbers: HostArray  # of each row's first line in the file, or of its row in the sheet
    cells: Any  # an Arrow array with a list of strings for each row


class _Row(NamedTuple):
    number: int
    cells: list[str]


def create_text_source(
    chunks: Iterator[TextRows],
    options: ReadOptions,
    row_unit: str,
    delimiter: str = "",
    has_quoted_rows: bool = False,
) -> TableSource:
    """Find the header in the first chunk, which starts at --header-line if that is set."""
    head = next(chunks)
    indices = np.flatnonzero(~_find_blank_rows(head.cells))[:_MAX_SAMPLE_ROWS]
    sample = zip(head.numbers[indices].tolist(), head.cells.take(indices).to_pylist(), strict=True)
    rows = [_Row(number=number, cells=cells) for number, cells in sample]
    label = None
    if options.transpose and options.label_column:
        label = next((row for row in rows if row.cells[0].strip() == options.label_column), None)
        if not label:
            raise ValueError(f"--label {options.label_column} matches no name of the first rows.")
        rows.remove(label)
    layout = _Layout(rows, row_unit, delimiter)
    header, data_number = layout.find_header(options)
    names, row_name_count = None, 0
    if header:
        allows_short_header = has_quoted_rows or bool(options.header_line)
        names, row_name_count = layout.get_names(header, allows_short_header)
    notes = []
    if rows[0].number < (start := header.number if header else data_number):
        notes.append(f"Ignored the text above {row_unit} {start}")
    if numbers := [row.number for row in rows if start < row.number < data_number]:
        location = f"{numbers[0]} to {numbers[-1]}" if numbers[1:] else numbers[0]
        notes.append(
            f"Ignored the units or annotations on {row_unit} {location} "
            "(--data-line sets where the data start)"
        )
    column_count, label_number = layout.column_count, label.number if label else 0

    def create_batch(chunk: TextRows) -> Batch:
        is_data = (chunk.numbers >= data_number) & (chunk.numbers != label_number)
        return _create_batch(chunk, is_data, column_count, row_unit)

    batches = map(create_batch, itertools.chain([head], chunks))
    return TableSource(
        names=names,
        dtypes=[pa.string()] * column_count,
        batches=(batch for batch in batches if len(batch.row_numbers)),
        row_name_count=row_name_count,
        row_unit=row_unit,
        delimiter=delimiter,
        header_description=f"names on {row_unit} {header.number}" if header else "no header",
        notes=tuple(notes),
        label_cells=label.cells if label else None,
    )


def _create_batch(chunk: TextRows, is_data: HostArray, column_count: int, row_unit: str) -> Batch:
    """Return the rows in `is_data`, without empty lines. Raises ValueError for a wrong length."""
    numbers, rows = chunk
    lengths = np.diff(rows.offsets)
    is_empty = np.zeros(len(rows), bool)
    if not lengths.all() or _find_blank_cells(rows.values.take(rows.offsets[:-1])).any():
        is_empty = _find_blank_rows(rows)  # which is slow, so the first cells are checked first
    is_data = is_data & ~(is_empty & (lengths < max(column_count, 2)))
    if (lengths != column_count).any():
        is_long = ~_find_blank_rows(pc.list_slice(rows, column_count, lengths.max() + column_count))
        if (is_invalid := is_data & (is_long | (lengths < column_count))).any():
            row = is_invalid.argmax()
            raise ValueError(
                f"{row_unit} {numbers[row]} has {lengths[row]} cell(s), but the table has "
                f"{column_count} columns. Correct or delete that {row_unit}, or pass another "
                "--delimiter or --header-line."
            )
        rows = pc.list_slice(rows, 0, column_count)
    rows = rows if is_data.all() else rows.filter(is_data)
    return Batch(row_numbers=numbers[is_data], is_empty=is_empty[is_data], cells=rows.flatten())


def _find_blank_cells(cells: Any) -> HostArray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), ""))


def _find_blank_rows(rows: Any) -> HostArray:
    is_filled = ~_find_blank_cells(rows.values)
    return np.diff(np.r_[0, np.cumsum(is_filled)][rows.offsets]) == 0


class _Layout:
    """The first rows that are not blank, and the columns in which most of them have numbers."""

    def __init__(self, rows: list[_Row], row_unit: str, delimiter: str) -> None:
        self._rows, self._row_unit, self._is_whitespace = rows, row_unit, delimiter == WHITESPACE
        data_rows = [row for row in rows if any(map(is_number, row.cells))]
        if not data_rows:
            raise ValueError(
                "no numbers were found. Pass a table of numbers, or its --delimiter or --encoding."
            )
        self.column_count = statistics.mode(len(row.cells) for row in reversed(data_rows))
        self._data_rows = [row for row in data_rows if len(row.cells) == self.column_count]
        numeric_indices = (
            index
            for index, column in enumerate(zip(*(r.cells for r in self._data_rows), strict=True))
            if sum(map(is_number, column)) >= max(sum(map(is_name, column)), 1)
        )
        self._numeric_indices = list(itertools.islice(numeric_indices, _MAX_SAMPLE_COLUMNS))
        self._has_row_names = 0 not in self._numeric_indices

    def find_header(self, options: ReadOptions) -> tuple[_Row | None, int]:
        """Return the row of the column names, and the number of the first row of data."""
        rows = [row for row in self._rows if row.number < (options.data_line or np.inf)]
        if options.header_line == 0 or not rows:
            return None, options.data_line or self._skip_titles(is_detected=False)
        header = rows[0] if options.header_line else None
        if header and header.number != options.header_line:
            raise ValueError(
                f"{self._row_unit} {options.header_line} is empty. Pass another --header-line."
            )
        text_rows, first_data_row = self._find_text_rows(rows[1:] if header else rows, header)
        if not header and text_rows:
            header = max(text_rows, key=self._rank_header)
        if first_data_row and not (header and options.data_line):
            is_named = bool(header and (options.header_line or self._is_complete(header)))
            kind = self._classify_numbers(first_data_row, is_named)
            if kind == "ambiguous" and not options.data_line:
                raise self._create_ambiguity_error(first_data_row, header if is_named else None)
            if kind != "data":
                header = header if is_named else first_data_row
                below = rows[rows.index(first_data_row) + 1 :]
                text_rows = [first_data_row, *self._find_text_rows(below, header)[0]]
        if options.data_line or not header:
            return header, options.data_line or self._skip_titles(is_detected=True)
        last_number = max(row.number for row in [header, *text_rows])
        return header, next((r.number for r in rows if r.number > last_number), last_number + 1)

    def get_names(self, header: _Row, allows_short_header: bool) -> tuple[list[str], int]:
        """Return the column names, and 1 if the first column contains row names, or else 0."""
        names = [name.strip() for name in self._align_cells(header.cells)]
        location = f"{self._row_unit} {header.number}"
        if len(names) < self.column_count or any(names[self.column_count :]):
            raise ValueError(
                f"the header on {location} has {len(names)} names, but the rows have "
                f"{self.column_count} cells. Correct it, or pass --header-line (0 for no header) "
                "or --delimiter."
            )
        names = [names[0].removeprefix("# "), *names[1 : self.column_count]]  # numpy.savetxt
        if self.column_count == 1 or names[0] not in ("", "Unnamed: 0"):
            return names, 0
        if self._has_row_names or self._has_row_numbers(header):
            return names, 1
        if len(header.cells) < self.column_count and not allows_short_header:
            raise ValueError(
                f"column 1 has no name on {location}, and could be row names or measurements. "
                f"Pass --header-line {header.number} for row names, or 0 for no header."
            )
        return names, int(all(names[index] for index in self._numeric_indices[1:]))

    def _find_text_rows(
        self, rows: list[_Row], header: _Row | None
    ) -> tuple[list[_Row], _Row | None]:
        """Return the rows that have text above the numbers, and the first row that has numbers."""
        text_rows: list[_Row] = []
        is_named = header is not None
        for row, following in itertools.zip_longest(rows, rows[1:]):
            cells, values = row.cells, self._get_numeric_cells(row)
            names, numbers = list(filter(is_name, values)), list(filter(is_number, values))
            row_name = self._describe_row_name(row) if is_named else ""
            if row_name in ("numbered", "repeated") or (is_named and len(names) > len(numbers) > 0):
                return text_rows, None  # it is data, in which any text is an error
            is_text = len(names) > len(numbers) and all(n.strip().isdecimal() for n in numbers)
            if is_text or (row_name == "blank" and not numbers):  # units may be ",-,-"
                if self._can_be_header(row):
                    text_rows.append(row)
                    is_named = is_named or self._is_complete(row)
            elif numbers and not self._is_prose(cells):
                filled_count = sum(bool(value.strip()) for value in values)
                is_full = len(cells) >= max(self.column_count - 1, 2)
                is_full &= 2 * filled_count > len(self._numeric_indices)
                is_above_names = following and all(map(is_name, following.cells))
                is_title = is_above_names and not (header or text_rows or self._has_row_names)
                if not is_name(cells[0]) or (is_full and not is_title):  # unlike "Year,2024,,"
                    return text_rows, row
        return text_rows, None

    def _rank_header(self, row: _Row) -> tuple[float, bool]:
        """Prefer distinct names: group names and units repeat, and a title is set apart."""
        is_title = self._is_prose(row.cells) or len(row.cells) == 1
        is_title |= not -1 <= len(row.cells) - self.column_count <= 0
        names = {cell.strip() for cell in self._get_numeric_cells(row)} - {""}
        return len(names) - is_title, any(other.number == row.number + 1 for other in self._rows)

    def _is_complete(self, header: _Row) -> bool:
        """Return whether `header` names every numeric column, except one of row numbers."""
        values = self._get_numeric_cells(header)[not self._has_row_names :]
        is_title = self._is_prose(header.cells) or len(header.cells) < self.column_count - 1
        return not is_title and len(header.cells) > 1 and all(map(str.strip, values))

    def _skip_titles(self, *, is_detected: bool) -> int:
        """Return the number of the first row of data, in a table without a header."""
        for row in self._rows:
            cells, is_prose = row.cells, self._is_prose(row.cells)
            is_full, has_numbers = len(cells) == self.column_count, any(map(is_number, cells))
            if self._has_row_names and is_full and is_prose and is_detected:
                raise self._create_ambiguity_error(row, None)
            if self._has_row_names:
                is_data = is_full or (has_numbers and not is_prose)
            else:
                is_data = is_full and bool(cells[-1].strip()) and has_numbers and not is_prose
            if is_data or not is_name(cells[0]):
                return row.number
        return self._rows[0].number

    def _classify_numbers(self, row: _Row, is_named: bool) -> Literal["data", "ambiguous", "names"]:
        """Return whether the first row of numbers is data, or names such as years or wavelengths.

        One clue leaves two readings, and two decide. `is_named` states that a header is above, so
        that the row is probably data.
        """
        cells, row_name = self._align_cells(row.cells), self._describe_row_name(row)
        below = [other.cells for other in self._data_rows if other.number > row.number]
        if len(cells) < self.column_count or not below or row_name == "repeated":
            return "data"
        indices = [index for index in self._numeric_indices if is_number(cells[index])]
        clues, traits = _find_clues([[other[i] for i in indices] for other in [cells, *below]])
        if row_name in ("blank", "unlike"):
            clues.add("row name")
        if is_named and row_name == "blank" and self._has_row_names:
            return "names" if len(clues) > 1 else "ambiguous" if "integers" in traits else "data"
        if is_named:
            is_axis = {"even steps", "row name"} <= clues or {"even steps", "years"} <= clues
            return "ambiguous" if is_axis else "data"
        if clues and any(is_name(cells[index]) for index in self._numeric_indices):
            return "names"
        is_doubtful = "typical" in traits and not clues & {"row name", "years", "sorted"}
        if len(clues) > 1 and not is_doubtful and row_name != "numbered":
            return "names"
        # A word such as "strain" is as likely above row names as among them.
        return "ambiguous" if clues or (row_name == "word" and "labels" in traits) else "data"

    def _describe_row_name(self, row: _Row) -> str:
        """Return how the first cell compares with the row names below, or "" if there are none.

        It is "blank", "repeated" below, "numbered" like them (s1 above s2), "unlike" all of them
        (site above s1), or a "word" that could be one of them.
        """
        name = row.cells[0].strip()
        others = [r.cells[0].strip() for r in self._data_rows if r.number > row.number]
        if not name:
            return "blank" if others and all(others) else ""
        if not (self._has_row_names and others) or len(row.cells) < self.column_count:
            return ""
        if name in others:
            return "repeated"
        patterns = {_get_pattern(other) for other in others}
        if _get_pattern(name) in patterns:
            return "numbered" if re.search(r"\d", name) else "word"
        is_uniform = len(patterns) == 1 or all("0" in pattern for pattern in patterns)
        return "unlike" if is_uniform else "word"

    def _has_row_numbers(self, header: _Row) -> bool:
        column = [row.cells[0].strip() for row in self._data_rows if row.number > header.number]
        counters = ([str(start + index) for index in range(len(column))] for start in (0, 1))
        return len(column) > 3 and column in counters

    def _align_cells(self, cells: list[str]) -> list[str]:
        if self._is_whitespace and cells[0] == "#" and not any(map(is_number, cells)):
            return cells[1:] or [""]  # the header of numpy.savetxt
        if len(cells) != self.column_count - 1:
            return cells
        # R omits the header cell above the row names; some programs end each row with a delimiter.
        has_last_column = any(row.cells[-1].strip() for row in self._data_rows)
        return ["", *cells] if has_last_column else [*cells, ""]

    def _get_numeric_cells(self, row: _Row) -> list[str]:
        cells = self._align_cells(row.cells)
        return [cells[index] for index in self._numeric_indices if index < len(cells)]

    def _is_prose(self, cells: list[str]) -> bool:
        """Return whether a space follows each delimiter, unlike in the data: "Results, 2024"."""
        has_spaces = len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:])
        is_data_padded = has_spaces and any(cell[:1] == " " for cell in self._data_rows[-1].cells)
        return has_spaces and is_name(cells[0]) and not is_data_padded

    def _can_be_header(self, row: _Row) -> bool:
        cells = row.cells
        if self.column_count > 1 and not any(map(str.strip, cells[1:])):  # a title, or R's header
            is_short = self.column_count == 2 and len(cells) == 1
            return is_short and (self._has_row_names or self._has_row_numbers(row))
        if self._is_prose(cells):
            return len(cells) == self.column_count
        return not self._is_whitespace or len(self._align_cells(cells)) == self.column_count

    def _create_ambiguity_error(self, row: _Row, header: _Row | None) -> ValueError:
        remedy = f"--header-line {row.number} if it is the header, or 0 for no header"
        if header:
            remedy = (
                f"--data-line {row.number} if it is data, --data-line {row.number + 1} to ignore "
                f"it, or --header-line {row.number} if it has the names"
            )
        return ValueError(
            f"{self._row_unit} {row.number} could be a header or data. Pass {remedy}."
        )


@np.errstate(all="ignore")
def _find_clues(rows: list[list[str]]) -> tuple[set[str], set[str]]:
    """Return the clues that the first row has names, and its traits that data could have too.

    A clue is a property of numeric names that most of the other rows lack.
    """
    text = np.array(rows)
    values, count = np.vectorize(_parse_float)(text), len(rows[0])
    has_mark = np.strings.count(text, ".") + np.strings.count(text, ",") > 0
    first, others, steps = values[0], np.nan_to_num(values[1:]), np.diff(values)
    is_distinct, is_integer = len(set(first)) == count, not has_mark[0].any()
    is_sorted = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
    is_even = np.isclose(steps, steps[:, :1]).all(axis=1)
    is_year = ((values >= 1800) & (values < 2200) & (values % 1 == 0)).all(axis=1)
    is_counter = steps[0].tolist() == [1] * (count - 1) and (first[0] == 0 or is_year[0])
    is_round = all(float(f"{value:.2g}") == value for value in first)  # such as doses

    def is_unusual(has_property: HostArray, min_count: int) -> bool:
        return count >= min_count and has_property[0] and has_property[1:].mean() < 0.5

    clues = {
        "even steps": is_unusual(is_even, 3) or (is_counter and count > 1),
        "sorted": is_unusual(is_sorted, 6),
        "years": is_unusual(is_year, 2),
        "integers above decimals": is_integer and count > 1 and has_mark[1:].mean() >= 0.5,
        "large": count > 2 and abs(first).min() > 10 * abs(others).max(),
    }
    is_scale = count > 2 and is_sorted[0] and (is_round or is_unusual(is_sorted, 3))
    traits = {
        "integers": is_integer,
        "labels": is_distinct and first.min() >= 0 and (is_integer or is_scale),
        "typical": (abs(first - np.median(others, axis=0)) < abs(first) / 2).mean() > 0.5,
    }
    found_clues = {name for name, is_found in clues.items() if is_found and is_distinct}
    return found_clues, {name for name, is_found in traits.items() if is_found}


def _get_pattern(name: str) -> str:
    """Return "a_0" for "Site_12": one symbol for each run of letters or digits."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", name))


def _parse_float(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan
