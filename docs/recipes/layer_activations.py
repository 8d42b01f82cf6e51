"""Fit a PCA of every layer's activations, with padding and a restart. Requires `transformers`."""

import pydoc_data.topics
from contextlib import ExitStack

import torch
from transformers import AutoModel, AutoTokenizer

import pca_xp.nn

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(MODEL_NAME), AutoModel.from_pretrained(MODEL_NAME)
corpus = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
sentences = sorted({s for s in corpus.split(". ") if 40 < len(s) < 200})[:1024]


def create_layers():
    return torch.nn.ModuleList(pca_xp.nn.PCA(384, 32) for _ in model.encoder.layer)


@torch.no_grad()
def collect_activations(layers, texts):
    layer_by_block = dict(zip(model.encoder.layer, layers, strict=True))

    def add_output(block, inputs, output):
        layer_by_block[block].partial_fit(output, mask=batch["attention_mask"])

    with ExitStack() as hooks:
        for block in layer_by_block:
            hooks.enter_context(block.register_forward_hook(add_output))
        for start in range(0, len(texts), 64):
            batch = tokenizer(texts[start : start + 64], padding=True, return_tensors="pt")
            model(**batch)


layers = create_layers()
collect_activations(layers, sentences[:512])
torch.save(layers.state_dict(), "checkpoint.pt")

layers = create_layers()  # as after a restart
layers.load_state_dict(torch.load("checkpoint.pt", weights_only=True))
collect_activations(layers, sentences[512:])
for index, layer in enumerate(layers):
    pca = layer.finalize().to_estimator()
    print(index, f"{pca.explained_variance_ratio_.sum():.0%} of the variance", pca.n_samples_)
