"""Which of the first rows of a text table or a sheet is the header, and which are titles."""

import itertools
import re
import statistics
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pca_xp._cli.reading.batches import BatchReader, TextBatch
from pca_xp._cli.reading.cells import is_name, is_number
from pca_xp._cli.reading.options import WHITESPACE, ReadOptions

_MAX_SAMPLE_ROWS, _MAX_SAMPLE_COLUMNS = 500, 200
_match_corner_name = re.compile(
    r"(sample|gene|subject|row)?[ _]?(id|names?)?|label|class|country|date", re.IGNORECASE
).fullmatch


class Record(NamedTuple):
    number: int  # of its first line in the file, or of its row in the sheet, counted from 1
    cells: list[str]


def create_text_batch(records: list[Record], column_count: int, row_unit: str) -> TextBatch:
    for number, cells in records:
        if len(cells) < column_count or any(map(str.strip, cells[column_count:])):
            raise ValueError(
                f"{row_unit} {number} has {len(cells)} cell(s), but the table has {column_count} "
                f"columns. Correct or delete that {row_unit}, or pass another --delimiter or "
                "--header-line."
            )
    rows = pa.array([cells[:column_count] for _, cells in records], pa.list_(pa.string()))
    return TextBatch(np.array([record.number for record in records]), rows.values)


def create_text_reader(
    records: list[Record],
    options: ReadOptions,
    row_unit: str,
    delimiter: str = "",
    has_quoted_rows: bool = False,
) -> BatchReader:
    """Return a reader of the data among `records`, which start at --header-line if it is set."""
    label_cells = None
    if options.transpose and options.label_column:
        labels = [r for r in records if r.cells[0].strip() == options.label_column]
        if not labels:
            raise ValueError(f"--label {options.label_column} matches no name of the first rows.")
        label_cells, records = labels[0].cells, [r for r in records if r is not labels[0]]
    sample = _Sample(records[:_MAX_SAMPLE_ROWS], row_unit, delimiter, has_quoted_rows)
    if not options.header_line:
        header = sample.find_header() if options.header_line is None else None
    elif (header := records[0]).number != options.header_line:
        raise ValueError(f"{row_unit} {options.header_line} is empty. Pass another --header-line.")
    start = records.index(header) if header else sample.count_titles(options.header_line is None)
    names, row_name_count = sample.get_names(header, options) if header else (None, 0)
    data, column_count = records[start + bool(header) :], sample.column_count
    return BatchReader(
        names,
        [pa.string()] * column_count,
        iter([create_text_batch(data, column_count, row_unit)] if data else []),
        row_name_count,
        row_unit,
        delimiter,
        header.number if header else 0,
        (f"Ignored the text above {row_unit} {records[start].number}",) if start else (),
        label_cells,
    )


