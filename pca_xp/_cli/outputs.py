"""The command's outputs: their paths, matrices written a block at a time, plots and the report."""

import itertools
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from pca_xp import PCA, RotatedComponents, progress
from pca_xp._cli.reading import PARQUET_SUFFIXES, STANDARD_INPUT, TABLE_SUFFIXES
from pca_xp._cli.reading.table import Table, make_names_unique
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import NonFiniteError, import_optional_dependency
from pca_xp._data.frames import format_component_names
from pca_xp._storage.files import write_atomically

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
REPORT_SUFFIXES = (".html", ".htm")
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 1000, 1_000_000
_MAX_SAMPLE_ELEMENTS = 1 << 26


SCORE_SUFFIXES = (".npy", ".csv", ".tsv", *PARQUET_SUFFIXES)
_MAX_BLOCK_ELEMENTS = 1 << 24
_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"
_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]


def validate_suffix(path: Path | None, suffixes: tuple[str, ...]) -> None:
    if path is not None and path.suffix.lower() not in suffixes:
        raise ValueError(
            f"The format of {path} is unknown. Use one of the suffixes {', '.join(suffixes)}."
        )


def validate_model_path(path: Path | None) -> None:
    """Raise ValueError if a model at `path` would replace a table, or be mistaken for one."""
    if path is None:
        return
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(
            f"-o writes a model, but {path} has the suffix of a table. Pass a name such as "
            "model.safetensors, or write a table with --scores or --loadings."
        )
    if path.is_file() and path.suffix != ".safetensors":
        with path.open("rb") as file:
            start = file.read(1 << 16)
        is_model = start[4:9] == b"\0\0\0\0{"  # safetensors: a 64-bit length, then JSON
        if not is_model and re.search(rb"\d", start):
            raise ValueError(f"{path} is not a model, and may be a table. Pass another path to -o.")


