"""Delimited and whitespace-separated text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pca_xp._cli.reading.batches import BatchReader, TextBatch
from pca_xp._cli.reading.cells import NUMBER_PATTERNS, is_missing, is_number
from pca_xp._cli.reading.header import Record, create_text_batch, create_text_reader
from pca_xp._cli.reading.options import WHITESPACE, ReadOptions
from pca_xp._core.dtype_limits import HostArray

_DELIMITERS = "\t;|,"  # by preference: a comma may also be a decimal mark
_SAMPLE_CHARACTER_COUNT, _MIN_SAMPLE_LINES = 1 << 18, 30
_CHUNK_CHARACTER_COUNT = 4 << 20
_MAX_FIELD_CHARACTERS = 1 << 26


def open_text(file: TextIO, options: ReadOptions) -> BatchReader:
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    skipped_count = sum(1 for _ in itertools.islice(file, max((options.header_line or 0) - 1, 0)))
    lines = file.readlines(_SAMPLE_CHARACTER_COUNT)
    lines += itertools.islice(file, max(_MIN_SAMPLE_LINES - len(lines), 0))
    delimiter = options.delimiter or _detect_delimiter(lines, skipped_count)
    splitter = _LineSplitter(file, delimiter, skipped_count)
    records = splitter.split_records(splitter.normalize_lines(lines))
    has_quoted_rows = "".join(lines).rstrip().rpartition("\n")[2].startswith('"')
    reader = create_text_reader(records, options, "line", delimiter, has_quoted_rows)
    splitter.validate_quotes(records, len(reader.dtypes))
    remainder = splitter.iterate_batches(len(reader.dtypes))
    return reader._replace(batches=itertools.chain(reader.batches, remainder))


def _detect_delimiter(raw_lines: list[str], skipped_count: int) -> str:
    text = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*+"', "x0", "".join(raw_lines))  # masks quoted fields
    lines = [line for line in re.sub("[\"']", "", text).split("\n") if line.strip(" \t,;|")]
    sample = [line for line in lines[len(lines) // 2 :] if re.search(r"\d", line)][-20:]
    if not sample:
        return WHITESPACE

    def count_consistent_lines(delimiter: str) -> int:  # it excludes a title such as "Run, 2024"
        counts = [(line.count(delimiter), f"{delimiter} " in line) for line in [*lines, sample[-1]]]
        return counts.count(counts[-1])

    sniffer, delimiter = csv.Sniffer(), WHITESPACE
    sniffer.preferred = sorted(_DELIMITERS, key=count_consistent_lines, reverse=True)
    for rows in sample, sample[:1]:  # the first fails on a short row, which the parser locates
        try:
            delimiter = sniffer.sniff("\n".join(rows), _DELIMITERS).delimiter
            break
        except csv.Error:
            continue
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


class _LineSplitter:
    """Splits lines into cells. Each line becomes part of a row, is empty, or raises ValueError."""

    def __init__(self, file: TextIO, delimiter: str, line_count: int) -> None:
        self._file, self._delimiter, self._line_count = file, delimiter, line_count

    def normalize_lines(self, lines: list[str]) -> list[str]:
        if self._delimiter != WHITESPACE:
            return lines
        return [line.replace("\t", " ").strip(" \n") + "\n" for line in lines]

    def iterate_batches(self, column_count: int) -> Iterator[TextBatch]:
        # Freeing this raises glibc's dynamic M_TRIM_THRESHOLD. Otherwise the buffers of each chunk
        # are returned to the kernel, and their page faults take up to a third of the time.
        np.empty(30 << 20, np.uint8)
        while text := self._file.read(_CHUNK_CHARACTER_COUNT):
            text = text + self._file.readline()
            if self._delimiter == WHITESPACE:
                text = "".join(self.normalize_lines(io.StringIO(text).readlines()))
            if batch := self._split_regular_lines(text, column_count):
                yield batch
            elif records := self.split_records(io.StringIO(text).readlines()):
                self.validate_quotes(records, column_count)
                yield create_text_batch(records, column_count, "line")

    def split_records(self, lines: list[str]) -> list[Record]:
        """Return the rows that are not empty. A quoted field may continue beyond `lines`."""
        text = self._encode_text("".join(lines))
        is_padded = self._delimiter == WHITESPACE or f'{self._delimiter} "'.encode() in text
        reader = csv.reader(
            itertools.chain(lines, (self.normalize_lines([line])[0] for line in self._file)),
            delimiter=self._delimiter,
            skipinitialspace=is_padded,
        )
        records = []
        while reader.line_num < len(lines):
            number = self._line_count + reader.line_num + 1
            try:
                cells = next(reader)
            except csv.Error as error:
                raise ValueError(f"line {number}: {error}. Check its quotes.") from error
            if any(map(str.strip, cells)):
                records.append(Record(number, cells))
        self._line_count += reader.line_num
        return records

    def validate_quotes(self, records: list[Record], column_count: int) -> None:
        """Raise ValueError if a quoted field contains what appears to be a row of the table."""
        for number, cells in records:
            if "\n" not in "".join(cells):
                continue
            for first_line, *other_lines in (cell.split("\n") for cell in cells):
                rows = (line.split(self._delimiter.strip(" ") or None) for line in other_lines)
                if any(len(row) >= column_count and any(map(is_number, row)) for row in rows):
                    raise ValueError(
                        f"line {number} has an unterminated quote in field {first_line[:60]!r}, "
                        "which spans several rows. Close or remove the quote."
                    )

    def _split_regular_lines(self, text: str, column_count: int) -> TextBatch | None:
        """Split several times faster than `split_records`, if each delimiter ends a field."""
        has_quotes, delimiter = '"' in text, self._delimiter
        if (has_quotes and f'{delimiter} "' in text) or (delimiter == WHITESPACE and "  " in text):
            return None  # spaces are padding
        data = np.frombuffer(self._encode_text(text if text[-1] == "\n" else f"{text}\n"), np.uint8)
        is_delimiter, line_ends = data == ord(delimiter), np.flatnonzero(data == ord("\n"))
        line_numbers = np.arange(1, len(line_ends) + 1)
        if has_quotes:
            delimiter_counts = np.searchsorted(np.flatnonzero(is_delimiter), line_ends)
            if (delimiter_counts != line_numbers * (column_count - 1)).any():
                return None
        # Each delimiter becomes a line break: Arrow's time per column would dominate a wide table.
        data = data ^ is_delimiter * np.uint8(ord(delimiter) ^ ord("\n"))
        cells = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=["c"]
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types={"c": pa.string()}),
        )["c"]
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if len(cells) != len(line_ends) * column_count or "\n" in cells[-1].as_py():
            return None  # a quoted field contains a delimiter or a line break
        if not has_quotes:  # the lengths of the cells then show, faster, where each row ends
            offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1)
            if (
                offsets[column_count::column_count] + line_numbers * column_count - 1 != line_ends
            ).any():
                return None
        batch = TextBatch(line_numbers + self._line_count, cells)
        if _is_blank(batch.get_column(0)).any() and (
            _is_blank(cells).reshape(-1, column_count).all(axis=1).any()
        ):
            return None
        self._line_count += len(line_ends)
        return batch

    def _encode_text(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:  # an undecodable byte became a lone surrogate
            number = self._line_count + text.count("\n", 0, error.start) + 1
            raise UnicodeError(f"line {number}") from None


def _is_blank(cells: Any) -> HostArray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), ""))
