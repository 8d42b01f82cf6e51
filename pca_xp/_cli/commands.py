"""What `fit`, `transform` and `demo` do."""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pca_xp import PCA, progress
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.preprocessing import Array
from pca_xp._backends.registry import get_backend_by_name, list_installed_libraries
from pca_xp._cli.table import Table, read_table
from pca_xp._cli.writing import SCORE_SUFFIXES, write_scores
from pca_xp._core.atomic_write import write_atomically
from pca_xp._core.errors import NonFiniteError, import_optional_dependency
from pca_xp._core.floating_point import HostArray
from pca_xp._data.dense import TransferSource
from pca_xp._data.dispatch import create_source
from pca_xp._estimator.arguments import create_options
from pca_xp._estimator.model_file import ModelFile, read_model_file
from pca_xp._estimator.pca import create_estimator
from pca_xp._fit.pipeline import fit_source
from pca_xp._wine import load_wine

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PLOTTED = 1_000_000, 1 << 26  # rows, and cells


def fit(arguments: argparse.Namespace) -> None:
    _check_suffix(arguments.scores, SCORE_SUFFIXES)
    _check_suffix(arguments.plot, _PLOT_SUFFIXES)
    backend = get_backend_by_name(arguments.backend, arguments.device)
    outputs = arguments.output, arguments.scores, arguments.plot
    with _working([arguments.file], outputs) as (scratch, (model, scores, plot)):
        table = read_table(arguments, None, scratch)
        pca = PCA(arguments.k, standardize=arguments.standardize, whiten=arguments.whiten)
        with _naming_gaps(table, arguments.file):
            pca = _fit_on(backend, pca, table)
        if model:
            pca.save(model)
        if scores:
            _write(scores, pca, table, backend)
        if plot:
            _draw(plot, pca, *_plotted_rows(table), table.names)
    print(f"{table.report()}\n\n{pca.summary()}")


def transform(arguments: argparse.Namespace) -> None:
    _check_suffix(arguments.output, SCORE_SUFFIXES)
    backend = get_backend_by_name(arguments.backend, arguments.device)
    with _working([arguments.file, arguments.model], [arguments.output]) as (scratch, (output,)):
        contents = read_model_file(arguments.model, NUMPY_BACKEND)
        pca, table = (
            create_estimator(contents),
            read_table(arguments, contents.feature_names, scratch),
        )
        assert output is not None
        with _naming_gaps(table, arguments.file):
            _write(output, pca, table, backend)
    print(table.report())


def demo(arguments: argparse.Namespace) -> None:
    _check_suffix(arguments.plot, _PLOT_SUFFIXES)
    wine = load_wine()
    print("Wine (Forina et al.): 178 wines, 13 measurements, standardised")
    for library in list_installed_libraries():
        try:
            backend = get_backend_by_name(library)
        except (ValueError, ImportError) as error:
            print(f"\n{library} is installed, but not usable: {error}")
            continue
        pca = PCA(standardize=True).fit(_on(backend, wine.data))
        print(f"\n{library} on {backend.device}\n{pca.summary()}")
    numbered = (Path(f"pca-xp-demo{f'-{n}' if n > 1 else ''}.png") for n in itertools.count(1))
    path = arguments.plot or next(path for path in numbered if not path.exists())
    try:
        with write_atomically(path) as draft:
            _draw(draft, pca, wine.data, wine.cultivar, wine.feature_names)
        print(f"\nThe plots are in {path}")
    except ModuleNotFoundError as error:
        if arguments.plot:
            raise
        print(f"\nNo plots were drawn. {error}")


def _check_suffix(path: Path | None, suffixes: tuple[str, ...]) -> None:
    if path is not None and path.suffix.lower() not in suffixes:
        raise ValueError(f"The format of {path} is unknown. End its name in {', '.join(suffixes)}.")


