import copy
import pickle
import weakref

import numpy as np
import pytest

import pca_xp
from tests.support.matrices import make_matrix_with_spectrum
from tests.support.onnx_runtime import run_in_onnx_runtime

torch = pytest.importorskip("torch")
from torch.testing import assert_close

from pca_xp.nn import PCA

OPTIONS = [{}, {"whiten": True, "standardize": True}, {"whiten": "zca", "whiten_eps": 0.01}]
# PyTorch's compiler and exporters warn about their own internals.
ignore_exporter_warnings = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning"
)


@pytest.fixture(params=[0.1, 1e4], ids=["small mean", "large mean"])
def x(request, torch_xp):
    return torch_xp.asarray(make_matrix_with_spectrum(240, 12, offset=request.param, dtype="f4"))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.usefixtures("small_blocks")
def test_layer_matches_estimator(x, options):
    pca = pca_xp.PCA(3, **options).fit(x)
    scores = pca.transform(x)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, 0]), batch_size=50)
    for layer in (
        PCA(12, 3, **options).fit(x),
        PCA(12, 3, **options).fit(loader),
        PCA.from_estimator(pca),
    ):
        assert_close(layer(x), scores, atol=1e-4, rtol=0)
        assert_close(layer.inverse(scores), pca.inverse_transform(scores))


def test_non_feature_axes_are_sample_axes(x):
    expected = PCA(12, 3).fit(x)(x)
    tokens, feature_maps = x.reshape(6, 40, 12), x.reshape(6, 5, 8, 12).movedim(-1, 1)
    assert_close(PCA(12, 3).fit(tokens)(tokens), expected.reshape(6, 40, 3))
    layer = PCA(12, 3, dim=1).fit(feature_maps)
    assert_close(layer(feature_maps), expected.reshape(6, 5, 8, 3).movedim(-1, 1))
    assert layer.inverse(layer(feature_maps)).shape == feature_maps.shape
    assert_close(PCA(12, 3).fit(x)(x[0]), expected[0])


