"""Streams, files, sparse matrices, Dask, torch.distributed and the command."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import pca_xp
from benchmarks import workloads
from benchmarks.targets import SPARSE_TARGET, STREAM_TARGET
from pca_xp import PCA
from pca_xp._bench.devices import to_device

decomposition = pytest.importorskip("sklearn.decomposition")
SECTION = "Large data"


@pytest.mark.target
@pytest.mark.parametrize(
    ("device", "name"),
    [("numpy-cpu", "pca_xp"), ("numpy-cpu", "IncrementalPCA"), ("torch-cpu", "pca_xp")],
)
@pytest.mark.parametrize(("batch", "rows"), [(2048, 100_000), (32, 10_000)])
def test_stream(measure, size, batch, rows, device, name):
    workload = workloads.get_workload("embeddings").shrink(size.shrink_factor)
    x = to_device(workloads.load_data(workload)[:rows], device)
    k = min(workload.k, batch)  # IncrementalPCA cannot start on fewer rows than components

    def fit_stream():
        pca = PCA(k) if name == "pca_xp" else decomposition.IncrementalPCA(k)
        for start in range(0, len(x), batch):
            pca.partial_fit(x[start : start + batch])
        return pca.components_

    case = f"partial_fit, {len(x):,} × {x.shape[1]} in batches of {batch}"
    measure(fit_stream, SECTION, case, name, device, lambda _: {"target": STREAM_TARGET})


@pytest.fixture(scope="module")
def large_file(request, tmp_path_factory):
    part = workloads.generate_data(
        int(250_000 / request.config.size.shrink_factor**2), 256, "float32"
    )
    path = tmp_path_factory.mktemp("file") / "x.npy"
    file = np.lib.format.open_memmap(path, "w+", part.dtype, (34 * len(part), 256))
    for start in range(0, len(file), len(part)):
        file[start : start + len(part)] = part
    file.flush()
    yield path
    path.unlink()


@pytest.mark.parametrize("name", ["in memory", "memory-mapped"])
def test_file(measure, large_file, name):
    x = np.load(large_file, mmap_mode="r" if name == "memory-mapped" else None)

    def describe_allocations(_):
        # The memory column counts the file's own cached pages too.
        tracemalloc.start()
        PCA(10).fit(x).transform(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return {"note": f"fit and transform allocate {peak / 1e6:,.0f} MB"}

    case = f"fit, {x.nbytes / 1e9:.1f} GB, k = 10"
    measure(lambda: PCA(10).fit(x), SECTION, case, name, describe=describe_allocations)


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def run_command(*arguments):
    return run_python("-c", "from pca_xp._cli import main; raise SystemExit(main())", *arguments)


@pytest.mark.parametrize("name", ["Python script", "pca-xp fit", "pca-xp --help"])
def test_command(measure, large_file, name):
    script = "import sys, numpy, pca_xp; pca_xp.PCA(10).fit(numpy.load(sys.argv[1], mmap_mode='r'))"
    calls = {
        "Python script": lambda: run_python("-c", script, large_file),
        "pca-xp fit": lambda: run_command("fit", large_file, "-k", 10),
        "pca-xp --help": lambda: run_command("--help"),
    }
    case = f"a .npy file of {large_file.stat().st_size / 1e9:.1f} GB, with start-up"
    measure(calls[name], "Plots and the command", case, name)


def list_sparse_cases():
    for kind in "uniform", "falling variances":
        for columns, density in (2_000, 0.05), (20_000, 0.005):
            calls = [("numpy-cpu", "pca_xp"), ("numpy-cpu", "arpack")]
            calls += [("numpy-cpu", "covariance_eigh")] if columns == 2_000 else []
            calls += [] if kind == "uniform" else [("torch-cpu", "pca_xp")]
            for device, name in calls:
                is_target = kind != "uniform" and name != "covariance_eigh"
                marks = [pytest.mark.target] if is_target else []
                yield pytest.param(kind, columns, density, device, name, marks=marks)


@pytest.mark.parametrize(("kind", "columns", "density", "device", "name"), [*list_sparse_cases()])
def test_sparse(request, measure, size, kind, columns, density, device, name):
    rng, shape = (
        np.random.default_rng(0),
        (int(50_000 / size.shrink_factor), int(columns / size.shrink_factor)),
    )
    x = scipy.sparse.random_array(shape, density=density, format="csr", rng=rng)
    if kind == "falling variances":  # the same entries, with a spectrum that falls
        x = x @ scipy.sparse.diags_array(np.arange(1, shape[1] + 1) ** -0.5)
    k = min(50, shape[1] // 6)
    pca = PCA(k) if name == "pca_xp" else decomposition.PCA(k, svd_solver=name)
    case = f"sparse {shape[0]:,} × {shape[1]:,}, density {density:.1%}, {kind}, k = {k}"
    label = name if name == "pca_xp" else f"scikit-learn {name}"
    if device == "torch-cpu":
        create_tensor = pytest.importorskip("torch").sparse_csr_tensor
        x = x.sorted_indices()
        x = create_tensor(x.indptr, x.indices, x.data, x.shape)
    target = {"target": SPARSE_TARGET} if request.node.get_closest_marker("target") else {}

    def describe_solver(pca):
        return {"note": getattr(pca, "svd_solver_", None), **target}

    measure(lambda: pca.fit(x), SECTION, case, label, device, describe_solver)


@pytest.mark.parametrize("name", ["pca_xp", "dask-ml full"])
def test_dask(measure, size, name):
    da = pytest.importorskip("dask.array")
    rows = int(1_000_000 / size.shrink_factor)
    x = da.from_array(workloads.generate_data(rows, 256, "float32"), (rows // 20, 256), name=False)
    peer = name != "pca_xp" and pytest.importorskip("dask_ml.decomposition")
    pca = peer.PCA(10, svd_solver="full") if peer else PCA(10)
    measure(lambda: pca.fit(x), SECTION, f"Dask, {rows:,} × 256 in 20 chunks", name)


@pytest.mark.parametrize("name", ["moments", "moments and all_reduce"])
def test_all_reduce(measure, size, tmp_path, name):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(
        workloads.load_data(workloads.get_workload("embeddings").shrink(size.shrink_factor))[
            :20_000
        ]
    )
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        function = pca_xp.moments if name == "moments" else pca_xp.distributed.all_reduce
        measure(lambda: function(x), SECTION, f"one gloo rank, {len(x):,} rows", name, "torch-cpu")
    finally:
        torch.distributed.destroy_process_group()
