"""`pca-xp bench`. No time is asserted."""

import io
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

from pca_xp._backends.registry import list_installed_libraries
from pca_xp._bench import comparison
from pca_xp._bench.comparison import Worker, WorkerError

DATA = np.random.default_rng(0).standard_normal((60, 6)) * np.arange(1, 7)


def index_reasons(entries):
    return {entry["name"]: entry["reason"] for entry in entries}


def test_every_installed_backend_is_ranked(run_command):
    text, run = run_command("--shape=200x12", "-k3", "--dtype=float64")
    own = [record for record in run["results"] if record["name"] == "pca_xp"]
    expected = {f"{library}-cpu" for library in list_installed_libraries() if library != "cupy"}
    assert {record["device"] for record in own} >= expected
    assert max(record["error"] for record in own) < 1e-9  # JAX has not rounded to float32
    assert not run["failed"]
    times = [record["seconds"] for record in run["results"]]
    assert times == sorted(times)
    for record in run["results"]:
        assert record["q1_seconds"] <= record["seconds"] <= record["q3_seconds"]
        assert record["component_count"] == 3
    assert run["versions"]["numpy"] == np.__version__
    assert run["hardware"]["cpu_count"] >= 1
    assert text.splitlines()[-1] == run["recommendation"]


@pytest.mark.skipif(sys.platform == "win32", reason="requires SIGKILL")
def test_failures_do_not_lose_other_rows(run_command, defective_peers):
    text, run = run_command("--shape=100x8", "-k2")
    errors = {record["name"]: record["error"] for record in run["results"]}
    assert errors == pytest.approx(
        {"pca_xp": 0, "scikit-learn auto": 0, "scikit-learn arpack": 0.05}, abs=1e-5
    )
    assert index_reasons(run["failed"]) == {
        "scikit-learn full": "the process was killed, probably because it ran out of memory",
        "scikit-learn covariance_eigh": "MemoryError: cannot allocate 8 TB",
        "scikit-learn randomized": "ArithmeticError: the variances are not finite",
    }
    skip_reasons = index_reasons(run["skipped"])
    assert skip_reasons["torch-pca"] == "ImportError: unsupported version"
    assert skip_reasons["cuML"] == skip_reasons["jax"] == "not installed"
    assert all(entry["reason"] in text for entry in run["failed"] + run["skipped"])
    assert "arpack" not in run["recommendation"]


def inject_failure(monkeypatch, failing_function):
    call_function = Worker.call_function

    def call_or_fail(worker, function, *arguments):
        if function is failing_function:
            raise WorkerError("MemoryError")
        return call_function(worker, function, *arguments)

    monkeypatch.setattr(Worker, "call_function", call_or_fail)


@pytest.mark.usefixtures("in_process_worker")
def test_failed_reference_keeps_the_times(run_command, limit_packages, monkeypatch):
    inject_failure(monkeypatch, comparison.compute_reference)
    _, run = run_command("--shape=50x4")
    assert [record["error"] for record in run["results"]] == [None]
    assert "not checked" in run["recommendation"]