def validate_distinct_paths(input_paths: Sequence[Path], output_paths: Sequence[Path]) -> None:
    input_paths = [Path("/dev/stdin") if path == STANDARD_INPUT else path for path in input_paths]
    for index, path in enumerate(output_paths):
        for other in *input_paths, *output_paths[:index]:
            if other.is_dir() and other.resolve() in path.resolve().parents:
                raise ValueError(f"{path} is inside the input {other}. Choose another path.")
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ValueError(f"Writing {path} would overwrite {other}. Choose another path.")


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt on a termination signal, so that temporary files are deleted."""
    original_handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        for number, handler in original_handlers.items():
            if handler != signal.SIG_IGN:  # as SIGHUP is under nohup
                signal.signal(number, _raise_interrupt)
        yield
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)


@contextmanager
def stage_outputs(
    input_paths: Sequence[Path], output_paths: Sequence[Path | None]
) -> Iterator[list[Path | None]]:
    """Yield a temporary path for each output that is not None.

    The temporary paths replace the outputs only if the block succeeds. On a terminal, passes over
    the data inside the block show a progress bar.
    """
    validate_distinct_paths(input_paths, [path for path in output_paths if path])
    with ExitStack() as commit_stack, ExitStack() as stack:
        paths = [path and stack.enter_context(write_atomically(path)) for path in output_paths]
        with progress(disable=not sys.stderr.isatty(), desc="computing"):
            yield paths
        commit_stack.enter_context(handle_interrupts())  # which restores the handlers
        _ignore_signals()  # all outputs are replaced, or none


def write_scores(path: Path, pca: PCA, rotation: RotatedComponents | None, table: Table) -> None:
    """Write one row for each row of `table`. Raises NonFiniteError or RangeError."""
    names = format_component_names(pca.n_components_, "RC" if rotation else "PC")
    if pca.whiten == "zca" and not rotation:
        names = list(pca.get_feature_names_out())
    blocks = _compute_score_blocks(pca, rotation, table)
    _write_matrix(path, blocks, len(table.values), table.passthrough_columns, names)


def write_loadings(path: Path, pca: PCA, rotation: RotatedComponents | None, table: Table) -> None:
    """Write one row for each feature of `table`."""
    loadings = (rotation or pca).loadings_
    name_column = {"feature": table.feature_names or make_names_unique([""] * len(loadings))}
    names = format_component_names(pca.n_components_, "RC" if rotation else "PC")
    _write_matrix(path, iter([loadings]), len(loadings), name_column, names)


def write_npy(path: Path, blocks: Iterator[HostArray], row_count: int) -> None:
    """Write the stacked `blocks`. Raises OSError, unlike `tofile`, if the last write fails."""
    first_block = next(blocks)
    header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(first_block))
    header["shape"] = row_count, first_block.shape[1]
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in itertools.chain([first_block], blocks):
            file.write(np.ascontiguousarray(block).ravel().data)


def _compute_score_blocks(
    pca: PCA, rotation: RotatedComponents | None, table: Table
) -> Iterator[HostArray]:
    """Yield the scores of consecutive rows: NaN for an empty row, unless the model imputes."""
    is_empty = None if pca.missing == "impute" else table.is_empty_row
    for rows in table.iterate_row_slices("writing", _MAX_BLOCK_ELEMENTS):
        block = table.values[rows]
        empty_rows = np.flatnonzero([] if is_empty is None else is_empty[rows])
        if len(empty_rows):
            block = np.array(block)
            block[empty_rows] = pca.mean_
        try:
            scores = (rotation or pca).transform(block)
        except NonFiniteError as error:
            row, column = error.index
            raise NonFiniteError((rows.start + row, column), error.is_nan) from None
        if len(empty_rows):
            scores = np.array(scores)
            scores[empty_rows] = np.nan
        yield scores


def _write_matrix(
    path: Path, blocks: Iterator[HostArray], row_count: int, name_columns: Any, names: list[str]
) -> None:
    """Write the stacked `blocks` in the format that the suffix of `path` selects.

    A table format has the columns of `name_columns` first, and then those called `names`.
    """
    if (suffix := path.suffix.lower()) == ".npy":
        write_npy(path, blocks, row_count)
        return
    pa = import_optional_dependency("pyarrow", "cli")
    from pyarrow import csv, parquet

    name_columns = pa.table(name_columns or {})
    header = [f"{name} (input)" if name in names else name for name in name_columns.column_names]
    header += names
    if suffix in PARQUET_SUFFIXES:
        open_writer = partial(parquet.ParquetWriter, use_dictionary=False)
    else:
        header = _escape_formulas(pa.array(header)).to_pylist()
        options = csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
        open_writer = partial(csv.CSVWriter, write_options=options)
    with ExitStack() as stack:
        writer, row_offset = None, 0
        for block in blocks:
            columns = name_columns.slice(row_offset, len(block)).columns
            if suffix not in PARQUET_SUFFIXES:
                columns = [_escape_formulas(column.cast(pa.string())) for column in columns]
            values = np.ascontiguousarray(block.T, np.promote_types(block.dtype, np.float32))
            batch = pa.table([*columns, *values], names=header)
            writer = writer or stack.enter_context(open_writer(path, batch.schema))
            writer.write_table(batch)
            row_offset += len(block)


def _escape_formulas(strings: Any) -> Any:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    import pyarrow.compute as pc

    from pca_xp._cli.reading.cells import NUMBER_PATTERNS  # it imports PyArrow

    pattern = r"^(\s*[-=+@]|[\t\r])"
    escaped = pc.replace_substring_regex(strings, pattern, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(strings, NUMBER_PATTERNS["."]), strings, escaped)


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _raise_interrupt(*_: object) -> NoReturn:
    _ignore_signals()  # a second signal would abort the cleanup
    raise KeyboardInterrupt


class _RowNames(Sequence[str]):
    """The names of the rows at `indices`, formatted on demand: a report names only outliers."""

    def __init__(self, table: Table, indices: HostArray) -> None:
        self._table, self._indices = table, indices
        columns = table.passthrough_columns.columns if table.passthrough_columns else []
        self._names = next((c for c in columns if len(c.unique()) == len(c)), None)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        row = int(self._indices[position])
        name = None if self._names is None else self._names[row].as_py()
        return _escape_control_characters(
            self._table.format_row(row) if name in (None, "") else str(name)
        )


def write_table_plots(path: Path, pca: PCA, table: Table) -> None:
    indices = _sample_row_indices(table)
    labels = _select_labels(table, indices)
    write_plots(path, pca, table.values[indices], labels, table.feature_names, table.label_name)


def write_plots(
    path: Path,
    pca: PCA,
    rows: HostArray,
    labels: HostArray | None,
    feature_names: list[str] | None,
    label_name: str | None,
) -> None:
    """Write the scree and loading plots; with two or more components, the scores and biplot too."""
    from pca_xp import plot  # imports Matplotlib, an optional dependency

    feature_names = feature_names and [*map(_escape_control_characters, feature_names)]
    panel_row_count = 2 if pca.n_components_ > 1 else 1
    figure_class = import_optional_dependency("matplotlib.figure", "plot").Figure
    figure = figure_class((14, 4.8 * panel_row_count), layout="constrained")
    axes = [subfigure.subplots() for subfigure in figure.subfigures(panel_row_count, 2).flat]
    plot.scree(pca, ax=axes[0])
    plot.loadings(pca, feature_names=feature_names, ax=axes[1])
    if pca.n_components_ > 1:
        plot.scores(pca, rows, labels, label_name=label_name, ax=axes[2])
        plot.biplot(
            pca, rows, labels, feature_names=feature_names, label_name=label_name, ax=axes[3]
        )
    figure.savefig(path, dpi=110)


def write_report(
    path: Path,
    pca: PCA,
    rotation: RotatedComponents | None,
    table: Table,
    input_name: str,
    advice: str,
) -> None:
    from pca_xp.plot._report import render_report  # imports Matplotlib, an optional dependency

    values, indices = table.values, _sample_row_indices(table)
    names = table.feature_names or [*map(table.format_feature, range(values.shape[1]))]
    page = render_report(
        pca,
        values,
        feature_names=[*map(_escape_control_characters, names)],
        sample_indices=indices if len(indices) < len(values) else None,
        row_names=_RowNames(table, indices),
        labels=_select_labels(table, indices),
        label_name=table.label_name,
        rotation=rotation,
        title=f"PCA of {_escape_control_characters(input_name)}",
        notes=[*table.format_report().splitlines(), *filter(None, [advice])],
    )
    path.write_text(page, "utf-8", "backslashreplace")


def _select_labels(table: Table, indices: HostArray) -> HostArray | None:
    if table.label_name is None:
        return None
    labels = table.passthrough_columns[table.label_name].take(indices)
    for dtype in "int64", "float64":
        try:
            return labels.cast(dtype).to_numpy()
        except (ValueError, NotImplementedError):
            continue
    names = labels.cast("string").fill_null("").to_pylist()
    return np.array([*map(_escape_control_characters, names)], object)


def _sample_row_indices(table: Table) -> HostArray:
    row_count, feature_count = table.values.shape
    limit = max(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_ELEMENTS // feature_count), _MIN_SAMPLE_ROWS)
    # A strided sample could contain only one class.
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(row_count, min(row_count, limit), replace=False))


def _escape_control_characters(name: str) -> str:
    """Return `name` without the characters that would make an SVG file invalid."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\ufffe\uffff]", lambda match: repr(match[0])[1:-1], name)
