"""Factor analysis and ICA beside scikit-learn, with the quality of each result."""

import numpy as np
import pytest

import pca_xp
from benchmarks import devices, workloads
from pca_xp._bench.devices import to_device, to_numpy
from tests.support.mixtures import compute_amari_distance, simulate_mixture

decomposition = pytest.importorskip("sklearn.decomposition")
PLAIN_TORCH_NAME = "plain PyTorch"
ICA_IMPLEMENTATIONS = [
    *(("pca_xp", device) for device in devices.DEVICES),
    *((f"scikit-learn {solver}", "numpy-cpu") for solver in ("eigh", "svd")),
    *((PLAIN_TORCH_NAME, device) for device in devices.DEVICES if device.startswith("torch")),
]


@pytest.mark.parametrize("name", ["pca_xp", "scikit-learn"])
@pytest.mark.parametrize("structure", ["10 factors", "5 factors", "variances 1/i"])
def test_factor_analysis(measure, size, structure, name):
    shape = int(50_000 / size.shrink_factor), max(int(200 / size.shrink_factor), 20)
    if structure == "variances 1/i":
        x = workloads.generate_data(*shape, "float64")
    else:
        rng, count = np.random.default_rng(0), int(structure.split()[0])
        x = rng.standard_normal(shape) * rng.uniform(0.5, 2, shape[1])
        x += rng.standard_normal((shape[0], count)) @ rng.standard_normal((count, shape[1]))
    estimator = (pca_xp if name == "pca_xp" else decomposition).FactorAnalysis(10)
    measure(
        lambda: estimator.fit(x),
        "Factor analysis",
        f"{shape[0]:,} × {shape[1]}, {structure}, k = 10",
        name,
        describe=lambda fit: {"note": f"log-likelihood {fit.score(x):.9f}"},
    )


def fit_plain_torch(x, tol=1e-4, max_iter=200):
    """Return the unmixing matrix from the fixed-point iteration on all rows at once."""
    import torch

    def decorrelate_rows(matrix):
        values, vectors = torch.linalg.eigh(matrix @ matrix.T)
        return (vectors * values.rsqrt()) @ vectors.T @ matrix

    centered = x - x.mean(0)
    values, vectors = torch.linalg.eigh(centered.T @ centered / len(x))
    whitening = vectors * values.rsqrt()
    white, generator = centered @ whitening, torch.Generator().manual_seed(0)
    rotation = decorrelate_rows(torch.randn(whitening.shape, generator=generator).to(x))
    for _ in range(max_iter):
        g, previous = torch.tanh(white @ rotation.T), rotation
        rotation = decorrelate_rows(g.T @ white / len(x) - (1 - g * g).mean(0)[:, None] * rotation)
        if 1 - (rotation * previous).sum(1).abs().min() < tol:
            break
    return rotation @ whitening.T


@pytest.mark.parametrize(("name", "device"), ICA_IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ica(measure, size, dtype, name, device):
    shape = int(500_000 / size.shrink_factor), max(int(64 / size.shrink_factor), 4)
    rows, mixing = simulate_mixture(*shape)
    x = to_device(rows.astype(dtype), device)

    def fit_model():
        if name == PLAIN_TORCH_NAME:
            return fit_plain_torch(x)
        if name == "pca_xp":
            return pca_xp.FastICA().fit(x).components_
        peer = decomposition.FastICA(whiten_solver=name.split()[1], random_state=0)
        return peer.fit(x).components_

    def describe_error(unmixing):
        distance = compute_amari_distance(to_numpy(unmixing) @ mixing)
        return {"note": f"Amari distance {distance:.5f}"}

    measure(fit_model, "ICA", f"{shape[0]:,} × {shape[1]}, {dtype}", name, device, describe_error)
