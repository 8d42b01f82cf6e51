"""`pca-xp fit`, `transform` and `demo`."""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pca_xp import PCA, RotatedComponents, load
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._backends.registry import (
    find_accelerator_backend,
    get_backend_by_name,
    list_installed_libraries,
)
from pca_xp._cli import outputs
from pca_xp._cli.reading import format_input_name, read_table
from pca_xp._cli.reading.options import ReadOptions
from pca_xp._cli.reading.table import Table, format_nonfinite_value
from pca_xp._core.dtype_limits import HostArray
from pca_xp._core.errors import NonFiniteError
from pca_xp._core.report import format_columns
from pca_xp._data.frames import format_component_names
from pca_xp._estimator.pca import create_estimator
from pca_xp._storage.files import write_atomically
from pca_xp._wine import load_wine

_MIN_DOMINANT_VARIANCE_RATIO = 0.8


def run_fit(arguments: argparse.Namespace) -> None:
    """Fit a file, write the requested outputs, and print the variance table."""
    _validate_fit_arguments(arguments)
    backend = _select_backend(arguments.backend, arguments.device)
    options = ReadOptions.from_arguments(arguments)
    options = replace(options, imputation_hint="To estimate it instead, pass --missing impute.")
    if arguments.missing == "impute":
        options = replace(options, missing_policy="keep", keeps_empty_rows=True)
    paths = [getattr(arguments, n) for n in ("output", "scores", "loadings", "plot", "report")]
    with outputs.stage_outputs([arguments.file], paths) as temporary_paths:
        model_path, scores_path, loadings_path, plot_path, report_path = temporary_paths
        table = read_table(arguments.file, options)
        is_fixed = isinstance(arguments.k, int) or arguments.k == "parallel"
        if arguments.missing == "impute" and not is_fixed and table.count_missing_values().any():
            raise ValueError(
                "--missing impute requires a fixed number of components. Pass a count such as "
                "-k 2, or -k parallel."
            )
        if table.offsets is not None and arguments.no_center:
            # The offsets are then part of the data, and only NumPy has a dtype that holds the sums.
            values, backend = table.values + table.offsets.astype(np.longdouble), NUMPY_BACKEND
            table = replace(table, values=values, offsets=None)
        pca = PCA(
            arguments.k,
            center=not arguments.no_center,
            standardize=arguments.standardize,
            whiten=arguments.whiten,
            missing=arguments.missing,
        )
        with _report_nonfinite_location(arguments.file, table, options):
            pca.set_params(device=backend).fit(table.values)
        rotation = pca.rotate_components(arguments.rotate) if arguments.rotate else None
        advice = _describe_dominant_feature(pca, table)
        if scores_path:
            outputs.write_scores(scores_path, pca, rotation, table)
        pca.set_params(device=None)  # the other outputs are computed on the host
        if model_path:
            names = tuple(table.feature_names) if table.feature_names and table.has_header else None
            _copy_estimator(pca, table.offsets, names).save(model_path)
        if loadings_path:
            outputs.write_loadings(loadings_path, pca, rotation, table)
        if plot_path:
            outputs.write_table_plots(plot_path, pca, table)
        if report_path:
            input_name = format_input_name(Path(arguments.file.name))
            outputs.write_report(report_path, pca, rotation, table, input_name, advice)
    paragraphs = [table.format_report(), str(pca.summary()), advice]
    if arguments.k == "parallel":
        paragraphs.append(f"Parallel analysis selected {pca.n_components_} component(s).")
    if rotation:
        paragraphs.append(_format_rotation(rotation))
    if rotation and model_path:
        paragraphs.append(
            f"The saved model is not rotated. Pass --rotate {rotation.method} to transform."
        )
    print(*filter(None, paragraphs), sep="\n\n")


def run_transform(arguments: argparse.Namespace) -> None:
    """Write the scores of a file under a saved model."""
    outputs.validate_suffix(arguments.output, outputs.SCORE_SUFFIXES)
    backend = _select_backend(arguments.backend, arguments.device)
    input_paths = arguments.file, arguments.model
    with outputs.stage_outputs(input_paths, [arguments.output]) as (scores_path,):
        assert scores_path is not None
        pca = load(arguments.model)
        options = replace(
            ReadOptions.from_arguments(arguments),
            imputation_hint="A model that was fitted with imputation accepts such rows.",
            keeps_empty_rows=True,
            feature_names=pca.fit_state_.feature_names,  # which may be labels such as years
            feature_count=pca.n_features_in_,
        )
        if pca.missing == "impute" and options.missing_policy == "error":
            options = replace(options, missing_policy="keep")
        table = read_table(arguments.file, options)
        if table.values.shape[1] != pca.n_features_in_:
            raise ValueError(
                f"The model has {pca.n_features_in_:,} features, but {arguments.file} has "
                f"{table.values.shape[1]:,}. Select the features of the fit with --columns."
            )
        pca = _copy_estimator(pca, None if table.offsets is None else -table.offsets, None)
        pca.set_params(device=backend)
        rotation = pca.rotate_components(arguments.rotate) if arguments.rotate else None
        with _report_nonfinite_location(arguments.file, table, options):
            outputs.write_scores(scores_path, pca, rotation, table)
    print(table.format_report())


