"""Wrote the files beside it with commit 697b3ba. Later releases must read them unchanged."""

import pickle
from pathlib import Path

import numpy as np
import torch

import pca_xp.nn

directory = Path(__file__).parent
x = np.load(directory.parent / "e3ba122" / "expected.npz")["x"]
tensor, expected = torch.tensor(x, dtype=torch.float32), {}
incomplete = np.where(np.arange(x.size).reshape(x.shape) % 13, x, np.nan)


def write_pickle(name, value):
    (directory / f"{name}.pickle").write_bytes(pickle.dumps(value))


for name, pca in {
    "fit": pca_xp.PCA(2, standardize=True, whiten="zca").fit(x),
    "weighted": pca_xp.PCA(2).fit(tensor, sample_weight=np.arange(60) % 3),
    "imputed": pca_xp.PCA(2, missing="impute").fit(incomplete),
}.items():
    pca.save(directory / f"{name}.safetensors")
    write_pickle(name, pca)
    expected[name] = pca.transform(x)

stream = pca_xp.PCA(2).partial_fit(x[:40])
stream.save(directory / "stream.safetensors", resumable=True)
write_pickle("stream", stream)
write_pickle("incremental", pca_xp.IncrementalPCA(2).fit(x[:40]))
pca_xp.moments(x[:40]).save(directory / "moments.safetensors")
write_pickle("moments", pca_xp.moments(x[:40]))
fit = pca_xp.PCA(2).fit(x)
write_pickle("rotation", fit.rotate_components("promax"))
write_pickle("limits", fit.compute_outlier_limits(x))
write_pickle("summary", fit.summary())
write_pickle("report", fit.fit_report_)
expected["rotation"] = fit.rotate_components("promax").transform(x)
expected["limits"] = list(vars(fit.compute_outlier_limits(x)).values())[:2]

for name, options, data in [
    ("layer", {"whiten": "zca", "standardize": True}, tensor + 1000),
    ("layer-float64", {"standardize": True}, torch.tensor(x)),
    ("layer-tiny", {"standardize": True}, torch.tensor(x * 1e-300)),
]:
    layer = pca_xp.nn.PCA(5, 2, **options).fit(data)
    torch.save(layer.state_dict(), directory / f"{name}-state.pt")
    write_pickle(name, layer)
    expected[name] = layer(data).numpy()
write_pickle("linear", pca_xp.nn.PCA(5, 2).fit(tensor + 1000).to_linear())

layer = pca_xp.nn.PCA(5, 2)
layer.partial_fit(torch.tensor(x[:40]))
write_pickle("layer-stream", layer)
torch.save(layer.state_dict(), directory / "layer-stream-state.pt")
np.savez(directory / "expected.npz", **expected)
