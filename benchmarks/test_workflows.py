"""The deep-learning calls, each beside the plain PyTorch code that it replaces."""

import pytest

import pca_xp
from benchmarks import workloads
from benchmarks.devices import DEVICES
from pca_xp._bench.devices import to_device

torch = pytest.importorskip("torch")
SECTION = "Workflows"
pytestmark = pytest.mark.parametrize("device", [d for d in DEVICES if d.startswith("torch")])


@pytest.fixture(params=[(16, 128, 384, 32), (256, 256, 768, 64)], ids=["small", "large"])
def tokens(request, size, device):
    """Activations of the shape (batch, sequence, features), their mask, and a component count."""
    batch_size, length, feature_count, count = request.param
    row_count = batch_size * length
    workload = workloads.Workload("tokens", row_count, feature_count, "float32", count)
    workload = workload.shrink(size.shrink_factor)
    rows = to_device(workloads.load_data(workload), device)
    x = rows[: len(rows) // 4 * 4].reshape(4, -1, rows.shape[1])
    positions = torch.arange(x.shape[1], device=x.device)
    mask = positions < torch.tensor([[1], [0.95], [0.9], [0.75]], device=x.device) * x.shape[1]
    return x, mask, workload.k


def describe_case(name, x):
    return f"{name}, {x.shape[0] * x.shape[1]:,} × {x.shape[2]:,}"


def fit_plainly(rows, count):
    return torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -count:]


@pytest.mark.parametrize("name", ["pca_xp", "pca_xp without a mask", "plain PyTorch"])
def test_masked_fit(measure, tokens, device, name):
    x, mask, count = tokens
    layer = pca_xp.nn.PCA(x.shape[-1], count)
    function = {
        "pca_xp": lambda: layer.fit(x, mask=mask),
        "pca_xp without a mask": lambda: layer.fit(x),
        "plain PyTorch": lambda: fit_plainly(x[mask], count),
    }[name]
    measure(function, SECTION, describe_case("masked fit", x), name, device)


@pytest.mark.parametrize("name", ["pca_xp", "pca_xp without a mask", "plain PyTorch, float64"])
def test_masked_stream(measure, tokens, device, name):
    x, mask, count = tokens

    def accumulate_plainly():
        sums = products = row_count = 0
        for batch, batch_mask in zip(x, mask, strict=True):
            rows = batch[batch_mask].double()
            sums, products = sums + rows.sum(0), products + rows.T @ rows
            row_count += len(rows)
        return torch.linalg.eigh(products - torch.outer(sums, sums) / row_count)

    def accumulate_in_layer():
        batches = zip(x, mask if name == "pca_xp" else [None] * len(x), strict=True)
        return pca_xp.nn.PCA(x.shape[-1], count).fit(batches, lambda batch: batch)

    function = accumulate_plainly if "plain" in name else accumulate_in_layer
    measure(function, SECTION, describe_case("masked stream", x), name, device)


@pytest.mark.parametrize("name", ["pca_xp", "pca_xp.nn", "plain PyTorch"])
def test_residuals(measure, tokens, device, name):
    x, _, count = tokens
    layer = pca_xp.nn.PCA(x.shape[-1], count).fit(x)
    pca = layer.to_estimator()
    mean, components = pca.mean_, pca.components_

    def subtract_plainly(x):
        centered = x - mean
        return centered - centered @ components.T @ components

    functions = {"pca_xp": pca.compute_residuals, "pca_xp.nn": layer.compute_residuals}
    function = functions.get(name, subtract_plainly)
    measure(lambda: function(x), SECTION, describe_case("residuals", x), name, device)


@pytest.mark.parametrize("name", ["pca_xp", "a new fit"])
def test_truncation(measure, tokens, device, name):
    x, _, count = tokens
    rows, smaller_count = x.flatten(0, 1), max(count // 2, 1)
    pca = pca_xp.PCA(count).fit(rows)
    function = {
        "pca_xp": lambda: pca.truncate_components(smaller_count),
        "a new fit": lambda: fit_plainly(rows, smaller_count),
    }[name]
    measure(function, SECTION, describe_case("truncation", x), name, device)


@pytest.mark.parametrize("name", ["pca_xp", "plain PyTorch"])
def test_sequences_of_different_lengths(measure, size, device, name):
    generator, batch_size = torch.Generator().manual_seed(0), max(int(256 / size.shrink_factor), 2)
    x = torch.randn(batch_size, 128, 64, generator=generator) * torch.arange(1, 65) ** -0.5
    lengths = torch.randint(64, 129, (batch_size, 1), generator=generator)
    x, mask = to_device(x.numpy(), device), to_device((torch.arange(128) < lengths).numpy(), device)
    function = {
        "pca_xp": lambda: pca_xp.PCA(4, batched=True).fit(x, sample_weight=mask),
        "plain PyTorch": lambda: [fit_plainly(rows[m], 4) for rows, m in zip(x, mask, strict=True)],
    }[name]
    measure(function, SECTION, f"{batch_size} sequences of up to 128 × 64", name, device)
