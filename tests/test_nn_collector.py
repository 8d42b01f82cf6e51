"""`ActivationCollector`, on a CPU and under the cost model of a GPU."""

import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.accuracy import assert_accuracy_guarantee
from tests.support.counters import count_operations
from tests.support.libraries import to_numpy
from tests.support.matrices import make_matrix_with_spectrum

torch = pytest.importorskip("torch")
from torch.testing import assert_close

import pca_xp
from pca_xp._backends.kernels import get_portable_kernels
from pca_xp._backends.registry import get_backend
from pca_xp._fit import stream
from pca_xp.nn import ActivationCollector
from tests.conftest import activate_library

X = make_matrix_with_spectrum(600, 8, offset=10, dtype="f4")


@pytest.fixture(params=["torch", "torch:simulated", "torch-cuda"])
def torch_xp(request):
    yield from activate_library(request)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.ReLU(inplace=True))
        self.projection = torch.nn.Linear(12, 8)

    def forward(self, *, hidden):
        return None, hidden + self.projection(self.mlp(hidden))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.h = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.h:
            _, x = block(hidden=x)
        return {"loss": None, "hidden": x}


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def collect_batches(batches, masks=None, **options):
    """Return the collector of a module whose activations are `batches`."""
    model = torch.nn.Sequential(torch.nn.Identity())
    with ActivationCollector(model, "0", **options) as collector:
        for index, batch in enumerate(batches):
            collector.set_mask(None if masks is None else masks[index])
            model(batch)
    return collector


def assert_same_fit(pca, rows):
    assert pca.n_samples_ == len(rows)
    assert_accuracy_guarantee(pca, to_numpy(rows))
    if pca.center:
        assert_allclose(to_numpy(pca.mean_), to_numpy(rows).mean(0, np.float64), 1e-6, 1e-7)


@pytest.mark.parametrize("buffer", ["default", "small"])
def test_every_module_gets_the_fit_of_its_unmasked_rows(torch_xp, buffer, set_block_bytes):
    if buffer == "small":
        set_block_bytes(1 << 11)
    x = torch_xp.asarray(X).reshape(60, 10, 8)
    model, mask = Model().to(x.device), (x[..., 0] > x[..., 0].median()).long()
    mask[:3] = 0
    with ActivationCollector(model, ["h.1", "h.*.mlp.0", ""], n_components=3) as collector:
        for batch, batch_mask in zip(x.split(3), mask.split(3), strict=True):
            collector.set_mask(batch_mask)
            model(batch.masked_fill(batch_mask[..., None] == 0, torch.nan))
    fits, rows = collector.compute_fits(), x[mask == 1]
    assert list(fits) == ["", "h.0.mlp.0", "h.1", "h.1.mlp.0"]
    assert all(torch_xp.owns(pca.components_) for pca in fits.values())
    assert_same_fit(fits["h.0.mlp.0"], model.h[0].mlp[0](rows))  # before the in-place ReLU
    for name in "", "h.1":
        assert_same_fit(fits[name], model(rows)["hidden"])


def test_inputs_are_captured_before_the_module_runs(torch_xp):
    x = torch_xp.asarray(X)
    model = Model().to(x.device)
    with ActivationCollector(model, ["h.0", "h.0.mlp.1"], 0.9, capture="input") as collector:
        model(x)
    fits = collector.compute_fits()
    assert fits["h.0"].n_components_ == pca_xp.PCA(0.9).fit(X).n_components_
    assert_same_fit(fits["h.0"], x)
    assert_same_fit(fits["h.0.mlp.1"], model.h[0].mlp[0](x))


