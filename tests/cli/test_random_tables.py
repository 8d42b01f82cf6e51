"""Random valid tables are read exactly or refused, and never misread."""

import random
import re
from typing import NamedTuple

import numpy as np
import pytest

from pca_xp._cli.reading import read_table
from pca_xp._cli.reading.options import ReadOptions

pytest.importorskip("pyarrow")
pytest.importorskip("tqdm")

TITLES = ["Results", "Results, 2024", "Measurements of run 3", "My data; version 2", "# exported"]
ROW_NAME_PATTERNS = ["s{}", "Sample_{}", "2024-01-{:02}", "row-{}"]


class RandomTable(NamedTuple):
    text: str
    values: np.ndarray
    is_refusal_allowed: bool


def generate_cell(rng, kind):
    if kind == "decimal":
        return f"{rng.gauss(0, 1) * rng.choice([1, 100]):.{rng.choice([1, 2, 4])}f}"
    return str(rng.randrange(*kind))


def generate_table(rng):
    delimiter = rng.choice(",;\t| ")
    mark = "." if delimiter == "," else rng.choice(".,")
    row_count, column_count = rng.choice([2, 3, 5, 9, 35]), rng.choice([1, 2, 2, 3, 4, 6, 14])
    kinds = [(0, 10), (0, 100), (-9, 10), (100, 1000), "decimal"]
    kinds = rng.choices(rng.choice([kinds, *([kind] for kind in kinds)]), k=column_count)
    cells = [[generate_cell(rng, kind) for kind in kinds] for _ in range(row_count)]
    rows = [[cell.replace(".", mark) for cell in row] for row in cells]
    has_header, has_row_names = rng.random() < 0.6, rng.random() < 0.3
    header = [rng.choice(["x{}", "Feature_{}", "é{}"]).format(i) for i in range(column_count)]
    if has_row_names:
        pattern = rng.choice(ROW_NAME_PATTERNS + ["Site {}"] * (delimiter != " "))
        rows = [[pattern.format(index + 1), *row] for index, row in enumerate(rows)]
        header = [*rng.choice([["name"], [""], []]), *header]
    lines = [delimiter.join(row) for row in [header] * has_header + rows]
    for _ in range(rng.choice([0, 0, 1, 3])):
        blank_line = rng.choice(["", "  ", delimiter * (len(rows[0]) - 1)])
        lines.insert(rng.randrange(len(lines) + 1), blank_line)
    if rng.random() < 0.3:
        # Split at spaces, "Results, 2024" would be a valid row of a name and a number.
        titles = [title for title in TITLES if delimiter != " " or not title[-1].isdigit()]
        lines[:0] = [rng.choice(titles), *[""] * rng.randrange(2)]
    # The only comma in "x\n1,5" is ambiguous: this may also be a title above two columns.
    is_ambiguous = len(header) == 1 and "," in "".join(map(delimiter.join, rows))
    return RandomTable(
        rng.choice(["\n", "\r\n"]).join([*lines, ""]),
        np.array(cells, float),
        is_ambiguous or not (has_header and delimiter in ",\t"),
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_table_is_read_exactly_or_refused(tmp_path, seed):
    rng, path, failures, refusal_count = random.Random(seed), tmp_path / "table.csv", [], 0
    for _ in range(510):
        table = generate_table(rng)
        path.write_bytes(table.text.encode())
        try:
            if not np.array_equal(read_table(path, ReadOptions()).values, table.values):
                failures.append(("misread", table.text[:200]))
        except ValueError as error:
            refusal_count += 1
            if not (table.is_refusal_allowed and re.search(r"--[a-z]", str(error))):
                failures.append((str(error), table.text[:200]))
    assert not failures
    assert refusal_count < 51
