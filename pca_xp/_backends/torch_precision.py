"""PyTorch's process-wide switches that let a float32 product round to TF32 or bfloat16.

They are only read: changing them would affect other threads, and outlast an interrupt.
"""

import torch

from pca_xp._backends.cuda import IS_TF32_FORCED

_SWITCHES = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]


def is_reduced_precision_enabled(device_type: str) -> bool:
    if device_type == "cuda" and IS_TF32_FORCED:
        return True
    switch = _SWITCHES.get("cpu" if device_type == "xpu" else device_type)
    return switch is not None and switch.fp32_precision not in ("ieee", "none")
