"""--missing, --rotate, -k parallel and --report compute what the library computes."""

import csv
import html
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp._backends.registry import list_installed_libraries

pa = pytest.importorskip("pyarrow")
pytest.importorskip("tqdm")
import pyarrow.parquet as pq

RNG = np.random.default_rng(0)
COMPLETE = np.repeat(RNG.normal(size=(40, 2)), 3, axis=1) + 0.3 * RNG.normal(size=(40, 6))
INCOMPLETE = COMPLETE.copy()
INCOMPLETE[[0, 3, 3, 8], [1, 0, 4, 5]] = np.nan


def format_csv(values, header="name,a,b,c,d,e,f\n"):
    rows = (",".join([f"s{i}", *map(repr, row)]) + "\n" for i, row in enumerate(values.tolist()))
    return header + "".join(rows).replace("nan", "")


def read_csv(name):
    header, *rows = csv.reader(Path(name).read_text().splitlines())
    return header, np.array([row[1:] for row in rows], float)


@pytest.mark.parametrize("backend", list_installed_libraries())
def test_imputed_and_rotated_fit_matches_the_library(run_command, backend):
    options = f"--rotate promax --backend {backend}"
    output = run_command(
        f"fit in.csv --missing impute -k 2 -o model --loadings l.csv {options}",
        format_csv(INCOMPLETE),
    )
    assert "Imputed 4 missing value(s) in 3 row(s)" in output
    assert "Pass --rotate promax to transform" in output
    pca = PCA(2, missing="impute").fit(INCOMPLETE)
    rotation = pca.rotate_components("promax")
    assert re.search(rf"RC2 +{rotation.explained_variance_ratio_[1]:.4f}", output)
    header, loadings = read_csv("l.csv")
    assert header == ["feature", "RC1", "RC2"]
    assert_allclose(loadings, rotation.loadings_, atol=1e-6)
    run_command(f"transform model in.csv -o s.csv {options}")
    header, scores = read_csv("s.csv")
    assert header == ["name", "RC1", "RC2"]
    assert_allclose(scores, rotation.transform(INCOMPLETE), atol=1e-6)


def test_rotation_does_not_depend_on_the_mean_of_large_integers(run_command):
    integers = (COMPLETE * 10).astype(np.int64)
    text = format_csv(integers + np.array([0, 0, 0, 0, 0, 2**60]))
    run_command("fit in.csv -k 2 --rotate varimax --loadings l.npy", text)
    assert_allclose(np.load("l.npy"), PCA(2).fit(integers).rotate_components().loadings_)


def test_parallel_analysis_selects_the_count(run_command):
    output = run_command("fit in.csv -k parallel --standardize", format_csv(COMPLETE))
    assert "Parallel analysis selected 2" in output
    assert str(PCA(2, standardize=True).fit(COMPLETE).summary()) in output


def test_saved_model_cannot_disagree_with_rotated_scores(run_command):
    command_line = "fit in.csv -k 2 --rotate varimax --scores s.npy"
    message = run_command(f"{command_line} -o model", format_csv(COMPLETE), should_fail=True)
    assert "transform --rotate varimax" in message
    run_command(command_line)
    assert_allclose(np.load("s.npy"), PCA(2).fit(COMPLETE).rotate_components().transform(COMPLETE))


@pytest.mark.parametrize("name", ["in.csv", "headerless.csv", "in.parquet", "in.npy"])
def test_imputing_model_transforms_a_file_with_an_empty_column(run_command, name):
    run_command("fit in.csv -k 2 --missing impute -o model --scores s.npy", format_csv(INCOMPLETE))
    pca = PCA(2, missing="impute").fit(INCOMPLETE)
    assert_allclose(np.load("s.npy"), pca.transform(INCOMPLETE), atol=1e-9)
    rows = np.c_[COMPLETE[:5, :5], np.full(5, np.nan)]
    Path("in.csv").write_text(format_csv(rows))
    Path("headerless.csv").write_text(format_csv(rows, header=""))
    pq.write_table(pa.table([*rows.T[:5], pa.nulls(5)], list("abcdef")), "in.parquet")
    np.save("in.npy", rows)
    assert "Imputed 5" in run_command(f"transform model {name} -o s.npy")
    assert_allclose(np.load("s.npy"), pca.transform(rows), atol=1e-9)


def test_imputation_on_another_backend_matches_the_library(run_command):
    pytest.importorskip("torch")
    np.save("in.npy", INCOMPLETE)
    run_command("fit in.npy -k parallel --missing impute --backend torch --scores s.npy")
    expected = PCA(2, missing="impute").fit_transform(INCOMPLETE)
    assert_allclose(np.load("s.npy"), expected, atol=1e-6)


def test_row_without_values_is_reported(run_command):
    text = format_csv(np.r_[COMPLETE, np.full((1, 6), np.nan)])
    output = run_command("fit in.csv -k 2 --missing impute -o model", text)
    assert re.search(r"1 row\(s\) have no observed value.*line 42", output)
    assert "Dropped 1" in run_command("transform model in.csv -o s.npy --drop-missing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-k 2", "line 2, column 'b' has a missing value. Pass --drop-missing"),
        ("--missing impute", "-k parallel"),
        ("--missing impute -k 2 --drop-missing", "conflicts with --drop-missing"),
        ("--drop-missing --report r.csv", "suffixes .html"),
    ],
)
def test_invalid_options_are_refused(run_command, options, message):
    assert message in run_command(f"fit in.csv {options}", format_csv(INCOMPLETE), should_fail=True)


def test_transform_reads_a_resumable_model(run_command):
    PCA(2).partial_fit(COMPLETE[:9]).partial_fit(COMPLETE[9:]).save("model", resumable=True)
    run_command("transform model in.csv -o s.npy", format_csv(COMPLETE))
    assert_allclose(np.load("s.npy"), pca_xp.load("model").transform(COMPLETE))


def test_report_names_outliers_and_keeps_names_as_text(run_command):
    pytest.importorskip("matplotlib")
    values = INCOMPLETE.copy()
    values[20, 2] += 4
    text = format_csv(values, "name,<script>,$b$,c,d,e,f\n").replace("s20,", "<i>&,")
    run_command("fit in.csv -k 2 --missing impute --rotate varimax --report r.html", text)
    page = Path("r.html").read_text("utf-8")
    assert "<script>" not in page
    assert html.escape("<script>") in page
    assert "after varimax rotation" in page
    assert "<li>Imputed 4 missing value(s) in 3 row(s)</li>" in page
    assert html.escape("Skipped (text): 'name'") in page
    assert f"<th>{html.escape('<i>&')}</th>" in page.partition("<h2>Outliers")[2]


def test_feature_that_dominates_by_its_unit_is_named(run_command):
    pytest.importorskip("matplotlib")
    output = run_command(
        "fit in.csv -k 1 --report r.html", format_csv(COMPLETE * [1, 1e3, 1, 1, 1, 1])
    )
    advice = re.search(r"The feature 'b' alone .*--standardize\.", output)[0]
    assert html.escape(advice) in Path("r.html").read_text("utf-8")
    assert "--standardize" not in run_command("fit in.csv --standardize")
    assert "--standardize" not in run_command("fit in.csv", format_csv(COMPLETE))


def test_report_locates_outliers_that_have_no_unique_name(run_command):
    pytest.importorskip("matplotlib")
    values = INCOMPLETE.copy()
    values[20] += 20
    text = re.sub(r"s\d+,", "kind,", format_csv(values))
    run_command("fit in.csv -k 1 --drop-missing --report r.html", text)
    assert "<th>line 22</th>" in Path("r.html").read_text("utf-8")
