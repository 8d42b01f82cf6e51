"""Why each fast path exists: a backend's override beside the portable default."""

import pytest

from benchmarks.workloads import generate_data
from pca_xp._backends.base import Backend
from pca_xp._backends.numpy import NUMPY_BACKEND
from pca_xp._bench.devices import get_device_backend, to_device


def sum_block_products(backend, x):
    blocks = [x[start : start + 16_384] for start in range(0, len(x), 16_384)]
    return backend.executor.reduce_blocks(
        lambda block: NUMPY_BACKEND.linalg.compute_gram_matrix(block - 1),
        blocks,
        lambda a, b: a + b,
    )


CASES = [
    ("numpy-cpu", "reduce_blocks", (500_000, 64), sum_block_products),
    (
        "numpy-cpu",
        "compute_column_sums",
        (16_384, 64),
        lambda b, x: b.linalg.compute_column_sums(x),
    ),
    ("numpy-cpu", "compute_gram_matrix", (8192, 128), lambda b, x: b.linalg.compute_gram_matrix(x)),
    (
        "numpy-cpu",
        "apply_gram_matrix",
        (2000, 512),
        lambda b, x: b.linalg.apply_gram_matrix(x.T, x.T[:16]),
    ),
    ("numpy-cpu", "eigh", (1500, 1500), lambda b, x: b.linalg.eigh(x + x.T, lambda _: len(x) // 4)),
    ("torch-cpu", "matmul", (2048, 768), lambda b, x: b.linalg.matmul(x, x[:128].mT)),
    (
        "torch-cpu",
        "multiply_add",
        (2048, 768),
        lambda b, x: b.linalg.multiply_add(x, x[:128].mT, x[:1, :128]),
    ),
    ("numpy-cpu", "compute_r_factor", (8192, 256), lambda b, x: b.linalg.compute_r_factor(x)),
    (
        "torch-cpu",
        "compute_column_sums",
        (16_384, 64),
        lambda b, x: b.linalg.compute_column_sums(x),
    ),
    ("torch-cpu", "compute_gram_matrix", (3072, 768), lambda b, x: b.linalg.compute_gram_matrix(x)),
    (
        "torch-cpu",
        "apply_gram_matrix",
        (512, 2000),
        lambda b, x: b.linalg.apply_gram_matrix(x, x[:16]),
    ),
]


@pytest.mark.parametrize("name", ["padded", "unpadded"])
def test_eigh_of_a_round_size(measure, monkeypatch, name):
    x, backend = generate_data(2048, 512, "float64"), NUMPY_BACKEND
    gram_matrix = x.T @ x
    if name == "unpadded":
        monkeypatch.setattr("pca_xp._backends.linalg._CONFLICTING_MULTIPLE", 2**31)
    measure(lambda: backend.linalg.eigh(gram_matrix), "Fast paths", "eigh of 512 × 512", name)


@pytest.mark.parametrize("name", ["override", "default"])
@pytest.mark.parametrize(
    ("device", "primitive", "shape", "call"), CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES]
)
def test_primitive(measure, size, device, primitive, shape, call, name):
    own = get_device_backend(device)
    backend = own if name == "override" else Backend(own.xp, own.device)
    shape = [min(length, max(int(length / size.shrink_factor), 256)) for length in shape]
    x = to_device(generate_data(*shape, "float32"), device)
    measure(lambda: call(backend, x), "Fast paths", primitive, name, device)