class _Sample:
    """The first rows, and the columns in which most of them have numbers."""

    def __init__(
        self, records: list[Record], row_unit: str, delimiter: str, has_quoted_rows: bool
    ) -> None:
        self._records, self._row_unit, self._has_quoted_rows = records, row_unit, has_quoted_rows
        self._is_whitespace = delimiter == WHITESPACE
        rows = [cells for _, cells in records if any(map(is_number, cells))]
        if not rows:
            raise ValueError(
                "no numbers were found. Pass a table of numbers, or its --delimiter or --encoding."
            )
        self.column_count = statistics.mode(map(len, reversed(rows)))
        self._rows = [cells for cells in rows if len(cells) == self.column_count]
        numeric_indices = (
            index
            for index, column in enumerate(zip(*self._rows, strict=True))
            if sum(map(is_number, column)) >= max(sum(map(is_name, column)), 1)
        )
        self._numeric_indices = list(itertools.islice(numeric_indices, _MAX_SAMPLE_COLUMNS))
        self._is_first_numeric = 0 in self._numeric_indices

    def find_header(self) -> Record | None:
        header, filled_count = None, 0
        for record, following in itertools.pairwise([*self._records, Record(0, [])]):
            cells, values = record.cells, self._get_numeric_cells(record)
            names, numbers = list(filter(is_name, values)), list(filter(is_number, values))
            if len(names) > len(numbers) and all(cell.strip().isdecimal() for cell in numbers):
                # Only a more complete row replaces a header: a row of units or flags does not.
                if self._can_be_header(record) and (not header or len(names) > filled_count):
                    is_title = self._is_prose(cells) or len(cells) == 1
                    is_title |= not -1 <= len(cells) - self.column_count <= 0
                    header, filled_count = record, sum(bool(v.strip()) for v in values) - is_title
            elif numbers and not self._is_prose(cells) and self._is_data(cells, values):
                is_above_names = following.cells and all(map(is_name, following.cells))
                if is_above_names and not header and self._is_first_numeric and is_name(cells[0]):
                    continue  # a title such as "Results,2024"
                if header and self._is_first_numeric and not self._align_cells(header.cells)[0]:
                    filled_count += 1  # row numbers need no name
                is_complete = header is not None and filled_count >= len(self._numeric_indices)
                return record if self._is_numeric_header(record, is_complete) else header
        return header

    def count_titles(self, is_detected: bool) -> int:
        """Return how many rows precede the data of a table without a header."""
        for index, record in enumerate(self._records):
            cells, is_prose = record.cells, self._is_prose(record.cells)
            is_full, has_numbers = len(cells) == self.column_count, any(map(is_number, cells))
            if not is_name(cells[0]):
                return index
            if self._is_first_numeric:
                if is_full and cells[-1].strip() and has_numbers and not is_prose:
                    return index
            elif is_full and is_prose and is_detected:
                raise self._create_ambiguity_error(record)
            elif is_full or (has_numbers and not is_prose):
                return index
        return 0

    def get_names(self, header: Record, options: ReadOptions) -> tuple[list[str], int]:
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
        if not self._is_first_numeric or self._has_row_numbers(header):
            return names, 1
        if not all(names[index] for index in self._numeric_indices[1:]):
            return names, 0  # such as a row of flags: other measurements are unnamed too
        is_short = len(header.cells) < self.column_count
        if bool(options.header_line) if is_short else header.number == 1:
            return names, 1
        if not is_short and (options.skipped_columns or options.selected_columns):
            return names, 0
        raise ValueError(
            f"column 1 has no name on {location}, and could be row names or measurements. Pass "
            + (
                f"--header-line {header.number} for row names, or --header-line 0 for no header."
                if is_short
                else "--skip 1 for row names, or --columns 1- for measurements."
            )
        )

    def _has_row_numbers(self, header: Record) -> bool:
        column = [cells[0].strip() for cells in self._rows if cells is not header.cells]
        if not all(map(str.isdecimal, column)):
            return False
        is_counter = (
            len(column) > 3 and column[0] in "01" and {*np.diff([*map(int, column)])} == {1}
        )
        return is_counter or (self._has_quoted_rows and len(header.cells) < self.column_count)

    def _align_cells(self, cells: list[str]) -> list[str]:
        if self._is_whitespace and cells[0] == "#" and not any(map(is_number, cells)):
            return cells[1:]  # the header of numpy.savetxt
        if len(cells) != self.column_count - 1:
            return cells
        # R omits the header cell above the row names; some programs end each row with a delimiter.
        return ["", *cells] if any(row[-1].strip() for row in self._rows) else [*cells, ""]

    def _get_numeric_cells(self, record: Record) -> list[str]:
        cells = self._align_cells(record.cells)
        return [cells[index] for index in self._numeric_indices if index < len(cells)]

    def _is_prose(self, cells: list[str]) -> bool:
        """Return whether a space follows each delimiter, unlike in the data: "Results, 2024"."""
        has_spaces = len(cells) > 1 and all(cell[:1] == " " for cell in cells[1:])
        return has_spaces and is_name(cells[0]) and not any(c[:1] == " " for c in self._rows[-1])

    def _can_be_header(self, record: Record) -> bool:
        cells = record.cells
        if self.column_count > 1 and not any(map(str.strip, cells[1:])):  # a title, or R's header
            is_short = self.column_count == 2 and len(cells) == 1
            return is_short and (not self._is_first_numeric or self._has_row_numbers(record))
        if self._is_prose(cells):
            return len(cells) == self.column_count
        return not self._is_whitespace or len(self._align_cells(cells)) == self.column_count

    def _is_data(self, cells: list[str], values: list[str]) -> bool:
        """Return whether a row with numbers is more than metadata such as "Year,2024,,"."""
        is_full = len(cells) >= self.column_count - 1 and len(cells) > 1
        return not is_name(cells[0]) or (
            is_full and 2 * sum(bool(cell.strip()) for cell in values) > len(self._numeric_indices)
        )

    def _is_numeric_header(self, record: Record, is_below_header: bool) -> bool:
        """Return whether a row of numbers is years, wavelengths or the 0, 1, 2 of pandas."""
        cells = self._align_cells(record.cells)
        other_rows = [row for row in self._rows if row is not record.cells]
        if len(cells) < self.column_count or not other_rows:
            return False
        indices = [index for index in self._numeric_indices if is_number(cells[index])]
        table = np.array(
            [[row[index].strip() for index in indices] for row in [cells, *other_rows]]
        )
        values = np.vectorize(_parse_float)(table)
        has_mark = np.strings.count(table, ".") + np.strings.count(table, ",") > 0
        fraction = 0 if has_mark[0].any() else has_mark[1:].mean()  # below a row of integers
        count, first, steps = len(indices), values[0, 0], np.diff(values)
        is_sorted = (steps > 0).all(axis=1) | (steps < 0).all(axis=1)
        is_uniform = is_sorted & np.isclose(steps, steps[:, :1]).all(axis=1)
        is_typical = abs(values[0] - np.median(values[1:], axis=0)) < abs(values[0]) / 2
        is_years = ((values >= 1800) & (values < 2200) & (values == values.round())).all(axis=1)
        is_counter = first == 0 and bool((steps[0] == 1).all())
        has_years = is_years[0] and is_sorted[0] and not is_years[1:].any()
        if is_below_header:
            if has_years and count > 2:
                raise self._create_ambiguity_error(record)
            return False
        is_grid = count > 2 and is_uniform[0]
        has_names = any(is_name(cells[index]) for index in self._numeric_indices)
        has_corner = not record.cells[0].strip() and any(row[0].strip() for row in other_rows)
        corner = "" if self._is_first_numeric else cells[0].strip()
        has_digits = {bool(re.search(r"\d", row[0])) for row in other_rows}
        is_corner_distinct = corner.isalpha() and has_digits == {True}  # "site" above s1, s2
        is_axis = (
            (has_years and (count > 2 or has_names or has_corner or [*steps[0]] == [1]))
            or (is_grid and fraction >= 0.5 and (is_counter or first >= 100))
            or (has_corner and (is_counter or (not self._is_first_numeric and fraction >= 0.5)))
        )
        if is_axis and (has_corner or (has_years and is_grid) or is_typical.mean() <= 0.5):
            return True
        if corner and _match_corner_name(corner) and all(r[0] != corner for r in other_rows):
            return True
        if (
            (is_axis or has_years or is_corner_distinct)
            or (has_corner and (is_sorted[0] or not has_mark[0].any()))
            or (is_grid and not is_uniform[1:].all())
            or (is_sorted[0] and (count > 2 and fraction >= 0.5))
            or (is_sorted[0] and count > 5 and is_sorted[1:].mean() < 0.5)
            or (count > 1 and (is_counter or (fraction > 0.8 and steps[0].all())))
            or (count > 2 and abs(values[0]).min() > 10 * np.nan_to_num(abs(values[1:])).max())
        ):
            raise self._create_ambiguity_error(record)
        return False

    def _create_ambiguity_error(self, record: Record) -> ValueError:
        return ValueError(
            f"{self._row_unit} {record.number} could be a header or data. Pass --header-line "
            f"{record.number} if it is the header, or else the header's line, or 0 for no header."
        )


def _parse_float(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan
