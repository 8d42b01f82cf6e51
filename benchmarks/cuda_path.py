"""Fit real data through the CUDA path: `python -m benchmarks.cuda_path [FILE.npy]`.

Without a GPU, the path runs on CPU tensors with the model of the tensor cores from the tests.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from benchmarks.devices import configure_libraries, is_available
from benchmarks.gpu_check.timing import measure_seconds
from benchmarks.markdown import format_table
from benchmarks.peers import list_implementations
from pca_xp import PCA
from pca_xp._backends.registry import override_backend
from pca_xp._bench.devices import to_device
from pca_xp._bench.report import format_error, format_time
from pca_xp._bench.workloads import Workload, compute_max_relative_error
from tests.support.accuracy import center_exactly, compute_error_ratios
from tests.support.backend_variants import create_simulated_backend

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
# The model takes about 10 ns for each multiplication, so it gets a part of the problem.
_MAX_SIMULATED_SHAPE, _MAX_SIMULATED_COMPONENTS = (40_000, 96), 16
_MAX_PEER_FLOPS = 2.5e13


def load_word_embeddings():
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(MODEL_NAME, "model.safetensors"), "numpy") as file:
        return file.get_tensor("embeddings.word_embeddings.weight")


def time_implementations(x, k, device):
    """Return a table of pca_xp and each peer, fastest first. Only one row includes the transfer."""
    expected = np.linalg.svd(center_exactly(x), compute_uv=False) ** 2 / (len(x) - 1)
    given, workload = to_device(x, device), Workload("", *x.shape, x.dtype.name, k)
    functions = {
        implementation.name: lambda fit=implementation.fit: fit(given, k).variances
        for implementation in list_implementations(workload, _MAX_PEER_FLOPS, device)
    }
    functions["pca_xp from the host"] = lambda: PCA(k, device="cuda").fit(x).explained_variance_
    records = []
    for name, function in functions.items():
        variances, seconds = measure_seconds(function, device)
        error = compute_max_relative_error(variances, expected)
        records.append({"name": name, "seconds": seconds, "error": error})
    records.sort(key=lambda record: record["seconds"])
    rows = [[record["name"], format_time(record), format_error(record)] for record in records]
    return format_table(["Implementation", "ms", "Error of the variances"], rows)


def describe_fit(pca, x, given):
    """Fit `given`, which has the values of `x`, and return the report and the errors as text."""
    ratios = compute_error_ratios(pca.fit(given), x, scores=pca.transform(given))
    title = "Error against a float64 SVD, over its tolerance (at most 1 passes):"
    lines = [f"  {clause:<12}{ratio:.3f}" for clause, ratio in ratios.items()]
    return "\n".join([repr(pca.fit_report_), title, *lines])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, nargs="?", help=f"default: the embeddings of {MODEL_NAME}"
    )
    parser.add_argument("-k", type=int, default=64, help="the number of components (default: 64)")
    arguments = parser.parse_args(argv)
    configure_libraries()
    device = next(filter(is_available, ("torch-cuda", "cupy-cuda")), None)
    try:
        x, k = np.load(arguments.file) if arguments.file else load_word_embeddings(), arguments.k
        if device is None:
            x = x[: _MAX_SIMULATED_SHAPE[0], : _MAX_SIMULATED_SHAPE[1]]
            k = min(k, _MAX_SIMULATED_COMPONENTS)
        simulated = None if device else create_simulated_backend()
        with override_backend(simulated) if simulated else nullcontext():
            on_device = describe_fit(PCA(k), x, to_device(x, device or "torch-cpu"))
            from_host = describe_fit(PCA(k, device=simulated or "cuda"), x, x)
    except (OSError, ValueError, IndexError) as error:
        parser.error(f"cannot fit {arguments.file or MODEL_NAME}: {error}")
    print(f"{Workload('', *x.shape, x.dtype.name, k)}, on {device or 'simulated tensor cores'}")
    print(f"\nAs an array on the device:\n{on_device}")
    print(f"\nAs a NumPy array, with device=:\n{from_host}")
    if device:
        print(f"\n{time_implementations(x, k, device)}")


if __name__ == "__main__":
    main()
