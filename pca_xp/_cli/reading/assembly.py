"""From batches to a `Table` that maps temporary files, in one pass."""

import itertools
import mmap
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pca_xp._cli.reading.batches import Batch, BatchReader
from pca_xp._cli.reading.columns import (
    NO_FEATURE_MESSAGE,
    ColumnRoles,
    is_exact_in_float32,
    is_string,
)
from pca_xp._cli.reading.matrix import select_values, write_memmap
from pca_xp._cli.reading.options import ReadOptions, find_feature_indices
from pca_xp._cli.reading.parsing import BlockParser, CellError
from pca_xp._cli.reading.table import (
    Table,
    create_row_progress_bar,
    format_column,
    make_names_unique,
)
from pca_xp._core.dtype_limits import HostArray

_MAX_HEADER_ROWS = 30


def assemble_table(reader: BatchReader, options: ReadOptions) -> Table:
    first_batch = next(reader.batches, None)
    if first_batch is None:
        raise ValueError("the file has no data rows. Pass a file with data.")
    roles = ColumnRoles(reader, options, first_batch)
    writer = _TableWriter(reader, options, roles)
    table = writer.write_batches(itertools.chain([first_batch], reader.batches))
    is_empty = writer.missing_counts == len(table.values)
    if options.transpose:
        table = _transpose_table(_select_features(table, is_empty), reader, options, roles)
        is_empty = np.isnan(np.fmax.reduce(table.values, axis=0))
    indices = None
    if options.feature_names is not None and table.has_header:
        indices = find_feature_indices(table.feature_names or [], options.feature_names)
    elif len(is_empty) == options.feature_count:  # the model needs the empty columns too
        indices = list(range(len(is_empty)))
    missing_policy = options.missing_policy if writer.missing_counts.any() else "keep"
    return _select_features(table, is_empty, indices, missing_policy)


def _select_features(
    table: Table,
    is_empty: HostArray,
    indices: list[int] | None = None,
    missing_policy: str = "keep",
) -> Table:
    """Keep the features at `indices`, or else those that are not empty, and report the others."""
    names, skip_reasons = table.feature_names or [], dict(table.skip_reasons)
    if not (indices := indices or np.flatnonzero(~is_empty).tolist()):
        raise ValueError(NO_FEATURE_MESSAGE)
    if missing_policy == "keep" and indices == list(range(len(names))):
        return table
    for index in sorted(set(range(len(names))) - set(indices)):
        skip_reasons.setdefault(names[index], "empty" if is_empty[index] else "not in the model")
    return select_values(replace(table, skip_reasons=skip_reasons), indices, missing_policy)


class _TableWriter:
    def __init__(self, reader: BatchReader, options: ReadOptions, roles: ColumnRoles) -> None:
        self._reader, self._roles, indices = reader, roles, roles.feature_indices
        dtypes = [reader.dtypes[index] for index in indices]
        self._dtype = np.float32 if all(map(is_exact_in_float32, dtypes)) else np.float64
        is_text = np.array([is_string(dtype) for dtype in dtypes])
        self._parser = BlockParser(indices, is_text, options.decimal_mark, reader.delimiter)
        self._is_text_format = reader.header_number is not None
        self._first_row_number = 0
        self.missing_counts = np.zeros(len(indices), int)

    def write_batches(self, batches: Iterator[Batch]) -> Table:
        reader, roles = self._reader, self._roles
        label_indices = [] if roles.label_index is None else [roles.label_index]
        indices = sorted({*roles.row_name_indices, *label_indices})
        names = [roles.names[index] for index in indices]
        if indices[:1] == [0] != label_indices and reader.names and not reader.names[0]:
            names[0] = ""
        fields = [(name, reader.dtypes[index]) for name, index in zip(names, indices, strict=True)]
        schema = pa.schema([("row_number", pa.int64()), *fields])
        with tempfile.TemporaryFile() as file, create_row_progress_bar("reading") as progress_bar:

            def process_batch(batch: Batch) -> HostArray:
                columns = [batch.row_numbers, *map(batch.get_column, indices)]
                stream.write(pa.record_batch(columns, schema=schema))
                progress_bar.update(len(batch.row_numbers))
                return self._parse_batch(batch)

            with pa.ipc.new_stream(file, schema) as stream:
                values = write_memmap(batches, process_batch)
            file.flush()
            buffer = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        columns = pa.ipc.open_stream(buffer).read_all()
        offsets = np.nan_to_num(self._parser.offsets)
        header_description = f"names on {reader.row_unit} {reader.header_number}"
        return Table(
            values,
            [roles.names[index] for index in roles.feature_indices],
            lambda row: f"{reader.row_unit} {columns[0][row]}",
            self._format_feature,
            offsets if offsets.any() else None,
            reader.names is not None,
            columns.remove_column(0) if indices else None,
            None if roles.label_index is None else roles.names[roles.label_index],
            {roles.names[index]: reason for index, reason in sorted(roles.skip_reasons.items())},
            {None: "", 0: "no header"}.get(reader.header_number, header_description),
            reader.notes,
        )

    def _parse_batch(self, batch: Batch) -> HostArray:
        roles, row_unit = self._roles, self._reader.row_unit
        self._first_row_number = self._first_row_number or batch.row_numbers[0]
        roles.classify_columns(batch)
        if self._is_text_format and (row := roles.find_total_row(batch)) is not None:
            raise ValueError(
                f"{row_unit} {batch.row_numbers[row]} appears to be a row of totals or means, "
                "which would distort the fit. Delete it, or pass --skip 1 if it is data."
            )
        is_active = np.isin(roles.feature_indices, list(roles.skip_reasons), invert=True)
        try:
            block = self._parser.parse_batch(batch, is_active)
        except CellError as error:
            row, column = divmod(error.args[0], len(is_active))
            number = batch.row_numbers[row]
            message = f"{row_unit} {number}, {self._format_feature(column)} {error.args[1]}"
            is_near_header = (
                self._is_text_format and number < self._first_row_number + _MAX_HEADER_ROWS
            )
            if is_near_header and "not a number." in message:
                message += f" If that {row_unit} is the last of the header, pass --header-line."
            raise ValueError(message) from None
        if (is_missing := np.isnan(block)).any():
            self.missing_counts += is_missing.sum(axis=0)
        return np.ascontiguousarray(block, self._dtype)

    def _format_feature(self, feature: int) -> str:
        return format_column(self._roles.names[self._roles.feature_indices[feature]])


def _transpose_table(
    table: Table, reader: BatchReader, options: ReadOptions, roles: ColumnRoles
) -> Table:
    """Return the table with the file's rows as features, and its columns as samples."""
    if table.offsets is not None:
        raise ValueError("--transpose would round integers beyond 2**53. Transpose the file.")
    columns = {"": table.feature_names or []}
    if options.label_column:
        if reader.label_cells is None or len(reader.label_cells) != len(roles.names):
            raise ValueError(
                "with --transpose, --label requires a complete row of text or a sheet."
            )
        labels = dict(zip(roles.names, reader.label_cells, strict=True))
        columns[options.label_column] = [labels[name].strip() for name in columns[""]]
    names = [""] * len(table.values)
    if roles.row_name_indices:
        row_names = table.passthrough_columns[0].cast(pa.string()).fill_null("").to_pylist()
        names = [name.strip() for name in row_names]
    return replace(
        table.transpose_axes(),
        feature_names=make_names_unique(names, "row"),
        has_header=bool(roles.row_name_indices),
        passthrough_columns=pa.table(columns),
        label_name=options.label_column,
    )
