"""Counts of what a function does with tensors."""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest

_READING_FUNCTIONS = {"item", "tolist", "numpy", "cpu", "nonzero"}
_READING_FUNCTIONS |= {f"__{name}__" for name in ("bool", "float", "int", "index", "array")}


@dataclass
class Counts:
    read_sizes: list = field(default_factory=list)  # the element count of each read from the device
    upload_sizes: list = field(default_factory=list)
    # The name of each call that computes a tensor or reads one. Views and metadata are not listed.
    operations: list = field(default_factory=list)
    eigh_count: int = 0  # on the device and on the host


def count_operations(function):
    torch, counts = pytest.importorskip("torch"), Counts()

    def is_computed(result, name, arguments):
        results = result if isinstance(result, tuple) else (result,)
        is_in_place = name.startswith(("__i", "__set")) or name.rstrip("_") + "_" == name
        storages = {x.untyped_storage().data_ptr() for x in arguments if torch.is_tensor(x)}
        is_new = (
            torch.is_tensor(x) and x.untyped_storage().data_ptr() not in storages for x in results
        )
        return is_in_place or any(is_new)

    class CountingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, call, types, args=(), kwargs=None):
            name, result = call.__name__, call(*args, **(kwargs or {}))
            if name in _READING_FUNCTIONS:
                counts.read_sizes.append(args[0].numel())
            if name in _READING_FUNCTIONS or is_computed(result, name, args):
                counts.operations.append(name)
            counts.eigh_count += name == "linalg_eigh"
            return result

    with (
        mock.patch.object(np.linalg, "eigh", wraps=np.linalg.eigh) as host_eigh,
        mock.patch.object(torch, "from_numpy", wraps=torch.from_numpy) as upload,
        CountingMode(),
    ):
        function()
    counts.eigh_count += host_eigh.call_count
    counts.upload_sizes = [call.args[0].size for call in upload.call_args_list]
    return counts
