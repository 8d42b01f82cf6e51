"""Time one workload with every implementation on every device, one subprocess at a time."""

import contextlib
import functools
import importlib.util
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from pca_xp._backends.arrays import Array
from pca_xp._backends.registry import enable_float64_by_default
from pca_xp._bench import devices, peers
from pca_xp._bench.devices import DEVICE_TYPES, TimeBudget, is_gpu, measure_call, to_device
from pca_xp._bench.report import Record
from pca_xp._bench.workloads import Workload, compute_max_relative_error, compute_true_variances
from pca_xp._core.dtype_limits import HostArray

BUDGET = TimeBudget(seconds=0.2, max_repeated_seconds=10.0, pause_seconds=0.12)
# A solver is skipped as too slow only above these operation counts.
_CPU_FLOP_LIMIT, _GPU_FLOP_LIMIT = 2.5e11, 2.5e13
# Most machines lack these, so their absence is not reported.
_UNCOMMON_DEVICE_TYPES = ("mps", "xpu", "tpu")
_TRANSFER_BUDGET = BUDGET._replace(seconds=0.02, pause_seconds=0.0)
# scikit-learn's dispatch requires the first. The second stops JAX from reserving the GPU.
_NON_NUMPY_ENVIRONMENT = {"SCIPY_ARRAY_API": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_MAX_MESSAGE_LENGTH = 200


@dataclass
class Comparison:
    """The results for a workload whose data are in a file. `run_benchmarks` adds them."""

    workload: Workload
    progress_bar: Any  # of tqdm; a step is the reference, or an implementation on a device
    true_variances: HostArray | None = None
    records: list[Record] = field(default_factory=list)  # fastest first
    skipped: list[Record] = field(default_factory=list)  # a name, a device or both, and a reason
    failed: list[Record] = field(default_factory=list)  # likewise
    gpu_names: dict[str, str | None] = field(default_factory=dict)  # by device

    def run_benchmarks(self) -> None:
        plans = {}
        for library, device_types in DEVICE_TYPES.items():
            if library == "jax" and self.workload.is_sparse:
                self._record_skip(library, None, "does not accept sparse data")
            elif is_installed(library):
                plans[library] = [f"{library}-{device_type}" for device_type in device_types]
            else:
                self._record_skip(library, None, "not installed")
        cpu_devices = [device for plan in plans.values() for device in plan if not is_gpu(device)]
        self.progress_bar.total = 1 + sum(len(peers.list_candidates(d)) for d in cpu_devices)
        for library, plan in plans.items():
            environment = {} if library == "numpy" else _NON_NUMPY_ENVIRONMENT
            with contextlib.closing(Worker(environment)) as worker:
                if library == "numpy":
                    self._start_step("float64 reference")
                    with self._record_failure("float64 reference", None):
                        self.true_variances = worker.call_function(compute_reference, self.workload)
                for device in plan:
                    if self._probe_device(worker, device):
                        self._measure_device(worker, device)
        for library, device_types in DEVICE_TYPES.items():
            for peer in peers.list_candidates(f"{library}-{device_types[0]}"):
                if peer.module not in DEVICE_TYPES and not is_installed(peer.module):
                    self._record_skip(peer.library, None, "not installed")
        self.records.sort(key=lambda record: record["seconds"])

    def _probe_device(self, worker: "Worker", device: str) -> bool:
        try:
            reason, gpu_name = worker.call_function(probe_device, device)
        except WorkerError as error:
            reason = str(error)
        if reason and not device.endswith(_UNCOMMON_DEVICE_TYPES):
            self._record_skip(None, device, reason)
        if not reason and is_gpu(device):
            self.gpu_names[device] = gpu_name
            self.progress_bar.total += len(peers.list_candidates(device))
        return not reason

    def _measure_device(self, worker: "Worker", device: str) -> None:
        workload, transfer = self.workload, None
        with self._record_failure("transfer", device):
            transfer = worker.call_function(measure_transfer, workload, device, _TRANSFER_BUDGET)
        flop_limit = _GPU_FLOP_LIMIT if is_gpu(device) else _CPU_FLOP_LIMIT
        max_flops = max(flop_limit, peers.compute_competitive_flops(workload))
        for candidate in peers.list_candidates(device):
            self._start_step(f"{candidate.name} on {device}")
            if not transfer or not is_installed(candidate.module):
                continue
            with self._record_failure(candidate.name, device):
                if reason := candidate.find_skip_reason(workload, max_flops, device):
                    self._record_skip(candidate.name, device, reason)
                elif message := worker.call_function(peers.find_import_error, candidate.module):
                    self._record_skip(candidate.library, None, f"ImportError: {message}")
                else:
                    record = worker.call_function(
                        measure_fit, candidate, workload, device, self.true_variances, BUDGET
                    )
                    self.records.append(record | transfer)

    def _start_step(self, label: str) -> None:
        self.progress_bar.set_description_str(label)
        self.progress_bar.n += 1  # it is displayed with the next label

    def _record_skip(self, name: str | None, device: str | None, reason: str) -> None:
        entry = {"name": name, "device": device, "reason": _shorten_message(reason)}
        if entry not in self.skipped:
            self.skipped.append(entry)

    @contextlib.contextmanager
    def _record_failure(self, name: str, device: str | None) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.failed.append({"name": name, "device": device, "reason": str(error)})


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


# The functions that a worker calls


def compute_reference(workload: Workload) -> HostArray:
    return compute_true_variances(workload.load_data(), workload)


def probe_device(device: str) -> tuple[str | None, str | None]:
    """Return why `device` is unavailable, or None; and the name of its accelerator."""
    try:
        devices.get_device_backend(device)
    except ValueError as error:
        return str(error.__cause__).partition("\n")[0] or str(error), None
    return None, devices.get_gpu_name(device)


def measure_transfer(workload: Workload, device: str, budget: TimeBudget) -> Record:
    """Return the median time to convert a NumPy array to an array on `device`."""
    x = workload.load_data()
    transfer = measure_call(lambda: to_device(x, device), device, budget)
    return {"transfer_seconds": float(np.median(transfer.round_seconds))}


def measure_fit(
    implementation: peers.Implementation,
    workload: Workload,
    device: str,
    true_variances: HostArray | None,
    budget: TimeBudget,
) -> Record:
    """Time the fit and the transform, and compare the variances with `true_variances`."""
    x, k, standardize = _load_data(workload, device), workload.k, workload.is_standardized
    fit = measure_call(lambda: implementation.fit(x, k, standardize=standardize), device, budget)
    error = None
    if true_variances is not None:
        error = compute_max_relative_error(fit.result.variances, true_variances)
        if math.isinf(error):
            raise ArithmeticError("the variances are not finite")
    transform_budget = budget._replace(seconds=budget.seconds / 3, pause_seconds=0.0)
    transform = measure_call(lambda: fit.result.transform(x), device, transform_budget)
    q1_seconds, seconds, q3_seconds = np.quantile(fit.round_seconds, [0.25, 0.5, 0.75]).tolist()
    solver, _, details = (fit.result.solver or "").partition(" ")
    return implementation.create_record(device) | {
        "solver": solver or None,
        "solver_details": details.strip("()") or None,
        "component_count": len(fit.result.variances),
        "seconds": seconds,
        "q1_seconds": q1_seconds,
        "q3_seconds": q3_seconds,
        "round_count": len(fit.round_seconds),
        "transform_seconds": float(np.median(transform.round_seconds)),
        "memory": fit.memory,
        "error": error,
    }


@functools.lru_cache(maxsize=1)
def _load_data(workload: Workload, device: str) -> Array:
    return to_device(workload.load_data(), device)


# The subprocess


class WorkerError(Exception):
    """The function raised an exception, or its process died."""


class Worker:
    """A subprocess that calls functions, so that a crash or a lack of memory loses one call.

    The process starts at the first call, and again after a failure.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def call_function[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, all of which must be picklable. Raises WorkerError."""
        process = self._process = self._process or self._start_process()
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result, message = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            result, message = None, _describe_exit_status(process.wait())
        if message:
            self.close()  # a CUDA error persists, and an allocator may keep its memory
            raise WorkerError(message)
        return cast(Result, result)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:  # closing stdin may flush it
                process.kill()

    def _start_process(self) -> subprocess.Popen[bytes]:
        # The worker imports from this process's `sys.path` only, not from the working directory.
        environment = {**os.environ, **self._environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve_requests()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # the peers' warnings and banners
            env=environment,
        )


def _shorten_message(message: str) -> str:
    """Return `message` as one line of limited length."""
    line = " ".join(message.split())
    return line if len(line) <= _MAX_MESSAGE_LENGTH else f"{line[:_MAX_MESSAGE_LENGTH]}..."


def _describe_exit_status(status: int) -> str:
    if status >= 0:
        return f"the process exited with status {status}"
    if -status == signal.SIGKILL:
        return "the process was killed, probably because it ran out of memory"
    return f"the process crashed: {signal.strsignal(-status)}"


def serve_requests() -> None:
    """Run the subprocess of a `Worker`."""
    enable_float64_by_default()
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as responses:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a peer's output must not corrupt them
        while True:  # until the parent kills this process, or exits and causes an EOFError
            function, arguments = pickle.load(sys.stdin.buffer)
            response: tuple[Any, str | None]
            try:
                response = function(*arguments), None
            except Exception as error:
                response = None, _shorten_message(f"{type(error).__name__}: {error}")
            pickle.dump(response, responses)
            responses.flush()
