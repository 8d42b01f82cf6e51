"""Turn the JSON of the GPU check into Markdown: `python -m benchmarks.gpu_check.tables FILE`."""

import argparse
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import format_ratio, format_table
from pca_xp._bench.peers import OWN_NAME
from pca_xp._bench.report import format_error, format_time, group_by, is_accurate

_TITLES = {
    "fit": "`fit`",
    "transform": "`transform`",
    "stream": "A stream of bfloat16 activations",
    "batched": "Batched fits",
    "host": "`fit` of a NumPy array with `device=`",
}
_LIBRARY_NAMES = {"torch": "PyTorch", "cupy": "CuPy"}
_HEADER = "Case", "Input", "ms", "In kernels", "Launches", "Error", "Fastest accurate peer"


class Comparison(NamedTuple):
    own: dict
    peer: dict | None  # the fastest accurate one

    @property
    def speedup(self):
        return self.peer and self.peer["seconds"] / self.own["seconds"]

    @property
    def library(self):
        return _LIBRARY_NAMES[self.own["device"].partition("-")[0]]


def list_comparisons(records):
    comparisons = []
    for case_records in group_by(records, "case").values():
        for own, *peers in group_by(case_records, "device").values():
            assert own["name"] == OWN_NAME
            accurate = [peer for peer in peers if "error" not in peer or is_accurate(peer)]
            fastest = min(accurate, key=lambda peer: peer["seconds"], default=None)
            comparisons.append(Comparison(own, fastest))
    return comparisons


def format_comparisons(comparisons):
    rows = [
        [
            *(c.own["case"], c.library, format_time(c.own), format_time(c.own, "kernel_seconds")),
            *(str(c.own.get("launch_count", "")), format_error(c.own), c.peer and c.peer["name"]),
            *(format_time(c.peer), format_ratio(c.speedup)),
        ]
        for c in comparisons
    ]
    return format_table([*_HEADER, "Its ms", "Speed"], rows)


def format_summary(comparisons_by_section):
    libraries, rows = list(_LIBRARY_NAMES.values()), []
    for section, comparisons in comparisons_by_section.items():
        speedups = [
            [c.speedup for c in comparisons if c.peer and c.library == n] for n in libraries
        ]
        summaries = {"geometric mean": statistics.geometric_mean, "worst case": min}
        for label, summarize in summaries.items() if len(comparisons) > 1 else [("", min)]:
            cells = [format_ratio(summarize(values)) if values else "" for values in speedups]
            rows.append([", ".join(filter(None, (_TITLES[section], label))), *cells])
    fits = group_by(
        (comparison.own for comparison in comparisons_by_section.get("fit", ())), "case"
    )
    pairs = [pair for pair in fits.values() if len(pair) == 2]
    if ratios := [cupy["seconds"] / torch["seconds"] for torch, cupy in pairs]:
        mean, worst = statistics.geometric_mean(ratios), max(ratios)
        title = "CuPy's `fit` time over PyTorch's: geometric mean, and worst case"
        rows.append([title, "", f"{mean:.2f}, {worst:.2f}"])
    return format_table(["Speed against the fastest accurate peer", *libraries], rows)


def format_tables(results):
    sections, machine = group_by(results["records"], "section"), results.get("machine", {})
    versions = ", ".join(f"{name} {v}" for name, v in machine.get("versions", {}).items())
    parts = [
        "# Results of the GPU check",
        "`python -m benchmarks.gpu_check` measured these figures at commit "
        f"`{results['commit']}`, in {results.get('seconds')} s.\n"
        "[Benchmarks](benchmarks.md#the-gpu-check) describes the workloads and the method.",
        f"- GPU: {machine.get('gpu')}\n"
        f"- Host: {machine.get('cpu')}, {machine.get('cpu_count')} cores\n"
        f"- Packages: {versions}",
    ]
    if "tests" in sections:
        counts = (
            f"{sections['tests'][-1].get(o, 0):,} {o}" for o in ("passed", "failed", "skipped")
        )
        parts[-1] += f"\n- GPU tests: {', '.join(counts)}"
    comparisons = {name: list_comparisons(sections[name]) for name in _TITLES if name in sections}
    parts += ["## Summary", format_summary(comparisons)]
    for section, section_comparisons in comparisons.items():
        parts += [f"## {_TITLES[section]}", format_comparisons(section_comparisons)]
    if "failure" in sections:
        parts += ["## Failures", "\n".join(f"- `{r['case']}`" for r in sections["failure"])]
    return "\n\n".join(parts) + "\n"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the output of python -m benchmarks.gpu_check")
    parser.add_argument("--to", type=Path, default=Path("docs/gpu-results.md"))
    arguments = parser.parse_args(argv)
    arguments.to.write_text(format_tables(json.loads(arguments.file.read_text("utf-8"))), "utf-8")


if __name__ == "__main__":
    main()
