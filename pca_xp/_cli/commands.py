"""`pca-xp fit`, `transform` and `demo`."""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

from pca_xp import PCA, RotatedComponents
from pca_xp._backends.registry import get_backend_by_name, list_installed_libraries
from pca_xp._bench.report import format_columns
from pca_xp._cli.computation import (
    fit_table,
    load_model,
    report_nonfinite_location,
    select_command_backend,
)
from pca_xp._cli.outputs import (
    SCORE_SUFFIXES,
    list_component_names,
    stage_outputs,
    validate_model_path,
    validate_suffix,
    write_loadings,
    write_scores,
)
from pca_xp._cli.plots import (
    PLOT_SUFFIXES,
    REPORT_SUFFIXES,
    write_plots,
    write_report,
    write_table_plots,
)
from pca_xp._cli.reading import format_input_name, read_table
from pca_xp._cli.reading.options import ReadOptions
from pca_xp._cli.reading.table import Table
from pca_xp._storage.files import write_atomically
from pca_xp._wine import load_wine

_MIN_DOMINANT_VARIANCE_RATIO = 0.8


def run_fit(arguments: argparse.Namespace) -> None:
    """Fit a file, write the requested outputs, and print the variance table."""
    _validate_fit_arguments(arguments)
    backend = select_command_backend(arguments.backend, arguments.device)
    options = ReadOptions.from_arguments(arguments)
    options = replace(options, imputation_hint="To estimate it instead, pass --missing impute.")
    if arguments.missing == "impute":
        options = replace(options, missing_policy="keep", keeps_empty_rows=True)
    option_names = "output", "scores", "loadings", "plot", "report"
    with stage_outputs([arguments.file], [getattr(arguments, n) for n in option_names]) as paths:
        model_path, scores_path, loadings_path, plot_path, report_path = paths
        table = read_table(arguments.file, options)
        if arguments.missing == "impute" and (notes := _describe_imputation(table)):
            if not (isinstance(arguments.k, int) or arguments.k == "parallel"):
                raise ValueError(
                    "--missing impute requires a fixed number of components. Pass a count such as "
                    "-k 2, or -k parallel."
                )
            table = replace(table, notes=(*table.notes, *notes))
        pca = PCA(
            arguments.k,
            center=not arguments.no_center,
            standardize=arguments.standardize,
            whiten=arguments.whiten,
            missing=arguments.missing,
        )
        with report_nonfinite_location(arguments.file, table, options):
            pca = fit_table(table, pca.get_params(), backend)
        rotation = pca.rotate_components(arguments.rotate) if arguments.rotate else None
        advice = _describe_dominant_feature(pca, table)
        if model_path:
            pca.save(model_path)
        if scores_path:
            write_scores(scores_path, pca, table, backend, arguments.rotate)
        if loadings_path:
            write_loadings(loadings_path, rotation or pca, table.feature_names)
        if plot_path:
            write_table_plots(plot_path, pca, table)
        if report_path:
            input_name = format_input_name(Path(arguments.file.name))
            write_report(report_path, pca, table, arguments.rotate, input_name, advice)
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
    validate_suffix(arguments.output, SCORE_SUFFIXES)
    backend = select_command_backend(arguments.backend, arguments.device)
    input_paths = arguments.file, arguments.model
    with stage_outputs(input_paths, [arguments.output]) as (scores_path,):
        assert scores_path is not None
        pca, feature_names = load_model(arguments.model)
        options = replace(
            ReadOptions.from_arguments(arguments),
            imputation_hint="A model that was fitted with imputation accepts such rows.",
            keeps_empty_rows=True,
            feature_names=feature_names,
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
        notes = _describe_imputation(table) if options.missing_policy == "keep" else []
        if not notes and table.is_empty_row is not None and table.is_empty_row.any():
            location = table.format_row(int(table.is_empty_row.argmax()))
            count = table.is_empty_row.sum()
            notes = [f"{count:,} empty row(s) have NaN as scores; the first is {location}"]
        with report_nonfinite_location(arguments.file, table, options):
            write_scores(scores_path, pca, table, backend, arguments.rotate)
    print(table.format_report(), *notes, sep="\n")


def run_demo(arguments: argparse.Namespace) -> None:
    """Fit the wine table on each installed backend, and plot the last fit."""
    validate_suffix(arguments.plot, PLOT_SUFFIXES)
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
            write_plots(
                temporary_path, pca, wine.data, wine.cultivar, wine.feature_names, "cultivar"
            )
        print(f"\nThe plots are in {plot_path}")
    except ModuleNotFoundError as error:
        if arguments.plot:
            raise
        print(f"\nNo plots were drawn. {error}")


def _validate_fit_arguments(arguments: argparse.Namespace) -> None:
    validate_suffix(arguments.scores, SCORE_SUFFIXES)
    validate_suffix(arguments.loadings, SCORE_SUFFIXES)
    validate_suffix(arguments.plot, PLOT_SUFFIXES)
    validate_suffix(arguments.report, REPORT_SUFFIXES)
    validate_model_path(arguments.output)
    if arguments.missing == "impute" and arguments.missing_policy == "drop":
        raise ValueError("--missing impute conflicts with --drop-missing. Pass one of them.")
    if arguments.rotate and arguments.output and arguments.scores:
        raise ValueError(
            "-o saves the model without its rotation, so it would not reproduce the --scores of "
            f"--rotate. Omit --scores, then run 'pca-xp transform --rotate {arguments.rotate}'."
        )


def _describe_imputation(table: Table) -> list[str]:
    """Return the lines that state what is imputed: none for a complete table."""
    if not (counts := table.count_missing_values()).any():
        return []
    lines = [f"Imputed {counts.sum():,} missing value(s) in {np.count_nonzero(counts):,} row(s)"]
    if len(empty_rows := np.flatnonzero(counts == table.values.shape[1])):
        lines.append(
            f"{len(empty_rows):,} row(s) have no observed value and get the column means; the "
            f"first is {table.format_row(int(empty_rows[0]))}"
        )
    return lines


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
    names = list_component_names(len(ratios), is_rotated=True)
    columns = zip(names, ratios, np.cumsum(ratios), strict=True)
    rows = [(name, f"{ratio:.4f}", f"{cumulative:.4f}") for name, ratio, cumulative in columns]
    return format_columns([f"After {rotation.method}", "Share", "Cumulative"], rows)


def _find_unused_plot_path() -> Path:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(f"pca-xp-demo{suffix}.png") for suffix in suffixes)
    return next(path for path in paths if not path.exists())
