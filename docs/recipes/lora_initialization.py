"""Initialize LoRA adapters from weights and from activations. Requires `transformers`, `peft`."""

import pydoc_data.topics

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import AutoModel, AutoTokenizer

import pca_xp.nn

MODEL_NAME, RANK = "sentence-transformers/all-MiniLM-L6-v2", 16
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
corpus = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
sentences = sorted({s for s in corpus.split(". ") if 40 < len(s) < 200})
batches = [tokenizer(sentences[i::64], padding=True, return_tensors="pt") for i in range(8)]


def initialize_from_weights(model, adapters):
    """Move the leading singular triplets of each weight into its adapter, as PiSSA does."""
    for adapter in adapters.values():
        U, S, Vh = pca_xp.svd(adapter.base_layer.weight, RANK)
        roots = (S / adapter.scaling["default"]).sqrt()
        adapter.lora_A["default"].weight.copy_(roots[:, None] * Vh)
        adapter.lora_B["default"].weight.copy_(U * roots)
        adapter.base_layer.weight -= U * S @ Vh  # so save the base weights with the adapters


def initialize_from_activations(model, adapters):
    """Set A to the principal axes of each layer's input, as EVA does. B stays zero."""
    with pca_xp.nn.ActivationCollector(model, adapters, RANK, capture="input") as collector:
        for batch in batches:
            collector.set_mask(batch["attention_mask"])
            model(**batch)
    for name, pca in collector.compute_fits().items():
        adapters[name].lora_A["default"].weight.copy_(pca.components_)


for initialize in initialize_from_weights, initialize_from_activations:
    config = LoraConfig(r=RANK, target_modules=["query", "value"])
    model = get_peft_model(AutoModel.from_pretrained(MODEL_NAME), config).eval()
    adapters = {name: m for name, m in model.named_modules() if isinstance(m, LoraLayer)}
    with torch.no_grad():
        expected = model(**batches[0]).last_hidden_state
        initialize(model, adapters)
        change = (model(**batches[0]).last_hidden_state - expected).abs().max()
    print(f"{initialize.__name__}: {len(adapters)} adapters; the output changes by {change:.0e}")
