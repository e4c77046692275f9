"""The first steps of training are interpreted. They must agree with built code, and repeat bit for bit."""

import copy
import gc
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torch_xla
from fuzzing import programs
from localneuron.frontends.torch.aten_library import ATEN
from localneuron.frontends.torch.lazy import warm_up
from localneuron.graph import ops
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Graph
from localneuron.graph.types import NUMPY_TYPES, TensorType, finite_range, is_float, is_integer
from localneuron.host import regions, xla
from localneuron.host.checks import Checked
from localneuron.host.program import HostProgram
from support import EXACT, python, relative_error


def in_both_tiers(function, *arrays):
    """The outputs of built code and of the interpreter."""
    inputs = [ops.parameter(ops.literal(array).type) for array in arrays]
    checked = Checked(Graph(inputs, function(*inputs)), [])
    hosts = (HostProgram(checked, [], aliases={}, library=library) for library in (None, ATEN))
    return [list(map(xla.to_numpy, host.run(list(map(xla.owned_copy, arrays)))[0])) for host in hosts]


def assert_tiers_agree(function, *arrays, tolerance=0):
    for number, (built, interpreted) in enumerate(zip(*in_both_tiers(function, *arrays), strict=True)):
        assert (built.dtype, built.shape) == (interpreted.dtype, interpreted.shape)
        if built.dtype.kind not in "iub":
            built, interpreted = built.astype(np.float64), interpreted.astype(np.float64)
        np.testing.assert_allclose(interpreted, built, tolerance, tolerance, err_msg=f"output {number}")