def test_dim_and_flattened_samples(torch_xp):
    x, mask = torch_xp.asarray(X), np.arange(600).reshape(6, 10, 10) % 3 > 0
    maps = x.reshape(6, 10, 10, 8).movedim(-1, 1)
    for batch, dim in (maps, 1), (x, -1):
        (pca,) = collect_batches([batch], [mask], dim=dim).compute_fits().values()
        assert_same_fit(pca, x[mask.ravel()])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_converts_padded_batches_to_nested_tensors():
    block = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = torch.nn.TransformerEncoder(block, 1).eval(), torch.tensor(X).reshape(60, 10, 8)
    is_padding = torch.arange(10) >= 4 + torch.arange(60)[:, None] % 5
    mask = ~is_padding & (torch.arange(10) > 0)
    with ActivationCollector(model, "layers.0", 3, capture="input") as collector, torch.no_grad():
        collector.set_mask(mask)
        model(x, src_key_padding_mask=is_padding)
    assert_same_fit(collector.compute_fits()["layers.0"], x[mask])


HARD_INPUTS = {
    "large mean": lambda x: (x + 1e6).astype("f4"),
    "drifting mean": lambda x: (x + np.arange(len(x))[:, None] * 100).astype("f4"),
    "huge": lambda x: (x * 1e30).astype("f4"),
    "float16": lambda x: (x * 1000).astype("f2"),
    "constant column": lambda x: np.c_[x, np.full(len(x), 0.1)].astype("f4"),
    "float64, large mean": lambda x: x + 1e12,
    "float64, huge": lambda x: x * 1e200,
    "float64, tiny": lambda x: x * 1e-200,
    "float64, constant column": lambda x: np.c_[x, np.full(len(x), 0.1)],
}


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
def test_hard_activations_keep_the_guarantee(torch_xp, name, options, set_block_bytes):
    set_block_bytes(1 << 10)
    x = HARD_INPUTS[name](make_matrix_with_spectrum(300, 6, np.logspace(0, -10, 6), offset=0))
    (pca,) = collect_batches(torch_xp.asarray(x).split(37), **options).compute_fits().values()
    assert_accuracy_guarantee(pca, x)


def test_constant_columns_are_those_of_a_fit(torch_xp):
    x = np.ones((3000, 4), "f2")
    x[::2, 0], x[::16, 1], x[5, 2], x[:, 3] = 3, 1 + 2**-10, 1.01, 2000 + np.arange(3000) % 2
    collector = collect_batches(torch_xp.asarray(x).split(700), standardize=True)
    expected = pca_xp.PCA(standardize=True).fit(x).scale_
    assert_allclose(to_numpy(collector.compute_fits()["0"].scale_), expected, rtol=1e-6)


def test_a_long_cpu_stream_multiplies_short_batches_in_float32(monkeypatch, set_block_bytes):
    set_block_bytes(1 << 13)
    x = make_matrix_with_spectrum(8000, 64, dtype="f4")
    kernels = get_portable_kernels(get_backend(torch.empty(0)), torch.float64)
    monkeypatch.setattr(stream, "_MIN_FLOAT32_SECONDS", kernels.estimate_gram_seconds(2000, 64, 1))
    pca = collect_batches(torch.tensor(x).split(100), n_components=4).compute_fits()["0"]
    assert pca.fit_report_.attempts[-1].dtype == "float32"
    assert_accuracy_guarantee(pca, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("torch_xp", ["torch:simulated", "torch-cuda"], indirect=True)
def test_collecting_never_reads_from_a_gpu(torch_xp, dtype, set_block_bytes):
    set_block_bytes(1 << 11)
    x = torch_xp.asarray(X).reshape(30, 20, 8).to(dtype)
    model, mask = Model().to(x.device, dtype), (x[..., 0] > 0).long()

    def run_model():
        for size in 2, 30:  # through the buffer, and past it
            for batch, batch_mask in zip(x.split(size), mask.split(size), strict=True):
                collector.set_mask(batch_mask | 1)
                model(batch)

    with ActivationCollector(model, "h.*.mlp", 3) as collector:
        counts = count_operations(run_model)
    assert counts.read_sizes == counts.upload_sizes == []
    assert collector.compute_fits()["h.1.mlp"].n_samples_ == 1200


def test_all_modules_share_one_bounded_buffer(torch_xp, set_block_bytes):
    set_block_bytes(1 << 11)
    x = torch_xp.asarray(X)
    model, sizes = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(20))), []
    with ActivationCollector(model, "?*", 2) as collector:
        for batch in x.split(30):
            model(batch)
            batches = (b for s in collector._streams.values() for b in s._batches)
            sizes.append(sum(rows.untyped_storage().nbytes() for rows, _ in batches))
    assert 1 << 13 < max(sizes) <= torch_xp.backend.cost_model.stream_buffer_bytes == 1 << 14


