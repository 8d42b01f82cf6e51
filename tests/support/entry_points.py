"""Every entry point, as a function from NumPy data to a fitted estimator of those data."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

import pca_xp
from pca_xp import PCA


def load_arrays(arrays, details):
    """Return an estimator with these arrays, by way of the documented model file."""
    metadata = {"format": "pca_xp", "version": "2", "details": json.dumps(details)}
    with tempfile.TemporaryDirectory() as directory:
        safetensors.numpy.save_file(arrays, path := Path(directory, "model"), metadata)
        return pca_xp.load(path)


def fit_through_stream(x, **options):
    pca = PCA(**options)
    for batch in np.split(x, [1, 1, 3, len(x) // 2]):
        pca.partial_fit(batch)
    return pca


def fit_through_merged_moments(x, **options):
    return PCA(**options).fit(sum(map(pca_xp.moments, np.array_split(x, 7))))


def fit_through_batch(x, **options):
    other = np.random.default_rng(0).integers(0, 2, x.shape).astype(x.dtype)
    with tempfile.TemporaryDirectory() as directory:
        PCA(batched=True, **options).fit(np.stack([other, x])).save(path := Path(directory, "both"))
        with safetensors.safe_open(path, "numpy") as file:
            details = json.loads(file.metadata()["details"])
        arrays = {key: both[1] for key, both in safetensors.numpy.load_file(path).items()}
    return load_arrays(arrays, {**details, "parameters": options})


def fit_through_dask(x, **options):
    chunks = max(len(x) // 3, 1), max(x.shape[1] // 2, 1)
    return PCA(**options).fit(pytest.importorskip("dask.array").from_array(x, chunks))


def fit_through_layer(x, n_components=None, **options):
    torch = pytest.importorskip("torch")
    layer = pca_xp.nn.PCA(x.shape[1], n_components or min(x.shape), **options)
    return layer.fit(torch.tensor(x).split(max(len(x) // 3, 1))).to_estimator()


def fit_through_command(x, n_components=None, standardize=False, whiten=False):
    pytest.importorskip("tqdm")
    from pca_xp._cli import main

    with tempfile.TemporaryDirectory() as directory:
        data_path, model_path = Path(directory, "x.npy"), Path(directory, "model")
        np.save(data_path, x)
        flags = ["--standardize"] * standardize + ["--whiten"] * whiten
        flags += ["-k", str(n_components)] if n_components else []
        assert main(["fit", str(data_path), "-o", str(model_path), *flags]) == 0
        return pca_xp.load(model_path)


ENTRY_POINTS = {
    "fit": lambda x, **options: PCA(**options).fit(x),
    "stream": fit_through_stream,
    "moments": fit_through_merged_moments,
    "batched": fit_through_batch,
    "sparse": lambda x, **options: PCA(**options).fit(scipy.sparse.csr_array(x)),
    "dask": fit_through_dask,
    "layer": fit_through_layer,
    "command": fit_through_command,
}
