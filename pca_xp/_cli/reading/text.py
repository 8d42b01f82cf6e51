"""From delimited text, whitespace-separated text or a spreadsheet to rows of cells."""

import codecs
import io
import itertools
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pca_xp._cli.reading.cells import NUMBER_PATTERNS, TableSource, is_missing, is_number
from pca_xp._cli.reading.header import TextRows, create_text_source
from pca_xp._cli.reading.options import WHITESPACE, ReadOptions, find_index
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._data.frames import format_names

_DELIMITERS = "\t;|,"  # by preference: a comma may also be a decimal mark
_SAMPLE_CHARACTER_COUNT, _MIN_SAMPLE_LINES = 1 << 18, 30
_CHUNK_CHARACTER_COUNT = 4 << 20
_MAX_FIELD_CHARACTERS = 1 << 26
_LINE_END = b"\xff"  # a byte that UTF-8 never contains


@contextmanager
def open_text(
    path: Path | None, compression: str | None, options: ReadOptions
) -> Iterator[TableSource]:
    """Open the file at `path`, or else standard input."""
    try:
        encoding = codecs.lookup(options.encoding).name
    except LookupError as error:
        raise ValueError(f"{error}. Pass an --encoding such as cp1252 or utf-16.") from error
    with (
        path.open("rb") if path else sys.stdin.buffer as stream,
        io.TextIOWrapper(
            pa.input_stream(stream, compression) if compression else stream,
            "utf-8-sig" if encoding == "utf-8" else encoding,
            errors="surrogateescape",  # an undecodable byte raises later, where its line is known
        ) as file,
    ):
        line_count = sum(1 for _ in itertools.islice(file, max((options.header_line or 0) - 1, 0)))
        lines = file.readlines(_SAMPLE_CHARACTER_COUNT)
        lines += itertools.islice(file, max(_MIN_SAMPLE_LINES - len(lines), 0))
        delimiter = options.delimiter or _detect_delimiter(lines, line_count)
        has_quoted_rows = next(filter(str.strip, reversed(lines)), "").startswith('"')
        chunks = _iterate_rows(file, "".join(lines) or "\n", delimiter, line_count)
        del lines
        yield create_text_source(chunks, options, "line", delimiter, has_quoted_rows)


def open_spreadsheet(path: Path, options: ReadOptions) -> TableSource:
    calamine = import_optional_dependency("python_calamine", "cli")
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as workbook:
            names, visibility = workbook.sheet_names, calamine.SheetVisibleEnum.Visible
            visible = (s.name for s in workbook.sheets_metadata if s.visible == visibility)
            index = find_index(names, options.sheet or next(visible, names[0]), "--sheet", "sheet")
            sheet = workbook.get_sheet_by_index(index, load_merged_cells=False)
            rows = sheet.to_python(preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"the spreadsheet is unreadable ({error}). Save it again.") from error
    numbers, mark = np.arange(len(rows)) + (sheet.start[0] + 1 if rows else 1), options.decimal_mark
    cells = pa.array(
        ([_format_cell(value, mark or ".") for value in row] for row in rows), pa.list_(pa.string())
    )
    is_read = numbers >= (options.header_line or 0)
    description = f"sheet {names[index]!r} of {format_names(names)} (--sheet selects one)"
    try:
        chunks = iter([TextRows(numbers=numbers[is_read], cells=cells.filter(is_read))])
        source = create_text_source(chunks, options, "row")
    except ValueError as error:
        raise ValueError(f"{description}: {error}") from error
    return source._replace(notes=(f"Read {description}",) * (len(names) > 1) + source.notes)


def _format_cell(value: Any, decimal_mark: str) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if not isinstance(value, float):
        return str(getattr(value, "value", value))  # an error such as #DIV/0! has a `value`
    # A fourth decimal shows that the point in 1.125 is not a thousands separator.
    text = re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    return text.replace(".", decimal_mark)


