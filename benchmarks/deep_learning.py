"""Time `svd` and `ActivationCollector` on pretrained models, beside plain PyTorch.

Run `python -m benchmarks.deep_learning svd` or `... collector`. It requires `transformers`.
"""

import argparse
import functools
import pydoc_data.topics
import time
from contextlib import ExitStack

import torch
from transformers import AutoModel, AutoTokenizer

import pca_xp.nn

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "h.?.mlp"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "encoder.layer.?"),
}
COMPONENT_COUNT = 32


def measure_seconds(functions, device, round_count=3):
    """Return the shortest time of each function. They alternate, so that all see the same load."""
    seconds = dict.fromkeys(functions, float("inf"))
    for _ in range(round_count):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            torch.get_device_module(device).synchronize()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def compute_error_ratio(values, expected):
    """Return the largest error of the singular values over its tolerance in float32."""
    tolerances = 1e-4 * expected + 5e-6 * expected[0]
    return float(((values[: len(expected)] - expected).abs() / tolerances).max())


def find_accurate_lowrank(weight, expected):
    """Return `svd_lowrank` with 2k vectors, and the fewest iterations that meet the tolerance."""
    for iteration_count in 2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64:
        function = functools.partial(torch.svd_lowrank, weight, 2 * len(expected), iteration_count)
        if compute_error_ratio(function()[1], expected) <= 1:
            break
    return function


def benchmark_svd(model, device):
    weights = {tuple(p.shape): p for n, p in model.named_parameters() if ".3." in n and p.ndim == 2}
    for shape, weight in weights.items():
        spectrum = torch.linalg.svdvals(weight.double())
        full_svd = functools.partial(torch.linalg.svd, weight, full_matrices=False)
        full_seconds = measure_seconds({"full": full_svd}, device)["full"]
        for k in 16, 64, 128:
            own = functools.partial(pca_xp.svd, weight, k)
            lowrank = find_accurate_lowrank(weight, spectrum[:k])
            own_seconds, lowrank_seconds = measure_seconds({0: own, 1: lowrank}, device).values()
            print(
                f"{shape}, k={k}: {own_seconds * 1e3:.0f} ms, {full_seconds / own_seconds:.1f}× a "
                f"full SVD, {lowrank_seconds / own_seconds:.1f}× svd_lowrank, "
                f"error/tolerance {compute_error_ratio(own().S, spectrum[:k]):.2f}"
            )


def record_activations(model, model_name, pattern, device):
    """Return a mask and the output of each of six modules, for each batch of 32 sentences."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    corpus = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences, batches = sorted({s for s in corpus.split(". ") if 40 < len(s) < 200}), []
    for index in range(6):
        module = model.get_submodule(pattern.replace("?", str(index)))
        module.register_forward_hook(lambda _, inputs, output: batches[-1][1].append(output))
    for start in range(0, 256, 32):
        batch = tokenizer(sentences[start : start + 32], padding=True, return_tensors="pt")
        batches.append((batch["attention_mask"].to(device), []))
        model(**batch.to(device))
    return batches


def benchmark_collector(batches, device):
    """Replay the activations through identity modules, so that only the hooks are timed."""
    modules = torch.nn.ModuleList(torch.nn.Identity() for _ in batches[0][1])

    def replay_batches(set_mask):
        for mask, activations in batches:
            set_mask(mask)
            for module, activation in zip(modules, activations, strict=True):
                module(activation)

    def collect_activations():
        with pca_xp.nn.ActivationCollector(modules, "?", COMPONENT_COUNT) as collector:
            replay_batches(collector.set_mask)
        return [pca.singular_values_ for pca in collector.compute_fits().values()]

    def collect_plainly(dtype):
        totals, current = {}, {}

        def add_output(module, inputs, output):
            rows = output[current["mask"]].to(dtype)
            size = rows.shape[1]
            if module not in totals:
                totals[module] = [0, rows.new_zeros(size), rows.new_zeros(size, size)]
            totals[module][0] += len(rows)
            totals[module][1] += rows.sum(0)
            totals[module][2].addmm_(rows.T, rows)

        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(add_output))
            replay_batches(lambda mask: current.update(mask=mask.bool()))
        matrices = (products - sums.outer(sums) / n for n, sums, products in totals.values())
        return [torch.linalg.eigh(m).eigenvalues.flip(0)[:COMPONENT_COUNT].sqrt() for m in matrices]

    functions = {
        "collector": collect_activations,
        "float32 addmm_": functools.partial(collect_plainly, torch.float32),
        "float64 addmm_": functools.partial(collect_plainly, torch.float64),
    }
    results = {name: function() for name, function in functions.items()}
    print(f"{sum(int(mask.sum()) for mask, _ in batches):,} tokens, {len(modules)} modules")
    for name, seconds in measure_seconds(functions, device, 2).items():
        error = max(map(compute_error_ratio, results[name], results["float64 addmm_"]))
        print(f"{name}: {seconds * 1e3:.0f} ms, error/tolerance {error:.2f}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["svd", "collector"])
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--epochs", type=int, default=2, help="how often the batches are replayed")
    arguments = parser.parse_args()
    (model_name, pattern), device = MODELS[arguments.model], arguments.device
    torch.manual_seed(0)
    model = AutoModel.from_pretrained(model_name).to(device)
    if arguments.subject == "svd":
        benchmark_svd(model, device)
    else:
        batches = record_activations(model, model_name, pattern, device)
        benchmark_collector(batches * arguments.epochs, device)


if __name__ == "__main__":
    main()
