"""`pca-xp bench`."""

import argparse
import json
import platform
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors

from pca_xp._backends.arrays import Array
from pca_xp._backends.executor import create_progress_bar
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._bench import report
from pca_xp._bench.comparison import Comparison
from pca_xp._bench.devices import describe_hardware, get_package_versions
from pca_xp._bench.workloads import ComponentRequest, Workload, generate_data, parse_shape
from pca_xp._cli.outputs import PLOT_SUFFIXES, stage_outputs, validate_suffix, write_npy
from pca_xp._cli.reading import SUPPORTED_FORMATS, read_table
from pca_xp._cli.reading.options import ReadOptions, add_read_options, select_columns
from pca_xp._cli.reading.table import create_array_table, make_names_unique
from pca_xp._core.errors import import_optional_dependency
from pca_xp._core.options import parse_n_components
from pca_xp._core.report import format_columns
from pca_xp._data.frames import format_names

_DEFAULT_SHAPE = (10_000, 400)
_DEFAULT_COMPONENT_COUNT = 10
_MAX_MEMORY_FRACTION = 1 / 3  # each peer holds the data and at least one copy
_JSON_FORMAT_VERSION = 1
_BAR_FORMAT = "{n}/{total} |{bar:20}| {elapsed} {desc}"


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `run_bench`."""
    parser.set_defaults(run_command=run_bench)
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "file",
        type=Path,
        nargs="?",
        help=f"{SUPPORTED_FORMATS}; also .npz (dense or sparse) or .safetensors",
    )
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
    add_argument("--standardize", action="store_true", help="scale each column to unit variance")
    add_argument("--key", metavar="NAME", help="the array in a .npz or .safetensors file")
    add_argument("--json", type=Path, metavar="FILE", help="write the results and the environment")
    add_argument("--plot", type=Path, metavar="FILE", help="plot to a .png, .svg or .pdf file")
    add_read_options(parser)


def run_bench(arguments: argparse.Namespace) -> None:
    """Time every backend and peer, print the ranking, and write the requested outputs."""
    validate_suffix(arguments.plot, PLOT_SUFFIXES)
    if arguments.plot:
        import_optional_dependency("matplotlib", "plot")
    input_paths = [arguments.file] if arguments.file else []
    with (
        stage_outputs(input_paths, [arguments.json, arguments.plot]) as (json_path, plot_path),
        tempfile.TemporaryDirectory(prefix="pca-xp-") as directory,
    ):
        for path in filter(None, (json_path, plot_path)):
            path.touch()  # fail now if the directory is read-only
        workload = _prepare_workload(arguments, Path(directory))
        is_disabled = not sys.stderr.isatty()
        with create_progress_bar(delay=0, bar_format=_BAR_FORMAT, disable=is_disabled) as bar:
            comparison = Comparison(workload=workload, progress_bar=bar)
            comparison.run_benchmarks()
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
            title_lines = [workload.name, str(workload), machine]
            report.draw_ranking(comparison.records, title_lines, plot_path)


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


def _read_values(arguments: argparse.Namespace) -> Array:
    """Return a NumPy array, or a SciPy CSR array."""
    path, options = arguments.file, ReadOptions.from_arguments(arguments)
    if path.suffix.lower() not in (".npz", ".safetensors"):
        if arguments.key:
            raise ValueError("--key requires a .npz or .safetensors file. Omit it.")
        table = read_table(path, options)
    elif hasattr(values := _load_matrix(path, arguments.key), "nnz"):
        return _select_sparse_values(values, options)
    else:
        table = create_array_table(values, options)
    if table.feature_names or table.notes:
        print(f"{table.format_report()}\n")
    return table.values


def _load_matrix(path: Path, key: str | None) -> Array:
    """Return the sparse matrix that SciPy saved, or else one of the file's named arrays."""
    import scipy.sparse  # at module level, SciPy would delay the start of every subcommand

    try:
        if path.suffix.lower() == ".npz":
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
                if {"format", "shape", "data"} <= archive.keys():
                    return scipy.sparse.csr_array(scipy.sparse.load_npz(path))
                key = key or _find_matrix_key(path, [n for n in archive if archive[n].ndim == 2])
                return archive[key]
        with safetensors.safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            key = key or _find_matrix_key(path, [n for n in shapes if len(shapes[n]) == 2])
            if file.get_slice(key).get_dtype() != "BF16":
                return file.get_tensor(key)
        # NumPy lacks bfloat16, whose bits are the upper half of a float32.
        bits = np.frombuffer(dict(safetensors.deserialize(path.read_bytes()))[key]["data"], "<u2")
        return (bits.astype(np.uint32) << 16).view(np.float32).reshape(shapes[key])
    except (KeyError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} cannot be read ({error}). Check the file and --key.") from error


