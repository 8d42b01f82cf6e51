"""Estimated running times in seconds, and block sizes, for each device class.

The coefficients are constants: a fit never times itself, so its result is repeatable.
"""

import functools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

# A stored entry of a sparse matrix takes as long to multiply as this many dense elements.
SPARSE_ENTRY_COST = 12
# Floating-point operations that take as long as one product of two entries of sparse matrices.
SPARSE_PAIR_COST = 400
# A pass over lazy data loads or computes each element again.
LAZY_SECONDS_PER_ELEMENT = 1e-8
TRANSFER_SECONDS_PER_BYTE = 5e-11  # from the host to a device


@dataclass(frozen=True, eq=False)
class CostModel:
    """The rates, latencies and memory limits of one device class."""

    name: str
    flop_rates: dict[int, float]  # of a large matrix product per second, by the operands' bits
    bandwidth: float  # bytes per second
    call_seconds: float  # of one small operation
    read_seconds: float  # of one read from the device, which drains its queue
    eigh_coefficients: dict[int, tuple[float, ...]]  # a polynomial in the size, constant first
    cholesky_seconds_per_row: float  # the sequential part of a factorization and its solve
    min_symmetric_size: int  # from here on, a Gram product computes only one triangle
    max_host_eigh_size: int  # a smaller matrix is decomposed faster on the host
    max_jacobi_eigh_size: int  # up to here, and for batches, `eigh` is inexact in float32
    max_batched_eigh_size: int  # up to here, a batch is decomposed in parallel
    batched_eigh_speedup: float  # of each matrix in such a batch
    batched_eigh_workspace_bytes: int  # for each matrix of a batch, however small it is
    max_eigh_size: int  # the workspace of a larger matrix overflows the library's 32-bit index
    min_solver_bits: int  # 64 where a formed matrix is multiplied no slower in float64
    max_small_input_elements: int  # up to here, one float64 block is the fastest first pass
    mean_sample_row_count: int
    block_bytes: int
    max_block_bytes: int  # the limit to which a block of long rows or columns may grow
    stream_buffer_bytes: int
    can_thread_blocks: bool  # whether threads can multiply blocks concurrently

    def estimate_memory_seconds(self, element_count: float, bits: int) -> float:
        """Estimate one read or one write of `element_count` elements."""
        return element_count * bits / 8 / self.bandwidth

    def estimate_product_seconds(self, element_count: float, vector_count: int, bits: int) -> float:
        """Estimate the product of a matrix of `element_count` elements with a block of vectors."""
        arithmetic = 2 * element_count * vector_count / self.flop_rates[bits]
        return arithmetic + self.estimate_memory_seconds(element_count, bits)

    def estimate_eigh_seconds(self, size: int, bits: int, batch_size: int = 1) -> float:
        single = sum(c * size**power for power, c in enumerate(self.eigh_coefficients[bits]))
        speedup = self.batched_eigh_speedup if size <= self.max_batched_eigh_size else 1
        return single * (1 + (batch_size - 1) / speedup)


# Fitted on two cores of an AMD EPYC with AVX-512. `benchmarks/planner.py` checks its choices.
CPU = CostModel(
    name="cpu",
    flop_rates={32: 2e11, 64: 1e11},
    bandwidth=2.9e10,
    call_seconds=2e-6,
    read_seconds=0.0,
    eigh_coefficients={32: (2e-5, 0, 2.5e-8, 4.5e-11), 64: (2e-5, 0, 5e-8, 9e-11)},
    cholesky_seconds_per_row=1e-6,
    min_symmetric_size=0,
    max_host_eigh_size=0,
    max_jacobi_eigh_size=0,
    max_batched_eigh_size=0,
    batched_eigh_speedup=1,
    batched_eigh_workspace_bytes=0,
    max_eigh_size=32_000,
    min_solver_bits=32,
    max_small_input_elements=20_000,
    mean_sample_row_count=64,
    block_bytes=4 << 20,  # stays in cache between centering and multiplying
    max_block_bytes=64 << 20,
    stream_buffer_bytes=32 << 20,
    can_thread_blocks=True,
)

