"""ZCA-whiten image patches."""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import pca_xp.nn

photo = load_sample_image("china.jpg") / 255
patches = torch.tensor(extract_patches_2d(photo, (16, 16), max_patches=20_000, random_state=0))

# whiten_eps limits the amplification of low-variance components, which contain JPEG noise.
zca = pca_xp.nn.PCA(16 * 16 * 3, None, whiten="zca", whiten_eps=0.01).fit(patches.flatten(1))
white = zca(patches.flatten(1)).reshape(patches.shape)

figure, axes = plt.subplots(2, 12, figsize=(10, 1.8), layout="constrained")
indices = patches.flatten(1).std(1).argsort(descending=True)[:6000:500]
for ax, image in zip(axes.flat, [*patches[indices], *white[indices].sigmoid()], strict=True):
    ax.imshow(image.numpy())
    ax.set_axis_off()
figure.savefig("zca-patches.jpg")
