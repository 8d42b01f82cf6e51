"""The other in-memory methods on a CPU, each beside its nearest peer."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import pca_xp
from benchmarks import workloads
from benchmarks.targets import format_method_target
from pca_xp import PCA
from pca_xp._bench.devices import to_device

torch = pytest.importorskip("torch")
sklearn = pytest.importorskip("sklearn")
from sklearn.decomposition import PCA as SklearnPCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


@pytest.fixture
def embeddings(size):
    workload = workloads.get_workload("embeddings").shrink(size.shrink_factor)
    return workloads.load_data(workload), workload.k


def create_estimator(name, k):
    if name == "torch-pca":
        return pytest.importorskip("torch_pca").PCA(k, svd_solver="covariance_eigh")
    if name == "intelex":  # it raises ImportError for an unsupported scikit-learn
        return pytest.importorskip("sklearnex.decomposition", exc_type=ImportError).PCA(k)
    return PCA(k) if name == "pca_xp" else SklearnPCA(k, svd_solver="covariance_eigh")


def compute_hotelling_t2(pca, x):
    return (pca.transform(x) ** 2 / pca.explained_variance_).sum(1)


@pytest.mark.target
@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("numpy-cpu", name) for name in ("pca_xp", "scikit-learn", "intelex", "torch-pca")),
        *(("torch-cpu", name) for name in ("pca_xp", "scikit-learn", "torch-pca")),
    ],
)
@pytest.mark.parametrize(
    "method", ["transform", "inverse_transform", "fit_transform", "hotelling_t2"]
)
@pytest.mark.parametrize("case", ["tall", "embeddings"])
def test_projections(measure, size, case, method, device, name):
    workload = workloads.get_workload(case).shrink(size.shrink_factor)
    x = to_device(workloads.load_data(workload), device)
    x = torch.as_tensor(x) if name == "torch-pca" else x
    with sklearn.config_context(array_api_dispatch=device != "numpy-cpu"):
        pca = create_estimator(name, workload.k)
        scores = pca.fit_transform(x)
        function = getattr(pca, method, None) or functools.partial(compute_hotelling_t2, pca)
        call = functools.partial(function, scores if "inverse" in method else x)
        target = {"target": format_method_target(method)}
        measure(call, "Projections", f"{method}, {case}", name, device, lambda _: target)


@pytest.mark.parametrize("name", ["pca_xp", "scikit-learn"])
@pytest.mark.parametrize("case", ["table", "embeddings"])
def test_one_row(measure, size, case, name):
    workload = workloads.get_workload(case).shrink(size.shrink_factor)
    x = workloads.load_data(workload)[:2000]
    call = functools.partial(create_estimator(name, workload.k).fit(x).transform, x[:1])
    measure(call, "Projections", f"transform of one row, {case}", name)


@pytest.mark.parametrize("name", ["pca_xp", "scikit-learn"])
@pytest.mark.parametrize("method", ["score_samples", "get_precision", "reconstruction_error"])
def test_row_diagnostics(measure, embeddings, method, name):
    x, k = embeddings
    pca = create_estimator(name, k).fit(x[:20_000])

    def compute_reconstruction_error(x):
        return ((x - pca.inverse_transform(pca.transform(x))) ** 2).sum(1)

    function = getattr(pca, method, compute_reconstruction_error)
    call = function if method == "get_precision" else functools.partial(function, x)
    measure(call, "Likelihood and outliers", f"{method}, embeddings", name)


@pytest.mark.parametrize("name", ["pca_xp", "StandardScaler, then PCA"])
@pytest.mark.parametrize("case", ["tall", "embeddings"])
def test_standardize(measure, size, case, name):
    workload = workloads.get_workload(case).shrink(size.shrink_factor)
    x, k = workloads.load_data(workload), workload.k
    pca = (
        PCA(k, standardize=True)
        if name == "pca_xp"
        else make_pipeline(StandardScaler(), SklearnPCA(k))
    )
    measure(lambda: pca.fit(x), "Kinds of input", f"standardized fit, {case}", name)


INPUT_CONVERSIONS = {
    "plain": lambda x: x,
    "weighted": lambda x: x,
    "Fortran order": np.asfortranarray,
    "uint8": lambda x: (x * 25 + 128).astype(np.uint8),
    "float16": lambda x: x.astype(np.float16),
    "pandas": lambda x: pytest.importorskip("pandas").DataFrame(x).add_prefix("x"),
    "polars": lambda x: pytest.importorskip("polars").DataFrame(x),
}


@pytest.mark.parametrize("kind", INPUT_CONVERSIONS)
def test_kinds_of_input(measure, embeddings, kind):
    x, k = INPUT_CONVERSIONS[kind](embeddings[0]), embeddings[1]
    weights = 1 + np.arange(len(x)) % 3 if kind == "weighted" else None
    measure(lambda: PCA(k).fit(x, sample_weight=weights), "Kinds of input", "fit, embeddings", kind)


@pytest.mark.parametrize("name", ["pca_xp", "scikit-learn"])
def test_small_data_frame(measure, name):
    table = INPUT_CONVERSIONS["pandas"](workloads.load_data(workloads.get_workload("table")))
    pca = create_estimator(name, 2).set_output(transform="pandas")
    measure(lambda: pca.fit_transform(table), "Kinds of input", "fit_transform, pandas table", name)


@pytest.mark.parametrize("factor", [1, 10])
def test_more_rows(measure, size, factor):
    x = workloads.generate_data(int(200_000 / size.shrink_factor) * factor, 128, "float32")
    measure(lambda: PCA(16).fit(x), "Scaling", "fit, 128 columns", f"{len(x):,} rows")


@pytest.mark.parametrize("module", ["numpy", "pca_xp"])
def test_import(measure, module):
    command = [sys.executable, "-c", f"import {module}"]
    measure(
        lambda: subprocess.run(command, check=True), "Scaling", "start Python and import", module
    )


@pytest.mark.parametrize("name", ["nn.Linear", "pca_xp", "pca_xp, mean of 1,000"])
@pytest.mark.parametrize("device", ["torch-cpu"])
def test_layer(measure, embeddings, device, name):
    x, k = to_device(embeddings[0], device), embeddings[1]
    x = x + 1000 if "mean" in name else x
    layer = pca_xp.nn.PCA(x.shape[1], k).fit(x[:20_000])
    layer = layer.to_linear() if name == "nn.Linear" else layer
    with torch.no_grad():
        measure(lambda: layer(x), "Deep learning", "forward, embeddings", name, device)


@pytest.mark.parametrize("name", ["pca_xp", "torch.linalg.svd", "scikit-learn in a loop"])
@pytest.mark.parametrize("device", ["numpy-cpu", "torch-cpu"])
@pytest.mark.parametrize("shape", [(4096, 64, 16), (32, 1369, 384)])
def test_batched(measure, size, shape, device, name):
    count, rows, columns = max(int(shape[0] / size.shrink_factor), 2), *shape[1:]
    data = workloads.generate_data(count * rows, columns, "float32").reshape(count, rows, columns)
    x = to_device(data, device)
    tensor = torch.as_tensor(x)
    calls = {
        "pca_xp": lambda: PCA(3, batched=True).fit(x),
        "torch.linalg.svd": lambda: torch.linalg.svd(tensor - tensor.mean(1, True), False),
        "scikit-learn in a loop": lambda: [SklearnPCA(3).fit(matrix) for matrix in data],
    }
    case = f"batched fit, {count} × {rows} × {columns}, k = 3"
    measure(calls[name], "Deep learning", case, name, device)


@pytest.mark.parametrize("name", ["pca_xp", "Matplotlib's scatter"])
def test_plot(measure, size, tmp_path, name):
    figures = pytest.importorskip("matplotlib.figure")
    x = workloads.load_data(workloads.get_workload("tall").shrink(size.shrink_factor))
    pca, labels = PCA(2).fit(x), np.arange(len(x)) % 5

    def draw_scores():
        ax = figures.Figure().subplots()
        if name == "pca_xp":
            pca_xp.plot.scores(pca, x, labels, ax=ax)
        else:
            ax.scatter(*pca.transform(x).T, c=labels, s=1, linewidths=0)
        ax.figure.savefig(tmp_path / "scores.png")

    measure(draw_scores, "Plots and the command", f"scores of {len(x):,} rows to PNG", name)
