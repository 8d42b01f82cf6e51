"""`pca-xp fit`."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from pca_xp._cli.computation import (
    describe_missing_values,
    fit_table,
    report_nonfinite_location,
    select_command_backend,
    shift_estimator,
    transfer_to_host,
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
    sample_plot_rows,
    write_plots,
    write_report,
)
from pca_xp._cli.reading.options import ReadOptions
from pca_xp._cli.reading.readers import format_input_name, read_table
from pca_xp._cli.reading.table import Table
from pca_xp._estimator.pca import PCA
from pca_xp._estimator.rotation import RotatedComponents


def run_fit(arguments: argparse.Namespace) -> None:
    """Fit a file, write the requested outputs, and print the variance table."""
    _validate_arguments(arguments)
    backend = select_command_backend(arguments.backend, arguments.device)
    option_names = "output", "scores", "loadings", "plot", "report"
    with stage_outputs([arguments.file], [getattr(arguments, n) for n in option_names]) as paths:
        model_path, scores_path, loadings_path, plot_path, report_path = paths
        table = _read_training_table(arguments)
        pca = PCA(
            arguments.k,
            center=not arguments.no_center,
            standardize=arguments.standardize,
            whiten=arguments.whiten,
            missing=arguments.missing,
        )
        with report_nonfinite_location(arguments.file, table):
            pca = fit_table(table, pca.get_params(), backend)
        rotation = pca.rotate_components(arguments.rotate) if arguments.rotate else None
        if model_path:
            pca.save(model_path)
        if scores_path:
            write_scores(scores_path, pca, table, backend, arguments.rotate)
        if loadings_path:
            write_loadings(loadings_path, rotation or pca, table.feature_names)
        table_pca = shift_estimator(pca, table)
        if plot_path:
            write_plots(plot_path, table_pca, *sample_plot_rows(table), table.feature_names)
        if report_path:
            input_name = format_input_name(Path(arguments.file.name))
            write_report(report_path, table_pca, table, rotation, input_name)
    print(f"{table.format_report()}\n\n{pca.summary()}")
    if arguments.k == "parallel":
        print(f"\nParallel analysis selected {pca.n_components_} component(s).")
    if rotation:
        print(f"\n{_format_rotation(rotation)}")
    if rotation and model_path:
        print(f"\nThe saved model is not rotated. Pass --rotate {rotation.method} to transform.")


def _validate_arguments(arguments: argparse.Namespace) -> None:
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


def _read_training_table(arguments: argparse.Namespace) -> Table:
    options = ReadOptions.from_arguments(arguments)
    if arguments.missing != "impute":
        return read_table(arguments.file, options)
    table = read_table(arguments.file, replace(options, missing_policy="keep"))
    notes = describe_missing_values(table)
    if notes and not (isinstance(arguments.k, int) or arguments.k == "parallel"):
        raise ValueError(
            "--missing impute requires a fixed number of components. Pass a count such as -k 2, "
            "or -k parallel."
        )
    return replace(table, notes=(*table.notes, *notes))


def _format_rotation(rotation: RotatedComponents) -> str:
    ratios = transfer_to_host(rotation.explained_variance_ratio_)
    names = list_component_names(len(ratios), is_rotated=True)
    lines = [
        f"{name:<23}{ratio:>10.4f}{cumulative:>12.4f}"
        for name, ratio, cumulative in zip(names, ratios, np.cumsum(ratios), strict=True)
    ]
    return "\n".join([f"{f'After {rotation.method}':<23}{'Share':>10}{'Cumulative':>12}", *lines])
