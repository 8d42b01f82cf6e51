"""The layer as an ordinary module: its buffers, its loading, and PyTorch's compiler."""

import pickle

import numpy as np
import pytest

import pca_xp
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from torch.testing import assert_close

from pca_xp.nn import PCA

X = torch.tensor(make_matrix_with_spectrum(300, 16, offset=0.01, dtype="f4"))
FAR = 30 * X * torch.arange(1, 17) + 1e5


def copy_buffers(target, source):
    for own, other in zip(target.buffers(), source.buffers(), strict=True):
        own.data.copy_(other)


@pytest.mark.parametrize("row_count", [4, 70_000])
@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_the_result_depends_on_the_buffers_alone(whiten, row_count):
    source = PCA(16, 3, whiten=whiten, standardize=True).fit(FAR)
    x = FAR.repeat(240, 1)[:row_count]
    layer = PCA(16, 3, whiten=whiten).fit(X)
    layer(X)
    assert torch.equal(torch.func.functional_call(layer, source.state_dict(), x), source(x))
    copy_buffers(layer, source)
    assert torch.equal(layer(x), source(x))
    assert torch.equal(layer.compute_residuals(x), source.compute_residuals(x))
    assert_close(layer.to_linear()(x), source(x), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="lacks the variances"):  # which were those of another fit
        _ = layer.to_estimator().correlations_


@pytest.mark.parametrize("whiten", [False, "zca"])
def test_a_large_input_gets_the_scores_of_a_small_one(whiten):
    layer = PCA(16, 3, whiten=whiten).fit(X)
    for function in layer, layer.compute_residuals:
        assert_close(function(X.repeat(240, 1))[:300], function(X), atol=1e-5, rtol=0)


