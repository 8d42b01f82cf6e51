"""`pca-xp transform`."""

import argparse
from dataclasses import replace

from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._cli.computation import (
    describe_missing_values,
    report_nonfinite_location,
    select_command_backend,
)
from pca_xp._cli.outputs import SCORE_SUFFIXES, stage_outputs, validate_suffix, write_scores
from pca_xp._cli.reading.options import ReadOptions
from pca_xp._cli.reading.readers import read_table
from pca_xp._estimator.pca import create_estimator
from pca_xp._storage.files import read_model_file


def run_transform(arguments: argparse.Namespace) -> None:
    """Write the scores of a file under a saved model."""
    validate_suffix(arguments.output, SCORE_SUFFIXES)
    backend = select_command_backend(arguments.backend, arguments.device)
    input_paths = arguments.file, arguments.model
    with stage_outputs(input_paths, [arguments.output]) as (scores_path,):
        assert scores_path is not None
        model_file = read_model_file(arguments.model, NUMPY_BACKEND)
        pca = create_estimator(model_file)
        options = replace(
            ReadOptions.from_arguments(arguments),
            feature_names=model_file.feature_names,
            feature_count=pca.n_features_in_,
        )
        if pca.missing == "impute" and options.missing_policy == "error":
            options = replace(options, missing_policy="keep")
        table = read_table(arguments.file, options)
        notes = describe_missing_values(table) if options.missing_policy == "keep" else []
        with report_nonfinite_location(arguments.file, table):
            write_scores(scores_path, pca, table, backend, arguments.rotate)
    print(table.format_report(), *notes, sep="\n")
