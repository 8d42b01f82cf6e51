"""Turn a run into Markdown tables and a chart: `python -m benchmarks.report RUN.json`."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import format_ratio, format_table
from benchmarks.targets import format_targets
from benchmarks.workloads import list_headline_workloads
from pca_xp._bench.peers import OWN_NAME
from pca_xp._bench.report import (
    DARK_COLOR,
    LIGHT_COLOR,
    create_ranking,
    format_error,
    format_memory,
    format_time,
    group_by,
    is_accurate,
)

DEFAULT_PEER_NAME = "scikit-learn auto"
BARE_PRODUCT_NAME = "bare product"


class Comparison(NamedTuple):
    """The records of one workload on one device."""

    own: dict
    default_peer: dict | None
    best_peer: dict | None  # the fastest accurate one
    bare_product: dict | None

    @classmethod
    def from_records(cls, records):
        by_name = {record["name"]: record for record in records}
        peers = [r for r in records if not r["name"].startswith(OWN_NAME) and "error" in r]
        best = min(filter(is_accurate, peers), key=lambda peer: peer["seconds"], default=None)
        return cls(
            by_name[OWN_NAME], by_name.get(DEFAULT_PEER_NAME), best, by_name.get(BARE_PRODUCT_NAME)
        )

    def compute_speedup(self, peer_field):
        peer = getattr(self, peer_field)
        return peer["seconds"] / self.own["seconds"] if peer else None


def select_best(records):
    """Return the fastest record of each measurement, in the order of the first repetition."""
    groups = defaultdict(list)
    for record in records:
        groups[record["section"], record["case"], record["name"], record["device"]].append(record)
    return [min(group, key=lambda record: record["seconds"]) for group in groups.values()]


def create_comparisons(records):
    """Return a `Comparison` by device and workload."""
    fits = [record for record in records if record["section"] == "fit"]
    return {
        device: {
            case: Comparison.from_records(group)
            for case, group in group_by(device_records, "case").items()
            if any(record["name"] == OWN_NAME for record in group)
        }
        for device, device_records in group_by(fits, "device").items()
    }


def list_headline_names(device):
    return [workload.name for workload in list_headline_workloads(device)]


def compute_mean_speedup(device, comparisons, peer_field):
    """Return the geometric mean over the headline workloads, or None if one is missing."""
    names = list_headline_names(device)
    ratios = [
        name in comparisons and comparisons[name].compute_speedup(peer_field) for name in names
    ]
    return statistics.geometric_mean(ratios) if all(ratios) else None


def _format_worst_speedup(comparisons):
    speedups = {
        case: c.compute_speedup("best_peer") for case, c in comparisons.items() if c.best_peer
    }
    case = min(speedups, key=speedups.get, default=None)
    return case and f"{format_ratio(speedups[case])} ({case})"


def _format_headline_ratios(records):
    by_device = create_comparisons(records).items()
    fit_cells = {
        f"`fit` against {peer}, geometric mean": {
            device: format_ratio(compute_mean_speedup(device, c, field)) for device, c in by_device
        }
        for peer, field in [
            ("the fastest accurate peer", "best_peer"),
            ("scikit-learn's default", "default_peer"),
        ]
    }
    fit_cells["`fit` against the fastest accurate peer, worst workload"] = {
        device: _format_worst_speedup(comparisons) for device, comparisons in by_device
    }
    return format_targets(fit_cells, records)


def _format_summary(device, comparisons):
    header = ["Workload", "Data", "Solver", "ms", "Error", "Extra MB", "Bare product, ms"]
    header += [
        "Against scikit-learn's default",
        "Its error",
        "Against the best accurate peer",
        "Peer",
    ]
    rows = [
        [
            *(
                case,
                c.own["shape"],
                c.own["solver"],
                format_time(c.own),
                format_error(c.own),
                format_memory(c.own),
            ),
            *(format_time(c.bare_product), format_ratio(c.compute_speedup("default_peer"))),
            *(format_error(c.default_peer), format_ratio(c.compute_speedup("best_peer"))),
            c.best_peer and c.best_peer["name"],
        ]
        for case, c in comparisons.items()
    ]
    default, best = (
        format_ratio(compute_mean_speedup(device, comparisons, field))
        for field in ("default_peer", "best_peer")
    )
    if default or best:
        title = f"**Geometric mean of the first {len(list_headline_names(device))}**"
        rows.append([title, *[""] * 6, default, "", best, ""])
    if not any(c.default_peer or c.best_peer for c in comparisons.values()):
        return format_table(header[:7], [row[:7] for row in rows])
    return format_table(header, rows)


def _format_section(records):
    """Format the records of each case, relative to its first."""
    rows = []
    for case, case_records in group_by(records, "case").items():
        for device, group in group_by(case_records, "device").items():
            for record in group:
                is_first = record is group[0]
                relative = "" if is_first else format_ratio(record["seconds"] / group[0]["seconds"])
                labels = (case, device) if is_first else ("", "")
                measured = format_time(record), relative, format_memory(record), record.get("note")
                rows.append([*labels, record["name"], *measured])
    return format_table(["Case", "Input", "Call", "ms", "Relative time", "Extra MB", "Note"], rows)


def format_tables(records, *, with_rankings=True):
    sections = group_by(records, "section")
    fits = group_by(sections.pop("fit", []), "case")
    parts = [
        f"## fit, {d}\n\n{_format_summary(d, c)}" for d, c in create_comparisons(records).items()
    ]
    parts += [f"## {name}\n\n{_format_section(group)}" for name, group in sections.items()]
    for case, group in fits.items() if with_rankings else ():
        shapes = "; ".join(dict.fromkeys(record["shape"] for record in group if "shape" in record))
        parts.append(f"## Every implementation on {case}\n\n{shapes}. Fastest first.")
        parts.append(format_table(*create_ranking(group)))
    if ratios := _format_headline_ratios(records):
        parts.append(f"## Headline ratios\n\n{ratios}")
    return "\n\n".join(parts)


def draw_chart(records, caption, path):
    """Draw the speedups, and return whether any device had every headline workload."""
    from matplotlib.figure import Figure

    panels = {
        device: (comparisons, mean)
        for device, comparisons in create_comparisons(records).items()
        if (mean := compute_mean_speedup(device, comparisons, "best_peer"))
    }
    if not panels:
        return False
    figure = Figure(figsize=(5 * len(panels) + 1, 4.8), layout="constrained")
    axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for ax, (device, (comparisons, mean)) in zip(axes, panels.items(), strict=True):
        ratios = {
            case: c.compute_speedup("best_peer") for case, c in comparisons.items() if c.best_peer
        }
        colors = [
            DARK_COLOR if case in list_headline_names(device) else LIGHT_COLOR for case in ratios
        ]
        ax.barh(list(ratios), ratios.values(), color=colors)
        for case, ratio in ratios.items():  # right of the line at 1, which would cross the label
            ax.text(max(ratio, 1), case, f" {ratio:.1f}×", va="center")
        ax.axvline(1, color="black", linewidth=1)
        ax.set_title(f"{device}: {mean:.1f}× (mean of the dark bars)")
        ax.set_xlabel("Speed of fit (the fastest accurate peer = 1)")
        ax.spines[["top", "right"]].set_visible(False)
        ax.margins(x=0.1)
    axes[0].invert_yaxis()
    figure.supxlabel(caption, fontsize=8, color="dimgray")
    figure.savefig(path, dpi=130)
    return True


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="written by --benchmark-json")
    parser.add_argument("--to", type=Path, default=Path("docs"), help="the output directory")
    arguments = parser.parse_args(argv)
    try:
        run = json.loads(arguments.run.read_text("utf-8"))
        records = select_best(
            {**b["extra_info"], "seconds": b["stats"]["min"]} for b in run["benchmarks"]
        )
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{arguments.run} is not a file from --benchmark-json ({error}).")
    machine = run["machine_info"]
    hardware = f"{machine['cpu']['count']} cores of {machine['cpu']['brand_raw']}"
    suffix = "-gpu" if "gpu" in machine else ""
    if suffix:
        hardware = f"one {machine['gpu']} and {hardware}"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    chart_name = f"benchmark-chart{suffix}.png"
    has_chart = draw_chart(records, hardware, arguments.to / chart_name)
    seed = machine.get("draw")
    draw_note = "" if seed is None else f"The shapes are those of `--draw {seed}`. "
    page = [
        f"# Benchmark results on a {'GPU' if suffix else 'CPU'}",
        f"Measured on {hardware}, with Python {machine['python_version']}, {versions}. "
        f"{draw_note}[Benchmarks](benchmarks.md) gives the method and the command that writes "
        "this page.",
        *([f"![Speed against the fastest accurate peer]({chart_name})"] if has_chart else []),
        format_tables(records, with_rankings=False),  # the JSON file has every peer's time
    ]
    (arguments.to / f"benchmark-results{suffix}.md").write_text("\n\n".join(page) + "\n", "utf-8")


if __name__ == "__main__":
    main()
