"""Wrote the files beside it with release 0.2.0. Later releases must read them unchanged."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import pca_xp.nn

directory = Path(__file__).parent
x = np.load(directory.parent / "e3ba122" / "expected.npz")["x"]
pca_xp.PCA(whiten=True).fit(x * [1e15, 1, 1, 1, 1]).save(directory / "graded.safetensors")
pca_xp.PCA(2).partial_fit(x[:20]).save(directory / "stream.safetensors", resumable=True)
pca_xp.moments(x[:20]).save(directory / "moments.safetensors")
layer = pca_xp.nn.PCA(5, 2)
layer.partial_fit(torch.tensor(x[:20]))
safetensors.torch.save_file(layer.state_dict(), directory / "layer-stream.safetensors")
