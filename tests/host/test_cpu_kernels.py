"""Matmuls, convolutions and softmaxes that are large enough for our own machine code, against eager.

Inputs are small whole numbers where they can be, so every order of summing gives the same, exact result.
"""

import contextlib
import inspect
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch_neuronx
import torch_xla
from localneuron.host import cpu, xla
from support import EXACT, python

HOSTS = {
    "best": {},
    "no bf16": {"LOCALNEURON_HOST_BF16": "0"},
    "avx2": {"LOCALNEURON_HOST_ROUTINES": "avx2"},
}
SEEDS = [*range(5), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(5, 50))]
_distinct = itertools.count(2)

pytestmark = [
    pytest.mark.skipif(cpu.processor() is None, reason="this processor has no CPU kernels"),
    pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning"),
]


@pytest.fixture(params=HOSTS)
def host(request, monkeypatch):
    for name, value in HOSTS[request.param].items():
        monkeypatch.setenv(name, value)
    return request.param


def tensor_cells(function):
    """Yield the closure cells that hold a tensor, of `function` and of the functions that it closes over."""
    for cell in function.__closure__ or ():
        if isinstance(cell.cell_contents, torch.Tensor):
            yield cell
        elif inspect.isfunction(cell.cell_contents):
            yield from tensor_cells(cell.cell_contents)


class WithWeights(torch.nn.Module):
    """Owns the tensors that `function` closes over, so that a trace takes them as constant weights."""

    def __init__(self, function):
        super().__init__()
        self.function, self.mark = function, next(_distinct)
        for number, cell in enumerate(tensor_cells(function)):
            self.register_buffer(f"weight{number}", cell.cell_contents)

    def forward(self, marked, *inputs):
        with contextlib.ExitStack() as stack:
            # A trace moves only the module's own tensors to the device, so the function must read those.
            for number, cell in enumerate(list(tensor_cells(self.function))):
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = self.get_buffer(f"weight{number}")
            # An equal model would share the code that was built for another host.
            return self.function(*inputs), marked + self.mark


@pytest.fixture
def on_device(monkeypatch):
    """Gives the results, and the kinds of CPU kernel that computed them."""
    kinds, register = set(), xla._register_cpu_kernels

    def watch(started, graph):
        kinds.update(type(node.attrs.get("call_target_name")).__name__ for node in graph.walk())
        return register(started, graph)

    def run(function, *inputs, flags=EXACT):
        kinds.clear()
        traced = torch_neuronx.trace(WithWeights(function), (torch.ones(1), *inputs), compiler_args=flags)
        return traced(torch.ones(1), *inputs)[0], kinds

    monkeypatch.setattr(xla, "_register_cpu_kernels", watch)
    return run


def seeded(seed, host):
    torch.manual_seed(seed)
    return random.Random(f"{seed} {host}")


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


def stored_permuted(pick, *shape):
    """A tensor whose dimensions lie in a random order, and the permutation that gives it `shape`."""
    order = pick.sample(range(len(shape)), len(shape))
    return whole(*(shape[d] for d in order)), [order.index(d) for d in range(len(shape))]


