"""The steps of a comparison that run in a `Worker`."""

import functools
import math
import statistics
from typing import Any

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._bench.devices import get_device_backend, get_gpu_name, to_device
from pca_xp._bench.peers import Implementation
from pca_xp._bench.timing import TimeBudget, measure_call
from pca_xp._bench.workloads import Workload, compute_max_relative_error, compute_true_variances
from pca_xp._core.dtype_limits import HostArray


def compute_reference(workload: Workload) -> HostArray:
    return compute_true_variances(workload.load_data(), workload)


def probe_device(device: str) -> tuple[str | None, str | None]:
    """Return why `device` is unavailable, or None; and the name of its accelerator."""
    try:
        get_device_backend(device)
    except ValueError as error:
        return str(error.__cause__).partition("\n")[0] or str(error), None
    return None, get_gpu_name(device)


def measure_transfer(workload: Workload, device: str, budget: TimeBudget) -> float:
    """Return the median seconds to convert a NumPy array to an array on `device`."""
    x = workload.load_data()
    transfer = measure_call(lambda: to_device(x, device), device, budget)
    return statistics.median(transfer.round_seconds)


def measure_implementation(
    implementation: Implementation,
    workload: Workload,
    device: str,
    true_variances: HostArray | None,
    budget: TimeBudget,
) -> dict[str, Any]:
    """Return the measured fields of a record."""
    x = _load_data(workload, device)
    fit_data = implementation.fit_standardized if workload.is_standardized else implementation.fit
    fit = measure_call(lambda: fit_data(x, workload.k), device, budget)
    error = None
    if true_variances is not None:
        error = compute_max_relative_error(fit.result.variances, true_variances)
        if math.isinf(error):
            raise ArithmeticError("the variances are not finite")
    transform_budget = budget._replace(seconds=budget.seconds / 3, pause_seconds=0.0)
    transform = measure_call(lambda: fit.result.transform(x), device, transform_budget)
    q1_seconds, seconds, q3_seconds = np.quantile(fit.round_seconds, [0.25, 0.5, 0.75]).tolist()
    solver, _, details = (fit.result.solver or "").partition(" ")
    return {
        "solver": solver or None,
        "solver_details": details.strip("()") or None,
        "component_count": len(fit.result.variances),
        "seconds": seconds,
        "q1_seconds": q1_seconds,
        "q3_seconds": q3_seconds,
        "round_count": len(fit.round_seconds),
        "transform_seconds": statistics.median(transform.round_seconds),
        "memory": fit.memory,
        "error": error,
    }


@functools.lru_cache(maxsize=1)
def _load_data(workload: Workload, device: str) -> Array:
    return to_device(workload.load_data(), device)
