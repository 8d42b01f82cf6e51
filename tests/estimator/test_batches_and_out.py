"""`fit` of an iterable of batches, and `transform` into the caller's array."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from pca_xp import PCA, IncrementalPCA
from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

X = make_matrix_with_spectrum(600, 12, offset=50)
SHARDS = np.split(X, [1, 1, 250])


def create_loader(batch_size):
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.arange(len(X)))
    return torch.utils.data.DataLoader(dataset, batch_size, shuffle=True)


ITERABLES = {
    "generator": lambda: (shard for shard in SHARDS),
    "list": lambda: SHARDS,
    "equal shards": lambda: tuple(np.split(X, 3)),
    "labeled": lambda: [(shard, np.arange(len(shard))) for shard in SHARDS],
    "nested lists": lambda: (shard.tolist() for shard in np.split(X, 3)),
    "sparse": lambda: map(scipy.sparse.csr_array, np.split(X, 3)),
    "frames": lambda: list(map(pytest.importorskip("pandas").DataFrame, SHARDS)),
    "loader": lambda: create_loader(64),
}


@pytest.mark.parametrize("name", ITERABLES)
def test_fit_takes_an_iterable_of_batches(name):
    pca = PCA(3).fit(X[:20] * 2).fit(ITERABLES[name]())
    assert pca.n_samples_ == IncrementalPCA(3).fit(ITERABLES[name]()).n_samples_seen_ == len(X)
    assert_accuracy_guarantee(pca, X)


def test_a_fit_of_batches_stays_in_their_library_and_can_continue(xp):
    pca = PCA(3).fit(map(xp.asarray, SHARDS[:3])).partial_fit(xp.asarray(SHARDS[3]))
    assert xp.owns(pca.components_)
    assert_accuracy_guarantee(pca, X)


def test_lists_of_rows_and_batched_lists_are_arrays():
    assert_accuracy_guarantee(PCA(3).fit(list(X)), X)
    assert PCA(3, batched=True).fit(np.split(X, 3)).components_.shape == (3, 3, 12)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda: iter([]), "yields no batch"),
        (lambda: iter(X), r"Batch 0 .* shape \(12,\)"),
        (lambda: [X, X[None]], r"Batch 1 .* shape \(1, 600, 12\)"),
        (lambda: iter([{"x": X}]), "named fields"),
        (lambda: [X, X[:, :5]], "5 features"),
        (lambda: [X, X * np.nan], "NaN"),
        (lambda: [X[:1]], "1 sample"),
    ],
)
def test_invalid_batches_change_nothing(batches, message):
    pca = PCA(1).fit(X[:50])
    with pytest.raises(ValueError, match=message):
        pca.fit(batches())
    assert pca.n_samples_ == 50


def test_calls_that_need_all_rows_leave_the_iterator_unread():
    batches = iter(SHARDS)
    with pytest.raises(ValueError, match="read the batches twice"):
        PCA(2).fit_transform(batches)
    with pytest.raises(ValueError, match="partial_fit for each batch"):
        PCA(2).fit(batches, sample_weight=np.ones(len(X)))
    assert len(list(batches)) == len(SHARDS)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("whiten", [False, "zca"])
@pytest.mark.parametrize("shape", [(0, 12), (6000, 12), (3, 2000, 12)], ids=str)
def test_transform_writes_into_out(xp, dtype, shape, whiten):
    pca = PCA(3, whiten=whiten).fit(xp.asarray(X.astype(dtype)))
    x = xp.asarray(np.resize(X, shape).astype(dtype))
    expected = to_numpy(pca.transform(x))
    outputs = [np.full(expected.shape, np.nan, dtype)]
    if xp.name != "jax" and (xp.name != "strict" or len(shape) == 2):
        outputs.append(xp.asarray(outputs[0].copy()))
    for out in outputs:
        assert pca.transform(x, out=out) is out
        assert_allclose(to_numpy(out), expected, atol=1e-4 if dtype == "float32" else 1e-11)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", ["sparse", "list", "zarr", "batched"])
def test_out_works_for_every_container(kind, monkeypatch):
    monkeypatch.setattr("pca_xp._data.stored._MAX_LOADED_BYTES", 0)
    x = np.tile(X, (3, 1)).reshape((3, -1, 12) if kind == "batched" else (-1, 12))
    pca = PCA(3, batched=kind == "batched").fit(x)
    converters = {"sparse": scipy.sparse.coo_array, "list": np.ndarray.tolist, "batched": np.array}
    convert = converters.get(kind) or pytest.importorskip("zarr").array
    out = np.zeros((*x.shape[:-1], 3))
    out = convert(out) if kind == "zarr" else out
    assert_allclose(pca.transform(convert(x), out=out)[...], pca.transform(x), atol=1e-9)


@pytest.mark.reference_costs
def test_out_may_be_created_in_inference_mode(torch_xp):
    import torch

    x = torch_xp.asarray(X)
    pca = PCA(3).fit(x)
    with torch.inference_mode():
        out = x.new_empty((len(x), 3))
        assert pca.transform(x, out=out) is out
    assert_allclose(to_numpy(out), PCA(3).fit_transform(X), atol=1e-9)


def test_out_needs_no_copy_of_the_scores(set_block_bytes, tmp_path):
    set_block_bytes(1 << 15)
    x, pca = np.tile(X, (100, 1)), PCA().fit(X)
    out = np.lib.format.open_memmap(tmp_path / "scores.npy", "w+", np.float64, x.shape)
    tracemalloc.start()
    pca.transform(x, out=out)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < out.nbytes / 4
    assert_allclose(np.load(tmp_path / "scores.npy"), pca.transform(x), atol=1e-11)


def test_out_may_be_narrower_unless_the_scores_overflow():
    pca, out = PCA(3).fit(X), np.zeros((len(X), 3), np.float16)
    assert_array_equal(pca.transform(X, out=out), pca.transform(X).astype(np.float16))
    with pytest.raises(ValueError, match="overflows float16"):
        pca.transform(X * 1e6, out=out)


@pytest.mark.parametrize(
    ("create_out", "error", "message"),
    [
        (lambda x: np.ones((2, 300, 11)), ValueError, r"scores have the shape \(2, 300, 12\)"),
        (lambda x: np.ones(x.shape, int), ValueError, "floating dtype"),
        (lambda x: np.broadcast_to(1.0, x.shape), ValueError, "read-only"),
        (lambda x: x, ValueError, "shares memory"),
        (lambda x: np.ones(x.shape, order="F"), ValueError, "without a copy"),
        (lambda x: x.tolist(), TypeError, "of type list"),
    ],
)
def test_an_invalid_out_is_rejected_unchanged(create_out, error, message):
    out = create_out(x := X.reshape(2, 300, 12).copy())
    original = np.array(out)
    with pytest.raises(error, match=message):
        PCA().fit(X).transform(x, out=out)
    assert_array_equal(out, original)