def _detect_delimiter(raw_lines: list[str], skipped_count: int) -> str:
    """Return the delimiter that separates numbers, and gives the most lines the same cell count."""
    text = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*+"', "0", "".join(raw_lines))  # masks quoted fields
    lines = [line for line in text.split("\n") if line.strip(" \t,;|")]
    sample = [line for line in lines[len(lines) // 2 :] if re.search(r"\d", line)][-20:]
    if not sample:
        return WHITESPACE

    def count_consistent_lines(delimiter: str) -> int:
        count = max(statistics.multimode(line.count(delimiter) for line in sample))
        rows = [line for line in sample if line.count(delimiter) == count]
        if not count or not any(is_number(cell) for row in rows for cell in row.split(delimiter)):
            return 0
        # The space after the delimiter excludes a title such as "Run, 2024".
        layouts = [(line.count(delimiter), f"{delimiter} " in line) for line in [*lines, rows[-1]]]
        return layouts.count(layouts[-1])

    counts = {WHITESPACE: 0} | {d: count_consistent_lines(d) for d in _DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__)
    if delimiter in ", " and not (delimiter := _resolve_commas(lines, sample, delimiter)):
        index = next(i for i, line in enumerate(raw_lines) if re.search(r"\d,|,\d", line))
        raise ValueError(
            f"the comma on line {skipped_count + index + 1} ({raw_lines[index].strip()[:60]!r}) "
            "could be a delimiter or a decimal mark. Pass --delimiter comma or --delimiter "
            "whitespace."
        )
    return delimiter


def _resolve_commas(lines: list[str], sample: list[str], delimiter: str) -> str:
    """Revise `delimiter` if each comma could be a decimal mark. Return "" if that is ambiguous."""

    def has_only_decimal_commas(line: str) -> bool:
        tokens = line.split()
        return (is_missing(line) or any(map(is_number, tokens))) and all(
            token[-1] != "," and re.match(NUMBER_PATTERNS[","], token)
            for token in tokens
            if "," in token
        )

    example = max(sample, key=lambda line: line.count(","))
    if "," not in example or not all(map(has_only_decimal_commas, sample)):
        return delimiter
    header = next(itertools.dropwhile(has_only_decimal_commas, reversed(lines)), "")
    if example.count(",") > 1 or not re.search(r",\S", header):
        field_count = len(example.split())
        # Two columns of integers would not have a sign or a leading zero in these positions.
        is_decimal = any(re.search(r"^-|,0\d|^[^,]*$", line) for line in sample)
        is_named = "," not in header and len(header.split()) == field_count
        is_whitespace = example.count(",") > 1 or (is_named and (field_count > 1 or is_decimal))
        return WHITESPACE if is_whitespace else ""
    return ","


def _iterate_rows(file: TextIO, text: str, delimiter: str, line_count: int) -> Iterator[TextRows]:
    """Yield the rows of `text`, which follows `line_count` lines, and then those of `file`."""
    # Freeing this raises glibc's dynamic M_TRIM_THRESHOLD. Otherwise the buffers of each chunk
    # are returned to the kernel, and their page faults take up to a third of the time.
    np.empty(30 << 20, np.uint8)
    while text:
        try:
            rows, open_field = _split_rows(text.removesuffix("\n").encode(), delimiter)
        except UnicodeEncodeError as error:  # an undecodable byte became a lone surrogate
            number = line_count + text.count("\n", 0, error.start) + 1
            raise UnicodeError(f"line {number}") from None
        numbers: HostArray = np.arange(len(rows) + 1) + line_count + 1
        if b"\n" in rows.values.buffers()[2].to_pybytes():
            break_counts = np.asarray(pc.count_substring(rows.values, "\n"))
            numbers += np.r_[0, np.cumsum(break_counts)][rows.offsets]
            for row in np.flatnonzero(np.diff(numbers) > 1).tolist():
                _validate_quotes(rows[row].as_py(), delimiter, numbers[row])
        if open_field is None:
            yield TextRows(numbers=numbers[:-1], cells=rows)
            text, line_count = file.read(_CHUNK_CHARACTER_COUNT) + file.readline(), numbers[-1] - 1
        elif len(open_field) < _MAX_FIELD_CHARACTERS and (more := file.read(len(text))):
            text += more + file.readline()
        else:
            raise _create_quote_error(open_field, numbers[-1])


def _split_rows(data: bytes, delimiter: str) -> tuple[Any, str | None]:
    """Return a list array of the complete rows, and the last field if its quote is still open.

    Arrow's parser spends a fixed time on each column, and requires rows of equal length. So it gets
    one column: each delimiter becomes a line break, and each line break a cell of `_LINE_END`.
    """
    separator, is_whitespace = delimiter.encode(), delimiter == WHITESPACE
    if is_whitespace:
        data = data.replace(b"\t", separator)
    elif b'"' in data and b' "' in data:  # Arrow recognizes a quote only at the start of a field
        data = re.sub(rb'(?<![^\n%s]) +(?="[^"\n%s])' % ((re.escape(separator),) * 2), b"", data)
    data = (data + b"\n").replace(b"\n", separator + _LINE_END + separator)
    codes = np.frombuffer(data, np.uint8)  # `bytes.replace` is slow for this many matches
    cells = pyarrow.csv.read_csv(
        pa.py_buffer(codes ^ (codes == ord(separator)) * np.uint8(ord(separator) ^ ord("\n"))),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=["cell"]),
        pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=is_whitespace),
        pyarrow.csv.ConvertOptions(column_types={"cell": pa.binary()}),
    )["cell"]
    cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    is_end = np.asarray(pc.equal(cells, _LINE_END))
    ends, cells = np.flatnonzero(is_end), cells.filter(~is_end)
    if b'"' in data and b"\n" in cells.buffers()[2].to_pybytes():  # in a quoted field
        cells = pc.replace_substring(cells, b"\n", separator)
        cells = pc.replace_substring(cells, separator + _LINE_END + separator, b"\n")
    cells = cells.view(pa.string())
    rows = pa.ListArray.from_arrays(np.r_[0, ends - np.arange(len(ends))].astype(np.int32), cells)
    return rows, None if is_end[-1] else cells[-1].as_py()


def _validate_quotes(cells: list[str], delimiter: str, line_number: int) -> None:
    """Raise ValueError if a quoted field contains what appears to be a row of the table."""
    for cell in cells:
        rows = (line.split(delimiter.strip(" ") or None) for line in cell.split("\n")[1:])
        if any(len(row) >= len(cells) and any(map(is_number, row)) for row in rows):
            raise _create_quote_error(cell, line_number)


def _create_quote_error(field: str, line_number: int) -> ValueError:
    first_line = field.partition("\n")[0][:60]
    return ValueError(
        f"line {line_number} has an unterminated quote in field {first_line!r}, which spans "
        "several rows. Close or remove the quote."
    )