def _find_matrix_key(path: Path, keys: list[str]) -> str:
    if len(keys) != 1:
        raise ValueError(
            f"{path} has {len(keys)} matrices ({format_names(keys)}). Pass a file with one, or "
            "select one with --key."
        )
    return keys[0]


def _select_sparse_values(values: Array, options: ReadOptions) -> Array:
    indices, _ = select_columns(make_names_unique([""] * values.shape[1]), options)
    values = values[:, indices].T.tocsr() if options.transpose else values[:, indices]
    values.sum_duplicates()
    if options.missing_policy == "drop":
        values = values[~np.isnan(abs(values).sum(axis=1))]
    return values


def _prepare_workload(arguments: argparse.Namespace, temporary_directory: Path) -> Workload:
    """Return the validated workload, with its data in a file in `temporary_directory`."""
    name, dtype, shape = "Synthetic data", "float32", arguments.shape or _DEFAULT_SHAPE
    values = _read_values(arguments) if arguments.file else None
    is_sparse = hasattr(values, "nnz")
    if values is not None:
        # PyTorch has no long double, and the name of a dtype omits its byte order.
        dtype = values.dtype.name if values.dtype.itemsize <= 8 else "float64"
        name, shape = arguments.file.name, values.shape
    (row_count, column_count), dtype = shape, arguments.dtype or dtype
    if is_sparse:  # the sparse products of every library require float32 or float64
        dtype = np.promote_types(dtype, np.float32).name
    workload = Workload(
        name=name,
        row_count=row_count,
        column_count=column_count,
        dtype=dtype,
        k=getattr(arguments, "k", min(_DEFAULT_COMPONENT_COUNT, *shape)),
        path=temporary_directory / ("workload.npz" if is_sparse else "workload.npy"),
        is_sparse=is_sparse,
        is_standardized=arguments.standardize,
    )
    _validate_workload(workload, row_count * column_count if values is None else values.size)
    if values is None:
        values = generate_data(row_count, column_count, dtype)
    with np.errstate(over="ignore"):
        _write_values(values, workload)
    return workload


def _validate_workload(workload: Workload, element_count: int) -> None:
    n, d = workload.row_count, workload.column_count
    if n < 2 or d < 1:
        raise ValueError(f"{workload.name} is {n} × {d}. PCA requires 2 rows and 1 column.")
    if isinstance(workload.k, int) and workload.k > min(n, d):
        raise ValueError(f"-k must be at most {min(n, d)} for {n} × {d} data; got {workload.k}.")
    byte_count = element_count * np.dtype(workload.dtype).itemsize
    max_byte_count = _MAX_MEMORY_FRACTION * NUMPY_BACKEND.executor.get_total_memory_bytes()
    if byte_count > max_byte_count:
        raise ValueError(
            f"{n:,} × {d:,} {workload.dtype} values exceed {max_byte_count / 1e9:.1f} GB, a third "
            "of the memory, and the peers copy them. Time fewer rows."
        )


def _write_values(values: Array, workload: Workload) -> None:
    """Write `values` in the workload's dtype. Raises ValueError unless they are finite and vary."""
    import scipy.sparse

    assert workload.path
    converted = values.astype(workload.dtype, copy=False)
    low, high = (
        bound.toarray() if workload.is_sparse else bound
        for bound in (converted.min(axis=0), converted.max(axis=0))
    )
    if not (is_finite := np.isfinite(low) & np.isfinite(high)).all():
        column = int(is_finite.argmin())
        cells = converted[:, [column]].toarray() if workload.is_sparse else converted[:, column]
        row = int(np.isfinite(cells).argmin())
        raise ValueError(
            f"{workload.name}: row {row + 1}, column {column + 1} is {values[row, column]}, which "
            f"is not a finite {workload.dtype}. Correct it, or pass --drop-missing for NaN or a "
            "wider --dtype for a large value."
        )
    if (low == high).all():
        raise ValueError(
            f"{workload.name}: all rows are equal in {workload.dtype}. Use other data."
        )
    if workload.is_sparse:
        scipy.sparse.save_npz(workload.path, converted, compressed=False)
    else:
        write_npy(workload.path, iter([converted]), len(converted))


def _format_results(comparison: Comparison, title_lines: list[str]) -> str:
    records = comparison.records
    omissions = report.format_omissions("Skipped", comparison.skipped)
    omissions += report.format_omissions("Failed", comparison.failed)
    parts = [
        "\n".join(title_lines),
        records and format_columns(*report.create_ranking(records)),
        "\n".join(omissions),
        records and report.format_recommendation(records),
    ]
    return "\n\n".join(str(part) for part in parts if part)


def _write_json(path: Path, comparison: Comparison, hardware: dict[str, object]) -> None:
    workload = comparison.workload
    fields = "name", "row_count", "column_count", "dtype", "k", "is_sparse", "is_standardized"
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