def epilogue(pick, shape, dim):
    """Operators that a CPU kernel takes over, with one or two results."""
    along = [size if d == dim % len(shape) else 1 for d, size in enumerate(shape)]
    bias, residual, rows = whole(*along), whole(*shape), whole(*shape[:-1], 1)
    return pick.choice(
        [
            lambda y: y,
            lambda y: F.relu(y + bias),
            lambda y: (residual - y * bias).clamp(-20, 30),
            lambda y: torch.where(residual > 0, y, rows) / 4,
            lambda y: (y + bias).bfloat16() * 3,
            lambda y: (z := y + residual, z.bfloat16()),
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_matmuls_of_any_size_and_layout(seed, host, on_device):
    pick = seeded(seed, host)
    is_weight = pick.random() < 0.4
    batch = [] if is_weight else pick.choice([[], [3], [2, 3]])
    rows = pick.choice([1, 2, 7, 50, 213] if is_weight else [32, 49, 130, 431])
    columns = pick.choice([64, 257, 1000] if is_weight else [8, 17, 40, 64, 150])
    depth = max(2**16 // columns if is_weight else 2**20 // (math.prod(batch) * rows * columns), 8)
    depth += pick.choice([1, 2, 3, 600])
    x, x_order = stored_permuted(pick, *batch, rows, depth)
    y, y_order = stored_permuted(pick, *(pick.choice([size, 1]) for size in batch), depth, columns)
    end = epilogue(pick, (*batch, rows, columns), -1)

    def function(x, given):
        return end(x.permute(x_order) @ (y if is_weight else given).permute(y_order))

    actual, kinds = on_device(function, x, y, flags=pick.choice([EXACT, ""]))
    torch.testing.assert_close(actual, function(x, y), rtol=0, atol=0)
    assert "Matmul" in kinds


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions_of_any_kind(seed, host, on_device):
    pick = seeded(seed, host)
    rank, kind = pick.choice([1, 2, 2, 3]), pick.choice(["plain", "plain", "depthwise", "transposed"])
    inputs, outputs = pick.choice([3, 10, 32, 530 if rank == 1 else 70]), pick.choice([16, 24, 37, 80])
    kernel = [pick.choice([2, 3, 5]), *(pick.choice([1, 2, 3]) for _ in range(rank - 1))]
    options = {name: [pick.choice(values) for _ in kernel] for name, values in
               {"stride": [1, 1, 2], "padding": [0, 1, 2], "dilation": [1, 1, 2]}.items()}  # fmt: skip
    if kind == "depthwise":
        inputs, options["groups"] = outputs, outputs
    weight = whole(
        *{"plain": (outputs, inputs), "depthwise": (outputs, 1), "transposed": (inputs, outputs)}[kind],
        *kernel,
    )
    convolve = getattr(F, f"conv{'_transpose' * (kind == 'transposed')}{rank}d")
    border = [pick.choice([0, 0, 1]) for _ in range(2 * rank)]
    x = whole(2, inputs, *[[400], [30, 41], [13, 14, 15]][rank - 1])
    while (shape := convolve(x, weight, **options).shape).numel() // outputs * weight.numel() < 2**20:
        x = torch.cat([x, whole(*x.shape)])
    end = epilogue(pick, convolve(F.pad(x, border), weight, **options).shape, 1)

    def function(x):
        return end(convolve(F.pad(x, border), weight, **options))

    actual, kinds = on_device(function, x, flags=pick.choice([EXACT, ""]))
    torch.testing.assert_close(actual, function(x), rtol=0, atol=0)
    assert ("Depthwise" if kind == "depthwise" else "Matmul") in kinds, shape


@pytest.mark.parametrize("seed", SEEDS[1:])
def test_weight_gradients_of_convolutions(seed, host, on_device):
    pick = seeded(seed, host)
    rank, inputs, outputs = pick.choice([1, 2, 2, 3]), pick.choice([1, 3, 10, 33]), pick.choice([5, 24, 80])
    groups, inputs = (outputs, outputs) if seed % 2 else (1, inputs)
    shape = (
        outputs,
        inputs // groups,
        pick.choice([2, 3, 4]),
        *(pick.choice([1, 3]) for _ in range(rank - 1)),
    )
    options = [[pick.choice(values) for _ in range(rank)] for values in ([1, 1, 2], [0, 1, 2], [1, 1, 2])]
    options.append(groups)
    x = whole(pick.choice([1, 2, 3]), inputs, *[[1200], [30, 41], [13, 14, 15]][rank - 1])
    convolve, gradient = getattr(F, f"conv{rank}d"), getattr(torch.nn.grad, f"conv{rank}d_weight")
    while (y := convolve(x, whole(*shape), None, *options)).numel() * math.prod(shape[1:]) < 2**20:
        x = torch.cat([x, whole(*x.shape), whole(*x.shape)])
    grad = whole(*y.shape)

    def function(x, grad):
        return gradient(x, shape, grad, *options)

    actual, kinds = on_device(function, x, grad, flags=pick.choice([EXACT, ""]))
    torch.testing.assert_close(actual, function(x, grad), rtol=0, atol=0)
    assert ("Matmul" if groups == 1 else "DepthwiseGradient") in kinds


@pytest.mark.parametrize("seed", SEEDS[1:])
def test_grouped_and_transposed_convolutions_with_their_gradients(seed, host, on_device):
    pick = seeded(seed, host)
    rank, groups, is_transposed = pick.choice([1, 2, 2, 3]), pick.choice([1, 2, 3, 7]), seed % 2
    inputs, outputs = pick.choice([1, 2, 8, 9, 34]), pick.choice([1, 3, 8, 16, 70])
    kernel = [pick.choice([2, 3, 4, 70] if rank == 1 else [2, 3, 7]), *pick.choices([1, 2, 3], k=rank - 1)]
    stride, padding, dilation = (pick.choices(n, k=rank) for n in ([1, 2, 2, 3], [0, 1, 2], [1, 1, 2]))
    extra = [pick.randrange(step) * is_transposed for step in stride]
    options = stride, padding, dilation, bool(is_transposed), extra, groups
    weight = whole(*((groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)), *kernel)
    x = whole(pick.choice([1, 2, 3]), groups * inputs, *[[300], [14, 17], [13, 6, 7]][rank - 1])
    while (y := torch.convolution(x, weight, None, *options))[:, 0].numel() * weight.numel() < 2**20:
        x = torch.cat([x, whole(*x.shape)])
    grad, end = whole(*y.shape), epilogue(pick, y.shape, 1)

    def function(x, weight, grad):
        both = torch.ops.aten.convolution_backward(grad, x, weight, None, *options, [True, True, False])
        return end(torch.convolution(x, weight, None, *options)), *both[:2]

    actual, kinds = on_device(function, x, weight, grad, flags=pick.choice([EXACT, ""]))
    torch.testing.assert_close(actual, function(x, weight, grad), rtol=0, atol=0)
    assert kinds & {"Matmul", "Depthwise"}


@pytest.mark.parametrize("seed", SEEDS[2:])
def test_convolutions_with_groups_narrower_than_a_vector(seed, host, on_device):
    pick = seeded(seed, host)
    width, groups, taps = pick.choice([1, 2, 4, 8]), pick.choice([3, 8, 13]), pick.choice([1, 3, 7, 45])
    options = [[1, pick.choice(values)] for values in ([1, 1, 2, 3], [0, 1, 3], [1, 1, 2])]
    weight, x = whole(groups * width, width, 3, taps).abs() + 1, whole(3, groups * width, 90, 90 + seed)
    x[1, width, 20, 60] = math.inf  # It must reach no other group.
    end = epilogue(pick, F.conv2d(x, weight, None, *options, groups).shape, 1)

    def function(x):
        return end(F.conv2d(x, weight, None, *options, groups))

    actual, kinds = on_device(function, x, flags=pick.choice([EXACT, ""]))
    torch.testing.assert_close(actual, function(x), rtol=0, atol=0, equal_nan=True)
    assert "Depthwise" in kinds or (host, width) == ("avx2", 8)


@pytest.mark.parametrize("flags", [EXACT, ""])
def test_large_patches_and_few_outputs(flags, host, on_device):
    x, patches, narrow = whole(2, 3, 64, 96), whole(40, 3, 32, 32), whole(3, 32, 3, 3)

    def function(x):
        return F.conv2d(x, patches, stride=32), F.conv2d(x.view(2, 32, 24, 24), narrow, padding=1)

    actual, kinds = on_device(function, x, flags=flags)
    torch.testing.assert_close(actual, function(x), rtol=0, atol=0)
    assert "PackTaps" in kinds


def test_an_infinity_reaches_only_the_windows_of_a_transposed_convolution_that_hold_it(host, on_device):
    x, weight = whole(2, 32, 9, 9), whole(32, 24, 3, 3).abs() + 1
    x[0, 0, 4, 4] = math.inf
    actual, kinds = on_device(lambda x: F.conv_transpose2d(x, weight, stride=2, groups=2), x)
    assert torch.equal(actual, F.conv_transpose2d(x, weight, stride=2, groups=2)) and "Matmul" in kinds


def test_a_sum_of_shallow_matmuls_is_one_deep_matmul(host, on_device):
    def function(x, y):
        products = [x[n].T @ y[n] for n in range(5)]
        return products[0] + products[1] + products[2] + products[3], products[4] + products[4]

    x, y = whole(5, 7, 400), whole(5, 7, 390)
    torch.testing.assert_close(on_device(function, x, y, flags="")[0], function(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_packs_its_weights_outside_its_loop(kind, host):
    torch.manual_seed(0)
    layer, x = kind(8, 150, bidirectional=True), torch.randn(5, 3, 8)
    torch.testing.assert_close(torch_neuronx.trace(layer, x, compiler_args=EXACT)(x), layer(x))


@pytest.mark.parametrize("seed", SEEDS[2:])
def test_transposes_that_change_the_last_dimension(seed, host, on_device):
    pick = seeded(seed, host)
    shape = [
        pick.choice([1, 2, 3]),
        pick.choice([33, 64, 150]),
        pick.choice([1, 3]),
        pick.choice([9, 48, 131]),
    ]
    shape.insert(0, 2**17 // math.prod(shape) + 8)
    order = pick.sample(range(5), 5)
    order.append(order.pop(order.index(pick.choice([0, 2]))))
    x, flipped = (
        torch.randn(shape).to(pick.choice([torch.float32, torch.bfloat16])),
        pick.choice([[], [1, 4]]),
    )

    actual, kinds = on_device(lambda x: x.flip(flipped).permute(order), x)
    assert torch.equal(actual, x.flip(flipped).permute(order)) and "Transpose" in kinds


@pytest.mark.parametrize("seed", SEEDS[2:])
def test_sums_down_columns(seed, host, on_device):
    pick = seeded(seed, host)
    matrices, columns = pick.choice([1, 3]), pick.choice([9, 32, 100, 1030])
    x, y = (whole(matrices, 7, 2**17 // (7 * columns) + 5, columns) for _ in range(2))
    x[0, 0, 0, 0], mean = math.nan, whole(pick.choice([1, matrices]), 1, 1, columns)
    dims, dtype = pick.choice([(1, 2), (0, 1, 2)]), pick.choice([torch.float32, torch.bfloat16])

    def function(x, y):
        centred = x.float() - mean
        first, second = y.sum(dims), (y * centred).sum(dims)
        return first, second, (centred * (centred - first[..., :1].sum().sign())).sum(dims), centred

    actual, kinds = on_device(function, x.to(dtype), y)
    torch.testing.assert_close(actual, function(x, y), rtol=0, atol=0, equal_nan=True)
    assert "ColumnSums" in kinds


@pytest.mark.parametrize("seed", SEEDS)
def test_poolings_after_a_convolution(seed, on_device):
    pick = seeded(seed, "")
    x, weight, taps = whole(2, 4, 47, 50), whole(16, 4, 1, 1), pick.choice([2, 3, 5])
    x[0, 0, 0, 0], options = math.nan, (taps, pick.choice([1, 2, 3]), pick.randint(0, taps // 2))
    dilation, is_ceil = pick.choice([1, 2]), pick.random() < 0.5

    def function(x):
        y = F.conv2d(x, weight)
        below_any_padding = F.max_pool2d((y - 50).bfloat16(), 3, 2, 1)
        return (
            F.max_pool2d(y, *options, dilation, is_ceil),
            F.avg_pool2d(y, *options, is_ceil),
            below_any_padding,
        )

    actual, kinds = on_device(function, x)
    torch.testing.assert_close(actual, function(x), equal_nan=True)
    assert "Pooling" in kinds


@pytest.mark.parametrize("seed", SEEDS[3:])
def test_gradients_of_poolings_and_upsamplings_stay_channels_last(seed, host, on_device):
    pick = seeded(seed, host)
    channels, taps, batch = pick.choice([9, 16, 40]), pick.choice([2, 3, 4]), pick.choice([1, 2])
    options, factors = (
        ([taps], [pick.choice([1, 2, 3])], [pick.randint(0, taps // 2)], False, True, 4),
        (2, 3),
    )
    x, weight = whole(batch, 4, 48, 54), whole(channels, 4, 1, 1)

    def function(x):
        y, aten = F.conv2d(x, weight), torch.ops.aten
        spread = aten.avg_pool2d_backward(F.avg_pool2d(y, *options), y, *options)
        summed = aten.upsample_nearest2d_backward(spread, [48, 54], [batch, channels, 24, 18], *factors)
        return F.conv2d(F.interpolate(summed, scale_factor=factors), weight.transpose(0, 1)).sum(1)

    actual, kinds = on_device(function, x)
    assert torch.equal(actual, function(x)) and "Pooling" in kinds and "Transpose" not in kinds


@pytest.mark.parametrize("seed", SEEDS)
def test_any_graph_of_elementwise_operators_views_and_joins(seed, host, on_device):
    pick = seeded(seed, host)
    shape = 2, pick.choice([3, 8]), pick.choice([1, 70]), pick.choice([9, 40, 64, 8200])
    shape = (*shape[:2], max(shape[2], 2000 // shape[3]) if shape[3] < 100 else 1, shape[3])
    small = [whole(*(pick.choice([1, size]) for size in shape)) for _ in range(3)]
    inputs, weight = (whole(*shape), whole(*shape).transpose(1, 2).contiguous(), *small), whole(512, 512)
    operators = [
        torch.add,
        torch.maximum,
        lambda x, y: (x * y).clamp(-9, 9),
        lambda x, y: torch.where(x > 0, y, x),
        lambda x, y: (x.bfloat16() * 3).float(),
        lambda x, y: (x.flatten(1) - 1).view(shape),
        lambda x, y: torch.cat([x, y], -1)[..., 5 : 5 + shape[-1]],
        lambda x, y: torch.cat([x, y], 1).bfloat16().float()[:, ::2],
        lambda x, y: x.amax(2, keepdim=True) - y,
        lambda x, y: x.flip(-1) + y.floor(),
    ]
    steps = [(pick.choice(operators), pick.randrange(3), pick.randrange(5 + n)) for n in range(30)]
    kept = pick.sample(range(5, 35), 4)

    def function(x, swapped, *small):
        values = [*(y.expand(shape) for y in small), swapped.transpose(1, 2), x]
        for operator, back, other in steps:
            values.append(operator(values[-1 - back].contiguous(), values[other]))
        outputs = values[-1], values[-2] * values[-3].abs() + x < 2, *(values[n] for n in kept)
        return outputs, x.flatten()[:2048].view(4, 512) @ weight

    actual, kinds = on_device(function, *inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=0, atol=0)
    assert "Elementwise" in kinds


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_concatenations_of_matmuls(dim, on_device):
    x, weights = whole(3, 171, 64), whole(3, 64, 75)

    def function(x):
        return torch.cat([(x @ weight).narrow(0, 0, 3) for weight in weights], dim).bfloat16()

    actual, kinds = on_device(function, x)
    assert torch.equal(actual, function(x)) and "Concatenate" in kinds


def test_a_copy_keeps_subnormal_numbers_and_a_total_sums_every_element(on_device):
    x, weight = whole(96, 1024), whole(1024, 64)
    tiny = (torch.arange(2**15, dtype=torch.int32) << 8).view(torch.float32)

    def function(x, tiny):
        return (x @ weight).abs().sum(), (x * x).sum(), tiny.neg().bfloat16()

    actual, kinds = on_device(function, x.sign(), tiny)
    torch.testing.assert_close(actual, function(x.sign(), tiny), rtol=0, atol=0)
    assert {"ColumnSums", "Elementwise"} <= kinds


@pytest.mark.parametrize("seed", SEEDS[3:])
def test_attention_with_any_mask(seed, host, on_device):
    pick = seeded(seed, host)
    queries, keys, width = (
        pick.choice([64, 77, 200]),
        pick.choice([130, 197, 1500]),
        pick.choice([24, 33, 64]),
    )
    q, k, v = (torch.randn(2, length, 3, width) for length in (queries, keys, keys))
    mask = torch.rand(pick.choice([(2, 1, 1, keys), (queries, keys), (2, 3, queries, 1)])) < 0.7

    def fused(q, k, v, mask):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask)

    def spelt_out(q, k, v, mask):
        scores = 30 * torch.tanh(q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 200)
        return scores.masked_fill(~mask, -1e4).softmax(-1) @ v.transpose(1, 2)

    function, (flags, tolerance) = pick.choice([fused, spelt_out]), pick.choice([(EXACT, 1e-5), ("", 3e-2)])
    actual, kinds = on_device(function, q, k, v, mask, flags=flags)
    torch.testing.assert_close(actual, function(q, k, v, mask), rtol=tolerance, atol=tolerance)
    assert "FusedAttention" in kinds


def test_the_heads_of_a_batch_of_one_are_scaled_and_read_without_a_copy(host, on_device):
    def function(x, weights):
        q, k, v = ((x @ weight).view(1, 197, 12, 64).transpose(1, 2) for weight in weights)
        return F.scaled_dot_product_attention(q, k, v)

    x, weights = torch.randn(1, 197, 256), torch.randn(3, 256, 768) / 16
    actual, kinds = on_device(function, x, weights)
    torch.testing.assert_close(actual, function(x, weights))
    assert "Transpose" not in kinds


@pytest.mark.parametrize("length", [128, 131])
def test_attention_rounds_its_weights_as_the_device_does(length, host, on_device):
    q, k, v = (torch.randn(4, length, 40).bfloat16().float() for _ in range(3))
    actual, _ = on_device(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q, k, v, flags="")
    weights = (q @ k.mT).softmax(-1)
    rounded, exact = ((actual - w @ v).abs().mean() for w in (weights.bfloat16().float(), weights))
    assert rounded < exact / 50


def test_attention_over_an_odd_length_reads_nothing_of_the_next_head(on_device):
    q, k, v = (torch.randn(4, 131, 40) for _ in range(3))
    v[1, 0] = math.inf
    actual, kinds = on_device(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q, k, v, flags="")
    assert actual[0].isfinite().all() and "FusedAttention" in kinds


@pytest.mark.parametrize("columns", [5, 33, 1024, 20_001])
def test_reductions_along_rows(columns, host, on_device):
    x, scale = torch.randn(2**15 // columns + 4, columns) * 5, torch.rand(columns)
    x[0, 1], x[1, -1], x[2] = math.nan, math.inf, -math.inf

    def function(x):
        norms = torch.native_layer_norm(x[3:], [columns], scale, scale, 1e-5), F.rms_norm(x, [columns], scale)
        return norms, x.softmax(-1), x - x.amin(-1, keepdim=True)

    actual, kinds = on_device(function, x)
    torch.testing.assert_close(actual, function(x), equal_nan=True)
    assert "RowReduction" in kinds


@pytest.mark.parametrize("name", "exp erf tanh sigmoid rsqrt log log1p expm1".split())
def test_functions_are_within_four_ulps(name, on_device):
    function = getattr(torch, name)
    x = torch.cat(
        [torch.linspace(-100, 100, 2**15), torch.logspace(-30, 1, 2**15), -torch.logspace(-30, 1, 2**15)]
    )
    x[:8] = torch.tensor([math.nan, math.inf, -math.inf, 0, 1, -1, 1 + 2**-20, 3e38])
    ones = torch.ones(2, 8)
    pairs = torch.stack([x, torch.zeros_like(x)], 1)
    actual, kinds = on_device(lambda pairs: function(pairs @ ones), pairs)
    expected = function(x.double()).float()
    torch.testing.assert_close(actual[:, 0], expected, rtol=4 * 2**-23, atol=2e-38, equal_nan=True)
    assert "Matmul" in kinds


def test_a_large_tensor_rounds_to_bf16_as_eager_does(on_device):
    highs = torch.arange(2**16, dtype=torch.int32)[:, None] << 16
    x = (highs | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    actual, _ = on_device(lambda x: x.bfloat16(), x)
    torch.testing.assert_close(actual, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_gradients_of_a_network_that_keeps_its_channels_last(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(4, 3, 46, 46)
    model = nn.Sequential(
        *(nn.Conv2d(3, 24, 3, 1, 1), nn.BatchNorm2d(24), nn.MaxPool2d(3, 2, 1), nn.Upsample(scale_factor=2)),
        *(
            nn.Conv2d(24, 24, 3, groups=24),
            nn.GroupNorm(4, 24),
            nn.SiLU(),
            nn.Flatten(2),
            nn.Conv1d(24, 9, 3),
        ),
    )

    def gradients(model, x):
        return torch.autograd.grad(model(x).square().mean(), [*model.parameters()])

    expected, actual = gradients(model, x), gradients(model.to("xla"), x.to("xla"))
    torch_xla.sync()
    torch.testing.assert_close([y.cpu() for y in actual], list(expected), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "size"), [("bilinear", (23, 31)), ("bicubic", (5, 40)), ("nearest", (13, 17))]
)
def test_interpolations_after_a_convolution(mode, size, on_device):
    x, weight = whole(2, 4, 9, 11), whole(16, 4, 3, 3)

    def function(x):
        return F.interpolate(F.conv2d(x, weight), size, mode=mode)

    torch.testing.assert_close(on_device(function, x)[0], function(x), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_an_optimizer_updates_large_weights_in_place(name, host, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    monkeypatch.setenv("LOCALNEURON_INTERPRETED_STEPS", "0")
    kernels, register = [], xla._register_cpu_kernels
    monkeypatch.setattr(xla, "_register_cpu_kernels", lambda s, g: kernels.extend(g.walk()) or register(s, g))
    torch.manual_seed(0)
    rows, dtype = 40 + next(_distinct), torch.bfloat16 if name == "SGD" else torch.float32
    start, x, options = whole(257, 90 + rows), whole(rows, 257), {"momentum": 0.5} if name == "SGD" else {}

    def train(device):
        weight = torch.nn.Parameter(start.to(device, dtype, copy=True))
        optimizer, given = getattr(torch.optim, name)([weight], 2**-4, **options), x.to(device, dtype)
        for _ in range(3):
            given = given.detach().requires_grad_()
            (given @ weight).sum().backward()  # The input's gradient reads the weight before its update.
            if name == "SGD":
                torch_xla.sync()  # Else so short an update is the matmul's epilogue.
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        return weight, given.grad, optimizer.state_dict()["state"]

    tolerance = {"rtol": 1e-5, "atol": 1e-4} if dtype == torch.float32 else {"rtol": 2**-7, "atol": 0}
    torch.testing.assert_close(train("xla"), train("cpu"), check_device=False, **tolerance)
    assert "Update" in {type(node.attrs.get("call_target_name")).__name__ for node in kernels}


def test_a_nan_reaches_only_its_own_row_and_column(host, on_device):
    x, y = whole(101, 301), whole(301, 45)
    x[100, 300] = y[300, 44] = math.nan
    for depth in (300, 301):
        actual, _ = on_device(lambda x, y: F.relu(x @ y), x[:, -depth:].clone(), y[-depth:], flags="")
        torch.testing.assert_close(actual, F.relu(x[:, -depth:] @ y[-depth:]), equal_nan=True)


def test_results_are_the_same_for_any_threads_and_from_the_host_cache(tmp_path):
    """The graph has each kind of kernel that sums floats. It needs no PyTorch, which is slow to import."""
    code = """
        import hashlib, numpy as np
        from localneuron.graph import ops
        from localneuron.graph.ir import Graph
        from localneuron.graph.types import TensorType
        from localneuron.host import checks, executables, program, xla

        def shares(x):
            return x / ops.broadcast_in_dim(ops.reduce("add", x, [2]), x.shape, [0, 1])

        shapes = (2, 130, 600), (2, 600, 512), (2, 48, 130), (2, 130, 48)
        x, weight, keys, values = inputs = [ops.parameter(TensorType(shape, "f32")) for shape in shapes]
        hidden = shares(ops.matmul(x, weight, "f32"))  # So deep that it is summed in pieces.
        scores = ops.matmul(ops.slice_dim(hidden, 2, 0, 48), keys, "f32")
        outputs = ops.matmul(shares(scores), values, "f32"), ops.reduce("add", hidden, [0, 1])
        with xla.using_cache(executables.ExecutableCache.of("a compile cache")):
            built = program.HostProgram(checks.Checked(Graph(inputs, outputs), []), [], aliases={})
        arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
        results, _ = built.run(list(map(xla.from_numpy, arrays)))
        print(hashlib.md5(b"".join(xla.to_numpy(y).tobytes() for y in results)).hexdigest())
        print(*{type(kernel).__name__ for kernel in xla._registered})
    """

    def run(threads):
        digest, *kinds = python(
            code, LOCALNEURON_THREADS=threads, LOCALNEURON_HOST_CACHE=str(tmp_path)
        ).split()
        assert set(kinds) >= {"ColumnSums", "FusedAttention", "Matmul", "RowReduction"}
        return digest, {file: file.stat().st_ino for file in tmp_path.rglob("*.xla")}

    alone, cold, warm = map(run, "155")
    assert alone[0] == cold[0] and len(cold[1]) > len(alone[1]) > 1
    assert warm == cold  # A build would have stored a new file.


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (
            lambda a, b, c: (a @ b).sum(-1, keepdim=True).expand(4, 128, 128) @ c,
            [(4, 128, 32), (4, 32, 128), (4, 128, 32)],
        ),
        (lambda a, b, c: (a @ b).sum(-1) @ c, [(128, 128, 16), (128, 16, 128), (128, 128)]),
        (lambda a, b, c: a @ b @ c, [(4, 128, 32), (4, 32, 128), (4, 128, 32)]),
    ],
)
def test_chains_of_matmuls_that_only_resemble_attention(function, shapes, on_device):
    inputs = [whole(*shape) for shape in shapes]
    assert torch.equal(on_device(function, *inputs)[0], function(*inputs))


def test_callers_on_several_threads_share_the_helpers():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6)))
    inputs = torch.randn(4, 40, 256)
    traced = torch_neuronx.trace(model, inputs[0])
    expected = [traced(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: torch.equal(traced(inputs[n % 4]), expected[n % 4]), range(400)))


def test_a_cpu_kernel_with_two_results_can_prepare_weights():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            scale = self.weight.abs().amax(-1, keepdim=True)
            return x @ (self.weight / scale).T * scale.T

    layer, x = Scaled(256, 256), torch.randn(4, 256)
    torch.testing.assert_close(torch_neuronx.trace(layer, x, compiler_args=EXACT)(x), layer(x))


@pytest.mark.exhaustive
def test_a_cpu_kernel_that_finds_no_memory_says_so():
    code = """
        import resource, psutil, torch, torch_neuronx
        q, k = torch.ones(2, 24, 8), torch.ones(2, 2**20, 8)
        traced = torch_neuronx.trace(lambda q, k: (q @ k.mT).softmax(-1) @ k, (q, k))
        traced(q, k)
        # Room for the two packed matrices, and not for a block of scores.
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 240 * 2**20, -1))
        try:
            traced(q, k)
        except RuntimeError as error:
            print(error)
    """
    assert "Out of memory\n" in python(code, NEURON_CC_FLAGS=EXACT)


def test_a_cpu_kernel_whose_inputs_are_all_constants_runs():
    ones = torch.ones(512, 512, device="xla")
    sums, shares = ones.sum(0), ones.softmax(1)
    assert sums.cpu().unique().tolist() == [512] and shares.cpu().unique().tolist() == [1 / 512]
