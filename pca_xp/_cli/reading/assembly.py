"""From a `TableSource` to a `Table` that maps temporary files. The source is read once."""

import itertools
import mmap
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from pca_xp._cli.reading import roles
from pca_xp._cli.reading.cells import Batch, ColumnParser, TableSource, is_number, is_numeric_dtype
from pca_xp._cli.reading.options import ReadOptions, find_index, select_columns
from pca_xp._cli.reading.table import (
    Table,
    apply_missing_policy,
    create_row_progress_bar,
    format_column,
    make_names_unique,
    write_memmap,
)
from pca_xp._core.dtype_limits import HostArray
from pca_xp._data.frames import format_names

_STRING_DTYPES = pa.string(), pa.large_string()


def assemble_table(source: TableSource, options: ReadOptions) -> Table:
    """Read `source`. Raises ValueError for a cell or a row that `options` do not resolve."""
    builder = _TableBuilder(source, options)
    table, has_missing_values = builder.build_table()
    table = roles.drop_blank_rows(table, options.keeps_empty_rows and not options.transpose)
    if not options.keeps_totals:
        table = roles.drop_totals(table)
    if options.transpose:
        table = _transpose_table(table, source, options, builder.names)
    return apply_missing_policy(table, options) if has_missing_values else table


class _TableBuilder:
    """Assigns each column its role: first from the options, and then from all of its values."""

    def __init__(self, source: TableSource, options: ReadOptions) -> None:
        if (first_batch := next(source.batches, None)) is None:
            raise ValueError("the file has no data rows. Pass a file with data.")
        self._source, self._options = source, options
        self._batches = itertools.chain(iter([first_batch]), source.batches)
        self.names = names = make_names_unique(source.names or [""] * len(source.dtypes))
        indices, reasons = select_columns(names, options)
        self._label_index = None
        if options.label_column is not None and not options.transpose:
            self._label_index = find_index(names, options.label_column, "--label")
            if reasons.get(self._label_index) != "--skip":
                reasons[self._label_index] = "label"
        model_names = options.feature_names if source.names and not options.transpose else None
        self._is_automatic = not options.selected_columns and model_names is None
        if model_names is not None:
            indices = _find_model_indices(names, model_names)
            if conflicts := [names[index] for index in indices if index in reasons]:
                raise ValueError(
                    f"the model requires the columns {format_names(conflicts)}. "
                    "Do not exclude them with --columns, --skip or --label."
                )
            reasons = dict.fromkeys({*range(len(names))} - {*indices}, "not in the model") | reasons
        for index in set(range(source.row_name_count)) - set(() if self._is_automatic else indices):
            if reasons.get(index) not in ("--skip", "label"):
                reasons[index] = "row names"
        for index in indices if self._is_automatic else ():
            dtype = source.dtypes[index]
            if dtype not in _STRING_DTYPES and not is_numeric_dtype(dtype):
                reasons.setdefault(index, "not numeric")
            elif pa.types.is_integer(dtype) and roles.has_id_name(names[index]):
                reasons.setdefault(index, roles.IDENTIFIER_REASON)
        self._skip_reasons = reasons
        indices = [index for index in indices if index not in reasons]
        self._parser = ColumnParser(source, names, indices, first_batch, options.decimal_mark)

    def build_table(self) -> tuple[Table, bool]:
        """Return the features of all rows, and whether any value is missing."""
        source, parser, reasons = self._source, self._parser, self._skip_reasons
        values, row_columns = self._write_batches()
        self._classify_text_columns(row_columns)
        names, row_numbers = [self.names[i] for i in parser.indices], row_columns["number"]
        offsets = np.nan_to_num(parser.offsets[parser.indices])
        table = Table(
            values=values,
            feature_names=names,
            format_row=lambda row: f"{source.row_unit} {row_numbers[row]}",
            format_feature=lambda position: format_column(names[position]),
            offsets=offsets if offsets.any() else None,
            has_header=source.names is not None,
            label_name=None if self._label_index is None else self.names[self._label_index],
            is_empty_row=row_columns["is_empty"].to_numpy(),
            header_description=source.header_description,
            notes=source.notes,
        )
        positions = self._find_features(table)
        features = parser.indices[positions].tolist()
        table = replace(
            table,
            passthrough_columns=self._select_passthrough_columns(table, row_columns),
            skip_reasons={self.names[index]: reason for index, reason in sorted(reasons.items())},
        )
        has_missing_values = bool((parser.number_counts[features] < len(values)).any())
        return table.select_features(positions, self._get_dtype(features)), has_missing_values

    def _write_batches(self) -> tuple[HostArray, Any]:
        """Return the parsed columns, and an Arrow table of those that may describe the rows."""
        dtypes, dtype = self._source.dtypes, self._get_dtype(self._parser.indices.tolist())
        indices = {*range(min(self._source.row_name_count + 1, len(dtypes))), self._label_index}
        fields = {i: (str(i), dtypes[i]) for i in indices if i is not None}
        schema = pa.schema([("number", pa.int64()), ("is_empty", pa.bool_()), *fields.values()])
        with tempfile.TemporaryFile() as file, create_row_progress_bar("reading") as progress_bar:

            def process_batch(batch: Batch) -> HostArray:
                columns = [batch.row_numbers, batch.is_empty, *map(batch.get_column, fields)]
                stream.write(pa.record_batch(columns, schema=schema))
                progress_bar.update(len(batch.row_numbers))
                return np.ascontiguousarray(self._parser.parse_batch(batch), dtype)

            with pa.ipc.new_stream(file, schema) as stream:
                values = write_memmap(self._batches, process_batch)
            file.flush()
            buffer = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return values, pa.ipc.open_stream(buffer).read_all()

    def _get_dtype(self, indices: list[int]) -> Any:
        """Return float32 if it represents these columns exactly, and otherwise float64."""
        dtypes = {self._source.dtypes[index] for index in indices} - {pa.float32(), pa.null()}
        is_exact = all(is_numeric_dtype(dtype) and dtype.bit_width < 32 for dtype in dtypes)
        return np.float32 if is_exact else np.float64

    def _classify_text_columns(self, row_columns: Any) -> None:
        """Skip each column that is mostly text. Raises ValueError for text in a numeric column."""
        parser, first_index = self._parser, self._source.row_name_count
        for index, (number, examples) in sorted(parser.first_text.items(), key=lambda x: x[1][0]):
            counts = parser.number_counts[index], parser.text_counts[index]
            if self._is_automatic and not roles.is_mostly_numeric(*counts, examples):
                self._skip_reasons[index] = "text"
            elif (
                self._is_automatic
                and index == first_index
                and roles.has_mixed_names(row_columns[str(index)].combine_chunks())
            ):
                self._skip_reasons[index] = "row names"
            else:
                problem = "a number with another decimal mark (--decimal)"
                problem = problem if is_number(examples[0]) else "not a number"
                message = (
                    f"{parser.format_cell(number, index)} contains {examples[0][:60]!r}, "
                    f"{problem}. Correct the cell, or exclude the column with --skip."
                )
                is_near_start = number < row_columns["number"][0].as_py() + roles.MAX_TEXT_ROWS
                if is_near_start and self._source.header_description:
                    message += " If the data start later, pass --header-line or --data-line."
                raise ValueError(message)

    def _find_features(self, table: Table) -> list[int]:
        """Skip identifiers and empty columns, and return the positions of the others."""
        indices, options, reasons = self._parser.indices.tolist(), self._options, self._skip_reasons
        is_empty = self._parser.number_counts == 0
        if self._is_automatic and indices:
            first = 0 if indices[0] == self._source.row_name_count else None
            identifiers = roles.find_identifiers(table, first, options.transpose)
            if sum(not is_empty[i] and i not in reasons for i in indices) > len(identifiers):
                reasons.update({indices[p]: why for p, why in identifiers.items()} | reasons)
        remaining = [index for index in indices if index not in reasons]
        if options.transpose or len(remaining) != options.feature_count:  # a model needs them all
            reasons.update({index: "empty" for index in remaining if is_empty[index]})
        if not (positions := [p for p, index in enumerate(indices) if index not in reasons]):
            raise ValueError("no column is numeric. Pass a table of numbers, or its --delimiter.")
        return positions

    def _select_passthrough_columns(self, table: Table, row_columns: Any) -> Any:
        """Return the row names and the label as an Arrow table, or None if there are none."""
        source, reasons = self._source, self._skip_reasons
        columns = {
            index: row_columns[str(index)]
            for index in range(max(source.row_name_count, 1))
            if reasons.get(index) not in (None, "--skip", "label", "empty")
            and _can_name_rows(source.dtypes[index])
        }
        for position, index in enumerate(self._parser.indices.tolist()):
            if not columns and reasons.get(index) == roles.COUNTER_REASON and table.offsets is None:
                counter = pa.array(table.values[:, position], from_pandas=True)
                columns[index] = counter.cast(pa.int64())
        if self._label_index is not None:
            columns[self._label_index] = row_columns[str(self._label_index)]
        indices = sorted(columns)
        names = [self.names[index] for index in indices]
        if 0 in columns and self._label_index != 0 and source.names and not source.names[0]:
            names[0] = ""  # as in the file, instead of the generated name
        return pa.table([columns[index] for index in indices], names) if indices else None


