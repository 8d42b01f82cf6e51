"""The named workloads of the suite, and their data."""

import functools
import importlib
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.devices import release_gpu_memory
from pca_xp._bench import workloads as base
from pca_xp._bench.devices import get_device_backend, is_gpu, to_device
from pca_xp._bench.workloads import (
    compute_max_relative_error,
    compute_true_variances,
    generate_data,
)

_MAX_GPU_RANK = 4096
_MAX_DRAW_FACTOR = 1.3
_MAX_DRAW_RATIO_CHANGE = 0.04


@dataclass(frozen=True)
class Workload(base.Workload):
    """A workload whose data are generated, unless it has a `path`."""

    decay: float = 1.0  # variances fall as i ** -decay

    def shrink(self, factor):
        """Return the same kind of problem with `factor` times fewer rows and columns."""
        if self.path or factor == 1:
            return self
        row_count = min(self.row_count, max(int(self.row_count / factor), 60))
        column_count = min(self.column_count, max(int(self.column_count / factor), 30))
        max_count = max(min(row_count, column_count) // 6, 2)
        k = min(self.k, max_count) if isinstance(self.k, int) else self.k
        return replace(self, row_count=row_count, column_count=column_count, k=k)

    def draw_neighbor(self, rng):
        """Return a problem whose rows, columns and k each differ by a random factor near 1."""

        def draw_count(count):
            return round(count * _MAX_DRAW_FACTOR ** rng.uniform(-1, 1))

        row_count, column_count = draw_count(self.row_count), draw_count(self.column_count)
        k = self.k
        if isinstance(k, int):
            k = draw_count(k)
        elif k is not None:
            k = round(k + _MAX_DRAW_RATIO_CHANGE * rng.uniform(-1, 1), 3)
        return replace(self, row_count=row_count, column_count=column_count, k=k)


CPU_WORKLOADS = [
    Workload("table", 178, 13, "float64", 2),
    Workload("tall", 1_000_000, 64, "float32", 10),
    Workload("embeddings", 100_000, 768, "float32", 128),
    Workload("cells", 20_000, 2_000, "float32", 50),
    Workload("wide", 500, 50_000, "float32", 50),
    Workload("faces", 400, 4_096, "float64", None),
    Workload("square", 2_000, 2_000, "float64", None),
    Workload("share", 10_000, 2_048, "float32", 0.9),
    Workload("large", 10_000, 8_000, "float32", 20),
    Workload("patches", 1_369, 384, "float32", 3),
]
CPU_EXTRA_WORKLOADS = [Workload("noise", 5_000, 2_000, "float32", 10, decay=0.0)]  # not in the mean
GPU_WORKLOADS = [
    Workload("tall", 10_000_000, 64, "float32", 10),
    Workload("embeddings", 100_000, 768, "float32", 128),
    Workload("embeddings-1m", 1_000_000, 768, "float32", 128),
    Workload("cells", 200_000, 2_000, "float32", 50),
    Workload("activations", 262_144, 4_096, "bfloat16", 256),
    Workload("wide", 2_000, 200_000, "float32", 50),
    Workload("large", 20_000, 16_000, "float32", 20),
    Workload("share", 100_000, 2_048, "float32", 0.9),
    Workload("whitening", 500_000, 1_024, "float32", None),
    Workload("patches", 1_369, 384, "float32", 3),
    Workload("square", 2_000, 2_000, "float64", None),
    Workload("noise", 50_000, 2_000, "float32", 10, decay=0.0),
]


def redraw_cpu_workloads(seed):
    """Replace each CPU workload with a random neighbor. Call it once, before collection."""
    rng = np.random.default_rng(seed)
    for workloads in CPU_WORKLOADS, CPU_EXTRA_WORKLOADS:
        workloads[:] = [workload.draw_neighbor(rng) for workload in workloads]


def list_headline_workloads(device):
    """Return the workloads over which the geometric mean is taken."""
    return GPU_WORKLOADS if is_gpu(device) else CPU_WORKLOADS


def get_workload(name, device="numpy-cpu"):
    return next(workload for workload in list_headline_workloads(device) if workload.name == name)


def generate_device_data(workload, device):
    """Return such data with a rank of at most 4,096, and entries of unit variance on average."""
    backend = get_device_backend(device)
    xp, generator = backend.xp, backend.create_generator(1)
    dtype = backend.get_float_dtype(64 if workload.dtype == "float64" else 32)
    rank = min(workload.row_count, workload.column_count, _MAX_GPU_RANK)
    variances = np.arange(1, rank + 1) ** -workload.decay
    deviations = backend.from_host(
        (variances * workload.column_count / variances.sum()) ** 0.5, dtype
    )
    axes = xp.linalg.qr(backend.sample_normal((workload.column_count, rank), dtype, generator))[0]
    x = backend.sample_normal((workload.row_count, rank), dtype, generator) @ (axes * deviations).mT
    x += backend.sample_normal((workload.column_count,), dtype, generator)
    if workload.dtype != "bfloat16":
        return x
    return backend.cast(
        x, getattr(xp, "bfloat16", None) or importlib.import_module("ml_dtypes").bfloat16
    )


@functools.lru_cache(maxsize=1)
def _load_host_data(workload):
    if workload.path:
        return np.load(workload.path)
    return generate_data(workload.row_count, workload.column_count, workload.dtype, workload.decay)


@functools.lru_cache(maxsize=1)
def load_data(workload, device="numpy-cpu"):
    if workload.path or not is_gpu(device):
        return to_device(_load_host_data(workload), device)
    release_gpu_memory()
    return generate_device_data(workload, device)


@functools.cache
def _compute_true_variances(workload, device):
    return compute_true_variances(load_data(workload, device), workload, device)


def compute_variance_error(workload, device, variances):
    """Return the largest relative error of a variance."""
    expected = _compute_true_variances(workload, device if is_gpu(device) else "numpy-cpu")
    return compute_max_relative_error(variances, expected)