def run_demo(arguments: argparse.Namespace) -> None:
    """Fit the wine table on each installed backend, and plot the last fit."""
    outputs.validate_suffix(arguments.plot, outputs.PLOT_SUFFIXES)
    wine = load_wine()
    print("Wine (Forina et al.): 178 wines, 13 measurements, standardized")
    for library_name in list_installed_libraries():
        try:
            backend = get_backend_by_name(library_name)
        except (ValueError, ImportError) as error:
            print(f"\n{library_name} is installed, but not usable: {error}")
            continue
        pca = PCA(standardize=True).fit(backend.from_host(wine.data, backend.accumulation_dtype))
        print(f"\n{library_name} on {backend.device}\n{pca.summary()}")
    plot_path = arguments.plot or _find_unused_plot_path()
    try:
        with write_atomically(plot_path) as temporary_path:
            outputs.write_plots(
                temporary_path, pca, wine.data, wine.cultivar, wine.feature_names, "cultivar"
            )
        print(f"\nThe plots are in {plot_path}")
    except ModuleNotFoundError as error:
        if arguments.plot:
            raise
        print(f"\nNo plots were drawn. {error}")


def _validate_fit_arguments(arguments: argparse.Namespace) -> None:
    outputs.validate_suffix(arguments.scores, outputs.SCORE_SUFFIXES)
    outputs.validate_suffix(arguments.loadings, outputs.SCORE_SUFFIXES)
    outputs.validate_suffix(arguments.plot, outputs.PLOT_SUFFIXES)
    outputs.validate_suffix(arguments.report, outputs.REPORT_SUFFIXES)
    outputs.validate_model_path(arguments.output)
    if arguments.missing == "impute" and arguments.missing_policy == "drop":
        raise ValueError("--missing impute conflicts with --drop-missing. Pass one of them.")
    if arguments.rotate and arguments.output and arguments.scores:
        raise ValueError(
            "-o saves the model without its rotation, so it would not reproduce the --scores of "
            f"--rotate. Omit --scores, then run 'pca-xp transform --rotate {arguments.rotate}'."
        )


def _select_backend(library_name: str | None, device_name: str | None) -> Backend:
    """Return the backend for --backend and --device. A device alone selects as `device=` does."""
    if library_name is None and device_name not in (None, "cpu"):
        return find_accelerator_backend(device_name)
    return get_backend_by_name(library_name or "numpy", device_name)


@contextmanager
def _report_nonfinite_location(path: Path, table: Table, options: ReadOptions) -> Iterator[None]:
    """Restate a NonFiniteError for the file at `path`. Reading a .npy file does not scan it."""
    try:
        yield
    except NonFiniteError as error:
        row, column = error.index
        if np.isfinite(table.values[row, column]):  # it overflowed in the cast to the device
            raise
        raise ValueError(f"{path}: {format_nonfinite_value(table, row, column, options)}") from None


def _copy_estimator(pca: PCA, offsets: HostArray | None, names: tuple[str, ...] | None) -> PCA:
    """Return the fit of `pca` with these feature `names`, and with `offsets` added to its mean."""
    state = pca.fit_state_
    model = state.get_model() if offsets is None else state.get_model().shift_mean(offsets)
    parameters = pca.get_params() | {"device": None}
    return create_estimator(
        replace(state, feature_names=names, model=model, accumulator=None, parameters=parameters)
    )


def _describe_dominant_feature(pca: PCA, table: Table) -> str:
    """Return advice if one feature has most of the variance, as its unit alone can cause."""
    if pca.standardize or not pca.center or pca.n_features_in_ == 1:
        return ""
    shares = np.einsum("k,kd,kd->d", pca.summary().share, pca.components_, pca.components_)
    if not shares.max() > _MIN_DOMINANT_VARIANCE_RATIO:
        return ""
    index = int(shares.argmax())
    name = repr(table.feature_names[index]) if table.feature_names else table.format_feature(index)
    return (
        f"The feature {name} alone has {shares.max():.2%} of the variance, so it determines PC1. "
        "If the features have different units, pass --standardize."
    )


def _format_rotation(rotation: RotatedComponents) -> str:
    ratios = rotation.explained_variance_ratio_
    names = format_component_names(len(ratios), "RC")
    columns = zip(names, ratios, np.cumsum(ratios), strict=True)
    rows = [(name, f"{ratio:.4f}", f"{cumulative:.4f}") for name, ratio, cumulative in columns]
    return format_columns([f"After {rotation.method}", "Share", "Cumulative"], rows)


def _find_unused_plot_path() -> Path:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"pca-xp-demo{suffix}.png") for suffix in suffixes)
    return next(path for path in paths if not path.exists())
