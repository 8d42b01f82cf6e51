"""Write the stored-format fixtures. It runs only with commit e3ba122 on `PYTHONPATH`.

`expected.npz` holds the data and the scores that this commit computed from each stored object.
"""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import make_pipeline

import pca_xp
from pca_xp import PCA

DIRECTORY = Path(__file__).parent
rng = np.random.default_rng(0)
x = rng.standard_normal((60, 5)) * [5, 4, 3, 2, 1] + 1e3
weights = np.arange(60) % 3
frame = pd.DataFrame(x, columns=list("abcde"))
tensor = torch.tensor(x, dtype=torch.float32)
expected = {"x": x, "weights": weights}


def write_pickle(name, value):
    (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


for name, pca, data in [
    ("fit-numpy", PCA(3, standardize=True, whiten=True).set_output(transform="pandas"), frame),
    ("fit-labels", PCA(0.9, random_state=3), pd.DataFrame(x, columns=range(2000, 2005))),
    ("fit-torch", PCA(2, whiten="zca", whiten_eps=0.1), tensor),
    ("fit-batched", PCA(2, batched=True), x.reshape(3, 20, 5).astype("f4")),
]:
    expected[name] = np.asarray(pca.fit_transform(data))
    write_pickle(name, pca)
    pca.save(DIRECTORY / f"{name}.safetensors")
write_pickle("unfitted", PCA(2, whiten=True))

# Each stream has merged statistics of 20 rows and two buffered batches, one of them weighted.
for name, data in [("stream-numpy", x), ("stream-torch", tensor)]:
    pca = PCA(3, standardize=True).fit(pca_xp.moments(data[:20]))
    pca.partial_fit(data[20:30]).partial_fit(data[30:40], sample_weight=weights[30:40])
    write_pickle(name, pca)
    expected[name] = np.asarray(pca.partial_fit(data[40:]).transform(data))

for name, data in [
    ("moments-numpy", frame),
    ("moments-torch", tensor),
    ("moments-scaled", x * 1e-150),
]:
    moments = pca_xp.moments(data, weights)
    write_pickle(name, moments)
    expected[name] = np.asarray(PCA(3).fit(moments).singular_values_)
write_pickle("moments-empty", pca_xp.moments(x[:0]))

for name, options in [("layer", {"standardize": True}), ("layer-zca", {"whiten": "zca"})]:
    layer = pca_xp.nn.PCA(5, 2, **options).fit(tensor)
    torch.save(layer.state_dict(), DIRECTORY / f"{name}-state.pt")
    expected[name] = layer(tensor).numpy()

layer = pca_xp.nn.PCA(5, 2, whiten=True)
layer.partial_fit(tensor[:40])
torch.save(torch.nn.Sequential(layer), DIRECTORY / "layer-stream-module.pt")
layer.partial_fit(tensor[40:])
expected["layer-stream"] = layer(tensor).numpy()

pipeline = make_pipeline(PCA(2)).fit(x)
joblib.dump(pipeline, DIRECTORY / "pipeline.joblib", compress=3)
expected["pipeline"] = pipeline.transform(x)
np.savez(DIRECTORY / "expected.npz", **expected)
