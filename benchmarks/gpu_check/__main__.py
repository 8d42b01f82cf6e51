"""Time pca_xp beside its peers on a GPU, run the GPU tests, and write the results as JSON.

Each stage runs in its own process, and the file is rewritten after each result, so a crash or a
timeout loses only the rest of that stage.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.gpu_check.tables import format_tables
from pca_xp._storage.files import write_atomically

STAGES = "torch", "cupy", "tests"
SECTIONS = "fit", "stream", "batched", "host"


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("benchmark-results-gpu.json"))
    add("--timeout", type=float, default=470, help="seconds for all stages (default: 470)")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="what to time")
    add("--workloads", nargs="+", help="the names of the fit workloads to time (default: all)")
    add("--no-peers", action="store_true", help="time only pca_xp")
    add("--commit", help="the commit to record, for a copy of the tree without .git")
    add("--dry-run", action="store_true", help="run at toy sizes on the CPU")
    return parser.parse_args(argv)


def get_commit():
    command = "git", "describe", "--always", "--dirty", "--exclude=*"
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def iterate_records(stage, arguments, deadline):
    """Yield the records of one stage, and then a failure if it has crashed or timed out."""
    from benchmarks.gpu_check.worker import run_stage

    receiver, sender = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=run_stage, args=(stage, arguments, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            yield receiver.recv()
        message = f"The timeout of {arguments.timeout:g} s expired."
    except EOFError:
        process.join()
        message = process.exitcode and f"The process exited with status {process.exitcode}."
    finally:
        if process.is_alive():
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
    if message:
        yield {"section": "failure", "case": stage, "message": message}


def main(argv=None):
    arguments, start = parse_arguments(argv), time.monotonic()
    results = {"commit": arguments.commit or get_commit(), "records": []}
    for stage in arguments.stages:
        if stage == "cupy" and arguments.dry_run:
            continue
        for record in iterate_records(stage, arguments, start + arguments.timeout):
            if record["section"] == "machine":
                results["machine"] = record
            else:
                results["records"].append(record)
            results["seconds"] = round(time.monotonic() - start)
            with write_atomically(arguments.output) as path:
                path.write_text(json.dumps(results, indent=1), "utf-8")
    failures = [record for record in results["records"] if record["section"] == "failure"]
    for failure in failures:
        print(f"FAILED {failure['case']}: {failure['message']}", file=sys.stderr)
    print(format_tables(results))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
