import csv
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp._backends.registry import list_installed_libraries

pytest.importorskip("pyarrow")
pytest.importorskip("tqdm")
import pyarrow as pa
import pyarrow.parquet as pq

PLAIN_CSV = "name,a,b,c\nw,1.5,2,-3.25\nx,2.5,7,1.5\ny,1004,1,0.5\nz,3.5,4,2\n"
X = np.array([[1.5, 2, -3.25], [2.5, 7, 1.5], [1004, 1, 0.5], [3.5, 4, 2]])
HEADERLESS_CSV = PLAIN_CSV.partition("\n")[2]
DECIMAL_COMMA_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")


CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "semicolons and decimal commas": DECIMAL_COMMA_CSV,
    "decimal commas, only numbers": "\n".join(
        line[2:] for line in DECIMAL_COMMA_CSV.splitlines()[1:]
    ),
    "quoted decimal commas": "\n".join(
        '"' + line.replace(";", '","') + '"' for line in DECIMAL_COMMA_CSV.splitlines()
    ),
    "thousands": PLAIN_CSV.replace("1004", '"1,004"'),
    "European thousands": DECIMAL_COMMA_CSV.replace("1004", "1.004,0"),
    "byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "titles": "Results, 2024\n\nby us\n" + PLAIN_CSV,
    "padded titles": "Results,,,\nYear,2024,,\n,,,\n" + PLAIN_CSV,
    "empty rows": PLAIN_CSV.replace("\n", "\n\n,,,\n  \n"),
    "empty column": PLAIN_CSV.replace("\n", ",\n"),
    "spaces": PLAIN_CSV.replace(",", " , "),
    "a title with commas": "Results, March, by us\n" + PLAIN_CSV,
    "wavelengths as names": "id,400,500,600\n" + HEADERLESS_CSV,
    "an empty first header cell": ",400,500,450\n" + HEADERLESS_CSV,
    "no header": HEADERLESS_CSV,
    "years as names": "name,2019,2020,2021\n" + HEADERLESS_CSV,
    "pandas' numbered columns": ",0,1,2\n" + HEADERLESS_CSV,
    "numbered rows": ",a,b,c\n"
    + "".join(f"{i}{line[1:]}\n" for i, line in enumerate(HEADERLESS_CSV.split())),
    "R's short header": "a,b,c\n" + HEADERLESS_CSV,
    "a total": PLAIN_CSV + "Total,1011.5,14,0.75\n",
    "repeated names": "name,a,a,a\n" + HEADERLESS_CSV,
    "line break in a cell": PLAIN_CSV.replace("x,", '"x\nx",'),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_fit_reads_csv_variant(run_command, name):
    run_command("fit in.csv -k 2 --scores out.npy", CSV_VARIANTS[name])
    assert_allclose(np.load("out.npy"), PCA(2).fit_transform(X), atol=1e-9)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PLAIN_CSV.replace("\ny,1004", "\n\ny,lots"), "", "line 5, column 'a' contains 'lots'"),
        (
            PLAIN_CSV.replace("7", "NA"),
            "",
            "line 3, column 'b' has a missing value.*--drop-missing",
        ),
        (PLAIN_CSV.replace("7", "inf"), "", "line 3, column 'b' is infinite"),
        (PLAIN_CSV.replace(",7", ""), "", "line 3 has 3 cell"),
        ("a,b\n1,5%\n2,7%\n", "", "line 2, column 'b' contains '5%'"),
        ("a,b\n1,5 kg\n2,7.5 kg\n", "", "line 2, column 'b' contains '5 kg'"),
        ('a,b,c\n1,2,x\n3,5,"big\n4,4,y\n7,1,z\n', "", "unterminated quote in field 'big'"),
        ("0,1,2,3\n5,3,9,1\n2,8,4,4\n", "", "line 1 could be a header or data"),
        ("1.5,oops\n2,3\n4,9\n5,1\n", "", "line 1, column 2 contains 'oops'"),
        ("a,b\n1,<0.5\n2,<0.5\n3,4\n", "", "line 2, column 'b' contains '<0.5'"),
        ("a;b\n1,234;5\n2,345;7\n", "", "'1,234'.*--decimal"),
        (PLAIN_CSV.replace("x", "é").encode("cp1252"), "", "--encoding"),
        (PLAIN_CSV.encode("utf-16"), "", "--encoding"),
        (PLAIN_CSV, "--encoding klingon", "unknown encoding"),
        ("", "", "no numbers"),
        ("a,b\n1,2\n", "", "1 sample"),
        (PLAIN_CSV, "--label kind", "--label kind matches no column"),
        (PLAIN_CSV, "-k 9", "n_components=9 exceeds n_features=3"),
        (PLAIN_CSV, "-k 1.5", "'1.5' is not an integer >= 1"),
        (PLAIN_CSV, "--scores in.csv", "would overwrite"),
        (PLAIN_CSV, "--scores out.xlsx", "format of out.xlsx"),
        (PLAIN_CSV, "--scores nowhere/out.csv", "directory does not exist"),
        (PLAIN_CSV, "--device moon", "device 'moon' is not available"),
    ],
)
def test_error_is_one_line_and_writes_no_file(run_command, text, options, message):
    assert re.search(message, run_command(f"fit in.csv -o model {options}", text, should_fail=True))