@pytest.mark.usefixtures("in_process_worker")
def test_run_without_results_keeps_the_old_output(
    run_command, limit_packages, monkeypatch, tmp_path, capsys
):
    inject_failure(monkeypatch, comparison.measure_transfer)
    (tmp_path / "run.json").write_text("old")
    with pytest.raises(RuntimeError, match="Every implementation failed"):
        run_command("--shape=50x4")
    assert "Failed transfer on numpy-cpu: MemoryError" in capsys.readouterr().out
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_npy_file_needs_no_extra(run_command, limit_packages, monkeypatch, tmp_path):
    for module in "matplotlib", "pyarrow":
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    (tmp_path / "numpy.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if os.path.isabs(entry)])
    np.save("x.npy", np.asfortranarray(10 * DATA).astype(">i2"))
    _, run = run_command("x.npy")
    expected = {"name": "x.npy", "row_count": 60, "column_count": 6, "dtype": "int16", "k": 6}
    assert run["workload"] == expected | {"is_sparse": False, "is_standardized": False}
    assert run["results"][0]["error"] < 1e-4
    with pytest.raises(ModuleNotFoundError, match=r"\[plot\] extra"):
        run_command("x.npy", "--plot=x.png")


@pytest.mark.parametrize("k", ["2", "0.9"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.usefixtures("in_process_worker")
def test_standardized_fits_agree_with_the_reference(run_command, limit_packages, is_sparse, k):
    pytest.importorskip("sklearn")
    limit_packages("sklearn")
    values = np.c_[DATA * (DATA > 1), np.zeros(60)]
    if is_sparse:
        scipy.sparse.save_npz("x.npz", scipy.sparse.coo_matrix(values))
    else:
        np.savez("x.npz", X=values, y=np.arange(60))
    text, run = run_command("x.npz", "--standardize", "-k", k, "--skip=1")
    assert f"60 × 6{' sparse' * is_sparse} float64, k = {k}, standardized" in text
    errors = {record["name"]: record["error"] for record in run["results"]}
    assert max(errors["pca_xp"], errors["scikit-learn covariance_eigh"]) < 1e-9
    assert ("scikit-learn full" in errors) != is_sparse


@pytest.mark.usefixtures("in_process_worker")
def test_sparse_data_move_to_pytorch(run_command, limit_packages):
    pytest.importorskip("torch")
    limit_packages("torch")
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array((DATA > 1).astype(np.uint8).T))
    _, run = run_command("x.npz", "--transpose", "-k2")
    assert (run["workload"]["row_count"], run["workload"]["dtype"]) == (60, "float32")
    assert {record["device"] for record in run["results"]} >= {"numpy-cpu", "torch-cpu"}
    assert max(record["error"] for record in run["results"]) < 1e-4
    assert not run["failed"]


@pytest.mark.usefixtures("in_process_worker")
def test_safetensors_matrix_is_selected_by_key(run_command, limit_packages):
    safetensors.numpy.save_file({"a": DATA[:9], "b": DATA, "c": DATA[0]}, "x.safetensors")
    with pytest.raises(ValueError, match=r"2 matrices \('a', 'b'\).*--key"):
        run_command("x.safetensors")
    with pytest.raises(ValueError, match="--key"):
        run_command("x.safetensors", "--key=d")
    _, run = run_command("x.safetensors", "--key=b", "--columns=2-4")
    assert (run["workload"]["row_count"], run["workload"]["column_count"]) == (60, 3)


def test_bfloat16_values_are_read_exactly(run_command):
    torch = pytest.importorskip("torch")
    values = torch.tensor([[1, 2], [3, -(2.0**20)]], dtype=torch.bfloat16)
    pytest.importorskip("safetensors.torch").save_file({"x": values}, "x.safetensors")
    with pytest.raises(ValueError, match=r"row 2, column 2 is -1048576\.0"):
        run_command("x.safetensors", "--dtype=float16")


def test_import_does_not_load_optional_or_slow_packages():
    script = "import sys, pca_xp._cli.bench; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pca_xp._bench.peers" in modules
    assert not {"scipy", "torch", "sklearn", "matplotlib", "tqdm"}.intersection(modules)


@pytest.mark.usefixtures("in_process_worker")
def test_table_is_read_and_progress_is_shown(run_command, limit_packages, monkeypatch):
    pytest.importorskip("pyarrow"), pytest.importorskip("tqdm")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    np.savetxt("x.csv", DATA, delimiter=",", header="a,b,c,d,e,f", comments="")
    _, run = run_command("x.csv", "--skip=a", "-k", "all", "--dtype=float32")
    assert run["workload"]["dtype"] == "float32"
    assert run["results"][0]["component_count"] == 5
    assert "pca_xp on numpy-cpu" in terminal.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="requires arbitrary bytes in a file name")
@pytest.mark.usefixtures("in_process_worker")
def test_file_name_stays_text(run_command, limit_packages, tmp_path):
    pytest.importorskip("matplotlib")
    name = '$\\frac$ --> <b>"&\x1b\udcff.npy'
    np.save(name, DATA)
    text, run = run_command(name, "--plot=x.svg")
    escaped_name = '$\\frac$ --> <b>"&\\x1b\\udcff.npy'
    assert run["workload"]["name"] == name
    assert escaped_name in text
    assert not ElementTree.parse(tmp_path / "x.svg").findall(".//{*}b")


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        (DATA, ["-k7"], "at most 6 for 60 × 6 data; got 7"),
        (DATA[:1], [], "requires 2 rows"),
        (np.ones((5, 3)), [], "all rows are equal"),
        (np.array([[1, 2], [np.nan, 3]]), [], "row 2, column 1 is nan"),
        (np.array([[1, 1e6], [2, 3]]), ["--dtype=float16"], "not a finite float16"),
        (DATA, ["--json=x.npy"], "would overwrite x.npy"),
        (DATA, ["--json=missing/run.json"], "directory does not exist"),
        (DATA, ["--plot=x.doc"], "format of x.doc is unknown"),
    ],
)
def test_invalid_input_is_rejected(run_command, tmp_path, values, arguments, message):
    np.save("x.npy", values)
    with pytest.raises((ValueError, OSError), match=message):
        run_command("x.npy", *arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
    np.testing.assert_array_equal(np.load("x.npy"), values)


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="the memory size is unknown")
def test_shape_beyond_memory_is_rejected(run_command):
    with pytest.raises(ValueError, match="a third of the memory"):
        run_command("--shape=10000000000x100000")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape=5000"], "ROWSxCOLUMNS"),
        (["--shape=1x5"], "at least 2 rows"),
        (["-kmle"], "variance ratio"),
        (["-k0"], "integer >= 1"),
        (["x.npy", "--shape=5x5"], "not allowed with"),
    ],
)
def test_invalid_options_are_rejected(run_command, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run_command(*arguments)
    assert message in capsys.readouterr().err