def test_partial_fit_in_forward_hook_retains_no_graph(x):
    model, layer, outputs = torch.nn.Tanh(), PCA(12, 3), []
    model.register_forward_hook(lambda _, __, output: layer.partial_fit(output))
    x = x - x.mean(0)
    for batch in x.split(7):
        outputs.append(weakref.ref(model(batch.clone().requires_grad_())))
    assert all(output() is None for output in outputs)
    assert_close(layer(x), PCA(12, 3).fit(x.tanh())(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_forward_and_inverse_are_differentiable(x, options):
    layer = PCA(12, 3, **options).fit(x.double())
    assert not list(layer.parameters())
    rows = x[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(layer, rows)
    assert torch.autograd.gradcheck(layer.inverse, layer(rows).detach().requires_grad_())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_to_linear_matches_layer(x, options):
    layer = PCA(12, 3, **options).fit(x.double())
    linear = layer.to_linear()
    assert linear.weight.requires_grad
    assert_close(linear(x.double()), layer(x.double()))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_dict_deepcopy_and_pickle_preserve_fit(x, options, dtype):
    x = x.to(dtype)
    model = torch.nn.Sequential(PCA(12, 3, **options))
    model[0].partial_fit(x)
    new_module = torch.nn.Sequential(PCA(12, 3, **options)).to(x.device)
    new_module.load_state_dict(model.state_dict())
    for duplicate in new_module, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(duplicate(x), model(x))
    new_module.load_state_dict(torch.nn.Sequential(PCA(12, 3, **options)).state_dict())
    with pytest.raises(ValueError, match="not fitted"):
        new_module(x)


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_half_precision_cast_preserves_fit(torch_xp, half_dtype):
    x = torch_xp.asarray(make_matrix_with_spectrum(240, 12, dtype="f4") * 2000).to(half_dtype)
    layer = PCA(12, 3, whiten=True).fit(x)
    expected = layer(x.float()).to(half_dtype)
    assert torch.equal(layer.to(half_dtype)(x), expected)
    assert (layer.singular_values**2 / 239 > 65_504).all()


def test_dtype_cast_preserves_mean_precision(x):
    layer = PCA(12, 3).fit(x.double())
    expected = layer(x.double()).float()
    assert_close(layer.float()(x), expected, atol=1e-5, rtol=0)
    assert layer.double()(x.double()).dtype == torch.float64
    assert layer.to("meta")(x.to("meta")).shape == (240, 3)


@ignore_exporter_warnings
@pytest.mark.parametrize("options", OPTIONS[1:], ids=str)
def test_compiled_and_exported_layers_match_eager(x, options):
    layer = PCA(12, 3, **options).fit(x)
    torch.compiler.reset()
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    exported = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert_close(exported.module()(x[:9]), layer(x[:9]))


@ignore_exporter_warnings
def test_onnx_export_matches_eager(x, tmp_path):
    x = x.cpu()
    layer = PCA(12, 3, whiten=True).fit(x).eval()
    np.testing.assert_allclose(run_in_onnx_runtime(layer, x, tmp_path), layer(x), atol=1e-5)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_buffers_determine_output(x, options):
    layer, other = PCA(12, 3, **options).fit(x), PCA(12, 3, **options).fit(x.flip(1) * 2)
    assert_close(torch.func.functional_call(other, layer.state_dict(), x), layer(x))
    new_module = PCA(12, 3, device=x.device, **options)
    for target, source in zip(new_module.buffers(), layer.buffers(), strict=True):
        target.copy_(source)
    assert_close(new_module(x), layer(x))


def test_invalid_state_dict_raises_and_keeps_previous_fit(x):
    layer = PCA(12, 3).fit(x)
    expected, state = layer(x), PCA(12, 3).fit(x * 1e5).state_dict()
    for invalid_state, message in [
        (PCA(12, 4).fit(x * 2).state_dict(), "has the shape"),
        (PCA(12, 3, whiten=True).fit(x).state_dict(), "saved with whiten=True"),
        ({name: value.half() for name, value in state.items()}, "not finite"),
        ({name: value for name, value in state.items() if name != "scale"}, "Missing key"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(invalid_state)
        assert torch.equal(layer(x), expected)


def test_dtype_cast_applies_to_pending_stream(x):
    layer = PCA(12, 3)
    layer.partial_fit(x.double())
    assert layer.float().state_dict()["components"].dtype == torch.float32


def test_layer_preserves_nanosecond_timestamps(torch_xp):
    x = torch_xp.asarray((make_matrix_with_spectrum(240, 12) * 1000).astype(np.int64))
    timestamps = x + 1_700_000_000_000_000_000
    assert_close(PCA(12, 3).fit(timestamps)(timestamps), PCA(12, 3).fit(x)(x))


def test_progress_bar_counts_batches(x, capsys):
    pytest.importorskip("tqdm")
    PCA(12, 3).fit(x.split(40), progress=True)
    assert "6/6" in capsys.readouterr().err


def test_unfitted_layer_rejects_forward_and_inverse(x):
    layer = PCA(12, 3)
    for method in layer, layer.inverse:
        with pytest.raises(ValueError, match="not fitted"):
            method(x)


def test_invalid_input_raises_and_keeps_previous_fit(x):
    layer = PCA(12, 3).fit(x)
    expected = layer(x)
    with pytest.raises(ValueError, match=r"\(240, 5\).*length 12"):
        layer(x[:, :5])
    with pytest.raises(ValueError, match="NaN"):
        layer.fit([x, x * np.nan])
    with pytest.raises(ValueError, match="0 sample"):
        layer.fit([])
    with pytest.raises(TypeError, match="dict"):
        layer.fit([{"x": x}])
    with pytest.raises(ValueError, match="cannot add to this fit"):
        layer.partial_fit(x)
    assert torch.equal(layer(x), expected)


def test_layer_rejects_fractional_n_components():
    with pytest.raises(ValueError, match="fixed size"):
        PCA(12, 0.9)


def test_layer_rejects_n_components_above_feature_count():
    with pytest.raises(ValueError, match="n_components=13 exceeds n_features=12"):
        PCA(12, 13)
