"""The compiled and the exported layer preprocess as the eager one does."""

import pytest

import pca_xp
from tests.fit.test_hard_inputs import HARD

torch = pytest.importorskip("torch")
# PyTorch's compiler and exporters warn about their own internals.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_same_scores(actual, expected):
    tolerance = 20 * torch.finfo(expected.dtype).eps * float(expected.abs().max())
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", HARD)
def test_tracing_does_not_change_the_scores_of_hard_inputs(name):
    x = torch.tensor(HARD[name])
    layer = pca_xp.nn.PCA(x.shape[1], 2).fit(x)
    torch.compiler.reset()
    assert_same_scores(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))
    assert_same_scores(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_onnx_centers_long_integers_exactly(tmp_path):
    pytest.importorskip("onnxscript")
    runtime, x = pytest.importorskip("onnxruntime"), torch.tensor(HARD["nanoseconds"])
    layer = pca_xp.nn.PCA(6, 2).fit(x).eval()
    torch.onnx.export(layer, (x,), tmp_path / "pca.onnx", input_names=["x"], verbose=False)
    (scores,) = runtime.InferenceSession(tmp_path / "pca.onnx").run(None, {"x": x.numpy()})
    assert_same_scores(scores, layer(x))
