"""Tensors, storages, autograd and the runtime's API, against eager PyTorch and AWS's documented values."""

import copy
import gc
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import localneuron
import torch_neuronx
from localneuron.errors import DeviceError, DeviceWarning, NotBuiltError
from torch_neuronx import metrics

N, MiB = "neuron", 2**20


def same(ours, theirs, **tolerances):
    assert ours.device.type == N
    torch.testing.assert_close(ours.cpu(), theirs, **tolerances)


def test_the_package_is_the_native_one():
    assert torch.accelerator.current_accelerator().type == N and not hasattr(torch_neuronx, "trace")
    assert (torch.neuron.device_count(), torch.neuron.get_device_name()) == (64, "neuron:0")
    properties = torch.neuron.get_device_properties()
    assert (properties.name, properties.total_memory) == ("trn2.48xlarge", 24 * 2**30)


def test_views_alias_and_show_their_strides():
    def program(x):
        column = x.t()[1]
        column += 10
        x.as_strided((2,), (5,), 1).mul_(2)
        out = torch.add(x, 1, out=x.new_empty(0))
        return (
            x,
            column,
            x.t().contiguous().zero_(),
            x.unfold(1, 2, 2),
            out,
            x.view(torch.int32),
            x.clone().resize_(2),
        )

    x = torch.arange(12.0).view(3, 4)
    for ours, theirs in zip(program(x.to(N)), program(x.clone()), strict=True):
        same(ours, theirs)
        assert (type(ours), ours.stride(), ours.storage_offset()) == (
            torch.Tensor,
            theirs.stride(),
            theirs.storage_offset(),
        )


def test_a_storage_can_be_freed_and_filled_again():
    x = torch.ones(1024, device=N)
    view, before = x[2:], torch.neuron.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.neuron.memory_allocated() == before - 4096
    with pytest.raises(RuntimeError, match="not allocated"):
        view + 1
    x.untyped_storage().resize_(4096)
    x.fill_(3)
    assert view.sum().item() == 3 * 1022 and view.data_ptr() == x.data_ptr() + 8


def test_a_move_keeps_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    weight = model[1].weight = model[0].weight
    assert model.to(N)[1].weight is weight and weight.is_neuron
    assert model.cpu()[0].weight is weight and weight.is_cpu


def test_a_lazy_module_takes_its_shape_on_the_device():
    assert nn.LazyLinear(3).to(N)(torch.ones(2, 5, device=N)).shape == (2, 3)


def test_copies_and_files_keep_values_and_sharing():
    x = torch.arange(6.0, device=N)
    torch.save([x, x[2:]], file := io.BytesIO())
    for whole, part in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy([x, x[2:]])):
        whole.add_(1)
        same(part, torch.arange(3.0, 7))
    same(pickle.loads(pickle.dumps(x)), torch.arange(6.0))
    assert safetensors.torch.load(safetensors.torch.save({"x": x}))["x"].equal(torch.arange(6.0))


@pytest.mark.parametrize("device", ["neuron:0", "neuron:5"])
def test_gradients_cross_devices_and_threads(device):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    there = x.to(device)
    loss = ((there * there).to("neuron:1").sum() + there.sum().to("neuron:1")).cpu()
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert x.grad.tolist() == [3.0, 5.0]


def test_a_write_counts_once_so_autograd_sees_it():
    x = torch.ones(2, device=N, requires_grad=True)
    for _ in range(2):  # The first call of a signature takes another way.
        y = x.exp()
        y.add_(1)
        assert y._version == 1
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.sum().backward()


def test_the_current_device():
    with torch.neuron.device(3):
        made = (
            torch.ones(1).to(N),
            torch.tensor([1], device=N),
            torch.ones(1, device=N),
            nn.Linear(1, 1).to(N).bias,
        )
        assert {x.device.index for x in made} == {3} == {torch.accelerator.current_device_index()}
        with torch.device(N):
            assert torch.tensor([1]).device.index == 3
        assert torch.ones(1).to("neuron:0").device.index == 0
    assert torch.ones(1).to(N).device.index == 0
    with pytest.raises(ValueError, match=r"Invalid device id: 64\. Valid range is 0 to 63"):
        torch.neuron.set_device(64)
    with pytest.raises(ValueError, match="Invalid device id"):
        torch.ones(1, device="neuron:64")


