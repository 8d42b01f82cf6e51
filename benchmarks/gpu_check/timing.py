"""The wall time of a call, and the time that the device spends in its kernels."""

import statistics
import timeit

from pca_xp._bench.devices import is_gpu, synchronize

_BUDGET_SECONDS = 0.15
_MAX_REPEATED_SECONDS = 1.5  # the warm-up of a slower peer is its only call
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 3, 200
_REPORTED_KERNEL_COUNT = 12


def measure_seconds(function, device, *, is_peer=False):
    """Return the result of `function`, and the median seconds of its synchronized calls."""
    results = []

    def call_function():
        results[:] = [synchronize(function(), device)]

    seconds = timeit.timeit(call_function, number=1)
    if not is_gpu(device) or (is_peer and seconds > _MAX_REPEATED_SECONDS):
        return results[0], seconds
    seconds = timeit.timeit(call_function, number=1)
    round_count = min(max(int(_BUDGET_SECONDS / seconds), _MIN_ROUND_COUNT), _MAX_ROUND_COUNT)
    return results[0], statistics.median(timeit.repeat(call_function, number=1, repeat=round_count))


def profile_kernels(function, device):
    """Return the fields of a record for the kernels and copies of one call, in any library."""
    if not is_gpu(device):
        return {}
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        synchronize(function(), device)
    kernels = sorted(
        (
            (event.self_device_time_total / 1e6, event.count, event.key[:70])
            for event in trace.key_averages()
            if event.self_device_time_total > 0
        ),
        reverse=True,
    )
    return {
        "kernel_seconds": sum(seconds for seconds, _, _ in kernels),
        "launch_count": sum(count for _, count, _ in kernels),
        "slowest_kernels": kernels[:_REPORTED_KERNEL_COUNT],
    }
