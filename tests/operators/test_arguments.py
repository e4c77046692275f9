"""Arguments on which torch-xla and PyTorch's meta kernels disagree, on the device and in a trace.

Each outcome and value here is that of the real torch-xla 2.7.0 on its CPU device, with functionalization off,
as Neuron has it.
"""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_neuronx
import torch_xla.debug.metrics as met
from against_eager import EXACT
from localneuron import differences
from localneuron.errors import DeviceError, DeviceWarning
from torch_xla import _XLAC
from torch_xla.experimental.custom_kernel import repeat_with_fixed_output_size

RECOMPILES = "The same lines keep being compiled"  # Every program here runs from one line.
pytestmark = pytest.mark.filterwarnings(f"ignore:{RECOMPILES}")

NUMBERS = torch.arange(1.0, 25.0)


def run(program, numbers):
    """In a program, `t(2, 3)` counts from 1, `i(0, 2)` holds indices, and `r` is the result."""
    names = {
        "torch": torch,
        "F": F,
        "copy": copy,
        "t": lambda *shape: numbers[: math.prod(shape)].view(shape).clone(),
        "i": lambda *values: torch.tensor(values, device=numbers.device),
    }
    exec(program if "r = " in program else f"r = {program}", names)
    return names["r"] if isinstance(names["r"], tuple) else (names["r"],)


def on_device(programs):
    numbers = NUMBERS.to("xla")
    results = [run(program, numbers) for program in programs]
    _XLAC._xla_sync_multi([x for each in results for x in each])
    return [[x.cpu() for x in each] for each in results]


def in_trace(programs):
    def run_all(numbers):
        with torch.enable_grad():
            return tuple(tuple(x.detach() for x in run(program, numbers)) for program in programs)

    return torch_neuronx.trace(run_all, torch.zeros(24), compiler_args=EXACT)(NUMBERS)


both_ways = pytest.mark.parametrize("execute", [on_device, in_trace])


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)


REFUSED = {
    "t(0, 3).max(0)": "non-zero size",
    "t(0).min()": "non-zero size",
    "t(2, 0).norm(float('inf'), 1)": "is empty",
    "t(2, 3).softmax(2)": "out of range",
    "t(2, 3).sort(-3)": "out of range",
    "t(2, 3).flip(2)": "out of range",
    "torch.arange(-5, float('nan'), device=t().device)": "unsupported range",
    "t(2, 2).sum((0, 0))": "duplicate",
    "t(5)[-9:]": r"range of \[-5, 4\], but got -9",
    "t(2, 5)[:, :-6]": r"range of \[-5, 4\], but got -6",
    "t(2, 3)[t(3) > 1]": "shape of the mask",
    "x = t(4); x[t(2) > 1] = 0; r = x": "shape of the mask",
    "t(0)[i(0)]": "size 0",
    "t(2, 0).gather(1, i(0)[None])": "size 0",
    "t(4).index_select(0, i(0, 1)[None])": "vector",
    "1 - (t(2) > 1)": "with a bool tensor",
    "t(2) - True": "with a bool tensor",
    "(t(2) > 1).sigmoid()": "no bool",
    "(t(2) > 1).isnan()": "no bool",
    "t(2).long().softmax(0)": "floats",
    "t(2).long().var()": "floats",
    "F.gelu(t(2).long())": "floats",
    "torch.hypot(t(2).int(), t(2).int())": "floats|not implemented for",
    "t(2) & t(2).long()": "no floats",
    "torch.linalg.det(t(2, 2).bfloat16())": "fp32|not implemented for|Low precision",
    "F.linear(t(2, 2), t(2, 2).bfloat16(), t(2).bfloat16())": "different precisions",
    "torch.addmm(t(2, 2, 2), t(2, 2), t(2, 2))": "input_sizes",
    "x = t(3); x[i(0)] = t(1).long(); r = x": "one dtype",
    "t(2, 3)[i(0).int(), i(1)]": "one dtype",
    "t(3).index_copy(0, i(0).int(), t(1))": "int64",
    "t(2).half().fill_(-1e9)": "without overflow",
    "torch.where(t(2) > 1, t(2).half(), -1e9)": "without overflow",
    "t(2).char().new_full((2,), 300)": "without overflow",
    "t(2).long().fill_(float('inf'))": "without overflow",
    "F.conv1d(t(1, 1, 4), t(1, 1, 2), padding=-1)": "negative padding",
    "F.conv1d(t(1, 1, 4), t(1, 1, 2), dilation=0)": "dilation",
    "torch.multinomial(t(2), 0)": "n(um)?_sample",
    "t(2).set_(t(6), 1, (2,), (2,))": "storage",
    "t(2).set_(torch.ones(2))": "xtensor",
    "t(2, 2).to_sparse()": "SparseXLA",
    "torch.quantize_per_tensor(t(2), 0.1, 0, torch.qint8)": "QuantizedXLA",
}


