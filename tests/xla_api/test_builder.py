"""`xla_builder`: each operator against eager PyTorch, and the refusals that the real torch-xla gives."""

import pytest
import torch
import torch.nn.functional as F

import torch_neuronx
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_model as xm
import torch_xla.core.xla_op_registry as xor
from support import EXACT
from torch_xla.core.xla_builder import Op

X = torch.rand(2, 4, 5, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
UNARY = "acos asin atan ceil cos cosh erf erfc exp expm1 floor log log1p rsqrt sin sinh sqrt tan tanh".split()
SCALARS = [xb.mkshape("f32", ())] * 2


def index(x, value):
    return Op.scalar(x.builder(), value, xb.Type.S32)


def indices(x, *rows):
    return Op.constant(x.builder(), torch.tensor(rows, dtype=torch.int32))


def zero(x):
    return Op.zero(x.builder())


def matrix(x):
    return x.slice([0, 0, 0], [1, 4, 4]).reshape([4, 4])


def summed(x):
    def body(count, total, x):
        return count + index(count, 1), total + x, x

    return Op.mkwhile([index(x, 0), x, x], lambda count, *_: count < index(count, 3), body).get_tuple_element(
        1
    )


def channels_last(x):
    kernel = x.slice([0, 0, 0], [2, 4, 2])
    y = x.transpose([0, 2, 1]).conv_general_dilated(
        kernel, [1], [(1, 0)], [1], [2], 0, 2, 1, 0, 0, 2, [1], [2], [1]
    )
    return y.transpose([0, 2, 1])


def pool_gradient(x):
    source = x.slice([0, 0, 0], [2, 4, 1])
    return x.select_and_scatter(source, zero(x), [1, 1, 5], [1, 1, 5], Op.__ge__, Op.__add__)


GATHER = {"offset_dims": [1, 2], "collapsed_slice_dims": [0], "start_index_map": [0], "index_vector_dim": 1}
CASES = {
    **{name: (getattr(Op, name), getattr(torch, name)) for name in UNARY},
    "erfinv": (Op.erfinf, torch.erfinv),
    "arithmetic": (
        lambda x: (-x + x * x - x / x.exp()) ** x.scalar_like(2) % x,
        lambda x: (-x + x * x - x / x.exp()) ** 2 % x,
    ),
    "size 1": (lambda x: x.max(x.slice_in_dim(1, 2, 1)), lambda x: x.maximum(x[:, 1:2])),
    "select": (lambda x: (x > x.scalar_like(0.5)).select(x, zero(x)), lambda x: x * (x > 0.5)),
    "clamp": (lambda x: x.clamp(x.scalar_like(0.3), x.scalar_like(0.6)), lambda x: x.clamp(0.3, 0.6)),
    "bits": (lambda x: x.bitcast("s32") << index(x, 1) ^ index(x, 5), lambda x: x.view(torch.int32) << 1 ^ 5),
    "cast": (lambda x: x.cast(xb.Type.BF16), torch.Tensor.bfloat16),
    "dot": (lambda x: matrix(x) @ matrix(x), lambda x: x[0, :, :4] @ x[0, :, :4]),
    "reshape": (lambda x: x.reshape([8, 5], [1, 0, 2]), lambda x: x.transpose(0, 1).reshape(8, 5)),
    "broadcast": (lambda x: x.rev([1]).broadcast([3]), lambda x: x.flip(1).expand(3, 2, 4, 5)),
    "pad": (lambda x: x.pad(zero(x), [(0, 0, 0), (1, 0, 0), (0, 2, 0)]), lambda x: F.pad(x, (0, 2, 1, 0))),
    "concat": (lambda x: Op.concat_in_dim([x, -x], 2), lambda x: torch.cat([x, -x], 2)),
    "iota": (lambda x: Op.iota(x.builder(), x.shape(), 2), lambda x: torch.arange(5.0).expand_as(x)),
    "dynamic slice": (lambda x: x.dynamic_slice([index(x, 1)] * 3, [1, 2, 2]), lambda x: x[1:, 1:3, 1:3]),
    "update": (
        lambda x: x.dynamic_update_slice(zero(x).broadcast([2, 4, 1]), [index(x, 0)] * 3),
        lambda x: F.pad(x[..., 1:], (1, 0)),
    ),
    "gather": (
        lambda x: xb.mkop("Gather", [x.op, indices(x, [1], [0], [1]).op], slice_sizes=[1, 4, 5], **GATHER),
        lambda x: x[[1, 0, 1]],
    ),
    "scatter": (
        lambda x: x.scatter(
            indices(x, [1], [1]), x, xb.create_computation("add", Op.__add__, SCALARS), [1, 2], [0], [0], 1
        ),
        lambda x: x.index_add(0, torch.tensor([1, 1]), x),
    ),
    "reduce": (lambda x: x.reduce(Op.one(x.builder()), Op.__add__, [2, 0]), lambda x: x.sum((0, 2)) + 1),
    "reduce all": (lambda x: x.reduce_all(zero(x), Op.max), torch.max),
    "window": (
        lambda x: x.reduce_window(zero(x), Op.__add__, [1, 1, 2], [1, 1, 2], "same"),
        lambda x: F.pad(x, (0, 1)).unflatten(2, (3, 2)).sum(3),
    ),
    "max pool": (lambda x: x.max_pool([1, 1, 2], [1, 1, 2], 0, 1, [2]), lambda x: F.max_pool1d(x, 2)),
    "pool gradient": (pool_gradient, lambda x: (x == x.amax(2, keepdim=True)) * x[..., :1]),
    "conv": (lambda x: x.conv(x, [1], padding="same"), lambda x: F.conv1d(x, x, padding="same")),
    "conv layout": (channels_last, lambda x: F.conv1d(F.pad(x, (1, 0)), x[..., :2], dilation=2)),
    "solve": (
        lambda x: matrix(x).triangualr_solve(matrix(x), unit_diagonal=True),
        lambda x: torch.linalg.solve_triangular(x[0, :, :4], x[0, :, :4], upper=True, unitriangular=True),
    ),
    "map": (
        lambda x: Op.map([x, x], xb.create_computation("times", Op.__mul__, SCALARS), [0, 1, 2]),
        torch.square,
    ),
    "call": (lambda x: Op.call(lambda a, b: (a, a + b), [x, x]).get_tuple_element(1), lambda x: 2 * x),
    "while": (summed, lambda x: 4 * x),
}


def test_operators_give_pytorchs_values():
    x = X.to("xla")
    results = {name: xor.register(name, function)(x) for name, (function, _) in CASES.items()}
    xm.mark_step()
    expected = {name: reference(X) for name, (_, reference) in CASES.items()}
    torch.testing.assert_close({name: result.cpu() for name, result in results.items()}, expected)


def test_a_registered_operator_is_built_once_for_each_shape_and_can_be_traced():
    built = []

    def scaled(x, factor):
        built.append(x.shape().sizes)
        return Op.tuple([x * x.scalar_like(factor), x])

    op, x = xor.register("scaled", scaled), torch.ones(2).to("xla")
    assert [op(x, factor=factor)[0].tolist() for factor in (2, 2, 3)] == [[2, 2], [2, 2], [3, 3]]
    traced = torch_neuronx.trace(lambda x: op(x, factor=2)[0], torch.zeros(3), compiler_args=EXACT)
    assert traced(torch.ones(3)).tolist() == [2] * 3 and built == [(2,), (2,), (3,)]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x + matrix(x), "differ in rank"),
        (lambda x: x + x.cast("bf16"), "differ in element type"),
        (lambda x: x @ x.rev([0]), "cannot be built"),
        (lambda x: x.slice_in_dim(0, 9, 0), "no slice of a dimension of size 2"),
        (lambda x: x.gather(indices(x, [0]), **GATHER), "slice_sizes"),
        (lambda x: index(x, 4) >> index(x, 1), "no such operator"),
        (lambda x: Op.call(lambda y: y + x, [x]), "another computation"),
        (lambda x: (x.reduce_all(zero(x), Op.max) > zero(x)).mkconditional([x], Op.sin, Op.cos), "branches"),
    ],
)
def test_what_xla_or_the_device_refuses_is_refused(function, text):
    with pytest.raises(RuntimeError, match=text):
        xor.register("refused", function)(X.to("xla")).cpu()


def test_a_placeholder_has_a_graph_and_no_value():
    y = xb.create_placeholder_tensor((2, 3), torch.bfloat16).sin()
    assert "tensor<2x3xbf16>" in xm.get_stablehlo([y])
    with pytest.raises(RuntimeError, match="no data"):
        y.cpu()
