"""Each format gives the matrix of its CSV equivalent."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_xp import PCA

pa = pytest.importorskip("pyarrow")
pytest.importorskip("tqdm")
import pyarrow.parquet as pq

X = np.array([[1.125, 2, -3.25], [2.5, 7, 1.5], [1004, 1, 0.5], [3.5, 4, 2]])
ROWS = [["name", "a", "b", "c"], *([f"s{i}", *row] for i, row in enumerate(X.tolist()))]
CSV_BYTES = "".join(",".join(map(str, row)) + "\n" for row in ROWS).encode()
TABLE = pa.table(list(X.T), list("abc"))


@pytest.fixture
def check_fit(run_command):
    def check_fit(arguments, expected=X):
        report = run_command(f"fit {arguments} -k 2 --scores out.npy")
        assert_allclose(np.load("out.npy"), PCA(2).fit_transform(expected), atol=1e-9)
        return report

    return check_fit


@pytest.mark.parametrize(("name", "codec"), [("in.csv.GZ", "gzip"), ("in.zst", "zstd")])
def test_compressed_text_is_read_unless_truncated(check_fit, run_command, name, codec):
    Path(name).write_bytes(content := pa.compress(CSV_BYTES, codec, asbytes=True))
    check_fit(name)
    Path(name).write_bytes(content[:-3])
    assert "Truncated" in run_command(f"fit {name}", should_fail=True)


def test_standard_input_is_read(check_fit, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CSV_BYTES)))
    check_fit("-")


def test_savetxt_defaults_are_read(check_fit):
    np.savetxt("in.txt", x := np.random.default_rng(0).normal(size=(4000, 5)), header="a b c d e")
    assert "Used: 'a', 'b'" in check_fit("in.txt", x)


def write_workbook(name, sheets):
    if name.endswith(".xls"):
        workbook = pytest.importorskip("xlwt").Workbook()
        for sheet_name, rows in sheets.items():
            sheet = workbook.add_sheet(sheet_name)
            for row_index, row in enumerate(rows):
                for column_index, value in enumerate(row):
                    sheet.write(row_index, column_index, value)
        workbook.save(name)
        return
    pytest.importorskip("odf" if name.endswith(".ods") else "openpyxl")
    pd = pytest.importorskip("pandas")
    with pd.ExcelWriter(name) as writer:
        for sheet_name, rows in sheets.items():
            rows = [row + [None] * (4 - len(row)) for row in rows]
            pd.DataFrame(rows).to_excel(writer, sheet_name=sheet_name, header=False, index=False)


@pytest.mark.parametrize("name", ["in.xlsx", "in.xls", "in.ods"])
def test_spreadsheet_is_read(check_fit, run_command, name):
    pytest.importorskip("python_calamine")
    invalid_rows = [[], *ROWS, ["s9", "1,5", 1, 1]]
    write_workbook(name, {"notes": [["text"]], "data": [["Title"], [], *ROWS], "bad": invalid_rows})
    for sheet in "data", "2", "data --decimal ,":
        assert "names on row 3" in check_fit(f"{name} --sheet {sheet}")
    assert "'data', 'bad' (--sheet" in run_command(f"fit {name}", should_fail=True)
    assert "row 7, column 'a'" in run_command(f"fit {name} --sheet bad", should_fail=True)
    Path(name).write_bytes(Path(name).read_bytes()[:200])
    assert "unreadable" in run_command(f"fit {name}", should_fail=True)


def test_feather_is_read(check_fit):
    table = TABLE.add_column(0, "name", pa.array(list("wxyz"), pa.string_view()))
    with pa.ipc.new_file("in.feather", table.schema) as writer:
        writer.write_table(table)
    assert "(text): 'name'" in check_fit("in.feather")


def test_parquet_directory_is_read_in_order(check_fit, run_command):
    Path("in/year=2020").mkdir(parents=True)
    Path("in/_SUCCESS").touch()
    pq.write_table(TABLE[:1], "in/year=2020/part.2.parquet")
    pq.write_table(TABLE[1:], "in/year=2020/part.10.parquet")
    assert "'year'" in check_fit("in --label year")
    assert "inside the input" in run_command("fit in --scores in/s.parquet", should_fail=True)
    pq.write_table(TABLE.append_column("d", TABLE["a"]), "in/year=2020/part.11.parquet")
    assert "has the columns 'd'" in run_command("fit in", should_fail=True)


def test_parquet_vectors_are_read(check_fit, run_command):
    pq.write_table(pa.table({"v": [None, *X.tolist()]}), "in.parquet")
    assert "row 1, column 'v[0]' has a missing" in run_command("fit in.parquet", should_fail=True)
    assert "Dropped 1" in check_fit("in.parquet --drop-missing")
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(4, 1, 3))
    pq.write_table(pa.table({"v": tensors}), "in.parquet")
    check_fit("in.parquet")


@pytest.mark.parametrize("index", [list("wxyz"), [7, 3, 9, 1], range(10, 18, 2)])
def test_parquet_index_keeps_its_name(run_command, index):
    pd = pytest.importorskip("pandas")
    pd.DataFrame(X, pd.Index(index, name="site"), list("abc")).to_parquet("in.parquet")
    assert "4 rows, 3 columns" in run_command("fit in.parquet --scores out.parquet")
    assert pq.read_table("out.parquet")["site"].to_pylist() == list(index)


def test_repeated_parquet_names_are_the_reported_cause(run_command):
    pq.write_table(TABLE.rename_columns(list("aab")), "in.parquet")
    assert "names are repeated" in run_command("fit in.parquet", should_fail=True)


def test_npy_columns_are_selected_and_transposed(check_fit):
    np.save("in.npy", np.c_[X.T, np.ones((3, 2))])
    assert "(--skip): 'column 5'" in check_fit("in.npy --columns 1-5 --skip 5 --transpose")


@pytest.mark.parametrize("name", ["in.json", "in.xlsx.gz", "in.h5", "in.unknown"])
def test_unsupported_format_lists_the_supported_ones(run_command, name):
    Path(name).write_bytes(gzip.compress(CSV_BYTES))
    assert ".xlsx, .xls, .ods, Parquet" in run_command(f"fit {name}", should_fail=True)
