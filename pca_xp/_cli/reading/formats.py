"""Spreadsheets, Parquet and Feather."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pca_xp._cli.reading.batches import BatchReader, TypedBatch
from pca_xp._cli.reading.header import Record, create_text_reader
from pca_xp._cli.reading.options import ReadOptions, find_index
from pca_xp._core.errors import import_optional_dependency
from pca_xp._data.frames import format_names

_MAX_BATCH_CELLS, _MIN_BATCH_ROWS = 1 << 21, 256


def open_spreadsheet(path: Path, options: ReadOptions) -> BatchReader:
    calamine = import_optional_dependency("python_calamine", "cli")
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as workbook:
            names = workbook.sheet_names
            index = find_index(names, options.sheet or names[0], "--sheet", "sheet")
            sheet = workbook.get_sheet_by_index(index, load_merged_cells=False)
            rows = sheet.to_python(preserve_errors=True)
    except calamine.CalamineError as error:
        raise ValueError(f"the spreadsheet is unreadable ({error}). Save it again.") from error
    records, mark = [], options.decimal_mark or "."
    for number, row in enumerate(rows, sheet.start[0] + 1 if rows else 1):
        cells = [_format_cell(value, mark) for value in row]
        if number >= (options.header_line or 0) and any(map(str.strip, cells)):
            records.append(Record(number, cells))
    description = f"sheet {names[index]!r} of {format_names(names)} (--sheet selects one)"
    try:
        reader = create_text_reader(records, options, "row")
    except ValueError as error:
        raise ValueError(f"{description}: {error}") from error
    return reader._replace(notes=(f"Read {description}",) * (len(names) > 1) + reader.notes)


def _format_cell(value: Any, decimal_mark: str) -> str:
    if not isinstance(value, float):
        return str(getattr(value, "value", value))  # an error such as #DIV/0! has a `value`
    # A fourth decimal shows that the point in 1.125 is not a thousands separator.
    text = re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    return text.replace(".", decimal_mark)


def open_dataset(path: Path, is_parquet: bool) -> BatchReader:
    """Open a Parquet file, a directory of them, or a Feather file."""
    import pyarrow.dataset as ds  # it is slow to import

    file_format = ds.IpcFileFormat()
    if is_parquet:  # without pre-buffering, memory does not grow with the size of a row group
        file_format = ds.ParquetFileFormat(pre_buffer=False, use_buffered_stream=True)
    partitioning = ds.HivePartitioning.discover(infer_dictionary=True)
    try:
        dataset = ds.dataset(path, format=file_format, partitioning=partitioning)
    except pa.ArrowInvalid as error:
        if "duplicate field" not in str(error):
            raise
        raise ValueError("some column names are repeated. Rename those columns.") from error
    # part.2 precedes part.10.
    fragments = sorted(
        dataset.get_fragments(), key=lambda f: re.sub(r"\d+", lambda m: m[0].zfill(20), f.path)
    )
    schema = _unify_schemas(dataset.schema, fragments)

    def scan_columns(names: list[str], batch_size: int) -> Iterator[Any]:
        options = {"batch_size": batch_size, "batch_readahead": 1, "use_threads": False}
        for fragment in fragments:
            yield from filter(len, fragment.to_batches(schema, names, **options))

    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    index_names = [name for name in index_columns if name in schema.names]
    # pandas stores a RangeIndex as metadata only.
    ranges = [r for r in index_columns if isinstance(r, dict) and r["name"] and path.is_file()]
    column_order = [*index_names, *(name for name in schema.names if name not in index_names)]
    names, dtypes = [str(r["name"]) for r in ranges], [pa.int64()] * len(ranges)
    vector_lengths = {}
    for name in column_order:
        dtype = schema.field(name).type
        dtype = getattr(dtype, "storage_type", dtype)
        if length := _is_numeric_list(dtype) and _find_vector_length(scan_columns([name], 1024)):
            vector_lengths[name] = length
            names += [f"{name}[{index}]" for index in range(length)]
            dtypes += [dtype.value_type] * length
        else:
            names.append("" if name.startswith("__index_level_") else name)
            dtypes.append(schema.field(name).type)

    def iterate_batches() -> Iterator[TypedBatch]:
        row_count, batch_size = 0, max(_MAX_BATCH_CELLS // len(names), _MIN_BATCH_ROWS)
        for batch in scan_columns(column_order, batch_size):
            rows = np.arange(row_count, row_count := row_count + len(batch))
            columns = [pa.array(r["start"] + r["step"] * rows) for r in ranges]
            for name, column in zip(column_order, batch.columns, strict=True):
                length = vector_lengths.get(name)
                columns += (
                    _split_vectors(column, name, length, int(rows[0])) if length else [column]
                )
            yield TypedBatch(rows + 1, columns)

    return BatchReader(names, dtypes, iterate_batches(), len(ranges) + len(index_names))


def _unify_schemas(schema: Any, fragments: list[Any]) -> Any:
    """Return a schema for all files. Arrow alone would omit columns that the first one lacks."""
    if not fragments:
        raise ValueError("the directory contains no Parquet file. Pass a file.")
    schemas = [fragment.physical_schema for fragment in fragments]
    for fragment, other in zip(fragments, schemas, strict=True):
        if difference := sorted(set(other.names) ^ set(schemas[0].names)):
            raise ValueError(
                f"only one of {fragments[0].path} and {fragment.path} has the columns "
                f"{format_names(difference)}. Pass a directory that contains one table."
            )
    schema = pa.unify_schemas([schema, *schemas], promote_options="permissive")
    return pa.schema([f.with_type(_replace_string_view(f.type)) for f in schema], schema.metadata)


def _replace_string_view(dtype: Any) -> Any:
    """Polars writes string views, which most of Arrow's functions reject."""
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _replace_string_view(dtype.value_type))
    return pa.large_string() if dtype == pa.string_view() else dtype


def _is_numeric_list(dtype: Any) -> bool:
    is_list = pa.types.is_nested(dtype) and hasattr(dtype, "value_type")
    return is_list and (
        pa.types.is_floating(dtype.value_type) or pa.types.is_integer(dtype.value_type)
    )


def _find_vector_length(batches: Iterator[Any]) -> int:
    """Return the length of the first list that is not null, or 0."""
    for batch in batches:
        if len(vectors := getattr(batch[0], "storage", batch[0]).drop_null()):
            return len(vectors[0])
    return 0


def _split_vectors(column: Any, name: str, length: int, row_offset: int) -> list[Any]:
    """Return a column for each list index, as for the dimensions of embeddings."""
    vectors = getattr(column, "storage", column)
    mismatch_index = pc.index(pc.not_equal(pc.list_value_length(vectors), length), True).as_py()
    if mismatch_index >= 0:
        raise ValueError(
            f"the list in row {row_offset + mismatch_index + 1} of {name!r} has the length "
            f"{len(vectors[mismatch_index])}, but the first has {length}. Make the lengths equal."
        )
    return [pc.list_element(vectors, index) for index in range(length)]
