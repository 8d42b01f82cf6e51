"""Float32-accurate products on 16-bit tensor cores."""

import os

# cuBLAS reads this variable itself, so neither PyTorch nor CuPy reports its effect.
IS_TF32_FORCED = os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
