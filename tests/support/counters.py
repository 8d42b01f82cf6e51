"""Counts of what a function does with tensors."""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest

_READING_FUNCTIONS = {"item", "tolist", "numpy", "cpu", "nonzero"}
_READING_FUNCTIONS |= {f"__{name}__" for name in ("bool", "float", "int", "index", "array")}
_METADATA_FUNCTIONS = {"__get__", "size", "stride", "numel", "is_floating_point", "__len__"}


@dataclass
class Counts:
    read_sizes: list = field(default_factory=list)  # the element count of each read from the device
    upload_sizes: list = field(default_factory=list)
    operation_count: int = 0
    eigh_count: int = 0  # on the device and on the host


def count_operations(function):
    torch, counts = pytest.importorskip("torch"), Counts()

    class CountingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, call, types, args=(), kwargs=None):
            if call.__name__ in _READING_FUNCTIONS:
                counts.read_sizes.append(args[0].numel())
            counts.eigh_count += call.__name__ == "linalg_eigh"
            counts.operation_count += call.__name__ not in _METADATA_FUNCTIONS
            return call(*args, **(kwargs or {}))

    with (
        mock.patch.object(np.linalg, "eigh", wraps=np.linalg.eigh) as host_eigh,
        mock.patch.object(torch, "from_numpy", wraps=torch.from_numpy) as upload,
        CountingMode(),
    ):
        function()
    counts.eigh_count += host_eigh.call_count
    counts.upload_sizes = [call.args[0].size for call in upload.call_args_list]
    return counts
