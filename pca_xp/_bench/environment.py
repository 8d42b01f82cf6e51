"""The hardware and the package versions of a run."""

import contextlib
import math
import os
import platform
import re
from pathlib import Path
from typing import Any

from pca_xp._backends.numpy import NUMPY_BACKEND

_PACKAGES = (
    "pca-xp numpy scipy torch triton cupy cupy-cuda12x cupy-cuda13x jax scikit-learn "
    "scikit-learn-intelex torch-pca cuml cuml-cu12 cuml-cu13 dask-ml"
)


def get_package_versions() -> dict[str, str]:
    """Return the version of each installed package that affects the times."""
    import importlib.metadata  # it is slow to import

    versions = {}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def describe_hardware() -> dict[str, Any]:
    """Return the host's processor, memory and platform. No value identifies the host or a user."""
    memory_bytes = NUMPY_BACKEND.executor.get_total_memory_bytes()
    return {
        "cpu": _get_cpu_name(),
        "cpu_count": getattr(os, "process_cpu_count", os.cpu_count)(),
        "memory_bytes": memory_bytes if math.isfinite(memory_bytes) else None,
        "platform": platform.platform(),
    }


def _get_cpu_name() -> str:
    with contextlib.suppress(OSError):  # on Linux, `platform` reports only the architecture
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
