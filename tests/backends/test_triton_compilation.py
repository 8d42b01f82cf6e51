"""The Triton kernels compile without a GPU, and fit in the shared memory of each architecture."""

from types import SimpleNamespace
from unittest import mock

import pytest

from pca_xp._backends.arrays import AffineTransform, Block, Preprocessing
from pca_xp._backends.registry import get_backend

torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget

from pca_xp._backends.cuda import torch_ops

# For one thread block, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class OfflineDriver:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_device(self):
        return f"sm_{self._architecture}"  # Triton caches compiled kernels by this value

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)


class CompilingKernels(torch_ops.FusedKernels):
    """Compiles each kernel instead of launching it."""

    def __init__(self, backend, architecture):
        properties = SimpleNamespace(
            major=architecture // 10,
            multi_processor_count=8,
            shared_memory_per_block_optin=SHARED_MEMORY_KIB[architecture] << 10,
        )
        with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
            super().__init__(backend)
        self.shared_bytes = {}

    def _launch_kernel(self, name, grid, *arguments, **options):
        options |= {"grid": grid, "warmup": True, "enable_fp_fusion": False}
        metadata = torch_ops._import_kernel(name).run(*arguments, **options).metadata
        self.shared_bytes[name] = max(metadata.shared, self.shared_bytes.get(name, 0))


@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB, ids="sm_{}".format)
def test_the_largest_kernels_fit_in_shared_memory(architecture, monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", OfflineDriver(architecture))
    kernels = CompilingKernels(get_backend(torch.empty(0)), architecture)
    for size in 128, 512:
        row, values = torch.ones(1, size), torch.empty(2048, size)
        arguments = Block(values, torch.ones(2048, 1)), Preprocessing(row, row, row)
        kernels.compute_statistics(*arguments, with_gram_matrix=True)
    kernels.compute_gram_matrix(*arguments, is_transposed=True)
    kernels.apply_gram_matrix(*arguments, torch.empty(128, 512), is_transposed=False)
    transform = AffineTransform(row, torch.empty(512, 128), None, torch.empty(1, 128))
    kernels.apply_affine_transform(values, transform)
    assert len(kernels.shared_bytes) == 4
    assert max(kernels.shared_bytes.values()) <= SHARED_MEMORY_KIB[architecture] << 10
