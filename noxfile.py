"""`nox` runs lint, types and tests. Arguments after `--` go to pytest."""

import os
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "venv"  # pip, which honors the machine's own wheel settings
nox.options.reuse_venv = "yes"
PROJECT = nox.project.load_toml("pyproject.toml")
# BLAS threads in several workers would compete for the cores, which doubles the time. The tests
# with many blocks enable a second thread themselves.
TEST_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_THREAD_TIMEOUT": "4",
}
# Compiling every module of PyTorch and JAX takes longer than compiling those that are imported.
os.environ.setdefault("PIP_COMPILE", "0")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def install_group(session, group, *arguments):
    session.install(*nox.project.dependency_groups(PROJECT, group), *arguments)


@nox.session(name="lint")
def run_linters(session):
    install_group(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session(name="types")
def check_types(session):
    install_group(session, "types", "-e", ".")
    session.install("--no-deps", "torch")  # mypy reads its types, and needs no CUDA libraries
    session.run("mypy")


@nox.session(name="tests")
def run_tests(session):
    """The tests, the docs' examples, the benchmarks at toy sizes, and scikit-learn's suite."""
    install_group(session, "test", "-e", ".[cli]")
    session.run(
        "pytest", "-n", "auto", "--dist", "worksteal", *session.posargs, env=TEST_ENVIRONMENT
    )
    if not session.posargs:
        run_sklearn_tests(session)


def run_sklearn_tests(session):
    """The installed scikit-learn's own tests of its two classes, against ours."""
    modules = [f"sklearn.decomposition.tests.test_{name}" for name in ("pca", "incremental_pca")]
    options = f"-q -n auto -c {os.devnull} -p no:cacheprovider -p tests.sklearn_plugin".split()
    environment = {**TEST_ENVIRONMENT, "SCIPY_ARRAY_API": "1", "PYTHONPATH": str(Path.cwd())}
    with session.chdir(session.create_tmp()):
        session.run("pytest", *options, "--disable-warnings", "--pyargs", *modules, env=environment)


@nox.session(name="tests-3.14", python="3.14")
def run_python_314_tests(session):
    """h5py and ONNX Runtime have no build for Python 3.15. See `PCA_XP_ONNX_PYTHON` in .ci/run."""
    session.install("pytest", "h5py", "onnxruntime", "-e", ".")
    session.run("pytest", "-q", "-k", "hdf5", "tests/sources", env=TEST_ENVIRONMENT)


@nox.session(name="bench")
def run_benchmarks(session):
    """Time everything; `-- --size quick` takes about two minutes."""
    install_group(session, "bench", "-e", ".[cli]")
    session.run(
        "pytest", "benchmarks", "-q", "--benchmark-json=benchmark-results.json", *session.posargs
    )


@nox.session(name="wheel", reuse_venv=False)
def check_wheel(session):
    """Install a built wheel, then the last commit by its git URL, and run the demo elsewhere."""
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        session.run("pip", "wheel", "-q", "--no-deps", str(checkout))
        session.install(str(next(Path(directory).glob("*.whl"))))
        session.run("pca-xp", "demo")
        session.run("pip", "uninstall", "-qy", "pca-xp")
        session.install(f"git+{checkout.as_uri()}")  # older pips reject `name[extra] @` this URL
        session.install("pca-xp[cli]")  # the installed package satisfies this, and gains its extra
        session.run("pca-xp", "demo", "--plot", "wine.png")
