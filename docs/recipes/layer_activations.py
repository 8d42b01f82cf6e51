"""Fit every MLP of a language model, then ablate one component. Requires `transformers`."""

import pydoc_data.topics

from transformers import AutoModelForCausalLM, AutoTokenizer

import pca_xp.nn

MODEL_NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME, pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained(MODEL_NAME).requires_grad_(False)
corpus = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
sentences = sorted({s for s in corpus.split(". ") if 40 < len(s) < 200})
*batches, held_out = (
    tokenizer(sentences[start::64], padding=True, return_tensors="pt") for start in range(9)
)

with pca_xp.nn.ActivationCollector(model, ["*.h.*.mlp"], n_components=32) as collector:
    for batch in batches:
        collector.set_mask(batch["attention_mask"])
        model.transformer(**batch)
fits = collector.compute_fits()
for name, pca in fits.items():
    print(f"{name}: {pca.explained_variance_ratio_.sum():.0%} of the variance", pca.n_samples_)


def compute_loss():
    labels = held_out["input_ids"].masked_fill(held_out["attention_mask"] == 0, -100)
    return float(model(**held_out, labels=labels).loss)


name = "transformer.h.0.mlp"
with model.get_submodule(name).register_forward_hook(
    lambda module, inputs, output: fits[name].remove_components(output, [0])
):
    ablated_loss = compute_loss()
print(f"loss {compute_loss():.2f}; without the first component of {name}, {ablated_loss:.2f}")
