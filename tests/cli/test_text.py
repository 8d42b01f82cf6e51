"""Delimiters, quotes, headers and decimal marks in text tables."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytest.importorskip("pyarrow")
pytest.importorskip("tqdm")

ROWS = "1.5,2\n7.5,3\n4.5,9\n"
X = [[1.5, 2], [7.5, 3], [4.5, 9]]
INTEGER_ROWS = "".join(f"{i * i % 97};{i % 7}\n" for i in range(90))
LONG_ROWS = 3000 * INTEGER_ROWS  # 270,000 lines, which take more than one batch
SORTED_FIRST_ROW = np.random.default_rng(0).random((30, 10)).round(4)
SORTED_FIRST_ROW[0].sort()


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("age,score\n23,71\n35,8\n41,90", {}, [[23, 71], [35, 8], [41, 90]]),
        ("age, score\n23, 71\n35, 8", {}, [[23, 71], [35, 8]]),
        ("r,g,b\n120,200,255\n130,180,240", {}, [[120, 200, 255], [130, 180, 240]]),
        ("23,71\n35,8", {"delimiter": ","}, [[23, 71], [35, 8]]),
        ("23,71\n35,8", {"delimiter": " "}, [[23.71], [35.8]]),
        ("x\n23,01\n35,8", {}, [[23.01], [35.8]]),
        ("1,5 2\n7,5 3,0\n4,5 9", {}, X),
        ("# a b\n1.5e+00 2e0\n7.5 3\n4.5 9\n", {}, X),
        ('"a" "b c"\n"8" 1.5 2\n"2" 7.5 3\n"5" 4.5 9\n', {}, X),
        ("    a \t b\n  1.5    2\n  7.5    3\n  4.5    9 \n", {}, X),
        ("a,b\n8,1.5,2\n2,7.5,3\n5,4.5,9\n", {"header_line": 1}, X),
        ('"";"a";"b"\n"1";1,5;2\n"2";7,5;3\n"3";4,5;9\n"4";1;1\n', {}, [*X, [1, 1]]),
        (",a,b\n0,1,2\n1,1.5,2.5\n2,7.5,3.5\n", {}, [[1, 2], [1.5, 2.5], [7.5, 3.5]]),
        ("day;a;b\n30.01.2024;1,5;2\n31.01.2024;7,5;3\n1.2.2024;4,5;9\n", {}, X),
        ("well,a,b\n1A,1.5,2\n2A,7.5,3\n1B,4.5,9\n", {}, X),
        ("Sample ID,10,5\nx,1.5,2\ny,7.5,3\nz,4.5,9\n", {}, X),
        (f"a,b,user_id\n1.5,2,{10**22}\n7.5,3,2.0\n4.5,9,3.0\n", {}, X),
        ("a,b\n1,\u20132\n3,\u22125\n", {}, [[1, -2], [3, -5]]),
        ("2018,2019,2020\n2300,1700,2500\n", {}, [[2300, 1700, 2500]]),
        ("a\tb\n950\t1.200\n1.200\t5\n", {"decimal_mark": ","}, [[950, 1200], [1200, 5]]),
        ("a\tb\n1.250\t3\n2.125\t5\n", {}, [[1.25, 3], [2.125, 5]]),
        ("a,b\n950,3\n1.200,5\n", {}, [[950, 3], [1.2, 5]]),
        ("Ohio,13.2,236,58\nUtah,10,263,48\n", {}, [[13.2, 236, 58], [10, 263, 48]]),
        ("a,b,c\n1,2,3\n4.5,6.1,2.2\n", {}, [[1, 2, 3], [4.5, 6.1, 2.2]]),
        ("n,a,b\n,7,2\nx,1.5,2\ny,7.5,3\nz,4.5,9\n", {"data_line": 3}, X),
        ("n,a,b\n,1,2\ny,7.5,3\nz,4.5,9\n", {"data_line": 2}, [[1, 2], *X[1:]]),
        ("9,9\n" + ROWS, {"data_line": 2, "header_line": 0}, X),
        ("2019,2020\n" + ROWS, {}, X),
        ("Results\n" + ROWS, {}, X),
        ("Results,2024\na,b\n" + ROWS, {}, X),
        ("Results, March\na,b\n" + ROWS, {}, X),
        ("sep=,\na,b\n" + ROWS, {}, X),
        ("a,b,c\nc,c,d\n,,class\n" + ROWS.replace("\n", ",x\n"), {"header_line": 3}, X),
        ("a,b\n" + ROWS, {"header_line": 0}, X),
        ("a:b\n" + ROWS.replace(",", ":"), {"delimiter": ":"}, X),
        ("a,b,tags\n" + ROWS.replace("\n", ",x;5\n"), {}, X),
        ('a, b, c\n1.5, 2, "x, y"\n7.5, "3", z\n4.5, 9, z\n', {}, X),
        ("a,b,c\n" + ROWS.replace("\n", f",{'x' * 140_000}\n"), {}, X),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_table_is_read(read_text, text, options, expected):
    assert_array_equal(read_text(text, **options).values, expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("23,71\n35,8\n", {}, "line 1 .*delimiter or a decimal mark.*--delimiter"),
        (f"a;b\n{INTEGER_ROWS}1,250;3\n", {}, "line 92, column 'a'.*--decimal"),
        (f"a;b\n{INTEGER_ROWS}1.250;3\n", {}, "line 92, column 'a'.*--decimal"),
        (f"a;b\n1.5;1\n2.5;1\n{INTEGER_ROWS}1,5;3\n", {}, "line 94, column 'a'.*--decimal"),
        (f"a;b\n{INTEGER_ROWS}1\n", {}, "line 92 has 1 cell"),
        (f"a;b\n{INTEGER_ROWS}1;2;3\n4\n", {}, "line 92 has 3 cell"),
        (f'a;b\n{INTEGER_ROWS}1;"2\n3;4\n', {}, "line 92 has an unterminated quote"),
        (f"a;b\n{INTEGER_ROWS}\n;\n\udce9;1\n", {}, r"\(line 94\).*--encoding"),
        ("\n".join(",".join(map(str, r)) for r in SORTED_FIRST_ROW), {}, "line 1 .*--header-line"),
        ("id,2020,b\ns1,n.d.,n.d.\ns2,1.5,2.5\ns3,1,2\n", {}, "line 2, column '2020'"),
        ("id,2020,b\ns1,low,high\ns2,1.5,2.5\ns3,1,2\n", {}, "line 2, column '2020'"),
        ("site,10,5\ns1,5,9\ns2,7,3\ns3,8,8\n", {}, "line 1 could be a header"),
        ("1900,1950,2100\n2300,1700,2500\n1500,2600,2250\n", {}, "line 1 could be a header"),
        ("100,200,300\n110.5,220.5,310.1\n130.5,250.1,320.2\n", {}, "line 1 could be a header"),
        ("T,25.5\np,1013\n\nname,a\nx,1.5\ny,2.5\nz,1\n", {}, "line 4.*--header-line"),
        (
            "n,a,b\n1,soon,soon\n2,5,3\n3,1,8\n",
            {},
            "line 2, column 'a' contains 'soon'.*--data-line",
        ),
        ("compound,0.1,1,10\nA,0.2,3,12\nB,0.5,2,30\n", {}, "line 1 .*--header-line"),
        ("gene,1021,877\nTP53,1500,200\nMYC,900,2500\n", {}, "line 1 .*--header-line"),
        ("a,b,c\n,1,2\n5.5,9.5,2.1\n7.2,1.4,8.3\n", {}, "line 2, column 'a' has a missing value"),
        ("NA,NA\n" + ROWS, {}, "line 1, column 1 has a missing value"),
        ("n.d.,<0.5\n" + ROWS, {}, "line 1, column 1 contains 'n.d.'"),
        (
            "strain,2043,2017,2102\nalpha,1500,20,310\nbeta,900,2500,7\n",
            {},
            "line 1 .*--header-line",
        ),
        ("strain,443,417,452\nalpha,150,20,310\nbeta,900,250,7\n", {}, "line 1 .*--header-line"),
        ("compound,0.1,1,10\nurea,9.5,3.1,4.2\nsalt,7.5,8.1,2.2\n", {}, "line 1 .*--header-line"),
        ("n,a,b,c\n,7,2,5\nx,5,9,4\ny,7,3,8\nz,4,9,1\n", {}, "line 2 .*--data-line 3"),
        ("a\tb\n950\t3\n1.200\t5\n870\t9\n2.400\t1\n", {}, "line 3, column 'a'.*--decimal"),
        ("a\tb\n1.250\t1,5\n2.125\t2,25\n", {}, "line 2, column 'a'.*--decimal"),
        (f"a;b\n{LONG_ROWS}1,250;3\n", {}, "line 270002, column 'a'.*--decimal"),
        (f"a;b\n1.5;1\n{LONG_ROWS}1,5;3\n", {}, "line 270003, column 'a'.*--decimal"),
        (f"a;b\n{LONG_ROWS}1\n", {}, "line 270002 has 1 cell"),
        (f'a;b\n1;"2\n{LONG_ROWS}', {}, "line 2 has an unterminated quote"),
        (f"a;b\n{LONG_ROWS}\n\udce9;1\n", {}, r"\(line 270003\).*--encoding"),
        ("a,b\n8,1.5,2\n2,7.5,3\n", {}, "line 1.*--header-line 1"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "line 1 has 2 names"),
        ("1.5\n" + ROWS, {}, "line 1 has 1 cell"),
        ("w,1.5\nx,1,2\ny,3,4\n", {}, "line 1 has 2 cell"),
        ("a,b\n1,n.d.\n2,n.d.\n3,n.d.\n4,5\n", {}, "line 2, column 'b' contains 'n.d.'"),
        ("a\tb c\n1\t2 3\n4\t5 7\n", {}, "line 2, column 'b c' contains '2 3'"),
        ("a,b\n" + ROWS, {"selected_columns": ["a-z"]}, "--columns a-z matches no column"),
        ("a,b\nx,1\ny,2\n", {"selected_columns": ["a,b"]}, "line 2, column 'a' contains 'x'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_ambiguous_or_invalid_table_is_refused(read_text, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_text(text, **options)


@pytest.mark.parametrize(
    ("lines", "options", "ignored_line"),
    [
        ("sample,a,b\n,mg/L,mg/L\n", {}, "line 2"),
        ("sample,a,b\n,mg/L,mg/L\n", {"header_line": 1}, "line 2"),
        ("sample,a,b\nunit,kg,%\nmethod,ICP,ICP\n", {}, "line 2 to 3"),
        ("sample,a,b\n,-,-\n", {}, "line 2"),
        ("sample,a,b\n,0,1\n", {}, "line 2"),
        (",blood,blood\nsample,a,b\n", {}, "above line 2"),
        ("Exported,Monday,noon\n\nsample,a,b\n", {}, "above line 3"),
    ],
)
def test_names_are_not_taken_from_annotations(read_text, lines, options, ignored_line):
    table = read_text(lines + "S_7,1.5,2\nS_8,7.5,3\nS_9,4.5,9\n", **options)
    assert_array_equal(table.values, X)
    assert table.feature_names == ["a", "b"]
    assert table.passthrough_columns.to_pydict() == {"sample": ["S_7", "S_8", "S_9"]}
    assert ignored_line in table.notes[0]


def test_transposed_samples_keep_their_names_above_annotations(read_text):
    text = "gene,S_7,S_8,S_9\ngroup,S,S,T\n,1,2,3\ng1,1.5,7.5,4.5\ng2,2.0,3.0,9.0\n"
    table = read_text(text, transpose=True)
    assert_array_equal(table.values, X)
    assert table.passthrough_columns[""].to_pylist() == ["S_7", "S_8", "S_9"]


@pytest.mark.parametrize("names", [range(1, 41), np.arange(900, 400, -12.5), range(1981, 2021)])
@pytest.mark.parametrize("corner", ["Type,", ""])
def test_numeric_axis_is_a_header(read_text, names, corner):
    values = np.random.default_rng(0).uniform(0, 40, (9, 40)).round(2)
    rows = [f"{'oak,' * bool(corner)}{','.join(map(str, row))}\n" for row in values]
    table = read_text(corner + ",".join(map(str, names)) + "\n" + "".join(rows))
    assert_array_equal(table.values, values)
    assert table.feature_names == [*map(str, names)]


def test_comment_prefix_is_not_part_of_a_name(read_text):
    assert read_text("# a,b\n" + ROWS).feature_names == ["a", "b"]


def test_decimal_mark_is_detected_in_any_row(read_text):
    assert read_text(f"a;b\n{LONG_ROWS}1,25;3\n").values[-1, 0] == 1.25


@pytest.mark.parametrize("row", ['"r{}"', '"r,{}"', '"r\n{}"', '"r ""{}"""', 'r{}"', ' "r,{}"'])
def test_quoted_fields_keep_rows_and_line_numbers(read_text, row):
    numbers = range(30_000)  # more than one batch
    text = "a,name,b\n" + "".join(f"{i % 7},{row.format(i)},{i % 5}\n" for i in numbers)
    assert_array_equal(read_text(text).values, [[i % 7, i % 5] for i in numbers])
    with pytest.raises(ValueError, match=f"line {text.count('\n') + 1}, column 'b'"):
        read_text(text + "1,x,\n")