@both_ways
def test_what_torch_xla_refuses_is_refused_each_time(execute):
    for program, text in [*REFUSED.items()] * 2:
        with pytest.raises((RuntimeError, IndexError), match=text):
            execute([program])


TAKEN = {
    "F.nll_loss(t(2, 3), i(0.0, 2.0))": [-3.5],
    "F.nll_loss(t(2, 3), i(0.5, 2.0))": [-6.0],
    "F.nll_loss(t(2, 3), i(0, 2).byte())": [-3.5],
    "F.nll_loss(t(2, 3), i(0, 5), t(3))": [-1.0],
    "F.nll_loss(t(2, 3), i(0, -1), reduction='none')": [[-1.0, 0.0]],
    "x = t(1, 3, 1, 2).requires_grad_(); F.nll_loss(x, i([[0.0, 2.0]])).backward(); r = x.grad.flatten()": [
        [-0.5, 0, 0, 0, 0, -0.5]
    ],
    "t(3).masked_fill(t(3).byte() - 1, 0)": [[1, 0, 0]],
    "torch.where(t(3).long() - 1, t(3), 0.0)": [[0, 2, 3]],
    "t(3).half().masked_fill(t(3) > 1, -1e9)": [[1, -math.inf, -math.inf]],
    "t(3).gather(0, i(2).byte()), t(3).take(i(1).int())": [[3], [2]],
    "t(5)[9:], t(5)[-5:], t(5)[:0][-1:]": [[], [1, 2, 3, 4, 5], []],
    "t(0, 2)[i(0)[:0], i(5)]": [[]],
    "w = t(3, 1).requires_grad_(); F.embedding_bag(i([0, 2]), w, sparse=True).sum().backward(); r = w.grad": [
        [[0.5], [0], [0.5]]
    ],
    # Views and their storage.
    "x = t(4); v = x.view(2, 2); x.resize_(1, 4).add_(1); r = x, v": [[[2, 3, 4, 5]], [[2, 3], [4, 5]]],
    "x = t(3); v = x[:2]; x.resize_(4).add_(1); r = x[:3], v": [[2, 3, 4], [2, 3]],
    "x = t(5); v = x[:4]; v.resize_(2, 2).add_(10); r = x, v": [[11, 12, 13, 14, 5], [[11, 12], [13, 14]]],
    "x = t(2, 2); x, v = copy.deepcopy([x, x[0]]); v.add_(1); r = x, v": [[[1, 2], [3, 4]], [2, 3]],
    "x = t(6); torch.stack([t(2), t(2)], out=x[:4]); r = x": [[1, 2, 1, 2, 5, 6]],
    "x = t(2, 2); torch.sum(t(4), 0, out=x[0, :1]); r = x": [[[10, 2], [3, 4]]],
    "x = t(4); v = x[:2]; torch.add(t(2, 2), 1, out=x); r = x, v": [[[2, 3], [4, 5]], [2, 3]],
    "x = t(2, 2); torch.mm(x, x, out=x); r = x": [[[7, 10], [15, 22]]],
    "x = t(1); v = x.expand(3); v.add_(t(3)); r = x, v": [[1], [2, 3, 4]],
    "t(2).set_()": [[]],
}


