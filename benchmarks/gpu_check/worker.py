"""One stage of the check, which sends its records to the parent process."""

import contextlib
import os
import sys
import traceback
import warnings
from collections import Counter

import pytest

from benchmarks.devices import configure_libraries, release_gpu_memory
from pca_xp._bench.devices import describe_hardware, get_gpu_name, get_package_versions

_MAX_TEST_WORKERS = 14


def run_stage(stage, arguments, connection):
    if stage == "tests":
        _run_tests(arguments.dry_run, connection.send)
    else:
        _run_timings(
            f"{stage}-{'cpu' if arguments.dry_run else 'cuda'}", arguments, connection.send
        )


def _run_timings(device, arguments, send):
    configure_libraries()
    from benchmarks.gpu_check.cases import list_cases  # it imports SciPy

    warnings.simplefilter("ignore")  # the peers emit many
    machine = {"gpu": get_gpu_name(device), "versions": get_package_versions()}
    send({"section": "machine", **machine, **describe_hardware()})
    for name, measure_case in list_cases(device, arguments):
        try:
            for record in measure_case():
                send({"case": name, "device": device, **record})
        except Exception:
            message = traceback.format_exc(-6)
            send({"section": "failure", "case": f"{name} on {device}", "message": message})
        release_gpu_memory()


class _TestReporter:
    """A pytest plugin that sends each failure, and the counts after every hundred tests."""

    def __init__(self, send):
        self._send, self._counts = send, Counter()

    def pytest_runtest_logreport(self, report):
        if report.failed:
            message = report.longreprtext[-1500:]
            self._send({"section": "failure", "case": report.nodeid, "message": message})
        if report.when == "call" or not report.passed:
            self._counts[report.outcome] += 1
            if self._counts.total() % 100 == 0:
                self.pytest_sessionfinish()

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_sessionfinish(self):
        self._send({"section": "tests", **self._counts})


def _run_tests(is_dry_run, send):
    os.environ.update(OMP_NUM_THREADS="2", OMP_WAIT_POLICY="passive", JAX_PLATFORMS="cpu")
    os.environ.setdefault("SCIPY_ARRAY_API", "1")
    worker_count = min(os.cpu_count(), _MAX_TEST_WORKERS)
    options = ["--require-gpu", "-k", "cuda or cupy", f"-n{worker_count}", "--dist=worksteal"]
    if is_dry_run:
        options = ["tests/backends/test_kernels.py", "-k", "numpy"]
    with contextlib.redirect_stdout(sys.stderr):
        status = pytest.main(["-qq", "--tb=short", "-rN", *options], [_TestReporter(send)])
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else status)  # failures have been sent
