"""Records as text and as a chart: the ranking, the recommendation, and what was not timed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pca_xp._core.errors import import_optional_dependency

MAX_ACCURATE_ERROR = 1e-3
DARK_COLOR, LIGHT_COLOR = "#1f6fb2", "#a9c4db"
_MAX_TITLE_LINE_LENGTH = 80

# One measurement. It has a name, a device, seconds and memory; a fit has an error and a solver too.
type Record = dict[str, Any]
type Rows = Sequence[Sequence[str | None]]


def is_accurate(record: Record) -> bool:
    return record.get("error") is not None and record["error"] <= MAX_ACCURATE_ERROR


def group_by(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def format_time(record: Record | None, key: str = "seconds") -> str:
    """Return the time in milliseconds, without the unit."""
    if not record or key not in record:
        return ""
    milliseconds = record[key] * 1e3
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def format_error(record: Record | None) -> str:
    return f"{record['error']:.0e}" if record and record.get("error") is not None else ""


def format_memory(record: Record) -> str:
    return "" if record["memory"] is None else f"{record['memory'] / 1e6:,.0f}"


def escape_unprintable(text: str) -> str:
    """Escape control characters and undecodable bytes, which terminals, SVG and fonts mishandle."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_label(record: Record) -> str:
    return " on ".join(filter(None, (record["name"], record["device"])))


def create_ranking(records: Iterable[Record]) -> tuple[list[str], Rows]:
    """Return the header and the rows of a table of fits, fastest first, without empty columns."""
    ranked = sorted(records, key=lambda record: record["seconds"])
    columns = {
        "Library": [record.get("library", record["name"]) for record in ranked],
        "Device": [record["device"] for record in ranked],
        "Solver": [_format_solver(record) for record in ranked],
        "Fit ms": [format_time(record) for record in ranked],
        "Quartiles": [_format_spread(record) for record in ranked],
        "Transform ms": [format_time(record, "transform_seconds") for record in ranked],
        "Transfer ms": [_format_transfer_time(record) for record in ranked],
        "Peak MB": [format_memory(record) for record in ranked],
        "Error": [format_error(record) for record in ranked],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    return list(columns), list(zip(*columns.values(), strict=True))


def format_omissions(title: str, entries: Iterable[Record]) -> list[str]:
    """Return a line for each distinct reason among `entries`."""
    return [
        f"{title} {', '.join(map(format_label, group))}: {reason}"
        for reason, group in group_by(entries, "reason").items()
    ]


def format_recommendation(records: Sequence[Record]) -> str:
    """Return one line that names the fastest accurate fit. `records` must not be empty."""
    ranked = sorted(records, key=lambda record: record["seconds"])
    accurate = [record for record in ranked if is_accurate(record)]
    if ranked[0]["error"] is None:
        return f"Use {format_label(ranked[0])}: the fastest fit. Its accuracy was not checked."
    if not accurate:
        best = min(ranked, key=lambda record: record["error"])
        return (
            f"Use {format_label(best)}: the smallest error, {format_error(best)}. No fit is "
            f"within {MAX_ACCURATE_ERROR:.1%} of the reference; try --dtype float64."
        )
    best = accurate[0]
    line = (
        f"Use {format_label(best)}: the fastest fit with an error within {MAX_ACCURATE_ERROR:.1%}"
    )
    if other := next((r for r in accurate if r["library"] != best["library"]), None):
        speedup = other["seconds"] / best["seconds"]
        line += f", {speedup:.1f} times the speed of {format_label(other)}"
        if other["q1_seconds"] <= best["q3_seconds"]:
            line += " (their times overlap)"
    best_from_host = min(
        accurate, key=lambda record: record["seconds"] + record["transfer_seconds"]
    )
    if best_from_host is not best:
        line += f". Including the transfer from NumPy, {format_label(best_from_host)} is faster"
    return f"{line}."


def draw_ranking(records: Sequence[Record], title_lines: Sequence[str], path: Path) -> None:
    """Write the fit time of each record, in order. The title is never interpreted as markup."""
    figure_class = import_optional_dependency("matplotlib.figure", "plot").Figure
    figure = figure_class((9, 1.8 + 0.28 * len(records)), layout="constrained")
    ax = figure.subplots()
    medians = [1e3 * record["seconds"] for record in records]
    whiskers = [
        [1e3 * (record["seconds"] - record["q1_seconds"]) for record in records],
        [1e3 * (record["q3_seconds"] - record["seconds"]) for record in records],
    ]
    colors = [DARK_COLOR if is_accurate(record) else LIGHT_COLOR for record in records]
    bars = ax.barh([*map(format_label, records)], medians, xerr=whiskers, color=colors)
    ax.bar_label(bars, [*map(_format_bar_label, records)], padding=3, fontsize="small")
    ax.set_xlabel("Median fit time in ms, and its quartiles (dark bars are accurate)")
    ax.set_xlim(0, 1.25e3 * max(record["q3_seconds"] for record in records))  # room for labels
    ax.set_ylim(len(records) - 0.4, -0.6)
    ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle("\n".join(map(_format_title_line, title_lines)), parse_math=False, usetex=False)
    figure.savefig(path, dpi=130)


def _format_bar_label(record: Record) -> str:
    has_large_error = record["error"] is not None and not is_accurate(record)
    return format_time(record) + (f", error {format_error(record)}" if has_large_error else "")


def _format_title_line(text: str) -> str:
    line = escape_unprintable(text)
    return line if len(line) <= _MAX_TITLE_LINE_LENGTH else f"{line[:_MAX_TITLE_LINE_LENGTH]}..."


def _format_solver(record: Record) -> str:
    requested, selected = record.get("requested_solver"), record.get("solver")
    return f"auto: {selected}" if requested == "auto" and selected else selected or requested or ""


def _format_transfer_time(record: Record) -> str:
    return f"{record['transfer_seconds'] * 1e3:,.2f}" if "transfer_seconds" in record else ""


def _format_spread(record: Record) -> str:
    if record.get("round_count", 1) == 1:
        return ""
    return f"{format_time(record, 'q1_seconds')}-{format_time(record, 'q3_seconds')}"