def test_operands_must_share_a_device():
    x = torch.ones(3, device=N)
    same(x[torch.tensor([0, 1])] * torch.tensor(2.0), torch.full((2,), 2.0))
    for other in (torch.ones(3), torch.ones(3, device="neuron:1")) * 2:
        with pytest.raises(DeviceError, match="same device"):
            x + other


def test_fake_tensors_stand_on_the_device():
    with FakeTensorMode(), torch.autocast(N, torch.bfloat16):
        y = torch.ones(2, 2, device=N) @ torch.ones(2, 2, device=N)
    assert (y.device.type, y.dtype) == (N, torch.bfloat16)


def test_the_allocator_gives_the_documented_figures():
    device = 7
    first, second = (torch.empty(size * MiB, dtype=torch.uint8, device=f"neuron:{device}") for size in (4, 8))
    assert (torch.neuron.memory_allocated(device), torch.neuron.memory_reserved(device)) == (
        12_582_912,
        67_108_864,
    )
    first.new_empty(64 * MiB)
    assert (
        torch.neuron.max_memory_allocated(device)
        == torch.accelerator.max_memory_allocated(device)
        == 79_691_776
    )
    small = first.new_empty(1100)
    assert torch.neuron.memory_stats(device)["allocated_bytes.small_pool.current"] == 1280
    del first, second, small
    torch.neuron.empty_cache()
    torch.neuron.reset_peak_memory_stats(device)
    assert torch.neuron.max_memory_reserved(device) == 0


def test_running_out_of_memory_frees_the_cache_first():
    def gibibytes(count):
        return torch.empty(count * 2**30, dtype=torch.uint8, device="neuron:8")

    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        gibibytes(25)
    column = torch.ones(2**17, 1, device="neuron:8")
    with pytest.raises(torch.OutOfMemoryError):  # The host must not try to compute it.
        column @ column.T
    assert torch.neuron.memory_stats(8)["num_ooms"] == 2


def test_a_snapshot_has_the_line_of_each_block():
    gc.collect()
    torch.neuron.memory._record_memory_history()
    x = torch.empty(1000, device="neuron:9")
    snapshot = torch.neuron.memory._snapshot()
    torch.neuron.memory._record_memory_history(None)
    ((block, _),) = (segment["blocks"] for segment in snapshot["segments"] if segment["device"] == 9)
    assert block["requested_size"] == x.nbytes and __file__ in [
        frame["filename"] for frame in block["frames"]
    ]
    assert [entry["action"] for entry in snapshot["device_traces"][9]] == ["segment_alloc", "alloc"]