@both_ways
def test_what_torch_xla_takes_gives_its_values(execute):
    with warnings.catch_warnings(action="error", category=DeviceWarning):
        warnings.filterwarnings("ignore", "aten::_embedding_bag may not be traced")
        results = execute(TAKEN)
    assert {program: [x.tolist() for x in got] for program, got in zip(TAKEN, results, strict=True)} == TAKEN


@both_ways
def test_a_product_of_two_dtypes_has_the_first_and_each_gradient_its_own(execute):
    program = "x, w = t(2, 3).bfloat16().requires_grad_(), t(2, 3).requires_grad_(); y = F.linear(x, w, t(2))"
    [[y, x_grad, w_grad], [convolved]] = execute(
        [f"{program}; y.sum().backward(); r = y, x.grad, w.grad", "F.conv1d(t(1, 1, 3), t(1, 1, 2).half())"]
    )
    torch.testing.assert_close(y, torch.tensor([[15.0, 34.0], [33.0, 79.0]]).bfloat16())
    torch.testing.assert_close(x_grad, torch.tensor([[5.0, 7.0, 9.0]] * 2).bfloat16())
    torch.testing.assert_close(w_grad, torch.tensor([[5.0, 7.0, 9.0]] * 2))
    torch.testing.assert_close(convolved, torch.tensor([[[5.0, 8.0]]]))


@both_ways
def test_integers_truncate_a_product_with_a_warning(execute):
    with pytest.warns(DeviceWarning, match="loses its fraction") as caught:
        [[divided], [product]] = execute(["t(4).long().div_(2)", "t(2, 2).long() @ (t(2, 2) / 4)"])
    assert (divided.tolist(), product.tolist(), len(caught)) == ([0, 1, 1, 2], [[1, 2], [3, 5]], 2)


@both_ways
def test_resizing_a_transpose_keeps_its_visible_order_with_a_warning(execute):
    with pytest.warns(DeviceWarning, match="other elements on the device") as caught:
        warnings.filterwarnings("ignore", RECOMPILES)
        [[view, base]] = execute(["x = t(2, 3); v = x.t().resize_(6); v[:2] += 10; r = v, x"])
    assert (view.tolist(), base.tolist(), len(caught)) == ([11, 14, 2, 5, 3, 6], [[11, 2, 3], [14, 5, 6]], 1)


def test_a_shallow_copy_shares_no_memory():
    x = torch.tensor([1.0, 2.0]).to("xla")
    assert (copy.copy(x).add_(1).tolist(), x.tolist()) == ([2, 3], [1, 2])


# Here torch-xla raises or garbles, and the values are PyTorch's.
WARNED = {
    "x = t(8); torch.add(t(4), 1, out=x[:6]); r = x": "viewed tensor gets wrong values",
    "x = t(6); v = x[2:4]; v.resize_(3).add_(10); r = x, v": "viewed tensor gets wrong values",
    "x = t(2); x.expand(3, 2).zero_(); r = x": "leaves the original",
    "F.pad(t(1, 4), (-1, 1), 'reflect')": "padding >= 0",
    "t(2, 3).clamp_min(t(3) * 2)": "same rank",
    "t(0, 2).cumsum(0).sum() + t(1)": "non-zero size",
    "t().softmax(0) * t()": "may refuse",
}