# Measured on an NVIDIA H200, with PyTorch 2.11.
DATA_CENTER_GPU = CostModel(
    name="data-center GPU",
    flop_rates={16: 6e14, 32: 4.8e13, 64: 5.5e13},
    bandwidth=3.8e12,
    call_seconds=2e-5,
    read_seconds=3e-5,
    eigh_coefficients={32: (3e-4, 1e-5, 0, 1.2e-12), 64: (3e-4, 1e-5, 0, 1e-12)},
    cholesky_seconds_per_row=1.1e-6,
    min_symmetric_size=512,
    max_host_eigh_size=64,
    max_jacobi_eigh_size=512,
    max_batched_eigh_size=32,
    batched_eigh_speedup=2000,
    batched_eigh_workspace_bytes=560_000,  # twice what is reported for cuSOLVER in float32
    max_eigh_size=23_000,  # cuSOLVER is reported to fail from about 25,000
    min_solver_bits=64,
    max_small_input_elements=1 << 22,
    mean_sample_row_count=512,
    block_bytes=256 << 20,  # keeps the kernel launches few
    max_block_bytes=256 << 20,
    stream_buffer_bytes=256 << 20,
    can_thread_blocks=False,
)

# Rates from the data sheet of a GeForce RTX 4090, which has not been measured.
SLOW_FLOAT64_GPU = replace(
    DATA_CENTER_GPU,
    name="GPU with slow float64",
    flop_rates={16: 1.5e14, 32: 5e13, 64: 1.2e12},
    bandwidth=9e11,
    eigh_coefficients={32: (3e-4, 1e-5, 0, 2e-12), 64: (3e-4, 2e-5, 0, 7e-12)},
    cholesky_seconds_per_row=4e-6,
    min_solver_bits=32,
    max_small_input_elements=1 << 17,
)

_FAST_FLOAT64_CAPABILITIES = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
_FAST_FLOAT64_AMD_CAPABILITIES = {(9, 0), (9, 4), (9, 5)}  # Instinct: gfx90a, gfx942 and gfx950


def select_cuda_cost_model(
    compute_capability: tuple[int, ...], *, is_amd: bool = False
) -> CostModel:
    fast_capabilities = _FAST_FLOAT64_AMD_CAPABILITIES if is_amd else _FAST_FLOAT64_CAPABILITIES
    return DATA_CENTER_GPU if compute_capability in fast_capabilities else SLOW_FLOAT64_GPU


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
    return Processor(
        core_count=core_count or 1, vector_bits=vector_bits, is_intel="GenuineIntel" in description
    )


@functools.cache
def select_cpu_cost_model() -> CostModel:
    return create_cpu_cost_model(detect_processor())


def create_cpu_cost_model(processor: Processor) -> CostModel:
    """Scale `CPU` to `processor`.

    The factors for Intel are from two cores of a Xeon. Those for the vector width and the core
    count follow from the architecture, and have not been measured.
    """
    core_factor, width_factor = processor.core_count / 2, processor.vector_bits / 512
    arithmetic, bandwidth, eigh = (0.7, 0.55, 1.55) if processor.is_intel else (1.0, 1.0, 1.0)
    arithmetic *= core_factor * max(width_factor, 0.4)
    # The cores share their memory channels, and half of `eigh` is bound by memory.
    bandwidth *= min(core_factor**0.75, 6)
    eigh /= min(core_factor**0.5, 3) * max(width_factor, 0.4) ** 0.5
    return replace(
        CPU,
        flop_rates={bits: rate * arithmetic for bits, rate in CPU.flop_rates.items()},
        bandwidth=CPU.bandwidth * bandwidth,
        eigh_coefficients={
            bits: (*terms[:-1], terms[-1] * eigh) for bits, terms in CPU.eigh_coefficients.items()
        },
    )