@pytest.mark.parametrize("delimiter", ",; ")
def test_quoted_name_is_unchanged_across_batches(read_text, delimiter):
    name = 'x, y; "z"' + "\nmore" * 100_000
    text = 'name,a\n"{}",1.5\nv,2.5\nw,0.5\n'.replace(",", delimiter)
    table = read_text(text.format(name.replace('"', '""')), delimiter=delimiter)
    assert table.passthrough_columns["name"].to_pylist() == [name, "v", "w"]
    assert table.format_row(2) == "line 100004"


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (["a,x-y"], "a x-y"),
        (["2-3", "1"], "x-y 2020 a"),
        (["x-y:2020"], "x-y 2020"),
        (["2020-"], "2020 d,e"),
        (["d,e"], "d,e"),
    ],
)
def test_columns_selects_names_and_ranges(read_text, selection, expected):
    table = read_text('a,x-y,2020,"d,e"\n1,2,3,4\n5,7,9,8\n', selected_columns=selection)
    assert table.feature_names == expected.split()
    assert len(table.skip_reasons) == 4 - len(table.feature_names)


def test_skip_takes_lists_and_ranges(read_text):
    table = read_text("a,b,c,d,e\n1,2,3,4,5\n5,7,9,8,1\n", skipped_columns=["a,c:d"])
    assert table.feature_names == ["b", "e"]


