"""The command on CSV files: beside pandas and scikit-learn, and at ten times the size."""

import functools
import io
import re
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
pytest.importorskip("sklearn")

SCRIPTS = {
    "pca-xp fit": "from pca_xp._cli import main; assert not main(['fit', path, '-k', '2'])",
    "pandas and scikit-learn": (
        "import pandas, sklearn.decomposition as d; d.PCA(2).fit(pandas.read_csv(path))"
    ),
}
CASES = [
    (2_120_000, 50, "pca-xp fit"),
    (2_120_000, 50, "pandas and scikit-learn"),
    (212_000, 50, "pca-xp fit"),
    (200, 10_000, "pca-xp fit"),
    (200, 100_000, "pca-xp fit"),
]


@pytest.fixture(scope="module")
def write_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("command") / "x.csv"

    @functools.lru_cache(maxsize=1)
    def write_csv(row_count, column_count):
        part_row_count, part = min(row_count, 10_000), io.StringIO()
        values = np.random.default_rng(0).normal(size=(part_row_count, column_count))
        np.savetxt(part, values / np.arange(1, column_count + 1) ** 0.5, "%.6f", ",")
        lines = part.getvalue().splitlines(keepends=True)
        with path.open("w") as file:
            print(*(f"x{index}" for index in range(column_count)), sep=",", file=file)
            file.writelines(lines[index % part_row_count] for index in range(row_count))
        return path

    yield write_csv
    path.unlink(missing_ok=True)


def run_script(script, path):
    """Return the peak resident memory of a new process as a note, where Linux reports it."""
    lines = f"path = {str(path)!r}", script, "print(open('/proc/self/status').read())"
    code = "\n".join(lines if sys.platform == "linux" else lines[:2])
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    match = re.search(r"VmHWM:\s*(\d+)", output)
    return match and f"the process peaks at {int(match[1]) * 1024 / 1e6:,.0f} MB"


@pytest.mark.parametrize(("row_count", "column_count", "name"), CASES)
def test_csv(measure, size, write_csv, row_count, column_count, name):
    if size.shrink_factor > 1 and row_count < CASES[0][0]:
        pytest.skip("start-up would hide the growth")
    row_count = int(row_count / size.shrink_factor**2)
    path = write_csv(row_count, column_count)
    case = f"a CSV file of {row_count:,} × {column_count:,} ({path.stat().st_size / 1e6:,.0f} MB)"
    measure(
        lambda: run_script(SCRIPTS[name], path),
        "Plots and the command",
        f"{case}, with start-up",
        name,
        describe=lambda note: {"note": note},
    )
