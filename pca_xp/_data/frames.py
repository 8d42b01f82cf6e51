"""Data frames: their values and column names, and results as data frames."""

import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import get_backend
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._data.dispatch import is_dask_array
from pca_xp._data.validation import validate_not_nested

OUTPUT_FORMATS = ("default", "pandas", "polars", "pyarrow")


type FeatureNames = tuple[str, ...] | None


class NonStringLabel(str):
    """The text of a column label such as a year. It is compared like a name."""


def are_string_names(names: FeatureNames) -> bool:
    return names is not None and not any(isinstance(name, NonStringLabel) for name in names)


def validate_feature_names(expected: FeatureNames, actual: FeatureNames) -> None:
    if expected is None or actual is None or expected == actual:
        return
    expected_set, actual_set = set(expected), set(actual)
    default_labels = tuple(map(str, range(len(expected))))  # pandas's, for an array's columns
    if default_labels in (expected, actual) and not expected_set & actual_set:
        return
    differences = []
    if missing := [name for name in expected if name not in actual_set]:
        differences.append(f"missing: {format_names(missing)}")
    if unexpected := [name for name in actual if name not in expected_set]:
        differences.append(f"not in the fit: {format_names(unexpected)}")
    if not differences:
        moved = [name for name, other in zip(actual, expected, strict=False) if name != other]
        differences.append(f"in another order: {format_names(moved)}")
    raise ValueError(
        f"The columns differ from those of the fit ({'; '.join(differences)}). "
        "Select the columns of the fit, in their order."
    )


def create_dataframe(values: Array, names: Any, library: str, original: Any) -> Any:
    """Return `values` as a data frame, with the index of `original` if both are from pandas."""
    if values.ndim != 2 or is_dask_array(values):
        raise ValueError(
            f"A result of shape {tuple(values.shape)} and type {type(values).__name__} cannot "
            f"become a {library} table. Call set_output(transform='default')."
        )
    nw = import_optional_dependency("narwhals", "frames")
    host_values = np.asarray(get_backend(values).to_host(values))
    table = nw.from_numpy(host_values, schema=list(names), backend=library).to_native()
    if library == "pandas" and isinstance(original, type(table)):
        table.index = original.index
    return table


def format_names(names: Sequence[Any], max_count: int = 8) -> str:
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix


def extract_values_and_names(x: Any, *, allows_missing: bool = False) -> tuple[Any, FeatureNames]:
    """Return the values and the column names of a data frame; for anything else, `x` and None.

    A null becomes NaN. With `allows_missing`, so does a masked cell.
    """
    if type(x) is np.ndarray:
        return x, None
    validate_not_nested(x)
    if allows_missing and np.ma.is_masked(x):
        return x.astype(np.result_type(x.dtype, np.float32)).filled(np.nan), None
    if (xarray := sys.modules.get("xarray")) and isinstance(x, xarray.DataArray):
        has_labels = x.ndim > 1 and x.dims[-1] in x.indexes
        return x, _convert_labels(x.indexes[x.dims[-1]].tolist()) if has_labels else None
    if not hasattr(type(x), "columns"):
        return x, None
    if (arrow := sys.modules.get("pyarrow")) and isinstance(x, arrow.RecordBatch):
        x = arrow.Table.from_batches([x])
    if (frames := sys.modules.get("dask.dataframe")) and isinstance(x, frames.DataFrame):
        return _extract_dask_frame(x)
    nw = import_optional_dependency("narwhals", "frames")
    table = nw.from_native(x, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        raise TypeError(
            f"X is of type {type(x).__name__}, a lazy or unknown table. Collect it into a pandas, "
            "Polars or Arrow table, or pass it to partial_fit in batches."
        )
    schema = table.schema
    names = _convert_labels(schema)
    if not len(table):  # whose columns may have no dtype yet
        return np.empty((0, len(names)), np.float32), names
    dtypes = set(schema.values())
    is_numeric = all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes)
    # A library converts integers with nulls to float64, and may lack a conversion for 128 bits.
    is_rounded = dtypes & {nw.Int64, nw.UInt64} and any(table.null_count().row(0))
    is_uniform = (
        is_numeric and len(dtypes) == 1 and not (is_rounded or dtypes & {nw.Int128, nw.UInt128})
    )
    if is_uniform and (values := table.to_numpy()).dtype != object:
        return values, names
    if not is_numeric and _is_sparse_frame(x):
        return x.sparse.to_coo(), names
    columns = [_convert_column(nw, column) for column in table.iter_columns()]
    if invalid := [name for name, column in zip(schema, columns, strict=True) if column is None]:
        raise ValueError(
            f"These columns are not numeric: {format_names(invalid)}. Drop them, or encode them."
        )
    return _join_columns(columns, names)  # type: ignore[arg-type]