def test_the_generator():
    def draw():
        return torch.cat(
            [torch.randn(500, device=N), nn.functional.dropout(torch.ones(500, device=N), 0.25)]
        ).cpu()

    torch.manual_seed(7)
    on_cpu, state = torch.get_rng_state(), torch.neuron.get_rng_state()
    assert state.view(torch.int64).tolist() == [7, 0]
    first = draw()
    assert not first.equal(draw()) and on_cpu.equal(torch.get_rng_state())
    torch.neuron.set_rng_state(state)
    assert first.equal(draw())
    assert first[:500].std() == pytest.approx(1, abs=0.15) and first[500:].mean() == pytest.approx(1, abs=0.1)

    own = torch.Generator(N).manual_seed(1)
    assert isinstance(own, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    weights = torch.ones(99, device=N)
    again = pickle.loads(pickle.dumps(own))
    assert torch.multinomial(weights, 9, generator=own).equal(torch.multinomial(weights, 9, generator=again))
    with pytest.raises(DeviceError, match="custom generator"):
        torch.randn(2, device=N, generator=own)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(reentrant):
    x = torch.ones(99, device=N, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(nn.functional.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.equal(y)


def test_streams_and_events():
    side, (start, end) = torch.neuron.Stream(2), (torch.neuron.Event(True), torch.Event(enable_timing=True))
    start.record()
    with torch.neuron.stream(side):
        assert torch.neuron.current_stream() == side == torch.accelerator.current_stream()
        assert torch.neuron.current_device() == 2
        side.record_event(end)
    torch.neuron.current_stream().wait_stream(side)
    assert torch.neuron.current_stream() == torch.neuron.default_stream(0) and start.elapsed_time(end) > 0
    assert torch.ones(2).pin_memory().is_pinned() and not torch.ones(2).is_pinned()
    assert torch.ones(2, device=N).to("cpu", non_blocking=True).tolist() == [1, 1]


def test_autocast_and_the_loss_scaler():
    layer, x = nn.Linear(4, 4).to(N), torch.ones(2, 4, device=N)
    with torch.autocast(N, torch.bfloat16):
        y = layer(x)
        assert [each.dtype for each in (y, y.sum(), y.softmax(-1))] == [
            torch.bfloat16,
            torch.float32,
            torch.float32,
        ]
    scaler, optimizer = torch.amp.GradScaler(N, init_scale=2.0**20), torch.optim.SGD(layer.parameters(), 0.1)
    before = layer.weight.clone()
    with torch.autocast(N, torch.float16):
        scaler.scale(layer(x).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert layer.weight.equal(before) and scaler.get_scale() == 2.0**19


def test_numbers_stand_for_tensors_and_cause_no_recompile():
    x = torch.tensor([-3, 4], dtype=torch.int32)
    metrics.set_enabled(True)
    for number in (2, 3, 4):
        metrics.clear_all()
        for function in (torch.copysign, torch.fmod, torch.bitwise_and, torch.xlogy, torch.add, torch.rsub):
            same(function(x.to(N), number), function(x, number))
    assert metrics.get_counter_value("CompilationCache.TotalCompilations") == 0
    x.to(N)[:1] + 2
    assert metrics.get_counter_value("CompilationCache.TotalCompilations") == 1


def test_predict_takes_a_model_on_the_device():
    model = nn.Linear(64, 64)
    flops = localneuron.predict(model.to(N), torch.ones(8, 64, device=N)).flops
    assert flops == pytest.approx(2 * 8 * 64 * 64, rel=0.05)


def test_wide_types(monkeypatch):
    assert (torch.full((2,), 2**40, device=N) + 1).tolist() == [2**40 + 1] * 2
    with pytest.warns(DeviceWarning, match="low 32 bits"):
        assert torch.full((3,), 2**30, device=N).sum().item() == -(2**30)
    with pytest.warns(DeviceWarning, match="float64"):
        third = torch.ones(1, dtype=torch.float64, device=N) / 3
    assert third.dtype == torch.float64 and third.item() == torch.tensor(1 / 3).item()
    monkeypatch.setenv("TORCH_NEURONX_INT64_MODE", "native_strict")
    torch_neuronx.clear_op_tracking()
    assert torch.full((5,), 2**30, device=N).sum().item() == 5 * 2**30 and torch_neuronx.get_fallback_ops()


def test_no_form_of_an_operator_escapes_32_bits():
    large = torch.tensor([2**31 - 1, 5], dtype=torch.int32, device=N)
    with pytest.warns(DeviceWarning, match="low 32 bits"):
        assert large.sum().item() == large.cumsum(0)[1].item() == 4 - 2**31
    with pytest.warns(DeviceWarning, match="low 32 bits"):
        assert torch.arange(2**33, 2**33 + 2, device=N).tolist() == [0, 1]
    with pytest.warns(DeviceWarning, match="low 32 bits"):
        assert torch.tensor([2**33 + 4], device=N).clamp_(max=10).item() == 4
    with pytest.warns(DeviceWarning, match="float64"):
        assert torch.tensor([[1 + 1e-10]], dtype=torch.float64, device=N).sub_(1).item() == 0
    torch_neuronx.clear_op_tracking()
    assert (torch.tensor([2**40], device=N) >> 1).item() == 2**39 and not torch_neuronx.get_fallback_ops()


@pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")
def test_an_empty_int64_tensor_may_be_filled_in_parts():
    is_even = torch.arange(64, device=N) % 2 == 0
    for _ in range(8):
        torch.full((64,), 2**40, device=N)  # Its freed memory is what comes next.
        x = torch.empty(64, dtype=torch.int64, device=N)
        x[is_even] = 1
        x[~is_even] = 2
        assert x.tolist() == [1, 2] * 32


def test_integer_matmuls_and_scatters_compute_in_float32():
    x, at = torch.tensor([[4097]], dtype=torch.int32, device=N), torch.tensor([0], device=N)
    with pytest.warns(DeviceWarning, match="float32"):
        assert (x @ x).item() == 4097**2 - 1
    with pytest.warns(DeviceWarning, match="float32"):
        assert (at + 2**24).index_add(0, at, at + 1).item() == 2**24
    assert (x @ (x - 9)).item() == 4097 * 4088 and (x.long() @ x.long()).item() == 4097**2


def test_a_nan_fails_its_operator_on_request(monkeypatch):
    assert torch.full((11,), -1.0, device=N).sqrt().isnan().all()
    monkeypatch.setenv("NEURON_FAIL_ON_NAN", "1")
    assert torch.full((13,), 4.0, device=N).sqrt().tolist() == [2] * 13
    with pytest.raises(RuntimeError, match=r"(?s)1003.*aten::sqrt"):
        torch.full((13,), -1.0, device=N).sqrt()


def test_factories_pin_memory_and_stay_pytorchs_own():
    made = [
        torch.empty(2, pin_memory=True),
        torch.tensor([1], pin_memory=True),
        torch.zeros_like(torch.ones(1, device=N), device="cpu", pin_memory=True),
        torch.ones(2, pin_memory=True, requires_grad=True),
    ]
    assert all(x.is_pinned() and x.is_leaf for x in made) and made[1].item() == 1 and made[3].requires_grad
    assert not torch.empty(2, pin_memory=False).is_pinned()
    with pytest.raises(RuntimeError, match="pinned"):
        torch.empty(2, device=N, pin_memory=True)

    def shifted(x):
        return x + torch.ones(2, device=x.device) + torch.tensor([1.0, 2.0], device=x.device)

    with torch.device("meta"):
        assert torch.zeros(2).is_meta and torch.ones(size=(2,)).is_meta and torch.tensor([1]).is_meta
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
    for form in (torch.jit.script(shifted), torch.compile(shifted, backend="neuron", fullgraph=True)):
        assert form(torch.zeros(2, device=N)).tolist() == [2, 3]


def test_flags_change_the_rounding(monkeypatch):
    x = torch.randn(7, 9)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast=matmult")
    same(x.to(N) @ x.T.to(N), x.bfloat16().float() @ x.T.bfloat16().float())
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
    ones = torch.ones(9999, dtype=torch.bfloat16, device=N)
    assert ones.add_(2**-9).cpu().double().mean() == pytest.approx(1 + 2**-9, abs=2**-12)


def test_fallbacks_follow_the_table():
    x = torch.randn(4, 4, device=N)
    torch_neuronx.clear_op_tracking()
    x.std(), x.cumsum(0), x.topk(2), x.nonzero()
    same(x.clone().requires_grad_().argsort(dim=0, stable=True), x.cpu().argsort(dim=0, stable=True))
    assert not torch_neuronx.get_fallback_ops() and "aten::topk" in torch_neuronx.get_executed_ops()
    same(x.sort().values, x.cpu().sort().values)
    x.var()
    assert torch_neuronx.get_fallback_ops() == ["aten::sort.values_stable", "aten::var.correction"]


def test_what_fails():
    with pytest.raises(NotImplementedError, match="_thnn_fused_gru_cell"):
        nn.GRU(2, 2).to(N)(torch.ones(1, 1, 2, device=N))
    with pytest.raises(NotImplementedError):
        torch.ones(2, device=N).to_sparse()
    with pytest.raises(DeviceError, match="DataParallel"):
        nn.DataParallel(nn.Linear(2, 2).to(N))(torch.ones(2, 2, device=N))
    with pytest.raises(RuntimeError, match="xla"):
        torch.ones(2).to("xla")
    with pytest.raises(NotBuiltError):
        torch.hash_tensor(torch.ones(2, device=N))


def trained(model, x, device, make_optimizer):
    model = copy.deepcopy(model).to(device)
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        y = model(x.to(device))
        (y[0] if isinstance(y, tuple) else y).sin().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


MODELS = {
    "transformer": (
        lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0),
        (5, 2, 16),
        torch.optim.SGD,
        {"momentum": 0.9},
    ),
    "lstm": (lambda: nn.LSTM(3, 4), (5, 2, 3), torch.optim.Adam, {"amsgrad": True}),
    "cnn": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        ),
        (2, 3, 9, 9),
        torch.optim.AdamW,
        {},
    ),
}


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_follows_the_cpu(name, fused):
    torch.manual_seed(0)
    make, shape, optimizer, options = MODELS[name]
    model, x = make(), torch.randn(shape)
    ours, theirs = (
        trained(model, x, d, lambda p: optimizer(p, 0.01, fused=fused, **options)) for d in (N, "cpu")
    )
    same(ours, theirs, atol=1e-4, rtol=1e-4)