def test_functional_call_leaves_an_unfitted_layer_unfitted():
    layers, blank = [PCA(16, 3).fit(data) for data in (X, FAR)], PCA(16, 3)
    assert torch.equal(torch.func.functional_call(blank, layers[0].state_dict(), X), layers[0](X))
    stacked = torch.func.stack_module_state(layers)[1]
    scores = torch.vmap(lambda buffers: torch.func.functional_call(blank, buffers, X))(stacked)
    assert_close(scores, torch.stack([layer(X) for layer in layers]))
    with pytest.raises(ValueError, match="not fitted"):
        blank(X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_buffers_that_a_wrapper_has_rounded_raise(dtype):
    layer = PCA(16, 3).fit(X)
    for buffer in layer.buffers():
        buffer.data = buffer.bfloat16()
    with pytest.raises(ValueError, match=r"rounded to torch\.bfloat16.*buffer_dtype=None"):
        layer(X.to(dtype))


def test_loading_copies_into_the_buffers(torch_xp):
    x, source = X.to(torch_xp.backend.device), PCA(16, 3).fit(FAR)
    for layer in PCA(16, 3).fit(x), PCA(16, 3, device=x.device, dtype=torch.float64):
        addresses = [buffer.data_ptr() for buffer in layer.buffers()]
        layer.load_state_dict(source.state_dict())
        assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
        assert_close(layer(FAR.to(x.device)).cpu(), source(FAR), atol=1e-3, rtol=0)


def test_a_captured_graph_sees_a_loaded_fit(torch_xp):
    if torch_xp.name != "torch-cuda":
        pytest.skip("it requires a GPU")
    x, graph = X.cuda(), torch.cuda.CUDAGraph()
    layer, other = PCA(16, 3).fit(x), PCA(16, 3).fit(FAR.cuda())
    with torch.cuda.graph(graph):
        scores = layer(x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_close(scores, other(x))


class GatedPCA(PCA):
    def __init__(self):
        super().__init__(16, 3)
        self.gate = torch.nn.Parameter(torch.rand(3))
        self.register_buffer("step", torch.tensor(7))


def test_loading_runs_hooks_and_takes_the_state_of_a_subclass():
    def remove_old_prefix(module, state, *_):
        for key in list(state):
            state[key.removeprefix("old_")] = state.pop(key)

    source, layer = GatedPCA().fit(X), GatedPCA()
    layer.register_load_state_dict_pre_hook(remove_old_prefix)
    layer.load_state_dict({f"old_{key}": value for key, value in source.state_dict().items()})
    assert torch.equal(layer.gate, source.gate)
    assert torch.equal(layer(X), source(X))
    assert len(layer._load_state_dict_pre_hooks) == 1
    with pytest.raises(RuntimeError, match=r"Unexpected key.*extra"):
        layer.load_state_dict({**source.state_dict(), "extra": X})
    layer.half().reset_parameters()
    assert (layer.gate.dtype, layer.components.dtype, layer.step) == (torch.half, torch.float32, 7)


def test_assigning_a_state_to_a_meta_layer_works():
    source, layer = PCA(16, 3).fit(X.double()), PCA(16, 3, device="meta")
    layer.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(X.double()), source(X.double()))


def test_an_exported_layer_ignores_autocast():
    layer = PCA(16, 3).fit(X)
    exported = torch.export.export(layer, (X,)).module()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(exported(X), layer(X), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler hides it, unless it raises
def test_partial_fit_works_in_a_hook_of_a_compiled_model(set_block_bytes):
    set_block_bytes(1 << 11)  # so that the buffered rows are multiplied inside the hook
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU())
    layer, estimator = PCA(16, 3), pca_xp.PCA(3)

    def collect_output(module, inputs, output):
        layer.partial_fit(output), estimator.partial_fit(output)

    expected = pca_xp.PCA(3).fit(model[0](X).detach())
    model[0].register_forward_hook(collect_output)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    for batch in X.split(50):
        compiled(batch)
    for fit in layer.to_estimator(), estimator:
        assert_close(fit.components_, expected.components_, atol=1e-3, rtol=0)


def call_estimator_methods(x):
    pca = pca_xp.PCA(3, whiten=True)
    scores = pca.fit_transform(x * 2)
    results = [scores, pca.transform(x), pca.inverse_transform(scores), pca.components_]
    results += [pca.hotelling_t2(x), pca.reconstruction_error(x), pca.score_samples(x)]
    results += [pca.get_covariance(), pca.compute_cos2(x), pca.truncate_components(2).mean_]
    results += [pca.rotate_components().transform(x), pca.compute_residuals(x), pca.loadings_]
    moments = pca_xp.moments(x[:9]) + pca_xp.moments(x[9:])
    return [*results, moments.covariance, pca_xp.IncrementalPCA(2).partial_fit(x).var_]


def call_layer_methods(x, layer):
    layer.reset_parameters()
    layer.partial_fit(x * 2)
    results = [layer(x), layer.finalize().inverse(x[:, :3]), layer.fit(x).compute_residuals(x)]
    copy = PCA.from_estimator(layer.to_estimator())
    copy.load_state_dict(layer.state_dict())
    return [*results, copy(x), layer.truncate_components(2)(x), layer.to_linear()(x)]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")  # about each graph break
def test_every_public_method_works_in_a_compiled_function():
    for function, arguments in (call_estimator_methods, [X]), (call_layer_methods, [X, PCA(16, 3)]):
        torch.compiler.reset()
        actual = torch.compile(function, backend="eager")(*arguments)
        assert_close(actual, function(*arguments), atol=1e-4, rtol=1e-4)


def test_invalid_arguments_name_their_parameter():
    with pytest.raises(ValueError, match="in_features must be an integer >= 1; got None"):
        PCA(None, 8)
    with pytest.raises(ValueError, match="extract returned 4 items"):
        PCA(16, 3).fit([X], lambda batch: [batch] * 4)
    with pytest.raises(ValueError, match="process_group must be a group, 'local' or None"):
        PCA(16, 3).finalize(process_group="world")
    assert np.isfinite(PCA(16, 3).fit(X, process_group="local")(X).numpy()).all()
