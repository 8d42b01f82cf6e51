"""Wrote the files beside it with release 0.3.0. Later releases must read them unchanged."""

import pickle
from pathlib import Path

import numpy as np
import torch

import pca_xp.nn

directory = Path(__file__).parent
rng = np.random.default_rng(0)
x = rng.laplace(size=(80, 2)) @ rng.normal(size=(2, 5)) + 0.3 * rng.normal(size=(80, 5))
x = np.c_[x, x[:, 0] + 1e-9 * rng.normal(size=80)]  # so that a stream stores a triangular factor
models = {
    "factors": pca_xp.FactorAnalysis(2, rotation="promax").fit(x[:, :5]),
    "sources": pca_xp.FastICA(2).fit(x[:, :5]),
}
np.savez(directory / "expected.npz", x=x, **{k: m.transform(x[:, :5]) for k, m in models.items()})
stream, moments = pca_xp.PCA().partial_fit(x[:40]), pca_xp.moments(x[:40])
stream.save(directory / "stream.safetensors", resumable=True)
for name, value in {**models, "moments": moments}.items():
    value.save(directory / f"{name}.safetensors")
for name, value in {**models, "moments": moments, "stream": stream}.items():
    (directory / f"{name}.pickle").write_bytes(pickle.dumps(value))

layer, model = pca_xp.nn.PCA(6, 6, dtype=torch.float64), torch.nn.Sequential(torch.nn.Identity())
layer.partial_fit(torch.tensor(x[:40]))
with pca_xp.nn.ActivationCollector(model, "0") as collector:
    model(torch.tensor(x[:40]))
torch.save(layer.state_dict(), directory / "layer-state.pt")
torch.save(collector.state_dict(), directory / "collector-state.pt")