def test_hooks_keep_no_graph_and_are_removed_on_any_exit():
    model, x = Model(), torch.tensor(X, requires_grad=True) * 1
    collector, reference = ActivationCollector(model, "h.?", 2), weakref.ref(x)
    with collector:
        assert count_hooks(model) == 2
        model(x)["hidden"].sum().backward()
        with pytest.raises(ValueError, match="already active"):
            collector.__enter__()
    with pytest.raises(KeyboardInterrupt), collector:
        raise KeyboardInterrupt
    del x
    gc.collect()
    assert reference() is None
    assert count_hooks(model) == 0
    assert not collector.compute_fits()["h.0"].components_.requires_grad


def test_inference_mode_and_autocast(torch_xp, set_block_bytes):
    set_block_bytes(1 << 11)
    x = torch_xp.asarray(X)
    model, outputs = torch.nn.Sequential(torch.nn.Linear(8, 6)).to(x.device), []
    with ActivationCollector(model, "0", 3, whiten=True) as collector:
        with torch.inference_mode(), torch.autocast(x.device.type):
            outputs += [model(batch) for batch in x.split(50)]
        outputs.append(model(x))
    pca = collector.compute_fits()["0"]
    assert pca.whiten
    assert_same_fit(pca, torch.cat(outputs))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_counts_each_row_once(use_reentrant):
    from torch.utils.checkpoint import checkpoint

    model, x = Model().h[0].mlp, torch.tensor(X, requires_grad=True)
    with ActivationCollector(model, "0", 2) as collector:
        checkpoint(model, x, use_reentrant=use_reentrant).sum().backward()
    assert collector.compute_fits()["0"].n_samples_ == len(X)


def test_a_model_that_was_compiled_earlier_runs_the_hooks_and_keeps_its_graph():
    model, x, graph_calls = Model(), torch.tensor(X), []

    def compile_graph(graph, _):
        return lambda *inputs: graph_calls.append(1) or graph(*inputs)

    compiled = torch.compile(model, backend=compile_graph, fullgraph=True)
    expected = compiled(x)["hidden"]
    with ActivationCollector(compiled, "h.1", 3) as collector:
        assert_close(compiled(x)["hidden"], expected)
    assert_same_fit(collector.compute_fits()["h.1"], expected)
    compiled(x)
    assert len(graph_calls) == 2


def test_threads_share_a_collector(set_block_bytes):
    set_block_bytes(1 << 10)
    model, x = torch.nn.Sequential(torch.nn.Identity()), torch.tensor(X)
    with ActivationCollector(model, "0", 3) as collector, ThreadPoolExecutor(4) as executor:
        list(executor.map(model, x.split(5)))
    assert_same_fit(collector.compute_fits()["0"], x)


def test_a_state_dict_resumes_the_collection(torch_xp, dtype):
    x = torch_xp.asarray(make_matrix_with_spectrum(300, 8, np.logspace(0, -9, 8), dtype=dtype))
    model, file = Model().to(x.device, x.dtype), io.BytesIO()
    with ActivationCollector(model, ["", "h.*.mlp"], capture="input") as collector:
        model.h[0](hidden=x[:0])
        unused_state = collector.state_dict()
        model(x[:100])
        torch.save(collector.state_dict(), file)
        assert_same_fit(collector.compute_fits()["h.0.mlp"], x[:100])
        model(x[100:])
    resumed = ActivationCollector(model, ["", "h.*.mlp"], capture="input")
    for state, rows in (torch.load(io.BytesIO(file.getvalue())), x[100:]), (unused_state, x):
        resumed.load_state_dict(state)
        with resumed:
            model(rows)
        for fits in resumed.compute_fits(), collector.compute_fits():
            assert torch_xp.owns(fits[""].components_)
            assert_same_fit(fits[""], x)
            assert_same_fit(fits["h.0.mlp"], x)