def _convert_labels(labels: Iterable[Any]) -> tuple[str, ...]:
    return tuple(label if isinstance(label, str) else NonStringLabel(label) for label in labels)


def _is_sparse_frame(x: Any) -> bool:
    return hasattr(x, "sparse") and all(getattr(t, "fill_value", None) == 0 for t in x.dtypes)


def _extract_dask_frame(frame: Any) -> tuple[Any, FeatureNames]:
    """Return a lazy array. Only a row shows the length of a list column."""
    for index in range(frame.npartitions):
        if len(first_rows := frame.partitions[index].compute()[:1]):
            break
    example, names = extract_values_and_names(first_rows)
    return frame.map_partitions(_extract_values, meta=example[:0]), names


def _extract_values(table: Any) -> Any:
    return extract_values_and_names(table)[0]


def _convert_column(nw: Any, column: Any) -> HostArray | None:
    """Return the values, with a second axis for lists; None if they are not numbers."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        if dtype in (nw.Int64, nw.UInt64, nw.Int128, nw.UInt128):
            return _convert_long_integers(nw, column)
        is_short = dtype in (nw.Float32, nw.Boolean, nw.Int8, nw.UInt8, nw.Int16, nw.UInt16)
        return column.cast(nw.Float32 if is_short else nw.Float64).to_numpy()
    if dtype not in (nw.List, nw.Array, nw.Object, nw.Unknown):
        return None
    values = np.asarray(column.to_native())
    if values.dtype == object and values.ndim == 1:
        values = _convert_objects(values, np.asarray(column.is_null().to_native()), column.name)
    if values.dtype == object and all(isinstance(v, numbers.Number) for v in values.flat):
        values = values.astype(np.float64)
    return values if values.dtype.kind in "biuf" and values.ndim <= 2 else None


def _convert_long_integers(nw: Any, column: Any) -> HostArray:
    """Return values that keep every digit of a nanosecond timestamp. A null becomes NaN."""
    is_null, present = column.is_null().to_numpy(), column.fill_null(0)
    if column.dtype in (nw.Int128, nw.UInt128):  # which NumPy lacks
        values = np.array(present.to_list(), np.longdouble)
    elif not is_null.any():
        return column.to_numpy()
    else:
        values = present.to_numpy().astype(np.longdouble)
    values = values if abs(values).max() >= 2**53 else values.astype(np.float64)
    values[is_null] = np.nan
    return values


def _convert_objects(values: HostArray, is_null: HostArray, name: Any) -> HostArray:
    """Return an array of the dtype that the objects share. A null becomes NaN."""
    try:
        present = np.array(values[~is_null].tolist())
    except ValueError:
        raise ValueError(
            f"The lists in the column {name!r} differ in length. Pad them, or drop the column."
        ) from None
    if not is_null.any() or present.dtype.kind not in "biufO":
        return present
    filled = np.full((len(values), *present.shape[1:]), np.nan, np.result_type(present, np.float32))
    filled[~is_null] = present
    return filled


def _join_columns(columns: list[HostArray], names: tuple[str, ...]) -> tuple[Any, FeatureNames]:
    """Return one matrix. The list column "v" gives the names "v[0]", "v[1]" and so on."""
    all_names: list[str] = []
    for name, column in zip(names, columns, strict=True):
        all_names += [f"{name}[{i}]" for i in range(column.shape[1])] if column.ndim > 1 else [name]
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0], tuple(all_names)
    dtype = np.result_type(np.float32, *{column.dtype for column in columns})
    if any(c.dtype.kind in "iu" and abs(c).max(initial=0) >= 2**53 for c in columns):
        dtype = np.dtype(np.longdouble)
    rows = [np.atleast_2d(column.T) for column in columns]
    return np.concatenate(rows, dtype=dtype).T, tuple(all_names)


def format_component_names(count: int, prefix: str = "PC") -> list[str]:
    return [f"{prefix}{number}" for number in range(1, count + 1)]


def create_feature_table(
    values: Array, feature_names: Sequence[str], output_format: str, prefix: str = "PC"
) -> Any:
    """Return `values` (d, k), with the names as the index in pandas, else as the first column."""
    library = "pandas" if output_format == "default" else output_format
    import_optional_dependency(library, "frames")
    names = [str(name) for name in feature_names]
    table = create_dataframe(
        values, format_component_names(values.shape[-1], prefix), library, None
    )
    if library == "pandas":
        return table.set_axis(names).rename_axis("feature")
    nw = import_optional_dependency("narwhals", "frames")
    table = nw.from_native(table)
    labels = nw.new_series("feature", names, nw.String, backend=library)
    return table.with_columns(labels).select("feature", *table.columns).to_native()
