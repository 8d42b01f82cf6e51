"""Identifiers, text columns and totals are recognized by their values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytest.importorskip("pyarrow")

X = np.random.default_rng(0).uniform(10, 90, (12, 3)).round(1)
GAPS = [3, 4, 9, 17, 18, 40, 41, 77, 90, 102, 103, 250]
SHUFFLED = [7, 3, 12, 1, 9, 5, 11, 2, 8, 4, 10, 6]
COUNTS = [150_000 + 9_973 * number for number in SHUFFLED]


def format_csv(header, *columns):
    rows = zip(*columns, strict=True)
    return "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)])


def format_named_rows(values):
    return format_csv("site,a,b,c", [f"s{index}" for index in range(len(values))], *values.T)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("#", range(1, 13)),
        ("Plot", range(12)),
        ("Year", range(2001, 2013)),
        ("Plot", GAPS),
        ("Plot", SHUFFLED),
        ("account", [count * 7001 for count in COUNTS]),
        ("patient_id", COUNTS),
        ("GeneID", [5, 5, *SHUFFLED[2:]]),
    ],
)
def test_identifier_names_the_rows_unless_it_is_selected(read_text, name, column):
    table = read_text(text := format_csv(f"{name},a,b,c", column, *X.T))
    assert_array_equal(table.values, X)
    assert f"--columns includes it): {name!r}" in table.format_report()
    assert table.passthrough_columns.to_pydict() == {name: [*map(str, column)]}
    assert_array_equal(read_text(text, selected_columns=["1-"]).values, np.c_[column, X])


def test_counter_between_features_names_the_rows(read_text):
    table = read_text(format_csv("a,n,b,c", X[:, 0], range(12), *X.T[1:]))
    assert_array_equal(table.values, X)
    assert table.passthrough_columns.to_pydict() == {"n": list(range(12))}


@pytest.mark.parametrize("name", ["platelet number", "paid", "index", "acid"])
@pytest.mark.parametrize("position", [0, 3])
def test_measurement_is_a_feature_whatever_its_name(read_text, name, position):
    names, columns = ["a", "b", "c"], list(X.T)
    names.insert(position, name), columns.insert(position, COUNTS)
    assert read_text(format_csv(",".join(names), *columns)).feature_names == names


def test_first_column_is_a_feature_if_every_column_increases(read_text):
    assert read_text(format_csv("a,b", GAPS, np.sort(X[:, 0]))).feature_names == ["a", "b"]


def test_column_that_stops_counting_is_a_feature(read_text):
    column = [*range(100_000), 5]
    table = read_text(format_csv("a,b", [number % 7 for number in column], column))
    assert_array_equal(table.values[:, 1], column)


@pytest.mark.parametrize("axis", [GAPS, np.linspace(4000, 400, 12).round(2)])
def test_ordered_first_column_names_the_transposed_features(read_text, axis):
    table = read_text(format_csv("nm,s1,s2,s3", axis, *X.T), transpose=True)
    assert_array_equal(table.values, X.T)
    assert table.feature_names == [*map(str, axis)]


@pytest.mark.parametrize("names", [[*SHUFFLED[1:], "1ica"], [*range(1, 11), "X", "Y"]])
def test_integers_and_text_in_the_first_column_are_row_names(read_text, names):
    table = read_text(format_csv("name,a,b,c", names, *X.T))
    assert_array_equal(table.values, X)
    assert table.passthrough_columns["name"].to_pylist() == [*map(str, names)]


@pytest.mark.parametrize("cell", ["lots", "about 7", "n.d."])
def test_text_among_unordered_integers_is_an_error(read_text, cell):
    with pytest.raises(ValueError, match=f"line 13, column 'n' contains '{cell}'"):
        read_text(format_csv("n,a,b,c", [*SHUFFLED[1:], cell], *X.T))


@pytest.mark.parametrize("start", [0, 100_000, 200_000])
def test_text_in_a_numeric_column_is_an_error_wherever_it_is(read_text, start):
    cells = ["2.5"] * 200_000
    cells[start:start] = ["pending"] * 30_000
    with pytest.raises(ValueError, match=f"line {start + 2}, column 'b' contains 'pending'"):
        read_text(format_csv("a,b", ["1.5"] * len(cells), cells))


@pytest.mark.parametrize("first_cell", ["", "7"])
def test_column_of_mostly_text_is_skipped_wherever_the_text_is(read_text, first_cell):
    cells = [first_cell] * 70_000 + ["note"] * 80_000
    values = np.random.default_rng(0).integers(0, 9, (len(cells), 2))
    table = read_text(format_csv("a,remark,b", values[:, 0], cells, values[:, 1]))
    assert table.skip_reasons == {"remark": "text"}
    assert_array_equal(table.values, values)


@pytest.mark.parametrize("name", ["All", "Overall", "Total (n=5)", ""])
@pytest.mark.parametrize("function", [np.sum, np.mean])
def test_total_is_dropped_whatever_its_name(read_text, name, function):
    summary = function(X, axis=0).round(1)
    text = format_named_rows(X) + ",".join([name, *map(str, summary)])
    table = read_text(text)
    assert_array_equal(table.values, X)
    assert table.notes[0].startswith("Dropped line 14: the total")
    assert_array_equal(read_text(text, keeps_totals=True).values, [*X, summary])


@pytest.mark.parametrize("row_count", [12, 5000])
@pytest.mark.parametrize("layout", ["first", "sum and mean", "rate", "rounded"])
def test_layouts_of_totals_are_dropped(read_text, layout, row_count):
    exact = np.random.default_rng(0).uniform(10, 90, (row_count, 3))
    values = exact.round(1)
    sums, means = values.sum(axis=0).round(1), values.mean(axis=0).round(2)
    rows = {
        "first": [sums, *values],
        "sum and mean": [*values, sums, means],
        "rate": [*values, [*sums[:2], 51.3]],
        "rounded": [*values, exact.sum(axis=0).round(1)],
    }[layout]
    assert_array_equal(read_text(format_named_rows(np.array(rows))).values, values)


def test_total_below_a_counter_is_dropped(read_text):
    text = "n,name,a,b\n1,v,1,2\n2,w,3,1\n3,x,2,4\n4,y,1,3\n5,z,2,2\n,Total,9,12\n"
    assert read_text(text).values.tolist() == [[1, 2], [3, 1], [2, 4], [1, 3], [2, 2]]


def test_total_column_is_not_a_transposed_sample(read_text):
    text = format_csv("gene,s1,s2,s3,All", [f"g{n}" for n in GAPS], *X.T, X.sum(axis=1).round(1))
    table = read_text(text, transpose=True)
    assert_array_equal(table.values, X.T)
    assert table.passthrough_columns[""].to_pylist() == ["s1", "s2", "s3"]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (format_named_rows(np.insert(X, 5, X[:5].sum(axis=0).round(1), axis=0)), 7),
        (format_named_rows(np.r_[X, [X.mean(axis=0).round(2), X.std(axis=0).round(2)]]), 14),
        ("n,a,b\nx,1,2\ny,3,5\nMean,2,3.5\n", 4),
        (format_named_rows(np.r_[abs(X), [abs(X).sum(axis=0).round() * 2]]), 14),
    ],
    ids=["subtotal", "statistics", "two rows", "total of omitted rows"],
)
def test_uncertain_or_interior_total_is_an_error(read_text, text, line):
    with pytest.raises(ValueError, match=f"line {line} appears .*--keep-totals"):
        read_text(text)


@pytest.mark.parametrize(
    "values",
    [
        np.outer([1, 2, 3], [1, 2, 3]),
        np.r_[np.random.default_rng(0).integers(1, 6, (200, 12)), np.full((1, 12), 3)],
        np.r_[np.eye(12), np.zeros((1, 12))],
        np.r_[X, -X, np.zeros((1, 3))],
        np.c_[np.full((12, 11), 3.14159), X[:, 0]],
    ],
    ids=["multiples", "neutral answers", "sparse", "origin", "constants"],
)
def test_data_that_resemble_a_total_are_kept(read_text, values):
    header = ",".join(f"x{index}" for index in range(values.shape[1]))
    assert_array_equal(read_text(format_csv(header, *values.T)).values, values)


@pytest.mark.parametrize("missing_policy", ["error", "keep"])
def test_text_after_an_empty_row_is_a_footnote(read_text, missing_policy):
    data = "name,a,b\nx,1.5,7\ny,4,2\nz,2,9\n"
    table = read_text(f"{data},,\nSource: lab 3,,\nn = 3,,\n", missing_policy=missing_policy)
    assert table.values.tolist() == [[1.5, 7], [4, 2], [2, 9]]
    assert table.notes == ("Ignored the text from line 6 on, as footnotes",)
    assert len(read_text(f"{data}w,,\n", missing_policy="keep").values) == 4
