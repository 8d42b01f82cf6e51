"""The options of the benchmark suite, and the fixture that times everything."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks import devices, report
from benchmarks.workloads import (
    CPU_EXTRA_WORKLOADS,
    Workload,
    list_headline_workloads,
    redraw_cpu_workloads,
)
from pca_xp._bench.devices import (
    TimeBudget,
    get_gpu_name,
    get_package_versions,
    is_gpu,
    measure_call,
    synchronize,
)
from pca_xp._bench.workloads import parse_shape
from pca_xp._core.options import parse_n_components


class Size(NamedTuple):
    shrink_factor: float  # by which the rows and the columns are each divided
    seconds: float  # to spend on one measurement
    max_flops: float  # an implementation that needs more is skipped
    pause_seconds: float  # lets the spinning threads of the previous library sleep

    def adapt_to(self, device):
        """A GPU is faster, its times vary less, and it has no spinning threads."""
        if not is_gpu(device):
            return self
        return Size(self.shrink_factor, self.seconds / 10, 100 * self.max_flops, 0.0)


SIZES = {
    "toy": Size(60, 0.0, 1e11, 0.0),
    "quick": Size(3, 0.1, 1e10, 0.05),
    "full": Size(1, 0.5, 2.5e11, 0.2),
}
_MAX_REPEATED_SECONDS = 6  # a longer call outlasts the machine's load peaks, and is not repeated
_records = []


def _parse_repetition_count(text):
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer >= 1.")
    return int(text)


def pytest_addoption(parser):
    add = parser.getgroup("pca_xp benchmarks").addoption
    add("--size", choices=SIZES, default="full", help="quick takes about two minutes")
    add(
        "--turns",
        dest="repetition_count",
        type=_parse_repetition_count,
        default=1,
        help="repeat the whole suite this often, and keep the best times",
    )
    add("--draw", type=int, metavar="SEED", help="draw the CPU workloads near their nominal shapes")
    add("--targets", action="store_true", help="time only what the headline ratios need")
    add("--on", action="append", choices=devices.DEVICES, help="only this library and device")
    add("--shape", type=parse_shape, help="time only your own case, such as 5000x300")
    add("--npy", type=Path, help="time only the matrix in this file")
    add("--dtype", choices=["float32", "float64"], default="float32", help="for --shape")
    add("--components", type=parse_n_components, default="10", help="a count, a ratio, or 'all'")
    add("--real", type=Path, help="a .npy matrix to time beside the workloads")


def _read_workload(path, name, k):
    try:
        x = np.load(path, mmap_mode="r")
        row_count, column_count = x.shape
    except (OSError, ValueError, AttributeError, EOFError) as error:
        raise pytest.UsageError(f"{path} is not a matrix in a .npy file ({error}).") from error
    return Workload(name, row_count, column_count, x.dtype.name, k, path=path)


def _create_custom_workload(option):
    if option.shape and option.npy:
        raise pytest.UsageError("--shape and --npy each describe the data. Pass one of them.")
    if option.npy:
        workload = _read_workload(option.npy, option.npy.stem, option.components)
    elif option.shape:
        workload = Workload("yours", *option.shape, option.dtype, option.components)
    else:
        return None
    shape = workload.row_count, workload.column_count
    if workload.k == "mle" or (workload.k or 0) > min(shape):
        raise pytest.UsageError(f"--components must be at most {min(shape)}; got {workload.k}.")
    return workload


def pytest_configure(config):
    option = config.option
    config.addinivalue_line("markers", "target: contributes to the headline ratios")
    if option.draw is not None:
        if option.draw < 0:
            raise pytest.UsageError(f"--draw must be an integer >= 0; got {option.draw}.")
        redraw_cpu_workloads(option.draw)
    config.size = SIZES[option.size]
    config.custom_workload = _create_custom_workload(option)
    real = [_read_workload(option.real, "real", 50)] if option.real else []
    devices.configure_libraries()
    config.devices = list(filter(devices.is_available, option.on or devices.DEVICES))
    if missing := set(option.on or ()) - set(config.devices):
        raise pytest.UsageError(f"--on {min(missing)} is not available on this machine.")

    def list_workloads(device):
        if config.custom_workload:
            return [config.custom_workload]
        noise = [] if is_gpu(device) else CPU_EXTRA_WORKLOADS
        workloads = *list_headline_workloads(device), *noise, *real
        return [workload.shrink(config.size.shrink_factor) for workload in workloads]

    config.list_workloads = list_workloads
    option.benchmark_quiet = True  # the report below replaces the plugin's table


def pytest_ignore_collect(collection_path, config):
    """Collect only `fit` for a custom or a quick run."""
    is_fit_only = config.custom_workload or config.option.size == "quick"
    if is_fit_only and collection_path.match("test_*.py"):
        return collection_path.name != "test_fit.py"
    return None


def pytest_generate_tests(metafunc):
    metafunc.parametrize("repetition", range(metafunc.config.option.repetition_count))


def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore"))  # the peers emit many
    if config.option.targets:
        items[:] = [item for item in items if item.get_closest_marker("target")]
    # A benchmark without a device parameter runs on NumPy.
    items[:] = [i for i in items if i.callspec.params.get("device", "numpy-cpu") in config.devices]
    items.sort(key=lambda item: item.callspec.params["repetition"])


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info.pop("node", None)
    machine_info["versions"] = get_package_versions()
    machine_info["draw"] = config.option.draw
    if devices.is_available("torch-cuda"):
        machine_info["gpu"] = get_gpu_name("torch-cuda")


def pytest_terminal_summary(terminalreporter):
    if _records:
        terminalreporter.write("\n" + report.format_tables(report.select_best(_records)) + "\n")


@pytest.fixture
def size(request):
    return request.config.size


@pytest.fixture
def measure(benchmark, size, repetition):
    """Time a function after a warm-up, with synchronization, and record it for the report.

    Each `case` is a group of rows in the report, and `name` identifies the implementation within
    it. `describe` derives further fields from the function's result.
    """

    def time_rounds(function, number, repeat):
        benchmark.pedantic(function, iterations=number, rounds=repeat)
        return benchmark.stats.stats.data

    def run_benchmark(function, section, case, name, device="numpy-cpu", describe=lambda _: {}):
        record = {"section": section, "case": case, "name": name, "device": device}
        earlier_seconds = (r["seconds"] for r in _records if record.items() <= r.items())
        if repetition and min(earlier_seconds, default=0) > _MAX_REPEATED_SECONDS:
            pytest.skip("too slow for another repetition")
        limits = size.adapt_to(device)
        budget = TimeBudget(limits.seconds, 2 * size.seconds, limits.pause_seconds)
        if size.seconds or repetition:
            result, round_seconds, memory = measure_call(function, device, budget, time_rounds)
        else:  # the first turn of a toy run only checks the benchmark, so it has no warm-up
            result, memory = benchmark.pedantic(lambda: synchronize(function(), device)), None
            round_seconds = benchmark.stats.stats.data
        benchmark.extra_info.update(record, memory=memory, **describe(result))
        _records.append({**benchmark.extra_info, "seconds": min(round_seconds)})
        return result

    return run_benchmark
