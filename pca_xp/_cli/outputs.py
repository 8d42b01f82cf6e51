"""Output paths, and matrices written to .npy, Parquet, CSV or TSV one block at a time."""

import itertools
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from pca_xp import PCA, RotatedComponents, progress
from pca_xp._backends.base import Backend
from pca_xp._cli.computation import compute_score_blocks
from pca_xp._cli.reading import PARQUET_SUFFIXES, STANDARD_INPUT, TABLE_SUFFIXES
from pca_xp._cli.reading.table import Table
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._storage.files import write_atomically

SCORE_SUFFIXES = (".npy", ".csv", ".tsv", *PARQUET_SUFFIXES)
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


def write_scores(
    path: Path, pca: PCA, table: Table, backend: Backend, rotation_method: str | None
) -> None:
    """Write the scores of `table` in the format that the suffix of `path` selects."""
    names = list_component_names(pca.n_components_, is_rotated=bool(rotation_method))
    if pca.whiten == "zca" and not rotation_method:
        names = list(pca.get_feature_names_out())
    blocks = compute_score_blocks(pca, table, backend, rotation_method)
    if path.suffix.lower() == ".npy":
        write_npy(path, blocks, len(table.values))
    else:
        _write_table(path, blocks, table.passthrough_columns, names)


def write_loadings(
    path: Path, components: PCA | RotatedComponents, feature_names: list[str] | None
) -> None:
    """Write one row for each feature, in the format that the suffix of `path` selects."""
    loadings = components.loadings_
    if path.suffix.lower() == ".npy":
        write_npy(path, iter([loadings]), len(loadings))
        return
    names = feature_names or [f"column {index + 1}" for index in range(len(loadings))]
    name_column = import_optional_dependency("pyarrow", "cli").table({"feature": names})
    is_rotated = isinstance(components, RotatedComponents)
    header = list_component_names(loadings.shape[1], is_rotated=is_rotated)
    _write_table(path, iter([loadings]), name_column, header)


def list_component_names(count: int, *, is_rotated: bool) -> list[str]:
    return [f"{'RC' if is_rotated else 'PC'}{index + 1}" for index in range(count)]


def _write_table(
    path: Path, blocks: Iterator[HostArray], passthrough: Any, names: list[str]
) -> None:
    is_text = path.suffix.lower() not in PARQUET_SUFFIXES
    batches = _attach_passthrough_columns(blocks, passthrough, names, is_text)
    first_batch = next(batches)
    with _open_table_writer(path, first_batch.schema) as writer:
        for batch in itertools.chain([first_batch], batches):
            writer.write_table(batch)


def validate_distinct_paths(input_paths: Sequence[Path], output_paths: Sequence[Path]) -> None:
    input_paths = [Path("/dev/stdin") if path == STANDARD_INPUT else path for path in input_paths]
    for index, path in enumerate(output_paths):
        for other in *input_paths, *output_paths[:index]:
            if other.is_dir() and other.resolve() in path.resolve().parents:
                raise ValueError(f"{path} is inside the input {other}. Choose another path.")
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ValueError(f"Writing {path} would overwrite {other}. Choose another path.")


def write_npy(path: Path, blocks: Iterator[HostArray], row_count: int) -> None:
    """Write the stacked `blocks`. Raises OSError, unlike `tofile`, if the last write fails."""
    first_block = next(blocks)
    header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(first_block))
    header["shape"] = row_count, first_block.shape[1]
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in itertools.chain([first_block], blocks):
            file.write(np.ascontiguousarray(block).ravel().data)


def _open_table_writer(path: Path, schema: Any) -> Any:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        parquet = import_optional_dependency("pyarrow.parquet", "cli")
        return parquet.ParquetWriter(path, schema, use_dictionary=False)
    csv = import_optional_dependency("pyarrow.csv", "cli")
    options = csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
    return csv.CSVWriter(path, schema, write_options=options)


def _attach_passthrough_columns(
    blocks: Iterator[HostArray], passthrough: Any, score_names: list[str], is_text: bool
) -> Iterator[Any]:
    """Yield an Arrow table for each block: the row names and labels, then the scores."""
    pa = import_optional_dependency("pyarrow", "cli")
    input_names = passthrough.column_names if passthrough else []
    header = [f"{name} (input)" if name in score_names else name for name in input_names]
    header += score_names
    if is_text:
        header = _escape_formulas(pa.array(header)).to_pylist()
    row_offset = 0
    for block in blocks:
        input_columns = passthrough.slice(row_offset, len(block)).columns if input_names else []
        if is_text:
            input_columns = [_escape_formulas(column.cast(pa.string())) for column in input_columns]
        score_columns = np.ascontiguousarray(block.T, np.promote_types(block.dtype, np.float32))
        yield pa.table([*input_columns, *score_columns], names=header)
        row_offset += len(block)


def _escape_formulas(strings: Any) -> Any:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    pc = import_optional_dependency("pyarrow.compute", "cli")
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