@contextmanager
def _working(inputs: list[Path], outputs: Any) -> Iterator[tuple[Path, list[Path | None]]]:
    """A scratch folder, and drafts that become the outputs only if everything succeeds."""
    taken = list(inputs)
    for path in filter(None, outputs):
        for other in taken:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ValueError(f"Writing {path} would overwrite {other}. Choose another name.")
        taken.append(path)
    with ExitStack() as stack:
        drafts = [path and stack.enter_context(write_atomically(path)) for path in outputs]
        scratch = tempfile.TemporaryDirectory(prefix="pca-xp-", ignore_cleanup_errors=True)
        stack.enter_context(progress(disable=not sys.stderr.isatty(), desc="computing"))
        yield Path(stack.enter_context(scratch)), drafts


@contextmanager
def _naming_gaps(table: Table, path: Path) -> Iterator[None]:
    """A .npy file is not searched for missing values until the engine meets one."""
    try:
        yield
    except (NonFiniteError, OverflowError):
        for span in table.spans("checking"):
            if len(bad := np.argwhere(~np.isfinite(table.values[span]))):
                row, column = span.start + int(bad[0][0]), int(bad[0][1])
                fault = "is infinite. Mend it"
                if np.isnan(table.values[row, column]):
                    fault = "has a missing value. Fill it in, or drop such rows with --drop-missing"
                raise ValueError(f"{path}: row {row + 1}, column {column + 1} {fault}.") from None
        raise


def _on(backend: Backend, values: HostArray) -> Array:
    if backend is NUMPY_BACKEND:
        return values
    return backend.from_host(values, _dtype_on(backend, values))


def _dtype_on(backend: Backend, values: HostArray) -> Any:
    return backend.get_float_dtype(
        NUMPY_BACKEND.get_bits(NUMPY_BACKEND.get_working_dtype(values.dtype))
    )


def _fit_on(backend: Backend, pca: PCA, table: Table) -> PCA:
    byte_count = table.values.size * backend.get_bits(_dtype_on(backend, table.values)) // 8
    if backend is NUMPY_BACKEND or 3 * byte_count < backend.get_total_memory_bytes():
        source = create_source(_on(backend, table.values))
    else:
        source = TransferSource(table.values, backend)
    with backend.enforce_full_precision():
        model = fit_source(source, create_options(pca.get_params()))
    names = tuple(table.names) if table.names and table.named else None
    return create_estimator(ModelFile(model, pca.get_params(), names))


def _write(path: Path, pca: PCA, table: Table, backend: Backend) -> None:
    def blocks() -> Iterator[HostArray]:
        for span in table.spans("writing"):
            scores = backend.to_host(pca.transform(_on(backend, table.values[span])))
            if not np.isfinite(scores).all():
                raise OverflowError("The scores overflow. Scale the data down.")
            yield scores

    names = [f"PC{number}" for number in range(1, pca.n_components_ + 1)]
    if pca.whiten == "zca":
        names = list(pca.get_feature_names_out())
    write_scores(path, blocks(), table, names)


def _plotted_rows(table: Table) -> tuple[HostArray, HostArray | None]:
    count, width = table.values.shape
    most = max(min(_MOST_PLOTTED[0], _MOST_PLOTTED[1] // width), 1000)
    # At random: every n-th row could be all of one class.
    rows = np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
    if table.label is None:
        return table.values[rows], None
    labels = table.carried[table.label].take(rows)
    for kind in "int64", "float64":
        try:
            return table.values[rows], labels.cast(kind).to_numpy()
        except (ValueError, NotImplementedError):
            continue
    return table.values[rows], labels.cast("string").fill_null("").to_numpy()


def _draw(
    path: Path, pca: PCA, rows: HostArray, labels: HostArray | None, names: list[str] | None
) -> None:
    from pca_xp import plot

    panels: list[Callable[[Any], Any]] = [
        lambda ax: plot.scree(pca, ax=ax),
        lambda ax: plot.loadings(pca, feature_names=names, ax=ax),
    ]
    if pca.n_components_ > 1:
        panels.append(lambda ax: plot.scores(pca, rows, labels, ax=ax))
        panels.append(lambda ax: plot.biplot(pca, rows, labels, feature_names=names, ax=ax))
    size = 14, 2.4 * len(panels)
    figure = import_optional_dependency("matplotlib.figure", "plot").Figure(
        size, layout="constrained"
    )
    for panel, part in zip(panels, figure.subfigures(len(panels) // 2, 2).flat, strict=True):
        panel(part.subplots())
    figure.savefig(path, dpi=110)