def hard_values(dtype):
    if is_float(dtype):
        values = [0, -0.0, 1, -1, 0.5, 2.5, -3.75, 70, 1e-40, 3e9, -3e9, np.inf, -np.inf, np.nan]
    else:
        low, high = finite_range(dtype)
        values = [0, 1, 2, 7, 31, 32, 100, high, high - 1, low, low + 1] + [-1, -7] * (low < 0)
    with np.errstate(all="ignore"):
        return np.array(values).astype(NUMPY_TYPES[dtype])


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16", "i32", "ui32", "i8", "ui8", "ui16"])
def test_elementwise_operators_agree_on_hard_values(dtype):
    unary, binary = "negate", "add subtract multiply maximum minimum"
    if is_integer(dtype):
        unary += " not sign abs" if dtype[0] == "i" else " not"
        binary += " and or xor shift_left shift_right_logical shift_right_arithmetic divide remainder"
    else:
        unary += " abs sign ceil floor round_nearest_even is_finite erf exponential exponential_minus_one log"
        unary += " log_plus_one logistic rsqrt sqrt tanh"
        binary += " divide atan2 power"

    def function(x, y):
        return [
            *(ops.unary(op, x) for op in unary.split()),
            *(ops.binary(op, x, y) for op in binary.split()),
            *(ops.compare(direction, x, y) for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")),
            *(ops.convert(x, other) for other in ("f32", "bf16", "f16", "i32", "ui32", "i8", "i1")),
            x / 3,
            ops.select(x > y, x, y),
        ]

    # XLA's own operators differ on whether a subnormal input counts as zero.
    values = np.delete(hard_values(dtype), 8) if is_float(dtype) else hard_values(dtype)
    tolerance = {"f32": 2e-6, "bf16": 8e-3, "f16": 1e-3}.get(dtype, 0)
    assert_tiers_agree(function, *np.meshgrid(values, values), tolerance=tolerance)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f64"])
def test_a_large_select_keeps_every_bit(dtype):
    values = np.resize([0.0, -0.0, 1.5, -np.inf, np.nan, 3e38, -2.0], (70, 80)).astype(NUMPY_TYPES[dtype])
    x, flag = ops.parameter(TensorType(values.shape, dtype)), ops.parameter(TensorType((), "i1"))
    graph = Graph([x, flag], [ops.select(x > 0, 7, x), ops.select(flag, x, -x), ops.select(~flag, x, -x)])
    host = HostProgram(Checked(graph, []), [], aliases={}, library=ATEN)
    found = host.run([xla.from_numpy(values), xla.from_numpy(np.array(True))])[0]
    with np.errstate(invalid="ignore"):
        expected = np.where(values > 0, values.dtype.type(7), values), values
    assert [xla.to_numpy(y).tobytes() for y in found[:2]] == [y.tobytes() for y in expected]
    np.testing.assert_array_equal(xla.to_numpy(found[2]).astype(float), -values.astype(float))


@pytest.mark.parametrize(("left", "right"), itertools.product((0, 1), repeat=2))
def test_a_large_matmul_takes_its_operands_in_any_layout(left, right):
    values = np.random.default_rng(0).integers(-4, 5, (2, 160, 160)).astype(np.float32)
    values[0, 3, 3] = np.inf
    pair = ops.parameter(TensorType(values.shape, "f32"))
    x, y = (ops.reshape(ops.slice_dim(pair, 0, i, i + 1), (160, 160)) for i in (0, 1))
    row, dims = ops.broadcast_to(ops.slice_dim(y, 0, 0, 1), y.shape), DotDims((), (), (left,), (right,))
    graph = Graph([pair], [ops.dot_general(x, y, dims), ops.dot_general(x, row, dims)])
    found = HostProgram(Checked(graph, []), [], aliases={}, library=ATEN).run([xla.from_numpy(values)])[0]
    for product, other in zip(found, (values[1], np.tile(values[1, :1], (160, 1))), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(product, np.tensordot(values[0], other, (left, right)))


def test_a_subnormal_product_is_zero_and_the_program_keeps_its_own():
    tiny, threads = np.full(100_000, 1e-20, np.float32), torch.get_num_threads()
    assert not np.any(in_both_tiers(lambda x: [x * x], tiny))
    assert (torch.tensor(1e-20) * 1e-20).item() > 0
    assert torch.get_num_threads() == threads


def test_indexing_agrees_out_of_range_too():
    def function(x, index, start):
        rows = ops.take(x, 1, index)
        return [
            rows,
            ops.gather(x, (0, 2), (index, index), at=1),
            ops.scatter(x, (1,), (index,), rows, "add", at=1),
            ops.scatter(x, (1,), (index,), rows + 1, at=1),
            ops.update_slice(ops.update_slice(x, ops.full((1, 2, 3), 9, "f32"), [start] * 3), x * 0, [0] * 3),
            ops.update_slice(x, ops.dynamic_slice(x, [0, start, 1], (2, 2, 2)), [start, 0, start]),
            ops.pad(x, 5, (1, -1, -2), (-2, 2, 0), (0, 1, 2)),
            ops.reduce_window("maximum", x, (1, 2, 3), (1, 2, 1), ((0, 0), (1, 0), (2, 1)), (1, 2, 1)),
            ops.reduce_window("add", x, (2, 2, 1), (1, 1, 2), ((1, -1), (0, 0), (0, 0))),
            x,
        ]

    x = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    assert_tiers_agree(function, x, np.array([[0, 9], [-1, 2], [2, 3]], np.int32), np.array(7, np.int32))


def test_a_loop_leaves_its_inputs_alone():
    def function(rows, other):
        def body(i, written, last):
            row = ops.dynamic_slice(other, [i, 0], (1, 3)) + last
            return ops.update_slice(written, row, [i, 0]), row

        return [*ops.repeat(4, body, [rows, ops.slice_dim(rows, 0, 0, 1)]), rows * 2]

    assert_tiers_agree(function, *np.arange(24, dtype=np.float32).reshape(2, 4, 3))


def test_types_and_operators_without_a_kernel_are_built():
    def function(x, empty):
        narrow = ops.reshape(ops.convert(x, "f8E4M3"), (4, 2))
        return [narrow, ops.convert(narrow, "f32") + 1, *ops.top_k(x, 2), empty + 1]

    assert_tiers_agree(function, np.arange(8, dtype=np.float32) / 3, np.zeros((0, 2), np.float32))


def test_equal_large_layers_share_their_regions(monkeypatch):
    def function(x, *weights):
        for w in weights:
            product = ops.matmul(ops.convert(x, "bf16"), ops.convert(ops.transpose(w, (1, 0)), "bf16"), "f32")
            x = ops.unary("tanh", product * 0.1 + x) * 0.5
        return [x]

    monkeypatch.setattr(regions, "_EXPECTED_EXECUTIONS", 10_000)
    inputs = [ops.parameter(TensorType((256, 256), "f32")) for _ in range(5)]
    chosen = regions.worth_building(Graph(inputs, function(*inputs))).values()
    assert (len(chosen), len({region.signature for region in chosen})) == (8, 2)
    arrays = np.random.default_rng(0).normal(0, 0.2, (5, 256, 256)).astype(np.float32)
    assert_tiers_agree(function, *arrays, tolerance=1e-3)


@pytest.mark.parametrize(
    "seed", [*range(2000, 2030), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(2030, 2400))]
)
def test_a_random_program_gives_what_eager_does_when_interpreted(seed, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    monkeypatch.setattr(warm_up, "library_for", lambda _: ATEN)
    programs.check(seed)


CONVOLUTIONS = [
    (nn.Conv2d(4, 6, 3, 2, 1), (2, 4, 8, 7)),
    (nn.Conv2d(4, 8, (3, 2), (1, 3), (4, 0), (2, 1), groups=4), (2, 4, 8, 9)),
    (nn.Conv1d(4, 6, 4, 3, groups=2), (3, 4, 12)),
    (nn.Conv3d(2, 3, 2, padding=1), (1, 2, 3, 4, 5)),
    (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 4)),
    (nn.ConvTranspose1d(2, 3, 3, 3, 4, 2, dilation=2), (2, 2, 6)),
]


@pytest.mark.parametrize(("layer", "shape"), CONVOLUTIONS)
def test_interpreted_convolutions_have_eagers_gradients(layer, shape, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    monkeypatch.setattr(warm_up, "library_for", lambda _: ATEN)
    x, found = torch.randn(shape), []
    for device in "cpu", "xla":
        own, given = copy.deepcopy(layer).to(device), x.clone().to(device).requires_grad_()
        (y := own(given)).square().sum().backward()
        torch_xla.sync()
        found.append([each.cpu() for each in (y, given.grad, own.weight.grad)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def start(kind=torch.optim.AdamW, **options):
    gc.collect()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 50), nn.LayerNorm(50), nn.GELU(), nn.Linear(50, 3)).to("xla")
    return model, kind(model.parameters(), lr=0.01, **options)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(30, 40, generator=torch.Generator().manual_seed(step))
        model(x.to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def test_the_first_steps_build_no_operator_and_later_ones_do(monkeypatch):
    built, build = [], xla._load_or_build
    monkeypatch.setattr(xla, "_load_or_build", lambda *args: built.extend(args[1].nodes) or build(*args))
    run = start(torch.optim.Adam, eps=1e-7, amsgrad=True)
    train(*run, range(5))
    assert not built
    train(*run, range(1))
    assert built


def test_a_run_repeats_and_is_close_to_one_on_built_code(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    cold, warm = (train(*start(), range(7)) for _ in range(2))
    assert torch.equal(cold, warm)
    monkeypatch.setenv("LOCALNEURON_INTERPRETED_STEPS", "0")
    assert 0 < relative_error(train(*start(), range(7)), cold) < 1e-5


@pytest.mark.parametrize(
    ("kind", "options", "stop"),
    [(torch.optim.AdamW, {}, 2), (torch.optim.AdamW, {}, 6), (torch.optim.SGD, {"momentum": 0.9}, 6)],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(kind, options, stop):
    unbroken, first, file = train(*start(kind, **options), range(8)), start(kind, **options), io.BytesIO()
    train(*first, range(stop))
    torch_xla.core.xla_model.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second := start(kind, **options), torch.load(file), strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(*second, range(stop, 8)), unbroken)


def test_a_model_that_is_only_called_gives_the_same_bits_during_any_training():
    (frozen, _), run, x = start(), start(), torch.randn(30, 40).to("xla")
    results = []
    for step in range(7):
        train(*run, [step])
        results.append(frozen(x).detach().cpu())
    assert all(itertools.starmap(torch.equal, itertools.pairwise(results)))


def test_the_programs_settings_for_pytorch_do_not_reach_the_interpreter():
    script = """
        import sys, torch, torch_xla
        torch.set_num_threads(int(sys.argv[1]))
        torch.manual_seed(0)
        model, x = torch.nn.Linear(300, 400).to("xla"), torch.randn(500, 300).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.set_float32_matmul_precision(sys.argv[2])
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        with torch.autocast("cpu", enabled=sys.argv[2] == "medium"):
            torch_xla.sync()
        print(loss.item().hex(), model.weight.cpu()[7].tolist())
        assert torch.get_float32_matmul_precision() == sys.argv[2]
    """
    flags = f"{EXACT} --log_level=ERROR"
    assert python(script, 1, "highest", NEURON_CC_FLAGS=flags) == python(
        script, 3, "medium", NEURON_CC_FLAGS=flags
    )


def test_training_goes_on_after_the_main_thread_has_ended():
    script = """
        import threading, torch, torch_xla
        model = torch.nn.Linear(3, 1).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        before = model.bias.item()

        def train():
            threading.main_thread().join()
            model(torch.ones(2, 3).to("xla")).sum().backward()
            optimizer.step()
            torch_xla.sync()
            print(round(before - model.bias.item(), 3))

        threading.Thread(target=train).start()
    """
    assert python(script).split()[-1] == "1.0"
