"""Parquet and Arrow files."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pca_xp._cli.reading.cells import Batch, TableSource
from pca_xp._core.dtype_limits import HostArray
from pca_xp._data.frames import format_names

_MAX_BATCH_CELLS, _MIN_BATCH_ROWS = 1 << 21, 256
# The directories of these formats also contain the files of earlier versions of the table.
_VERSIONED_FORMATS = {"_delta_log": "Delta", "*.metadata.json": "Iceberg", ".hoodie": "Hudi"}


def open_dataset(path: Path, is_parquet: bool) -> TableSource:
    """Open a Parquet file, a directory of them, or an Arrow file or stream."""
    paths, notes = _list_parquet_files(path) if path.is_dir() else ([str(path)], ())
    schema, fragments = _open_fragments(path, paths, is_parquet)

    def scan_columns(names: list[str], batch_size: int) -> Iterator[Any]:
        options = {"batch_size": batch_size, "batch_readahead": 1, "use_threads": False}
        for fragment in fragments:
            yield from filter(len, fragment.to_batches(schema, names, **options))

    metadata = schema.pandas_metadata or {}
    pandas_columns = {column.get("field_name"): column for column in metadata.get("columns", [])}
    index_columns = metadata.get("index_columns", [])
    index_names = [name for name in index_columns if name in schema.names]
    # pandas stores a RangeIndex as metadata only. The default one names nothing.
    ranges = [r for r in index_columns if isinstance(r, dict) and path.is_file()]
    ranges = [r for r in ranges if (r["name"], r["start"], r["step"]) != (None, 0, 1)]
    stored_names = [*index_names, *(name for name in schema.names if name not in index_names)]
    vector_lengths = {
        field.name: _find_vector_length(scan_columns([field.name], 1024))
        for field in schema
        if _is_numeric_list(field.type)
    }

    def expand_columns(stored_columns: list[Any], rows: HostArray) -> Iterator[tuple[str, Any]]:
        """Yield the name and the values of each column, with one for each index of a list."""
        for index in ranges:
            yield str(index["name"] or ""), pa.array(index["start"] + index["step"] * rows)
        for name, column in zip(stored_names, stored_columns, strict=True):
            if length := vector_lengths.get(name):
                yield from _split_vectors(column, name, length, rows)
            else:
                values = _restore_pandas_type(column, pandas_columns.get(name, {}))
                yield "" if name.startswith("__index_level_") else name, values

    def iterate_batches(batch_size: int) -> Iterator[Batch]:
        row_count = 0
        for batch in scan_columns(stored_names, batch_size):
            rows = np.arange(row_count, row_count := row_count + len(batch))
            columns = [column for _, column in expand_columns(batch.columns, rows)]
            yield Batch(row_numbers=rows + 1, is_empty=np.zeros(len(rows), bool), columns=columns)

    empty_columns = [pa.nulls(0, schema.field(name).type) for name in stored_names]
    columns = list(expand_columns(empty_columns, np.arange(0)))
    return TableSource(
        names=[name for name, _ in columns],
        dtypes=[column.type for _, column in columns],
        batches=iterate_batches(max(_MAX_BATCH_CELLS // max(len(columns), 1), _MIN_BATCH_ROWS)),
        row_name_count=len(ranges) + len(index_names),
        notes=notes,
    )


def _list_parquet_files(directory: Path) -> tuple[list[str], tuple[str, ...]]:
    """Return the Parquet files, in which part.2 precedes part.10, and a note on any other file."""
    for pattern, format_name in _VERSIONED_FORMATS.items():
        if any(directory.rglob(pattern)):
            raise ValueError(
                f"the directory is a table in the {format_name} format, whose files may include "
                "superseded rows. Export the table to Parquet."
            )
    paths, other_names = [], []
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory)
        if path.is_file() and not any(part.startswith((".", "_")) for part in name.parts):
            with path.open("rb") as file:
                if path.suffix.lower() in (".parquet", ".pq") or file.read(4) == b"PAR1":
                    paths.append(str(path))
                else:
                    other_names.append(str(name))
    if not paths:
        raise ValueError("the directory contains no Parquet file. Pass a file.")
    paths.sort(key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), name))
    note = f"Ignored files that are not Parquet: {format_names(other_names)}"
    return paths, (note,) if other_names else ()


def _open_fragments(root: Path, paths: list[str], is_parquet: bool) -> tuple[Any, list[Any]]:
    """Return a schema for all files, and their fragments."""
    import pyarrow.dataset as ds  # it is slow to import

    file_format = ds.IpcFileFormat()
    if is_parquet:  # without pre-buffering, memory does not grow with the size of a row group
        file_format = ds.ParquetFileFormat(pre_buffer=False, use_buffered_stream=True)
    partitioning = ds.HivePartitioning.discover(infer_dictionary=True) if root.is_dir() else None
    try:
        if not is_parquet and pa.memory_map(paths[0]).read(6) != b"ARROW1":
            dataset = ds.dataset(pa.ipc.open_stream(pa.memory_map(paths[0])).read_all())
        else:
            dataset = ds.dataset(
                paths, format=file_format, partitioning=partitioning, partition_base_dir=str(root)
            )
    except pa.ArrowInvalid as error:
        if "duplicate field" not in str(error):
            raise
        raise ValueError("some column names are repeated. Rename those columns.") from error
    fragments = list(dataset.get_fragments())
    schemas = [fragment.physical_schema for fragment in fragments]
    for fragment, other in zip(fragments, schemas, strict=True):
        # Arrow alone would omit the columns that the first file lacks.
        if difference := sorted(set(other.names) ^ set(schemas[0].names)):
            raise ValueError(
                f"only one of {fragments[0].path} and {fragment.path} has the columns "
                f"{format_names(difference)}. Pass a directory that contains one table."
            )
    schema = pa.unify_schemas([dataset.schema, *schemas], promote_options="permissive")
    fields = [field.with_type(_replace_string_view(field.type)) for field in schema]
    return pa.schema(fields, schema.metadata), fragments


def _restore_pandas_type(column: Any, metadata: dict[str, Any]) -> Any:
    """Return pandas's categories, periods and intervals, which are stored as numbers, as names."""
    if str(metadata.get("numpy_type")).startswith(("period[", "interval[")):
        if not importlib.util.find_spec("pandas"):
            raise ValueError(f"the dtype {metadata['numpy_type']} requires pandas. Install it.")
        pandas = importlib.import_module("pandas")
        dtype = pandas.api.types.pandas_dtype(metadata["numpy_type"])
        names = pandas.Index(dtype.__from_arrow__(column)).astype(str)
        return pa.array(names.tolist(), pa.string(), from_pandas=True).dictionary_encode()
    return column.dictionary_encode() if metadata.get("pandas_type") == "categorical" else column


def _replace_string_view(dtype: Any) -> Any:
    """Polars writes string views, which most of Arrow's functions reject."""
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, _replace_string_view(dtype.value_type))
    return pa.large_string() if dtype == pa.string_view() else dtype


def _is_numeric_list(dtype: Any) -> bool:
    dtype = getattr(dtype, "storage_type", dtype)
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


def _split_vectors(column: Any, name: str, length: int, rows: HostArray) -> list[tuple[str, Any]]:
    """Return a named column for each list index, as for the dimensions of embeddings."""
    vectors = getattr(column, "storage", column)
    mismatch_index = pc.index(pc.not_equal(pc.list_value_length(vectors), length), True).as_py()
    if mismatch_index >= 0:
        raise ValueError(
            f"the list in row {rows[mismatch_index] + 1} of {name!r} has the length "
            f"{len(vectors[mismatch_index])}, but the first has {length}. Make the lengths equal."
        )
    return [(f"{name}[{index}]", pc.list_element(vectors, index)) for index in range(length)]
