from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import pca_xp
from pca_xp import PCA
from pca_xp._wine import load_wine
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

VERSION_1_PATH = Path(__file__).parents[1] / "data" / "wine-v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.reference_costs
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_saved_model_loads_on_any_backend(xp, dtype, shape, path):
    x = make_matrix_with_spectrum(*shape, offset=1e3, dtype=dtype)
    for convert, like in (xp.asarray, None), (np.asarray, xp.asarray(x)):
        pca = PCA(np.int64(3), standardize=True, whiten="zca", whiten_eps=0.1).fit(convert(x))
        pca.save(path)
        loaded = pca_xp.load(path, like=like)
        assert type(loaded.components_) is (np.ndarray if like is None else type(like))
        assert (loaded.get_params(), loaded.svd_solver_) == (pca.get_params(), pca.svd_solver_)
        assert_array_equal(to_numpy(loaded.components_), to_numpy(pca.components_))
        assert_array_equal(loaded.transform(x), pca.transform(x))
        assert path.stat().st_size < (7 * x.itemsize + 8) * shape[1] + 1200


def test_batched_model_round_trips(path):
    x = np.stack([make_matrix_with_spectrum(20, 5, seed=seed) for seed in range(3)])
    pca = PCA(2, batched=True).fit(x)
    pca.save(path)
    assert_array_equal(pca_xp.load(path).transform(x), pca.transform(x))


def test_load_reads_format_version_1():
    wine, pca = load_wine(), pca_xp.load(VERSION_1_PATH)
    assert repr(pca) == "PCA(n_components=2, standardize=True, whiten=True)"
    assert (list(pca.feature_names_in_), pca.n_samples_) == (wine.feature_names, 178)
    assert_allclose(pca.explained_variance_**0.5, [2.1692972, 1.5801816], rtol=1e-7)
    refitted = PCA(**pca.get_params()).fit(wine.data)
    assert_allclose(pca.transform(wine.data), refitted.transform(wine.data), atol=1e-10)
    assert pca.score(wine.data) == pytest.approx(refitted.score(wine.data))


def make_modified_file(modify):
    with safetensors.safe_open(VERSION_1_PATH, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(VERSION_1_PATH)
    modify(tensors, metadata)
    return safetensors.numpy.save(tensors, metadata)


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda: VERSION_1_PATH.read_bytes()[:-9], "truncated"),
        (lambda: b"", "truncated"),
        (lambda: b"a,b\n1,2\n3,4\n", "not a saved PCA"),
        (lambda: safetensors.numpy.save({"weight": np.ones(3)}), "safetensors file, but not"),
        (lambda: make_modified_file(lambda _, m: m.update(version="5")), "version 5.*Upgrade"),
        (lambda: make_modified_file(lambda t, _: t.pop("shift")), "damaged.*shift"),
        (lambda: make_modified_file(lambda t, _: t.update(scale=np.ones(3))), "damaged.*scale"),
    ],
)
def test_load_rejects_invalid_file(path, make_content, message):
    path.write_bytes(make_content())
    with pytest.raises(ValueError, match=message):
        pca_xp.load(path)


def test_failed_save_keeps_existing_file(path, monkeypatch):
    def write_until_disk_is_full(self, content):
        with self.open("wb") as file:
            file.write(content[:50])
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    with pytest.raises(OSError, match="No space"):
        pca_xp.load(VERSION_1_PATH).save(path)
    assert [(p.name, p.read_bytes()) for p in path.parent.iterdir()] == [(path.name, b"old")]