def _can_name_rows(dtype: Any) -> bool:
    is_name = dtype in _STRING_DTYPES or pa.types.is_dictionary(dtype)
    return is_name or is_numeric_dtype(dtype) or pa.types.is_temporal(dtype)


def _find_model_indices(names: list[str], model_names: Sequence[str]) -> list[int]:
    """Return the index in `names` of each feature of a model."""
    indices = {name: index for index, name in enumerate(names)}
    if missing_names := [name for name in model_names if name not in indices]:
        raise ValueError(
            f"the model requires the features {format_names(missing_names)}, which the file "
            "lacks. Pass a file with the features of the fit."
        )
    if len(set(model_names)) < len(model_names):
        raise ValueError("the model has repeated feature names. Fit it again.")
    return [indices[name] for name in model_names]


def _transpose_table(
    table: Table, source: TableSource, options: ReadOptions, column_names: list[str]
) -> Table:
    """Return the table with the file's rows as features, and its columns as samples."""
    if table.offsets is not None and table.offsets.any():
        raise ValueError("--transpose would round integers beyond 2**53. Transpose the file.")
    columns = {"": table.feature_names or []}
    if options.label_column:
        if source.label_cells is None or len(source.label_cells) != len(column_names):
            raise ValueError(
                "with --transpose, --label requires a complete row of text or a sheet."
            )
        labels = dict(zip(column_names, source.label_cells, strict=True))
        columns[options.label_column] = [labels[name].strip() for name in columns[""]]
    names = [""] * len(table.values)
    if table.passthrough_columns:
        row_names = table.passthrough_columns[0].cast(pa.string()).fill_null("").to_pylist()
        names = [name.strip() for name in row_names]
    table = replace(
        table.transpose_axes(),
        feature_names=(names := make_names_unique(names, "row")),
        offsets=None,
        has_header=bool(table.passthrough_columns),
        passthrough_columns=pa.table(columns),
        label_name=options.label_column,
    )
    is_empty = np.isnan(np.fmax.reduce(table.values, axis=0))
    indices = np.flatnonzero(~is_empty | (len(names) == options.feature_count)).tolist()
    if options.feature_names is not None and table.has_header:
        indices = _find_model_indices(names, options.feature_names)
    reasons = {
        names[index]: "empty" if is_empty[index] else "not in the model"
        for index in sorted({*range(len(names))} - {*indices})
    }
    table = replace(table, skip_reasons=reasons | table.skip_reasons).select_features(indices)
    return table if options.keeps_totals else roles.drop_totals(table)
