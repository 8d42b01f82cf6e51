"""Everything that release 0.2.0 stored still loads, whole."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pca_xp
from pca_xp import PCA

torch = pytest.importorskip("torch")

DIRECTORY = Path(__file__).parents[1] / "data" / "697b3ba"
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))
X = np.load(DIRECTORY.parent / "e3ba122" / "expected.npz")["x"]
FLOAT32_ROWS = torch.tensor(X, dtype=torch.float32)
REFERENCE = PCA(2).fit(X)


def read_pickle(name):
    """Return the stored object, after a round trip through the current format."""
    return pickle.loads(pickle.dumps(pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())))


@pytest.mark.parametrize("name", ["fit", "weighted", "imputed"])
def test_models_give_the_same_scores(name):
    pickled, saved = read_pickle(name), pca_xp.load(DIRECTORY / f"{name}.safetensors")
    assert pickled.get_params() == saved.get_params()
    assert pickled.fit_report_.attempts
    for pca in pickled, saved:
        assert_allclose(pca.transform(X), EXPECTED[name], atol=1e-9)
        assert abs(np.asarray(pca.correlations_)).max() > 0.5


def test_streams_and_moments_resume():
    streams = read_pickle("stream"), read_pickle("incremental")
    fits = [
        s.partial_fit(X[40:]) for s in (*streams, pca_xp.load(DIRECTORY / "stream.safetensors"))
    ]
    for moments in read_pickle("moments"), pca_xp.load_moments(DIRECTORY / "moments.safetensors"):
        fits.append(PCA(2).fit(moments + pca_xp.moments(X[40:])))
    for pca in fits:
        assert_allclose(pca.transform(X), REFERENCE.transform(X), atol=1e-9)


def test_results_of_an_analysis_load():
    assert_allclose(read_pickle("rotation").transform(X), EXPECTED["rotation"], atol=1e-9)
    limits = read_pickle("limits")
    assert [limits.hotelling_t2, limits.reconstruction_error] == EXPECTED["limits"].tolist()
    assert "training_hotelling_t2=nan" in repr(limits)
    assert repr(read_pickle("summary")) == repr(REFERENCE.summary())
    assert read_pickle("report") == REFERENCE.fit_report_


@pytest.mark.parametrize(
    ("name", "options", "x"),
    [
        ("layer", {"whiten": "zca"}, FLOAT32_ROWS + 1000),
        ("layer-float64", {}, torch.tensor(X)),
        ("layer-tiny", {}, torch.tensor(X * 1e-300)),
    ],
)
def test_layers_give_the_same_scores(name, options, x):
    layer = pca_xp.nn.PCA(5, 2, standardize=True, **options)
    layer.load_state_dict(torch.load(DIRECTORY / f"{name}-state.pt"))
    for loaded in layer, read_pickle(name):
        assert_allclose(loaded(x), EXPECTED[name], atol=100 * torch.finfo(x.dtype).eps)


def test_a_linear_layer_loads():
    scores = read_pickle("linear")(FLOAT32_ROWS + 1000).detach()
    assert_allclose(scores, REFERENCE.transform(X), atol=1e-3)


def test_the_stream_of_a_layer_resumes():
    layer = pca_xp.nn.PCA(5, 2)
    layer.load_state_dict(torch.load(DIRECTORY / "layer-stream-state.pt"))
    for loaded in layer, read_pickle("layer-stream"):
        loaded.partial_fit(torch.tensor(X[40:]))
        assert_allclose(loaded(torch.tensor(X)), REFERENCE.transform(X), atol=1e-9)
