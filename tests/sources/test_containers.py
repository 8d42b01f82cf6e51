"""Stored arrays, datasets, sharded arrays, unusual columns and unknown containers."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA
from pca_xp._data import stored as stored_module
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

X = make_matrix_with_spectrum(200, 4)


def store_array(kind, x, chunks, directory):
    if kind == "hdf5":
        file = pytest.importorskip("h5py").File(directory / "x.h5", "w")
        return file.create_dataset("x", data=x, chunks=chunks)
    stored = pytest.importorskip("zarr").create_array(
        directory / "x", data=x, chunks=chunks, compressors=None
    )
    if kind == "xarray":
        lazy = pytest.importorskip("dask.array").from_array(stored, chunks)
        return pytest.importorskip("xarray").DataArray(lazy)
    return stored


@pytest.mark.reference_costs
@pytest.mark.parametrize("kind", ["zarr", "hdf5", "xarray"])
@pytest.mark.parametrize(
    ("shape", "chunks"), [((60_000, 20), (2500, 20)), ((40, 30_000), (40, 1500))]
)
def test_stored_arrays_are_read_by_blocks(kind, shape, chunks, tmp_path, set_block_bytes):
    set_block_bytes(1 << 17)
    x = make_matrix_with_spectrum(*shape, offset=100)
    stored, pca = store_array(kind, x, chunks, tmp_path), PCA(2)
    PCA(2).fit(stored)  # keeps lazy imports out of the measurement
    tracemalloc.start()
    pca.fit(stored)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.8 * x.nbytes
    assert_accuracy_guarantee(pca, x, x)
    assert_allclose(np.asarray(pca.transform(stored)), pca.transform(x), atol=1e-9)


@pytest.mark.parametrize("shape", [(30_000, 20), (20, 30_000)])
def test_error_locates_nan_in_a_stored_array(shape, tmp_path, set_block_bytes):
    set_block_bytes(1 << 17)
    x = np.ones(shape)
    x[-2, -3] = np.nan
    with pytest.raises(ValueError, match=f"row {shape[0] - 2}, column {shape[1] - 3}"):
        PCA(2).fit(store_array("hdf5", x, None, tmp_path))


@pytest.mark.usefixtures("small_blocks")
def test_a_dataset_is_fitted_as_its_rows(torch_xp):
    rows, weights = torch_xp.asarray(np.tile(X, (4, 1))), np.arange(800) % 3
    dataset = pytest.importorskip("torch").utils.data.TensorDataset(rows, rows[:, 0])
    pca = PCA(2).fit(dataset, sample_weight=weights)
    assert torch_xp.owns(pca.components_)
    assert_accuracy_guarantee(pca, to_numpy(rows), dataset, weights=weights)


def make_table(kind):
    pandas, polars, arrow = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])
    frame = pandas.DataFrame(X, columns=list("abcd"))
    fixed_size = arrow.FixedSizeListArray.from_arrays(X.ravel(), 4)
    return {
        "pandas sparse": lambda: frame.astype(pandas.SparseDtype(float, 0)),
        "pandas mixed sparse": lambda: frame.astype({"b": pandas.SparseDtype(float)}),
        "pandas objects": lambda: frame.astype(object),
        "pandas lists": lambda: pandas.DataFrame({"a": X[:, 0], "v": list(X[:, 1:])}),
        "pandas series": lambda: pandas.Series(X.tolist()),
        "polars lists": lambda: polars.DataFrame({"v": X[:, :3].tolist(), "d": X[:, 3]}),
        "polars arrays": lambda: polars.DataFrame({"v": X}),
        "polars series": lambda: polars.Series(X.tolist()),
        "arrow lists": lambda: arrow.table({"v": X.tolist()}),
        "arrow fixed lists": lambda: arrow.table({"v": fixed_size}),
        "arrow column": lambda: arrow.chunked_array([fixed_size]),
        "dask frame": lambda: pytest.importorskip("dask.dataframe").from_pandas(frame, 3),
        "xarray": lambda: pytest.importorskip("xarray").DataArray(X),
    }[kind]()


@pytest.mark.parametrize(
    "kind",
    [
        *("pandas sparse", "pandas mixed sparse", "pandas objects", "pandas lists"),
        *("pandas series", "polars lists", "polars arrays", "polars series", "arrow lists"),
        *("arrow fixed lists", "arrow column", "dask frame", "xarray"),
    ],
)
def test_each_table_gives_the_fit_of_its_matrix(kind):
    table = make_table(kind)
    assert_accuracy_guarantee(PCA().fit(table), X, table)
    assert_accuracy_guarantee(PCA().partial_fit(table), X)


def test_errors_name_invalid_list_and_object_columns():
    pandas, polars = map(pytest.importorskip, ["pandas", "polars"])
    with pytest.raises(ValueError, match="column 'v' differ in length"):
        PCA().fit(polars.DataFrame({"v": [[1.0, 2], [3.0]]}))
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        PCA().fit(polars.DataFrame({"v": [[1.0, 2], None, [3.0, 1]]}))
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        PCA().fit(pandas.DataFrame({"v": [1.0, pandas.NA, 2]}, dtype=object))
    with pytest.raises(ValueError, match="not numeric: 'v'"):
        PCA().fit(pandas.DataFrame({"v": [1.0, "2", 3]}, dtype=object))


def test_an_unknown_container_is_named():
    sparse = pytest.importorskip("jax.experimental.sparse")
    for x, name in (sparse.eye(3000), "BCOO"), ({"x": X}, "dict"), (object(), "object"):
        with pytest.raises(TypeError, match=f"{name}, which is not a supported container"):
            PCA().fit(x)


SHARDED_PROGRAM = """
import jax, numpy as np, pca_xp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tests.support.accuracy import assert_accuracy_guarantee
x = (np.random.default_rng(0).standard_normal((202, 4)) * [4, 3, 2, 1] + 1e3).astype("f4")
explicit, automatic = jax.make_mesh((2,), ("i",)), Mesh(np.array(jax.devices()), ("i",))
for mesh, spec in (explicit, ("i",)), (automatic, ("i",)), (automatic, (None, "i")), (explicit, ()):
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))
    pca = pca_xp.PCA(2).fit(sharded)
    assert_accuracy_guarantee(pca, x, sharded)
    assert len(pca.transform(sharded).devices()) == 2
    np.testing.assert_allclose(jax.jit(pca.transform)(sharded), pca.transform(x), atol=1e-4)
