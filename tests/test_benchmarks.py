"""The benchmark suite at toy sizes, so that it keeps working. No time is asserted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import report
from benchmarks.gpu_check import tables

pytest.importorskip("pytest_benchmark")


def run_module(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    # pytest-benchmark disables itself if it inherits the variables of an xdist worker.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
    environment.update(
        OMP_NUM_THREADS="1",  # on busy cores, threads would mostly wait for each other
        # The other plugins take seconds to import, or to collect garbage at exit.
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTEST_ADDOPTS="-p pytest_benchmark.plugin -p no:unraisableexception",
    )
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    return result.returncode, result.stdout + result.stderr


def test_the_suite_runs_and_writes_its_report(tmp_path):
    for package in "matplotlib", "sklearn", "torch":
        pytest.importorskip(package)
    results = tmp_path / "run.json"
    only = "--on=numpy-cpu", "--on=torch-cpu"  # JAX would compile again for each shape
    code, output = run_module(
        "pytest", "benchmarks", "--size=toy", "--draw=1", f"--benchmark-json={results}", *only
    )
    assert code == 0, output
    report.main([str(results), f"--to={tmp_path}"])
    page = (tmp_path / "benchmark-results.md").read_text("utf-8")
    assert "Geometric mean" in page
    assert "--draw 1" in page
    assert "178 × 13" not in page
    header, _, *rows = page.partition("## Headline ratios")[2].strip().splitlines()
    assert header == "| Speed | numpy-cpu | torch-cpu |"
    assert len(rows) == 9
    assert all("×" in cell for row in rows for cell in row.split("|")[2:4])
    assert (tmp_path / "benchmark-chart.png").exists()


def test_a_custom_case_times_every_solver(tmp_path):
    np.save(tmp_path / "mine.npy", np.random.default_rng(0).random((200, 30)))
    options = f"--npy={tmp_path / 'mine.npy'}", "--components=0.5", "--on=numpy-cpu", "--size=toy"
    code, output = run_module("pytest", "benchmarks", *options, "--turns=2", "--targets")
    assert code == 0, output
    assert "Every implementation on mine" in output
    assert "| bare product |" not in output
    assert output.count("| pca_xp | numpy-cpu | gram_eigh ") == 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--shape=5000", "ROWSxCOLUMNS"),
        ("--shape=50x3", "at most 3"),
        ("--npy=README.md", "not a matrix"),
    ],
)
def test_malformed_options_are_rejected(option, message):
    code, output = run_module("pytest", "benchmarks", option)
    assert code != 0
    assert message in output


def test_the_planner_check_runs():
    options = "--draws=3", "--largest=2e4", "--seconds=0"
    assert "of 3 within" in run_module("benchmarks.planner", *options)[1]


def test_the_cuda_path_command_reports_a_fit(tmp_path):
    pytest.importorskip("torch")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((600, 30), np.float32))
    code, output = run_module("benchmarks.cuda_path", tmp_path / "x.npy", "-k", 5)
    assert code == 0, output
    assert output.count("converged") == output.count(" split") == 2
    ratios = [float(line.split()[1]) for line in output.splitlines() if line.startswith("  ")]
    assert len(ratios) == 10
    assert max(ratios) <= 1


def test_the_gpu_check_runs_dry_and_writes_its_tables(tmp_path):
    pytest.importorskip("torch")
    path, page = tmp_path / "results.json", tmp_path / "results.md"
    code, output = run_module("benchmarks.gpu_check", "--dry-run", "--commit=abc", "--output", path)
    assert code == 0, output
    sections = [r["section"] for r in json.loads(path.read_text())["records"]]
    assert set(sections) == {"fit", "transform", "stream", "batched", "host", "tests"}
    tables.main([str(path), f"--to={page}"])
    text = page.read_text("utf-8")
    assert "commit `abc`" in text
    assert "3 passed, 0 failed" in text
    assert text.count("| PyTorch |") == 1 + 12 + 12 + 2 + 3 + 1


def test_the_gpu_check_records_a_timeout(tmp_path):
    path = tmp_path / "results.json"
    options = "--dry-run", "--timeout=0", "--stages=tests"
    code, output = run_module("benchmarks.gpu_check", *options, "--output", path)
    assert code == 1, output
    assert "timeout of 0 s" in json.loads(path.read_text())["records"][-1]["message"]
