"""The processor and the memory of the host."""

import math
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Processor(NamedTuple):
    core_count: int  # that this process may use
    vector_bits: int
    is_intel: bool


def detect_processor() -> Processor:
    description = platform.machine()
    if (path := Path("/proc/cpuinfo")).exists():
        with path.open() as file:
            description += file.read(8192)  # the first core
    elif os.name == "nt":
        description += platform.processor()
    is_x86 = description.lower().startswith(("x86", "amd64"))
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
        core_count = min(core_count or 1, int(limit))
    vector_bits = 512 if "avx512f" in description else 256 if is_x86 else 128
    return Processor(core_count or 1, vector_bits, "GenuineIntel" in description)


def get_host_memory_bytes(root: Path = Path("/")) -> float:
    """Return the size of the physical memory, or a lower limit of a Linux control group."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _list_limit_files(root):
        with suppress(OSError, ValueError):  # the file is absent, or contains "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _list_limit_files(root: Path) -> list[Path]:
    """Return the files of this process's groups and their ancestors, in cgroup v2 and v1."""
    membership, paths = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            relative = Path(group.lstrip("/"))
            paths += [mount / directory / name for directory in (relative, *relative.parents)]
    return paths
