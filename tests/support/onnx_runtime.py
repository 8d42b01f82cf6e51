"""Exported layers in ONNX Runtime, which has no build for Python 3.15."""

import os
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import numpy, onnxruntime
(scores,) = onnxruntime.InferenceSession("layer.onnx").run(None, {"x": numpy.load("x.npy")})
numpy.save("scores.npy", scores)
"""


def run_in_onnx_runtime(layer, x, directory):
    """Return `layer(x)` from this interpreter, or from the one that PCA_XP_ONNX_PYTHON names."""
    torch, python = pytest.importorskip("torch"), os.environ.get("PCA_XP_ONNX_PYTHON")
    for name in ["onnxscript"] if python else ["onnxscript", "onnxruntime"]:
        pytest.importorskip(name)
    torch.onnx.export(layer, (x,), directory / "layer.onnx", input_names=["x"], verbose=False)
    np.save(directory / "x.npy", x.numpy())
    subprocess.run([python or sys.executable, "-c", SCRIPT], cwd=directory, check=True)
    return np.load(directory / "scores.npy")