def test_large_first_value_does_not_round_the_others(read_text):
    assert read_text(f"a,b\n{2**63 - 1},1\n{ROWS}").values[1:].tolist() == X


def test_missing_values_can_be_kept(read_text):
    table = read_text("a,b,c\n1,,\nNA,2,\n", missing_policy="keep")
    assert_array_equal(table.values, [[1, np.nan], [np.nan, 2]])
    assert table.skip_reasons == {"c": "empty"}


def test_transpose_reads_samples_in_columns(read_text):
    text = "gene,note,s1,s2,s3\nkind,,p,q,p\ng1,x,1.5,7.5,4.5\ng2,y,2,3,9\ng3,z,,,\n"
    table = read_text(text, transpose=True, label_column="kind")
    assert_array_equal(table.values, X)
    assert table.feature_names == ["g1", "g2"]
    assert table.skip_reasons == {"gene": "text", "note": "text", "g3": "empty"}
    assert table.passthrough_columns.to_pydict() == {"": ["s1", "s2", "s3"], "kind": list("pqp")}
    options = {"transpose": True, "label_column": "kind", "feature_names": ["g2", "g1"]}
    assert_array_equal(read_text(text, **options).values, np.fliplr(X))
    with pytest.raises(ValueError, match="line 4, column 's2' has a missing value"):
        read_text(text.replace(",3,", ",,"), **options)
