"""`pca-xp bench`."""

import argparse
import json
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._bench import report
from pca_xp._bench.chart import draw_ranking
from pca_xp._bench.comparison import Comparison, ProgressCallback, compare_implementations
from pca_xp._bench.environment import describe_hardware, get_package_versions
from pca_xp._bench.workloads import ComponentRequest, Workload, generate_data, parse_shape
from pca_xp._cli.outputs import validate_distinct_paths, validate_suffix
from pca_xp._cli.plots import PLOT_SUFFIXES
from pca_xp._cli.reading.options import ReadOptions, add_read_options
from pca_xp._cli.reading.readers import SUPPORTED_FORMATS, read_table
from pca_xp._core.atomic_write import write_atomically
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import import_optional_dependency
from pca_xp._core.options import parse_n_components
from pca_xp._core.progress import create_progress_bar
from pca_xp._core.slicing import split_range

_DEFAULT_SHAPE = (10_000, 400)
_DEFAULT_COMPONENT_COUNT = 10
_MAX_MEMORY_FRACTION = 1 / 3  # each peer holds the data and at least one copy
_MAX_BLOCK_ELEMENTS = 1 << 22
_JSON_FORMAT_VERSION = 1


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `run_bench`."""
    parser.set_defaults(run_command=run_bench)
    data = parser.add_mutually_exclusive_group()
    data.add_argument("file", type=Path, nargs="?", help=SUPPORTED_FORMATS)
    data.add_argument(
        "--shape",
        type=parse_shape,
        metavar="NxD",
        help="of the synthetic data, without a file (default: {}x{})".format(*_DEFAULT_SHAPE),
    )
    add_argument = parser.add_argument
    add_argument(
        "-k",
        type=_parse_component_request,
        default=argparse.SUPPRESS,
        metavar="N|RATIO",
        help=f"a count, a variance ratio such as 0.9, or all (default: {_DEFAULT_COMPONENT_COUNT})",
    )
    add_argument(
        "--dtype",
        choices=["float16", "float32", "float64"],
        help="convert the data (default: the file's dtype, or float32)",
    )
    add_argument("--json", type=Path, metavar="FILE", help="write the results and the environment")
    add_argument("--plot", type=Path, metavar="FILE", help="plot to a .png, .svg or .pdf file")
    add_read_options(parser)


def run_bench(arguments: argparse.Namespace) -> None:
    """Time every backend and peer, print the ranking, and write the requested outputs."""
    _validate_outputs(arguments)
    with ExitStack() as stack:
        json_path, plot_path = (
            path and stack.enter_context(write_atomically(path))
            for path in (arguments.json, arguments.plot)
        )
        for path in filter(None, (json_path, plot_path)):
            path.touch()  # fail now if the directory is read-only
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="pca-xp-"))
        workload = _prepare_workload(arguments, Path(directory))
        with _show_progress() as report_progress:
            comparison = compare_implementations(workload, report_progress)
        hardware = describe_hardware() | {"gpus": comparison.gpu_names}
        gpu_names = dict.fromkeys(filter(None, comparison.gpu_names.values()))
        machine = ", ".join([f"{hardware['cpu_count']} CPUs of {hardware['cpu']}", *gpu_names])
        title_lines = [f"{report.escape_unprintable(workload.name)}: {workload}", machine]
        print(_format_results(comparison, title_lines))
        if not comparison.records:
            raise RuntimeError("Every implementation failed. The causes are listed above.")
        if json_path:
            _write_json(json_path, comparison, hardware)
        if plot_path:
            draw_ranking(comparison.records, [workload.name, str(workload), machine], plot_path)


def _parse_component_request(text: str) -> ComponentRequest:
    try:
        k = parse_n_components(text)
    except ValueError:
        k = text
    if isinstance(k, str):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an integer >= 1, a variance ratio such as 0.9, or all"
        )
    return k


def _validate_outputs(arguments: argparse.Namespace) -> None:
    validate_suffix(arguments.plot, PLOT_SUFFIXES)
    if arguments.plot:
        import_optional_dependency("matplotlib", "plot")
    output_paths = [path for path in (arguments.json, arguments.plot) if path]
    validate_distinct_paths([arguments.file] if arguments.file else [], output_paths)


def _read_values(arguments: argparse.Namespace) -> HostArray:
    table = read_table(arguments.file, ReadOptions.from_arguments(arguments))
    if table.feature_names or table.notes:
        print(f"{table.format_report()}\n")
    return table.values


def _prepare_workload(arguments: argparse.Namespace, temporary_directory: Path) -> Workload:
    """Return the validated workload, with its data in a .npy file in `temporary_directory`."""
    if arguments.file:
        values = _read_values(arguments)
        # PyTorch has no long double, and the name of a dtype omits its byte order.
        dtype = values.dtype.name if values.dtype.itemsize <= 8 else "float64"
        name, (row_count, column_count) = arguments.file.name, values.shape
    else:
        dtype, name = "float32", "Synthetic data"
        row_count, column_count = arguments.shape or _DEFAULT_SHAPE
    k = getattr(arguments, "k", min(_DEFAULT_COMPONENT_COUNT, row_count, column_count))
    workload = Workload(name, row_count, column_count, arguments.dtype or dtype, k)
    _validate_workload(workload)
    if not arguments.file:
        values = generate_data(row_count, column_count, workload.dtype)
    path = temporary_directory / "workload.npy"
    _write_values(values, workload, path)
    return replace(workload, path=path)


def _validate_workload(workload: Workload) -> None:
    n, d = workload.row_count, workload.column_count
    if n < 2 or d < 1:
        raise ValueError(f"{workload.name} is {n} × {d}. PCA requires 2 rows and 1 column.")
    if isinstance(workload.k, int) and workload.k > min(n, d):
        raise ValueError(f"-k must be at most {min(n, d)} for {n} × {d} data; got {workload.k}.")
    byte_count = n * d * np.dtype(workload.dtype).itemsize
    max_byte_count = _MAX_MEMORY_FRACTION * NUMPY_BACKEND.get_total_memory_bytes()
    if byte_count > max_byte_count:
        raise ValueError(
            f"{n:,} × {d:,} {workload.dtype} values exceed {max_byte_count / 1e9:.1f} GB, a third "
            "of the memory, and the peers copy them. Time fewer rows."
        )


def _write_values(values: HostArray, workload: Workload, path: Path) -> None:
    """Write `values` in the workload's dtype. Raises ValueError unless they are finite and vary."""
    header = {"descr": np.dtype(workload.dtype).str, "fortran_order": False, "shape": values.shape}
    has_variance = False
    with path.open("wb") as file, np.errstate(over="ignore"):
        np.lib.format.write_array_header_1_0(file, header)
        first_row = values[0].astype(workload.dtype)
        for rows in split_range(len(values), max(_MAX_BLOCK_ELEMENTS // workload.column_count, 1)):
            block = np.ascontiguousarray(values[rows], workload.dtype)
            if not np.isfinite(block).all():
                row, column = np.argwhere(~np.isfinite(block))[0]
                raise ValueError(
                    f"{workload.name}: row {rows.start + row + 1}, column {column + 1} is "
                    f"{values[rows][row, column]}, which is not a finite {workload.dtype}. Correct "
                    "it, or pass --drop-missing for NaN or a wider --dtype for a large value."
                )
            has_variance = has_variance or bool((block != first_row).any())
            block.tofile(file)
    if not has_variance:
        raise ValueError(
            f"{workload.name}: all rows are equal in {workload.dtype}. Use other data."
        )


@contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    with create_progress_bar(delay=0, bar_format="{n}/{total} |{bar:20}| {elapsed} {desc}") as bar:

        def update_bar(label: str, finished_count: int, step_count: int) -> None:
            bar.n, bar.total = finished_count, step_count
            bar.set_description_str(label)

        yield update_bar


def _format_results(comparison: Comparison, title_lines: list[str]) -> str:
    records = comparison.records
    omissions = report.format_omissions("Skipped", comparison.skipped)
    omissions += report.format_omissions("Failed", comparison.failed)
    parts = [
        "\n".join(title_lines),
        records and report.format_columns(*report.create_ranking(records)),
        "\n".join(omissions),
        records and report.format_recommendation(records),
    ]
    return "\n\n".join(str(part) for part in parts if part)


def _write_json(path: Path, comparison: Comparison, hardware: dict[str, object]) -> None:
    workload = comparison.workload
    fields = "name", "row_count", "column_count", "dtype", "k"
    document = {
        "format_version": _JSON_FORMAT_VERSION,
        "workload": {field: getattr(workload, field) for field in fields},
        "hardware": hardware,
        "versions": {"python": platform.python_version(), **get_package_versions()},
        "results": comparison.records,
        "skipped": comparison.skipped,
        "failed": comparison.failed,
        "recommendation": report.format_recommendation(comparison.records),
    }
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", "utf-8")
