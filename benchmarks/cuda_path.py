"""Fit real data through the CUDA path: `python -m benchmarks.cuda_path [FILE.npy]`.

Without a GPU, the path runs on CPU tensors with the model of the tensor cores from the tests.
"""

import argparse
import timeit
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from benchmarks.devices import DEVICES, synchronize, to_device, to_numpy
from pca_xp import PCA
from pca_xp._backends.registry import override_backend
from pca_xp._bench.peers import list_implementations
from pca_xp._bench.report import format_error, format_table, format_time
from pca_xp._bench.workloads import MIN_COUNTED_VARIANCE, Workload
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
    """Return a table of pca_xp and each peer, fastest first."""
    expected = np.linalg.svd(center_exactly(x), compute_uv=False)[:k] ** 2 / (len(x) - 1)
    is_counted, given, records = (
        expected > MIN_COUNTED_VARIANCE * expected[0],
        to_device(x, device),
        [],
    )
    for implementation in list_implementations(device):
        if implementation.can_run(Workload("", *x.shape, x.dtype.name, k), _MAX_PEER_FLOPS, device):

            def fit_data(fit=implementation.fit):
                return synchronize(fit(given, k), device)

            error = abs(to_numpy(fit_data()[0])[is_counted] / expected[is_counted] - 1).max()
            seconds = min(timeit.repeat(fit_data, number=1, repeat=5))
            records.append({"name": implementation.name, "seconds": seconds, "error": error})
    records.sort(key=lambda record: record["seconds"])
    rows = [[record["name"], format_time(record), format_error(record)] for record in records]
    return format_table(["Implementation", "ms", "Error of the variances"], rows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, nargs="?", help=f"default: the embeddings of {MODEL_NAME}"
    )
    parser.add_argument("-k", type=int, default=64, help="the number of components (default: 64)")
    arguments = parser.parse_args(argv)
    device = next((name for name in ("torch-cuda", "cupy-cuda") if name in DEVICES), None)
    try:
        x, k = np.load(arguments.file) if arguments.file else load_word_embeddings(), arguments.k
        if device is None:
            x = x[: _MAX_SIMULATED_SHAPE[0], : _MAX_SIMULATED_SHAPE[1]]
            k = min(k, _MAX_SIMULATED_COMPONENTS)
        with nullcontext() if device else override_backend(create_simulated_backend()):
            given = to_device(x, device or "torch-cpu")
            pca = PCA(k).fit(given)
            scores = pca.transform(given)
    except (OSError, ValueError, IndexError) as error:
        parser.error(f"cannot fit {arguments.file or MODEL_NAME}: {error}")
    print(f"{Workload('', *x.shape, x.dtype.name, k)}, on {device or 'simulated tensor cores'}\n")
    print(
        f"{pca.fit_report_}\n\nError against a float64 SVD, over its tolerance (at most 1 passes):"
    )
    for clause, ratio in compute_error_ratios(pca, x, scores=scores).items():
        print(f"  {clause:<12}{ratio:.3f}")
    if device:
        print(f"\n{time_implementations(x, k, device)}")


if __name__ == "__main__":
    main()