def test_read_options_override_detection(run_command):
    assert "'é'" in run_command(
        "fit in.csv --encoding cp1252", PLAIN_CSV.replace(",a", ",é").encode("cp1252")
    )
    assert "4 rows, 3" in run_command("fit in.csv --encoding utf-16", PLAIN_CSV.encode("utf-16"))
    assert "3 rows, 3" in run_command("fit in.csv --header-line 1", HEADERLESS_CSV)
    report = run_command("fit in.csv --drop-missing --skip 4", PLAIN_CSV.replace("7", "?"))
    assert "Used: 'a', 'b'\nSkipped (text): 'name'\nSkipped (--skip): 'c'\nDropped 1" in report
    for mark, mean in (",", 1.75), (".", 1750):
        run_command(f"fit in.csv --decimal {mark} -o model", "a;b\n1,250;5\n2,250;7\n")
        assert pca_xp.load("model").mean_[0] == mean


@pytest.mark.parametrize("backend", list_installed_libraries())
def test_transform_matches_columns_by_name(run_command, backend):
    run_command(f"fit in.csv -k 2 --standardize --whiten -o model --backend {backend}", PLAIN_CSV)
    reordered_csv = "c,extra,a,b\n" + "".join(f"{c},9,{a},{b}\n" for a, b, c in X)
    run_command(f"transform model in.csv -o out.parquet --backend {backend}", reordered_csv)
    scores = pq.read_table("out.parquet").select(["PC1", "PC2"])
    assert_allclose(
        np.transpose(scores.columns), PCA(2, standardize=True, whiten=True).fit_transform(X)
    )
    assert "'c'" in run_command("transform model in.csv -o out.csv", "a,b\n1,2\n", should_fail=True)


def test_npy_input_reports_or_drops_missing_values(run_command):
    np.save("in.npy", np.r_[X, [[1, np.nan, 2]]].astype("f4"))
    assert "row 5, column 2 has a missing value" in run_command("fit in.npy", should_fail=True)
    run_command("fit in.npy -k 0.99 --drop-missing -o model --scores out.tsv")
    assert_allclose(np.loadtxt("out.tsv", skiprows=1), PCA(1).fit_transform(X)[:, 0], rtol=1e-5)
    assert "--drop-missing" in run_command("transform model in.npy -o out.npy", should_fail=True)
    Path("in.npy").write_bytes(Path("in.npy").read_bytes()[:-4])
    assert "in.npy" in run_command("fit in.npy", should_fail=True)


@pytest.mark.parametrize("backend", list_installed_libraries())
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "has a missing value"), (np.inf, "is infinite")]
)
def test_nonfinite_npy_value_is_located_beyond_first_block(run_command, backend, value, message):
    x = np.eye(20_000, 1000, dtype=np.float16)
    PCA(1).fit(x[:3]).save("model")
    x[-1, 1] = value
    np.save("in.npy", x)
    for command_line in "fit in.npy -k 1", "transform model in.npy -o out.npy":
        error_message = run_command(f"{command_line} --backend {backend}", should_fail=True)
        assert f"in.npy: row 20000, column 2 {message}" in error_message


def test_k_all_keeps_every_component(run_command):
    assert run_command("fit in.csv -k all", PLAIN_CSV) == run_command("fit in.csv")