assert_accuracy_guarantee(pca_xp.PCA(2).partial_fit(sharded), x, sharded)
"""


def test_sharded_jax_arrays_are_fitted_and_transformed():
    pytest.importorskip("jax")
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", SHARDED_PROGRAM],
        env=os.environ | flags,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_the_layer_validates_as_the_estimator_does():
    pytest.importorskip("torch")
    frame, layer = make_table("pandas objects"), pca_xp.nn.PCA(4, 2)
    with pytest.raises(ValueError, match="masked cell"):
        layer.fit(np.ma.masked_greater(X, 2))
    with pytest.raises(ValueError, match="masked cell"):
        layer.fit(np.ma.masked_greater(X, 2).reshape(10, 20, 4))
    with pytest.raises(ValueError, match="another order"):
        layer.fit([frame, frame[list("bacd")]])


@pytest.mark.reference_costs
def test_a_stored_array_may_have_several_sample_axes(tmp_path, set_block_bytes):
    pytest.importorskip("torch")
    set_block_bytes(1 << 17)
    x = make_matrix_with_spectrum(60_000, 20)
    stored = store_array("hdf5", x.reshape(600, 100, 20), (7, 100, 20), tmp_path)
    layer = pca_xp.nn.PCA(20, 2)
    tracemalloc.start()
    scores = PCA(2).fit(x[:500]).transform(stored)
    layer.fit(stored)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.5 * x.nbytes
    assert_allclose(scores, PCA(2).fit(x[:500]).transform(x).reshape(600, 100, 2), atol=1e-12)
    assert_accuracy_guarantee(layer.to_estimator(), x)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_chunk_of_long_columns_is_decoded_once(is_transposed, monkeypatch, small_blocks):
    zarr, xarray = pytest.importorskip("zarr"), pytest.importorskip("xarray")
    monkeypatch.setattr(stored_module, "_MAX_BAND_BYTES", 1 << 20)
    x, keys = make_matrix_with_spectrum(70_000, 10), []

    class CountingStore(zarr.storage.MemoryStore):
        async def get(self, key, *arguments, **options):
            keys.append(key)
            return await super().get(key, *arguments, **options)

    store = CountingStore()
    if is_transposed:
        encoding = {"v": {"chunks": (1, 40_000)}}
        xarray.DataArray(x.T, name="v").to_zarr(store, encoding=encoding, consolidated=False)
        stored = xarray.open_zarr(store, chunks=None, consolidated=False).v.T
    else:
        stored = zarr.create_array(store, data=x, chunks=(40_000, 1))
    keys.clear()
    pca = PCA(2).fit(stored)
    assert 20 <= sum("c/" in key for key in keys) <= 21  # one value shows the dtype
    assert_accuracy_guarantee(pca, x)
    assert_allclose(pca.transform(stored), pca.transform(x), atol=1e-12)


def test_zarr_chunks_may_differ_in_size():
    zarr, x = pytest.importorskip("zarr"), make_matrix_with_spectrum(30_000, 20)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        stored = zarr.create_array(
            {}, shape=x.shape, dtype=x.dtype, chunks=[[1000, 29_000], [5, 15]]
        )
        stored[:] = x
        assert_accuracy_guarantee(PCA(2).fit(stored), x)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_of_other_layouts_are_fitted_or_rejected():
    torch, x = pytest.importorskip("torch"), make_matrix_with_spectrum(40, 6)
    tensor = torch.tensor(x)
    for blocked in tensor.to_sparse_bsr((2, 2)), tensor.to_sparse_bsc((2, 2)):
        assert_accuracy_guarantee(PCA(2).fit(blocked), x)
    with pytest.raises(ValueError, match="to_dense"):
        PCA(2).fit(tensor.to_sparse(1))
    pca, layer = PCA(2).fit(tensor), pca_xp.nn.PCA(6, 2).fit(tensor)
    for layout in torch.jagged, torch.strided:
        nested = torch.nested.nested_tensor([tensor[:5], tensor[5:]], layout=layout)
        for method in pca.fit, pca.transform, layer.fit, layer:
            with pytest.raises(TypeError, match="nested tensor"):
                method(nested)
