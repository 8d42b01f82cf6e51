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


def test_first_visible_sheet_is_read_with_its_booleans(check_fit):
    pytest.importorskip("python_calamine")
    workbook, flags = pytest.importorskip("openpyxl").Workbook(), [True, False, False, True]
    workbook.active.append([1, 2])
    workbook.active.sheet_state = "hidden"
    workbook.active = sheet = workbook.create_sheet("data")
    for row, flag in zip(ROWS, ["flag", *flags], strict=True):
        sheet.append([*row, flag])
    workbook.save("in.xlsx")
    assert "Read sheet 'data'" in check_fit("in.xlsx", np.c_[X, flags])
    pq.write_table(TABLE.append_column("flag", pa.array(flags)), "in.parquet")
    check_fit("in.parquet", np.c_[X, flags])


@pytest.mark.parametrize("name", ["in.arrow", "in.arrows"])
def test_arrow_stream_is_read(check_fit, name):
    with pa.ipc.new_stream(name, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=3)
    check_fit(name)


def test_parquet_directory_may_have_other_files_but_no_damaged_one(check_fit, run_command):
    Path("in").mkdir()
    Path("in/README.md").write_text("# Data")
    pq.write_table(TABLE, "in/000000_0")
    assert "not Parquet: 'README.md'" in check_fit("in")
    Path("in/part.parquet").write_bytes(Path("in/000000_0").read_bytes()[:-9])
    assert "part.parquet" in run_command("fit in", should_fail=True)


@pytest.mark.parametrize("name", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_versioned_table_directory_is_refused(run_command, name):
    (path := Path("in", name)).parent.mkdir(parents=True)
    path.touch()
    pq.write_table(TABLE, "in/part.parquet")
    assert "superseded rows" in run_command("fit in", should_fail=True)


@pytest.mark.parametrize("kind", ["period", "interval", "date", "range"])
def test_pandas_index_and_categories_mean_what_pandas_reads(check_fit, run_command, kind):
    pd = pytest.importorskip("pandas")
    index = {
        "period": pd.period_range("2024-01", periods=4, freq="M"),
        "interval": pd.interval_range(0, 4),
        "date": pd.date_range("2024-01-01", periods=4).date,
        "range": pd.RangeIndex(10, 14),
    }[kind]
    frame = pd.DataFrame(X, index, list("abc")).assign(batch=pd.Categorical([3, 1, 3, 2]))
    frame.assign(year=pd.period_range("2020", periods=4, freq="Y")).to_parquet("in.parquet")
    assert "(not numeric): 'batch', 'year'" in check_fit("in.parquet")
    check_fit("in.parquet --columns a:batch", np.c_[X, [3, 1, 3, 2]])
    run_command("fit in.parquet --label batch --scores s.csv")
    scores = pd.read_csv("s.csv", dtype=str)
    assert scores.iloc[:, 0].tolist() == [*map(str, index)]
    assert scores["batch"].tolist() == list("3132")


def test_counter_does_not_widen_float32_features(run_command):
    values = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    pq.write_table(pa.table({"row": np.arange(9), "v": list(values)}), "in.parquet")
    run_command("fit in.parquet --scores s.npy")
    assert np.load("s.npy").dtype == np.float32
