"""Time one workload with every implementation on every device, one subprocess at a time."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from pca_xp._bench import tasks
from pca_xp._bench.devices import DEVICE_TYPES, is_gpu
from pca_xp._bench.peers import (
    Implementation,
    compute_competitive_flops,
    find_import_error,
    is_installed,
    list_candidates,
)
from pca_xp._bench.report import Record
from pca_xp._bench.timing import TimeBudget
from pca_xp._bench.worker import Worker, WorkerError, shorten_message
from pca_xp._bench.workloads import Workload
from pca_xp._core.dtype_limits import HostArray

BUDGET = TimeBudget(seconds=0.2, max_repeated_seconds=10.0, pause_seconds=0.12)
# A solver is skipped as too slow only above these operation counts.
_CPU_FLOP_LIMIT, _GPU_FLOP_LIMIT = 2.5e11, 2.5e13
# Most machines lack these, so their absence is not reported.
_UNCOMMON_DEVICE_TYPES = ("mps", "xpu", "tpu")
_TRANSFER_BUDGET = BUDGET._replace(seconds=0.02, pause_seconds=0.0)


@dataclass
class Comparison:
    """The results for a workload whose data are in a file."""

    workload: Workload
    records: list[Record] = field(default_factory=list)  # fastest first
    skipped: list[Record] = field(default_factory=list)  # a name, a device or both, and a reason
    failed: list[Record] = field(default_factory=list)  # likewise
    gpu_names: dict[str, str | None] = field(default_factory=dict)  # by device


# Takes the label of the next step, the count of finished steps, and the count of all steps.
type ProgressCallback = Callable[[str, int, int], None]


def compare_implementations(workload: Workload, report_progress: ProgressCallback) -> Comparison:
    return _Runner(Comparison(workload), report_progress).run_comparison()


@dataclass
class _Runner:
    comparison: Comparison
    report_progress: ProgressCallback
    true_variances: HostArray | None = None
    finished_count: int = 0
    step_count: int = 1  # the reference, then each implementation on each device

    def run_comparison(self) -> Comparison:
        plans = {}
        for library, device_types in DEVICE_TYPES.items():
            if library == "jax" and self.comparison.workload.is_sparse:
                self._record_skip(library, None, "does not accept sparse data")
            elif is_installed(library):
                plans[library] = [f"{library}-{device_type}" for device_type in device_types]
            else:
                self._record_skip(library, None, "not installed")
        devices = [device for plan in plans.values() for device in plan]
        self.step_count += sum(len(list_candidates(d)) for d in devices if not is_gpu(d))
        self._compute_reference()
        for library, plan in plans.items():
            with closing(Worker(_create_environment(library))) as worker:
                for device in plan:
                    if self._probe_device(worker, device):
                        self._measure_device(worker, device)
        self._skip_missing_peers()
        self.comparison.records.sort(key=lambda record: record["seconds"])
        return self.comparison

    def _compute_reference(self) -> None:
        self._start_step("float64 reference")
        with closing(Worker({})) as worker:
            try:
                workload = self.comparison.workload
                self.true_variances = worker.call_function(tasks.compute_reference, workload)
            except WorkerError as error:
                self._record_failure("float64 reference", None, error)

    def _probe_device(self, worker: Worker, device: str) -> bool:
        try:
            reason, gpu_name = worker.call_function(tasks.probe_device, device)
        except WorkerError as error:
            reason = str(error)
        if reason and not device.endswith(_UNCOMMON_DEVICE_TYPES):
            self._record_skip(None, device, shorten_message(reason))
        if not reason and is_gpu(device):
            self.comparison.gpu_names[device] = gpu_name
            self.step_count += len(list_candidates(device))
        return not reason

    def _measure_device(self, worker: Worker, device: str) -> None:
        workload = self.comparison.workload
        try:
            transfer_seconds = worker.call_function(
                tasks.measure_transfer, workload, device, _TRANSFER_BUDGET
            )
        except WorkerError as error:  # so no implementation can have the data
            self._record_failure("transfer", device, error)
            self.finished_count += len(list_candidates(device))
            return
        for implementation in list_candidates(device):
            self._start_step(f"{implementation.name} on {device}")
            try:
                if record := self._measure_implementation(worker, device, implementation):
                    self.comparison.records.append(record | {"transfer_seconds": transfer_seconds})
            except WorkerError as error:
                self._record_failure(implementation.name, device, error)

    def _measure_implementation(
        self, worker: Worker, device: str, implementation: Implementation
    ) -> Record | None:
        if not is_installed(implementation.module):
            return None
        workload = self.comparison.workload
        flop_limit = _GPU_FLOP_LIMIT if is_gpu(device) else _CPU_FLOP_LIMIT
        max_flops = max(flop_limit, compute_competitive_flops(workload))
        if reason := implementation.find_skip_reason(workload, max_flops, device):
            self._record_skip(implementation.name, device, reason)
            return None
        if message := worker.call_function(find_import_error, implementation.module):
            self._record_skip(
                implementation.library, None, shorten_message(f"ImportError: {message}")
            )
            return None
        measured = worker.call_function(
            tasks.measure_implementation,
            *(implementation, workload, device, self.true_variances, BUDGET),
        )
        return implementation.create_record(device) | measured

    def _skip_missing_peers(self) -> None:
        for library, device_types in DEVICE_TYPES.items():
            for candidate in list_candidates(f"{library}-{device_types[0]}"):
                if candidate.module not in DEVICE_TYPES and not is_installed(candidate.module):
                    self._record_skip(candidate.library, None, "not installed")

    def _start_step(self, label: str) -> None:
        self.report_progress(label, self.finished_count, self.step_count)
        self.finished_count += 1

    def _record_skip(self, name: str | None, device: str | None, reason: str) -> None:
        entry = {"name": name, "device": device, "reason": reason}
        if entry not in self.comparison.skipped:
            self.comparison.skipped.append(entry)

    def _record_failure(self, name: str, device: str | None, error: WorkerError) -> None:
        self.comparison.failed.append({"name": name, "device": device, "reason": str(error)})


def _create_environment(library: str) -> dict[str, str]:
    # scikit-learn's dispatch requires the first. The second stops JAX from reserving the GPU.
    variables = {"SCIPY_ARRAY_API": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {} if library == "numpy" else variables
