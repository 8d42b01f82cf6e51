"""Separate three simulated signals from their mixtures, by ICA and by PCA."""

import matplotlib.pyplot as plt
import numpy as np

from pca_xp import PCA, FastICA

time, rng = np.linspace(0, 40, 8000), np.random.default_rng(0)
sources = np.c_[np.sin(5 * time), np.sign(np.sin(3.1 * time)), 2 * (0.77 * time % 1) - 1]
mixtures = (sources + 0.03 * rng.normal(size=sources.shape)) @ [[1, 0.5, 1.5], [1, 2, 1], [1, 1, 3]]
signals = {
    "Sources": sources,
    "Mixtures": mixtures,
    "PCA": PCA(whiten=True).fit_transform(mixtures),
    "FastICA": FastICA().fit_transform(mixtures),
}

figure, axes = plt.subplots(3, 4, figsize=(10, 3), layout="constrained")
for column, (title, values) in zip(axes.T, signals.items(), strict=True):
    column[0].set_title(title)
    for ax, signal in zip(column, values.T, strict=True):
        ax.plot(signal[:1000], linewidth=0.8)
        ax.set(xticks=[], yticks=[])
figure.savefig("unmixed-signals.png", dpi=100)
