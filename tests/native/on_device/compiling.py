"""`torch.compile(backend="neuron")`, against eager PyTorch on the CPU."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import localneuron
import torch_neuronx
from localneuron.errors import DeviceWarning
from torch_neuronx import compiler
from torch_neuronx import neuron_dynamo_backend as neuron


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_NEFF_CACHE_DIR", str(tmp_path / "neffs"))
    torch.compiler.reset()
    neuron.reset_dynamo_metrics()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="neuron", **options)


def kinds():
    return [record.graph_name.split("_")[-2] for record in torch.neuron.get_dynamo_metrics()]


def on_device(*tensors):
    return [x.detach().to("neuron", copy=True).requires_grad_(x.requires_grad) for x in tensors]


def same(found, expected, **tolerances):
    assert_close(found, expected, check_device=False, **{"atol": 2e-5, "rtol": 1e-4} | tolerances)


def test_training_follows_the_cpu_with_buffers_and_a_compiled_optimizer():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    reference = nn.Sequential(*layers, nn.Linear(36, 5))
    model = copy.deepcopy(reference).to("neuron")
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01) for each in (reference, model)]
    fast, step = compiled(model, fullgraph=True), compiled(optimizers[1].step)
    for _ in range(3):
        x, y = torch.randn(6, 3, 8, 8), torch.randint(5, (6,))
        losses = F.cross_entropy(reference(x), y), F.cross_entropy(fast(x.neuron()), y.neuron())
        for loss in losses:
            loss.backward()
        optimizers[0].step()
        torch_neuronx.clear_op_tracking()
        step()
        same(*losses)
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert not torch_neuronx.get_executed_ops()
    same(model.state_dict(), reference.state_dict())
    assert kinds() == ["forward", "backward", "inference"]


def test_views_mutation_and_strides_are_those_of_eager_mode():
    def function(x, y, cache, at):
        x[1:].mul_(2)
        cache.index_copy_(1, at, y[:, :1].t().expand(3, 4)[:, :1])
        made = (x.t() @ y).t()
        return x[0], made, made[1], made.as_strided((2, 2), (1, 2), 1) + 1, x.t() * 3, y[:0] + 1, None, 7

    given = torch.randn(4, 3), torch.randn(5, 4).t(), torch.zeros(3, 6), torch.tensor([2])
    moved = on_device(*given)
    found, expected = compiled(function, fullgraph=True)(*moved), function(*given)
    for results in (found, expected):
        results[0].add_(1)
        results[2].zero_()
    same([found, moved], [expected, list(given)])
    assert [x.stride() for x in found[:5]] == [x.stride() for x in expected[:5]]


def test_a_large_tensor_is_updated_where_it_lies_and_its_views_follow():
    function = compiled(lambda cache, at, row: cache.index_copy_(0, at, row).sum(0))
    cache, addresses = torch.zeros(512, 256, device="neuron"), []
    view = cache[:4, 0]
    for step in range(4):
        total = function(cache, torch.tensor([step]).neuron(), torch.full((1, 256), step + 1.0).neuron())
        addresses.append(cache.data_ptr())
        cache[-1] += 100
    assert view.tolist() == [1, 2, 3, 4] and total[0] == 310 and len(set(addresses)) == 1
    with pytest.raises(neuron.NEFFExecutionError, match="status=1006"):
        function(cache, torch.tensor([512]).neuron(), torch.ones(1, 256).neuron())
    del cache
    assert view.tolist() == [1, 2, 3, 4]


def test_a_weight_is_not_copied_for_the_backward_pass():
    layer = nn.Linear(1024, 1024, bias=False).neuron()
    x = torch.randn(2, 1024, device="neuron", requires_grad=True)
    before = torch.neuron.memory_allocated()
    y = compiled(layer)(x)
    assert torch.neuron.memory_allocated() - before == y.nbytes
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    same(x.grad[0], 2 * layer.weight.cpu().sum(0))


def test_each_shape_is_one_graph_and_the_backend_is_chosen_on_the_device():
    function = torch.compile(lambda x: x.softmax(-1) * x.shape[0])
    for rows in (2, 3, 4, 3):
        x = torch.randn(rows, 5)
        same(function(x.neuron()), x.softmax(-1) * rows)
    assert kinds() == ["inference"] * 3
    assert "neuron" in torch.compiler.list_backends()


def test_dynamic_shapes_and_modes(caplog):
    x = torch.ones(4, device="neuron")
    with pytest.warns(DeviceWarning, match="dynamic=True"):
        assert compiled(lambda x: x + 1, dynamic=True)(x).sum() == 8
    with caplog.at_level(logging.WARNING):
        assert compiled(lambda x: x * 3, mode="max-autotune")(x).sum() == 12
    assert "max-autotune" in caplog.text
    torch._dynamo.mark_dynamic(x, 0)
    with pytest.raises(neuron.NEFFCompilationError, match="Unbounded dynamism"):
        compiled(lambda x: x - 1)(x)


def test_a_changing_float_is_followed():
    function, x = compiled(lambda x, scale: x * scale), torch.ones(2, device="neuron")
    assert [function(x, scale).tolist() for scale in (0.5, 1.5, 2.5)] == [[0.5] * 2, [1.5] * 2, [2.5] * 2]


@pytest.mark.parametrize(
    "function",
    [lambda x: torch.sort(x)[0], lambda x: x.argsort(), lambda x: x.topk(16384)[0], lambda x: x.median()],
)
def test_forced_graph_breaks(function):
    x = torch.randperm(16385).float()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Op not supported by the Neuron backend"):
        compiled(function, fullgraph=True)(x.neuron())
    same(compiled(lambda x: function(x * 2) + 1)(x.neuron()), function(x * 2) + 1)
    assert len(kinds()) == 2


def test_a_short_sort_compiles_and_is_stable():
    def function(x):
        return x.sort(dim=0, stable=True), x.argsort(descending=True, stable=True), x.long().sort(stable=True)

    x = torch.randint(4, (9, 7)).float()
    same(compiled(function, fullgraph=True)(x.neuron()), function(x))


def test_wide_types_are_computed_in_32_bits():
    function = compiled(lambda whole, real: (whole + 1, real + 1e-12))
    with pytest.warns(DeviceWarning, match="32 bits"):
        whole, real = function(*on_device(torch.tensor([2**32 + 5]), torch.ones(1, dtype=torch.float64)))
    assert (whole.dtype, whole.item(), real.dtype, real.item()) == (torch.int64, 6, torch.float64, 1.0)


def test_dropout_follows_the_seed_and_a_checkpoint_draws_it_again():
    function = compiled(lambda x: checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=False))
    x, results = torch.ones(1000, device="neuron", requires_grad=True), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        results.append(function(x))
        same(torch.autograd.grad(results[-1].sum(), x)[0], 2 * results[-1])
    assert results[0].equal(results[2]) and not results[0].equal(results[1])
    assert 400 < (results[0] == 0).sum() < 600


def test_autocast_and_attention():
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            q = (x @ w).unflatten(-1, (2, 8)).transpose(1, 2)
            return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    given = torch.randn(2, 6, 16, requires_grad=True), (torch.randn(16, 16) / 4).requires_grad_()
    moved = on_device(*given)
    found, expected = compiled(function, fullgraph=True)(*moved), function(*given)
    same(found, expected, atol=0.03)
    grads = [torch.autograd.grad(y.float().sum(), xs) for y, xs in ((found, moved), (expected, given))]
    same(*grads, atol=0.2, rtol=0.05)


@pytest.mark.parametrize("is_causal", [True, False])
def test_long_attention_in_blocks(is_causal, monkeypatch):
    def function(query, key, mask):
        mask = None if is_causal else mask
        return F.scaled_dot_product_attention(query, key, key * 2, mask, is_causal=is_causal, enable_gqa=True)

    monkeypatch.setattr("localneuron.frontends.torch.native.flash._BLOCK_BYTES", 2**23)
    given = [torch.randn(1, heads, length, 4, requires_grad=True) for heads, length in ((2, 2048), (1, 1100))]
    given.append(torch.rand(2048, 1100) > 0.5)
    moved = on_device(*given)
    found, expected = compiled(function)(*moved), function(*given)
    same(found, expected)
    same(*(torch.autograd.grad(y.sum(), xs[:2]) for y, xs in ((found, moved), (expected, given))), atol=1e-3)


def test_cpu_inputs(monkeypatch):
    function, x = compiled(lambda x: x * 2), torch.ones(3, requires_grad=True)
    y = function(x)
    assert y.is_neuron
    y.sum().backward()
    assert_close(x.grad, torch.full((3,), 2.0))
    monkeypatch.setenv("TORCH_NEURONX_RETAIN_DEVICE_MODE", "1")
    assert function(x).is_cpu
    monkeypatch.setenv("TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY", "1")
    with pytest.raises(neuron.NEFFExecutionError, match="on the CPU"):
        function(x)


def test_errors_name_the_line_and_fall_back_only_if_asked():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # The refused line.

    x = torch.ones(3, device="neuron")
    with pytest.raises(neuron.NEFFCompilationError, match=r"(?s)NCC_.*The refused line"):
        compiled(function)(x)
    with pytest.warns(DeviceWarning, match="eager mode"):
        same(compiled(function, options={"fallback_execution": True})(x), torch.ones(3).sin())
    with pytest.raises(neuron.NEFFExecutionError, match=r"(?s)status=1006.*F.embedding"):
        compiled(lambda at, table: F.embedding(at, table))(torch.tensor([9]).neuron(), x[:, None])


def test_predict_and_meta_tensors_see_through_a_compiled_module():
    model, x = nn.Linear(8, 4).neuron(), torch.ones(2, 8).neuron()
    assert localneuron.predict(compiled(model), x).flops == localneuron.predict(model, x).flops > 0
    assert compiled(lambda x: x.sum(0))(x.to("meta")).shape == (8,)
    assert not kinds()


def test_an_lstm_cell_trains():
    reference, x = nn.LSTMCell(4, 4), torch.randn(2, 4)
    cell = copy.deepcopy(reference).neuron()
    for result in (reference(x), compiled(lambda x: cell(x), fullgraph=True)(x.neuron())):
        result[0].sum().backward()
    same(cell.weight_ih.grad, reference.weight_ih.grad)


def test_compiler_flags_apply(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1 --auto-cast=matmult")
    x = torch.full((8, 8), 1 + 2**-10)
    assert compiled(lambda x: x @ x)(x.neuron())[0, 0] == 8 < (x @ x)[0, 0]


def test_a_graph_of_views_is_not_compiled():
    x = torch.arange(6.0).neuron()
    assert compiled(lambda x: x.view(2, 3).t())(x).data_ptr() == x.data_ptr()
    assert not kinds()


def test_compile_only_fills_the_cache_that_a_real_call_then_uses(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS", "1")
    monkeypatch.setenv("TORCH_NEURONX_DEBUG_DIR", str(tmp_path / "debug"))
    neuron.set_model_name("mine")
    function, x = compiled(lambda x: x.exp()), torch.zeros(3, device="neuron", requires_grad=True)
    with compiler.compile_only():
        assert function(x).tolist() == [0, 0, 0]
    neuron.set_model_name("model_default")
    neffs = {path: path.stat().st_mtime_ns for path in (tmp_path / "neffs").rglob("model.neff")}
    assert len(neffs) == len(list(tmp_path.glob("debug/neuronx-cc/*/module.neff"))) == 2
    assert all(record.graph_name.startswith("mine_") for record in neuron.get_dynamo_metrics())
    function(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
    assert neffs == {path: path.stat().st_mtime_ns for path in (tmp_path / "neffs").rglob("model.neff")}


def test_the_compiler_api_gives_a_neff_of_an_exported_graph():
    def function(cache, x):
        cache.add_(x)
        return cache.sum(0)

    graph = torch.fx.experimental.proxy_tensor.make_fx(function)(torch.ones(2, 3), torch.ones(3))
    first = compiler.fx_to_neff(graph, compiler.CompileOptions(target="trn2"))
    assert [spec.shape for spec in first.io_spec.outputs] == [(3,), (2, 3)]
    assert first.io_spec.aliases == [compiler.InputOutputAlias(0, 1)]
    exported = torch.export.export(nn.Linear(4, 2), (torch.ones(1, 4),)).graph_module
    lowered = compiler.fx_to_stablehlo(exported, [], compiler.CompileOptions(target="trn3"))
    assert len(lowered.io_spec.inputs) == 3 and lowered.cache_key is None
    assert compiler.stablehlo_to_neff(lowered).neff and lowered.cache_key != first.cache_key


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_padded_labels_add_nothing_to_a_multilabel_loss(reduction):
    x, labels = torch.randn(3, 4), torch.tensor([[3, 0, -1, 1], [2, -1, -1, -1], [0, 1, 2, 3]])

    def loss(x, labels):
        return F.multilabel_margin_loss(x, labels, reduction=reduction)

    with pytest.warns(DeviceWarning, match="padded labels"):
        same(compiled(loss)(*on_device(x, labels)), loss(x, labels))


def test_eager_operators_follow_a_tensor_that_a_graph_has_moved():
    x = torch.ones(2**17, device="neuron")
    update = compiled(lambda x: x.mul_(2))
    for expected in (3, 7, 15):
        x.sum(), x.sum()  # The second call takes the quick way.
        update(x)
        assert x.add_(1).mean().item() == expected