@both_ways
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_where_only_pytorch_is_right_its_values_come_with_a_warning(execute):
    with pytest.warns(DeviceWarning) as caught:
        warnings.filterwarnings("ignore", RECOMPILES)
        results = execute(WARNED)
    torch.testing.assert_close(list(map(tuple, results)), [run(program, NUMBERS) for program in WARNED])
    texts = [str(each.message).splitlines()[0] for each in caught if each.category is DeviceWarning]
    assert len(texts) == len(WARNED) and all(map(str.__contains__, texts, WARNED.values()))


@pytest.mark.parametrize(
    "program",
    [
        "t(2, 2).amax()",
        "F.pdist(t(2, 3), torch.inf)",
        "t(3).norm(torch.inf)",
        "(t(4) > 1).cumsum(0)",
        "t(4).long() % 1.5",
        "torch.where(t(2) > 1, i(0, 0), t(2))",
    ],
)
def test_check_reports_what_torch_xla_miscomputes(program, monkeypatch):
    with warnings.catch_warnings(action="error", category=DeviceWarning):
        run(program, NUMBERS.to("xla"))
    monkeypatch.setattr(differences, "is_checking", lambda: True)
    with pytest.warns(DeviceWarning, match="On the device"):
        run(program, NUMBERS.to("xla"))


def test_the_functionalization_setting_decides_what_is_refused(monkeypatch):
    numbers = NUMBERS.to("xla")
    with pytest.warns(DeviceWarning, match="may refuse block_diag"):
        run("torch.block_diag(t(2), t(2))", numbers)
    with pytest.warns(DeviceWarning, match="refuses Tensor.unfold"):
        numbers.unfold(0, 2, 2)
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "0")
    with warnings.catch_warnings(action="error", category=DeviceWarning):
        run("torch.block_diag(t(2), t(2))", numbers)
    for program in ("torch.stack([t(2), t(2)], out=t(6)[:4])", "t(6)[:2].resize_(8)"):
        with pytest.raises(DeviceError, match=r"unselect|larger size"):
            run(program, numbers)


@both_ways
def test_a_negative_view_is_read_and_written_negated(execute):
    programs = [
        "v = torch._neg_view(t(2, 3)); r = v, v + 1, v[1].clone(), v.long(), v.t() @ v",
        "x = t(3); v = torch._neg_view(x); v.add_(1); r = x, v",
        "x = t(3); torch._neg_view(x)[1:].copy_(t(2)); r = x",
        "x = t(3); torch.mul(t(3), 2, out=torch._neg_view(x)); r = x",
    ]
    torch.testing.assert_close(list(map(tuple, execute(programs))), [run(p, NUMBERS) for p in programs])


@pytest.mark.parametrize("view", [torch.conj, torch.adjoint, lambda z: z.conj()[0].clone()])
def test_a_conjugate_is_a_complex_operator_and_so_refused(view):
    z = torch.tensor([[1 + 2j]])
    with pytest.raises(DeviceError, match="complex numbers"):
        torch_neuronx.trace(view, z)
    with pytest.raises(DeviceError, match="failed with 70"):
        view(z.to("xla")).cpu()
    assert z.conj().to("xla").cpu() == 1 - 2j


def test_a_repeat_of_fixed_size_is_cut_short_or_filled_up_on_the_device():
    values, counts = torch.tensor([7, 8, 9]).to("xla"), torch.tensor([2, 0, 3]).to("xla")
    met.clear_all()
    results = [repeat_with_fixed_output_size(values, counts, length) for length in (3, 6)]
    assert [x.tolist() for x in results] == [[7, 7, 9], [7, 7, 9, 9, 9, 9]]
    assert not met.executed_fallback_ops()


def test_a_tensor_tells_its_element_type_and_its_buffer():
    x = torch.ones(4, dtype=torch.float16).to("xla").mul_(torch.tensor(7.0, dtype=torch.float64).to("xla"))
    assert _XLAC._get_xla_tensor_shape_type(x) == "f16"
    pointer = _XLAC._unsafe_buffer_pointer
    assert pointer(x) == pointer(x.detach()) != pointer(x + 1)
