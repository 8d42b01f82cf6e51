import json
import pickle
import warnings

import pytest

from pca_xp._bench import comparison
from pca_xp._bench.devices import TimeBudget
from pca_xp._cli.main import _create_parser

# Each solver has one defect. The output on stdout must not disturb the worker's responses.
FAKE_DECOMPOSITION = """
import os, signal
import numpy as np

print("banner", flush=True)

class PCA:
    def __init__(self, k, svd_solver):
        self.k, self.solver = k, svd_solver

    def fit(self, x):
        if self.solver == "full":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.solver == "covariance_eigh":
            raise MemoryError("cannot allocate\\n8 TB")
        factor = {"auto": 1.0, "randomized": np.nan, "arpack": 1.05}[self.solver]
        self.explained_variance_ = factor * np.linalg.eigvalsh(np.cov(x.T))[::-1][: self.k]
        return self

    def transform(self, x):
        return x
"""


@pytest.fixture
def run_command(monkeypatch, tmp_path, capsys):
    """A function that runs the command with the fewest rounds, and returns its text and JSON."""
    monkeypatch.setattr(comparison, "BUDGET", TimeBudget(0.0, 10.0, 0.0))
    monkeypatch.chdir(tmp_path)

    def run_with_arguments(*arguments):
        parsed = _create_parser().parse_args(["bench", "--json=run.json", *map(str, arguments)])
        parsed.run_command(parsed)  # `main` would turn an exception into an exit status
        return capsys.readouterr().out, json.loads((tmp_path / "run.json").read_text("utf-8"))

    return run_with_arguments


@pytest.fixture
def limit_packages(monkeypatch):
    """A function that hides every package but NumPy, pca_xp and those it is given."""

    def set_packages(*names):
        visible = {"numpy", "pca_xp", *names}
        monkeypatch.setattr(comparison, "is_installed", lambda m: m.partition(".")[0] in visible)

    set_packages()
    return set_packages


@pytest.fixture
def in_process_worker(monkeypatch):
    """Run a worker's calls in this process, which has already imported the libraries."""

    def call_function(worker, *request):
        function, *arguments = pickle.loads(pickle.dumps(request))
        try:
            with warnings.catch_warnings(action="ignore"):  # a worker discards its stderr
                return function(*arguments)
        except Exception as error:
            raise comparison.WorkerError(repr(error)) from error

    monkeypatch.setattr(comparison.Worker, "call_function", call_function)


@pytest.fixture
def defective_peers(limit_packages, monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("peers")
    (directory / "sklearn").mkdir()
    (directory / "sklearn" / "__init__.py").touch()
    (directory / "sklearn" / "decomposition.py").write_text(FAKE_DECOMPOSITION)
    (directory / "torch_pca.py").write_text("raise ImportError('unsupported version')")
    monkeypatch.syspath_prepend(directory)
    limit_packages("sklearn", "torch_pca")
