"""Color DINOv2's patch tokens by their first three components. Requires `transformers`."""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModel

from pca_xp import PCA

photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]) / 255
photos = photos[:, :420, :630]  # multiples of the patch size, 14 × 14 pixels
pixels = (photos - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
with torch.no_grad():
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    tokens = model(pixels.movedim(-1, 1)).last_hidden_state[:, 1:]  # (2, 1350, 384)

scores = PCA(3, batched=True, whiten=True).fit_transform(tokens)  # one PCA for each photo
colors = scores.mul(1.5).sigmoid().reshape(2, 30, 45, 3)

figure, axes = plt.subplots(1, 4, figsize=(10, 1.8), layout="constrained")
for ax, image in zip(axes, (photos[0], colors[0], photos[1], colors[1]), strict=True):
    ax.imshow(image.numpy())
    ax.set_axis_off()
figure.savefig("patch-colors.jpg")
