"""The headline ratios of a run: the speed of each method over that of its fastest peer."""

from benchmarks.markdown import format_ratio, format_table
from pca_xp._bench.peers import OWN_NAME
from pca_xp._bench.report import group_by

# A benchmark contributes to a row by returning one of these as the "target" of its record.
STREAM_TARGET = "A stream against `IncrementalPCA`"
SPARSE_TARGET = "Sparse input with a decaying spectrum against ARPACK"


def format_method_target(method):
    return f"`{method}` against the fastest peer"


def compute_speedups(records, device):
    """Return the speedup of each case. A peer with NumPy input stands in if `device` has none."""
    speedups = []
    for group in group_by(records, "case").values():
        own = [r["seconds"] for r in group if r["name"] == OWN_NAME and r["device"] == device]
        peers = group_by((record for record in group if record["name"] != OWN_NAME), "device")
        if own and (selected := peers.get(device) or peers.get("numpy-cpu")):
            speedups.append(min(peer["seconds"] for peer in selected) / own[0])
    return speedups


def format_targets(fit_cells, records):
    """Return the table. `fit_cells` has the text of each ratio of `fit`, by title and device."""
    cells = dict(fit_cells)
    for title, group in group_by((r for r in records if "target" in r), "target").items():
        cells[title] = {
            device: " to ".join(dict.fromkeys(map(format_ratio, (min(speedups), max(speedups)))))
            for device in group_by(group, "device")
            if (speedups := compute_speedups(group, device))
        }
    devices = list(dict.fromkeys(d for row in cells.values() for d, cell in row.items() if cell))
    rows = [[title, *map(row.get, devices)] for title, row in cells.items() if any(row.values())]
    return format_table(["Speed", *devices], rows) if rows else None