def test_fit_reads_parquet_index_and_list_columns(run_command):
    frame = pytest.importorskip("pandas").DataFrame(
        {"a": X[:, 0], "vector": list(X[:, 1:])}, index=[7, 3, 9, 1]
    )
    frame.assign(kind=list("ppqq")).astype({"kind": "category"}).to_parquet("in.parquet")
    report = run_command("fit in.parquet -k 2 --label kind --scores out.parquet --plot out.png")
    assert "'a', 'vector[0]', 'vector[1]'" in report
    output = pq.read_table("out.parquet").to_pydict()
    assert (output[""], output["kind"]) == ([7, 3, 9, 1], list("ppqq"))
    assert_allclose(np.c_[output["PC1"], output["PC2"]], PCA(2).fit_transform(X), atol=1e-9)


def test_csv_output_escapes_formulas(run_command):
    text = "=kind,a,b\n=1+1,1,2\n@x,2,7\n-1,4,1\n+cmd,3,3\n"
    run_command("fit in.csv --label =kind --scores out.csv", text)
    with open("out.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["'=kind", "'=1+1", "'@x", "-1", "'+cmd"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupt_writes_no_file(run_command, monkeypatch, request, signal_number):
    original_handler = signal.signal(signal_number, signal.SIG_DFL)  # the test runner may ignore it
    request.addfinalizer(lambda: signal.signal(signal_number, original_handler))
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(
        figure_class, "savefig", lambda *_, **__: signal.raise_signal(signal_number)
    )
    Path("model").write_bytes(b"an earlier model")
    assert "interrupted" in run_command(
        "fit in.csv -o model --scores s.csv --plot p.png", PLAIN_CSV, should_fail=True
    )


def test_interrupt_between_replacements_completes_every_output(run_command, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    run_command("fit in.csv --scores s.csv --loadings l.csv", PLAIN_CSV)
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "l.csv", "s.csv"]


@pytest.mark.parametrize(
    "option",
    ["--scores s.npy", "--loadings l.npy", "--scores s.csv", "--scores s.pq", "-o m.safetensors"],
)
def test_write_that_fails_near_its_end_keeps_the_old_file(run_command, option):
    resource = pytest.importorskip("resource")
    np.save("in.npy", np.random.default_rng(0).normal(size=(50, 20)))
    run_command(f"fit in.npy {option}")
    content = (path := Path(option.split()[1])).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) - 8, limits[1]))
    try:
        message = run_command(f"fit in.npy {option}", should_fail=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in message
    assert path.read_bytes() == content


def test_empty_row_keeps_its_position_in_the_scores(run_command):
    text = PLAIN_CSV.replace("\nx,", "\n\n,,,\nx,") + ",,,\n\n"
    assert "Ignored 1 empty row(s); the first is line 4" in run_command(
        "fit in.csv -k 1 -o m", text
    )
    assert "1 empty row(s) have NaN" in run_command("transform m in.csv -o s.npy")
    assert_allclose(np.load("s.npy"), np.insert(PCA(1).fit_transform(X), 1, np.nan, axis=0))
    run_command("fit in.csv -k 1 --missing impute -o m --scores fit.npy")
    run_command("transform m in.csv -o s.npy")
    expected = PCA(1, missing="impute").fit_transform(np.insert(X, 1, np.nan, axis=0))
    for name in "fit.npy", "s.npy":
        assert_allclose(np.load(name), expected, atol=1e-9)


def test_transform_rejects_another_feature_count(run_command):
    PCA(1).fit(X[:, :2]).save("model")
    message = run_command("transform model in.csv -o s.npy", PLAIN_CSV, should_fail=True)
    assert "The model has 2 features, but in.csv has 3" in message


def test_temporary_data_has_no_file_name(run_command, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "temporary")
    listings = []
    monkeypatch.setattr(PCA, "save", lambda *_: listings.append([*Path("temporary").iterdir()]))
    Path("model").touch()
    run_command("fit in.csv --drop-missing -o model", PLAIN_CSV.replace("7", ""))
    assert listings == [[]]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_existing_output_keeps_its_mode(run_command, mode):
    run_command("fit in.csv -o model --scores s.csv", PLAIN_CSV)
    for name in "model", "s.csv":
        Path(name).chmod(mode)
    run_command("fit in.csv -o model --scores s.csv")
    assert {Path(name).stat().st_mode & 0o777 for name in ("model", "s.csv")} == {mode}


@pytest.mark.parametrize("name", ["other.csv", "other.XLSX", "other.csv.gz", "other.data", "other"])
def test_model_does_not_replace_a_table(run_command, name):
    Path(name).write_text(PLAIN_CSV)
    assert "table" in run_command(f"fit in.csv -o {name}", PLAIN_CSV, should_fail=True)


def test_no_center_and_loadings_match_the_library(run_command):
    text = PLAIN_CSV.replace(",a,", ",=a,")
    run_command("fit in.csv -k 2 --no-center --loadings l.csv --scores s.npy", text)
    pca = PCA(2, center=False).fit(X)
    assert_allclose(np.load("s.npy"), pca.transform(X))
    header, *rows = csv.reader(Path("l.csv").read_text().splitlines())
    assert (header, [row[0] for row in rows]) == (["feature", "PC1", "PC2"], ["'=a", "b", "c"])
    assert_allclose(np.array([row[1:] for row in rows], float), pca.loadings_)


def test_names_stay_text_in_a_plot(run_command):
    pytest.importorskip("matplotlib")
    text = PLAIN_CSV.replace(",a,b", r",$\undefined$,<b>&").replace("x,", "\x1b[1mx\0,")
    run_command("fit in.csv --label name --plot p.svg", text)
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")


def test_transform_distinguishes_repeated_names(run_command):
    run_command("fit in.csv -o model --scores fit.npy", "name,a,a,a 2\n" + HEADERLESS_CSV)
    run_command("transform model in.csv -o transform.npy")
    assert_allclose(np.load("transform.npy"), np.load("fit.npy"), atol=1e-9)


@pytest.mark.parametrize("backend", list_installed_libraries())
@pytest.mark.parametrize("suffix", ["tsv", "parquet", "npy"])
def test_large_integers_are_exact(run_command, backend, suffix):
    x = np.c_[np.arange(50) % 3 - 2**62, 2**60 + np.arange(50)[::-1], np.arange(50) % 7]
    np.save("in.npy", x)
    np.savetxt("in.tsv", x, "%d", "\t", header="a\tb\tc", comments="")
    pq.write_table(pa.table(list(x.T), list("abc")), "in.parquet")
    report = run_command(f"fit in.{suffix} -o model --scores fit.npy --backend {backend}")
    run_command(f"transform model in.{suffix} -o transform.npy --backend {backend}")
    assert "14.57" in report
    expected = PCA().fit_transform(x)
    for scores in np.load("fit.npy"), np.load("transform.npy"), pca_xp.load("model").transform(x):
        assert_allclose(scores, expected, atol=1e-9)
    run_command(f"fit in.{suffix} -o model --no-center --standardize --backend {backend}")
    assert_allclose(pca_xp.load("model").scale_, PCA(standardize=True).fit(x).scale_)


def test_fit_on_another_backend_has_the_accuracy_of_fit(run_command):
    pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3)) * [1, 1e-4, 1e-9] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    np.save("in.npy", x)
    run_command("fit in.npy -o model --backend torch")
    expected = np.linalg.svd(x - x.mean(axis=0), compute_uv=False)
    assert_allclose(pca_xp.load("model").singular_values_, expected, rtol=1e-5)


def test_version_is_that_of_the_package(run_command):
    assert re.fullmatch(r"pca-xp (\d+\.\d+\S*|\(not installed\))\n", run_command("--version"))


def test_demo_fits_each_backend_and_keeps_existing_plot(run_command):
    pytest.importorskip("matplotlib")
    Path("pca-xp-demo.png").write_bytes(b"existing")
    assert run_command("demo").count("2.169297") == len(list_installed_libraries())
    assert Path("pca-xp-demo.png").read_bytes() == b"existing"
    assert Path("pca-xp-demo-2.png").read_bytes().startswith(b"\x89PNG")


def test_help_imports_no_optional_dependency():
    code = "from pca_xp._cli import main; main(['fit', '--help'])"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True, check=True
    )
    assert "--drop-missing" in result.stdout
    assert not any(name in result.stderr for name in ("pyarrow", "matplotlib", "scipy", "tqdm"))