def test_another_state_is_rejected_and_changes_nothing():
    collector = collect_batches([torch.tensor(X)])
    state = collect_batches([torch.tensor(X[:50])]).state_dict()
    for invalid, message in [
        (collect_batches([], capture="input").state_dict(), "capture='input', not 'output'"),
        (ActivationCollector(Model(), "h.0").state_dict(), r"modules=\['h.0'\]"),
        (Model().state_dict(), "lacks 'collector_metadata'"),
        ({k: x for k, x in state.items() if k != "0.stream_shift"}, "lacks 'stream_shift'"),
        (state | {"0.stream_scatter": state["0.stream_scatter"].float()}, "float64"),
    ]:
        with pytest.raises(ValueError, match=f"cannot load the state: .*{message}"):
            collector.load_state_dict(invalid)
    assert collector.compute_fits()["0"].n_samples_ == len(X)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_compute_fits_names_a_module_with_nonfinite_activations(torch_xp, dtype, value):
    x = torch_xp.asarray(X.astype(dtype))
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Threshold(x.min().item(), value))
    with ActivationCollector(model, "?", 2) as collector:
        model(x)
    resumed = ActivationCollector(model, "?", 2)
    resumed.load_state_dict(collector.state_dict())
    for each in collector, resumed:
        with pytest.raises(ValueError, match="Module '1': Its activations contain NaN or infinity"):
            each.compute_fits()
        assert_same_fit(each.compute_fits("0")["0"], x)


@pytest.mark.parametrize("value", [-torch.inf, torch.nan, 2])
def test_a_mask_has_only_zeros_and_ones(torch_xp, value):
    masks = torch_xp.asarray(np.array([[1, 0, value], [1, 1, 1]], "f4"))
    with pytest.raises(ValueError, match=f"mask contains {value}"):
        collect_batches(torch_xp.asarray(X[:6]).split(3), masks).compute_fits()


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "has not run"),
        ([X[:1]], {}, "1 sample"),
        ([X], {"masks": [np.zeros(600)]}, "0 sample"),
        ([X], {"masks": [np.ones(599)]}, r"mask has the shape \(599,\).*\(600,\)"),
        ([X, X[:, :5]], {}, r"shape \(600, 5\).*length 8"),
        ([X], {"dim": 2}, "dim=2"),
        ([X], {"n_components": 9}, "n_features=8"),
        ([X.astype(int)], {}, "a tensor of torch.int64"),
    ],
)
def test_errors_name_the_module(torch_xp, batches, options, message):
    with pytest.raises(ValueError, match=f"Module '0': .*{message}"):
        collect_batches(map(torch_xp.asarray, batches), **options).compute_fits()


@pytest.mark.parametrize(
    ("patterns", "options", "message"),
    [
        (["h.0", "mlp"], {}, "'mlp' matches none"),
        ([], {}, "patterns is empty"),
        ("h.0", {"capture": "both"}, "capture must be"),
        ("h.0", {"n_components": 0}, "n_components must be"),
        ("h.0", {"missing": "impute"}, "a stream keeps"),
    ],
)
def test_invalid_parameters_raise_before_any_forward_pass(patterns, options, message):
    with pytest.raises(ValueError, match=message):
        ActivationCollector(Model(), patterns, **options)


def test_a_module_that_never_runs_is_an_error_only_if_it_is_named():
    model, x = torch.nn.TransformerEncoderLayer(8, 2, 16), torch.randn(5, 4, 8)
    with ActivationCollector(model, ["self_attn*"], 2) as collector:
        model(x)  # which uses the weights of self_attn.out_proj without calling it
    assert list(collector.compute_fits()) == ["self_attn"]
    with ActivationCollector(model, ["self_attn", "self_attn.out_proj"], 2) as collector:
        model(x)
    with pytest.raises(ValueError, match=r"out_proj.*has not run"):
        collector.compute_fits()
