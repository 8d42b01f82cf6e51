"""How near "auto" comes to the best of our own solvers: `python -m benchmarks.planner [SEED]`."""

import argparse
import time

import numpy as np

from benchmarks.devices import DEVICES, configure_libraries, is_available
from benchmarks.peers import OWN_SOLVERS
from benchmarks.workloads import Workload, load_data
from pca_xp._bench.devices import is_gpu, synchronize
from pca_xp._bench.peers import compute_competitive_flops, list_candidates


def sample_workload(rng, max_element_count):
    while True:
        row_count, column_count = (int(10 ** rng.uniform(low, 5)) for low in (2, 1.3))
        if row_count * column_count <= max_element_count:
            count = max(int(min(row_count, column_count) ** rng.uniform(0.1, 0.8)), 1)
            k = [count, count, count, count, 0.9, None][rng.integers(6)]
            dtype, decay = (
                str(rng.choice(["float32", "float64"])),
                float(rng.choice([0, 0.5, 1, 2])),
            )
            return Workload("", row_count, column_count, dtype, k, decay=decay)


def measure_best_times(implementations, x, k, device, seconds):
    """Return the best time of each. They alternate, so that a load peak slows them all."""
    times = {implementation.method: [] for implementation in implementations}
    pause_seconds, seconds = (0, seconds / 20) if is_gpu(device) else (1.2 * seconds, seconds)
    for _ in range(4):
        for implementation in implementations:
            own_times = times[implementation.method]
            if len(own_times) > 1 and min(own_times) > 2 * min(times["auto"]):
                continue
            time.sleep(pause_seconds)  # until the previous solver's threads stop spinning
            start = time.perf_counter()
            deadline = start + seconds
            while start <= deadline:
                synchronize(implementation.fit(x, k), device)
                own_times.append(time.perf_counter() - start)
                start = time.perf_counter()
    return {method: min(own_times) for method, own_times in times.items()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--largest", type=float, default=3e7, help="the most elements of a matrix")
    parser.add_argument("--seconds", type=float, default=0.1, help="for one CPU measurement")
    parser.add_argument("--on", choices=DEVICES, default="numpy-cpu")
    arguments = parser.parse_args(argv)
    rng, device, ratios = np.random.default_rng(arguments.seed), arguments.on, []
    configure_libraries()
    if not is_available(device):
        parser.error(f"--on {device} is not available on this machine.")
    own = [list_candidates(device)[0], *OWN_SOLVERS]
    for _ in range(arguments.draws):
        workload = sample_workload(rng, arguments.largest)
        x, k = load_data(workload, device), workload.k
        max_flops = compute_competitive_flops(workload)
        selected = [
            i
            for i in own
            if i.method == "randomized" or not i.find_skip_reason(workload, max_flops, device)
        ]
        times = measure_best_times(selected, x, k, device, arguments.seconds)
        auto_seconds = times.pop("auto")
        best = min(times, key=times.get)
        ratios.append(auto_seconds / times[best])
        print(
            f"{workload!s:<36} decay={workload.decay:<4} {auto_seconds * 1e3:8.1f} ms "
            f"{ratios[-1]:.2f}× {best:<19} by {own[0].fit(x, k)[1]}"
        )
    near_count = sum(ratio <= 1.3 for ratio in ratios)
    print(f"{near_count} of {len(ratios)} within 1.3× of the best; the worst is {max(ratios):.2f}×")


if __name__ == "__main__":
    main()
