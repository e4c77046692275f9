"""`xla_hlo_call`: each instruction against eager PyTorch, in a trace and on the lazy device."""

import pytest
import torch
import torch.nn.functional as F

import torch_neuronx
import torch_xla.core.xla_model as xm
from localneuron.simulations import release_cores
from neuronx_distributed.parallel_layers import ColumnParallelLinear
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder
from support import EXACT
from torch_neuronx.xla_impl import custom_call_targets as targets
from torch_neuronx.xla_impl.base import xla_hlo_call

X = torch.rand(4, 6, generator=torch.Generator().manual_seed(0)) * 1.6 + 0.1
N = (X * 50).int() - 20


def number(dtype, value):
    return dtype.Constant(constant_value=value)


def filled(x, value):
    return x.Broadcast(number(x.dtype, value), dimensions=[])


def combining(dtype, name, result=None, **options):
    def computation(scribe):
        x, y = (dtype.Parameter(parameter_number=i) for i in range(2))
        return getattr(result or dtype, name)(x, y, **options)

    return computation


def ordering(x, direction):
    return combining(x.dtype, "Compare", x.scribe.pred, comparison_direction=direction)


def squaring(x):
    def computation(scribe):
        value = x.Parameter(parameter_number=0)
        return x.Multiply(value, value)

    return computation


def window(*sizes):
    return {"dimensions": [{"size": size, "stride": size} for size in sizes]}


def rows(x):
    return x.scribe.s32[2, 1].Constant(literal={"s32s": [3, 1]})


def custom(out, target, *operands, config=""):
    return out.CustomCall(*operands, custom_call_target=target, backend_config=config.encode())


def convolution(x):
    numbers = {
        "input_feature_dimension": 1,
        "kernel_input_feature_dimension": 1,
        "output_feature_dimension": 1,
        **{f"{tensor}_spatial_dimensions": [2] for tensor in ("input", "kernel", "output")},
    }
    return x.dtype[2, 2, 3].Convolution(
        *[x.dtype[2, 4, 3].Reshape(x)] * 2,
        window={"dimensions": [{"size": 3, "stride": 1, "padding_low": 1, "padding_high": 1}]},
        convolution_dimension_numbers=numbers,
    )


def loop(x):
    s32 = x.scribe.s32
    pair = x.scribe.tuple(s32, x)

    def condition(scribe):
        count = s32.GetTupleElement(pair.Parameter(parameter_number=0), tuple_index=0)
        return scribe.pred.Compare(count, number(s32, 3), comparison_direction="LT")

    def body(scribe):
        state = pair.Parameter(parameter_number=0)
        count, value = s32.GetTupleElement(state, tuple_index=0), x.GetTupleElement(state, tuple_index=1)
        return pair.Tuple(s32.Add(count, number(s32, 1)), x.Add(value, value))

    state = pair.While(pair.Tuple(number(s32, 0), x), condition=condition, body=body)
    return state.get_tuple_element(1)


def pooled_back(x):
    _, where = F.max_pool2d(x[None], 2, return_indices=True)
    return F.max_unpool2d(torch.ones(1, 2, 3), where, 2)[0]


def pair_of(x, k):
    return x.scribe.tuple(x.dtype[4, k], x.scribe.s32[4, k])


def top(x, **options):
    values, indices = x.topk(2, **options)
    return values, indices.int()


SAME_NAME = (
    "Abs Acos Asin Atan Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Log Log1p Rsqrt Sign Sin Sinh Sqrt Tan Tanh"
)
UNARY = {name: getattr(torch, name.lower()) for name in SAME_NAME.split()} | {
    "Cbrt": lambda x: x ** (1 / 3),
    "Copy": torch.clone,
    "Logistic": torch.sigmoid,
    "Negate": torch.neg,
    "OptimizationBarrier": torch.clone,
    "RoundNearestAfz": torch.round,
    "RoundNearestEven": torch.round,
}
BINARY = {
    name: getattr(torch, name.lower())
    for name in "Add Atan2 Divide Maximum Minimum Multiply Subtract".split()
}
BINARY |= {"Power": torch.pow, "Remainder": torch.fmod}
BITWISE = {
    "And": torch.bitwise_and,
    "Or": torch.bitwise_or,
    "Xor": torch.bitwise_xor,
    "ShiftLeft": torch.bitwise_left_shift,
    "ShiftRightArithmetic": torch.bitwise_right_shift,
    "ShiftRightLogical": lambda x, y: ((x.long() % 2**32) >> y).int(),
}
# Each has the HLO, and what it gives for X.
CASES = {
    "BatchNormTraining": (
        lambda x: x.scribe.tuple(x, x.dtype[6], x.dtype[6]).BatchNormTraining(
            x, number(x.dtype[6], 2), number(x.dtype[6], 1), epsilon=1e-3, feature_index=1
        ),
        (F.batch_norm(X, None, None, training=True, eps=1e-3) * 2 + 1, X.mean(0), X.var(0, correction=0)),
    ),
    "BitcastConvert": (lambda x: x.scribe.s32[x.sizes].BitcastConvert(x), X.view(torch.int32)),
    "Broadcast": (lambda x: x.dtype[4, 2, 6].Broadcast(x, dimensions=[0, 2]), X[:, None].expand(4, 2, 6)),
    "Call": (lambda x: x.Call(x, to_apply=squaring(x)), X * X),
    "Clamp": (lambda x: x.Clamp(number(x.dtype, 0.5), x, filled(x, 1)), X.clamp(0.5, 1)),
    "Concatenate": (lambda x: x.dtype[4, 12].Concatenate(x, x, dimensions=[1]), X.repeat(1, 2)),
    "Conditional": (
        lambda x: x.Conditional(
            number(x.scribe.pred, False),
            x,
            filled(x, 3),
            true_computation=squaring(x),
            false_computation=squaring(x),
        ),
        torch.full_like(X, 9),
    ),
    "Convert": (lambda x: x.scribe.bf16[x.sizes].Convert(x), X.bfloat16()),
    "Convolution": (convolution, F.conv1d(X.view(2, 4, 3), X.view(2, 4, 3), padding=1)),
    "Dot": (
        lambda x: x.dtype[4].Dot(
            x,
            x,
            dot_dimension_numbers={
                **{f"{side}_batch_dimensions": [0] for side in ("lhs", "rhs")},
                **{f"{side}_contracting_dimensions": [1] for side in ("lhs", "rhs")},
            },
        ),
        (X * X).sum(1),
    ),
    "DynamicSlice": (
        lambda x: x.dtype[2, 3].DynamicSlice(x, *[number(x.scribe.u32, 1)] * 2, dynamic_slice_sizes=[2, 3]),
        X[1:3, 1:4],
    ),
    "DynamicUpdateSlice": (  # A start is moved back until the update fits.
        lambda x: x.DynamicUpdateSlice(x, number(x.dtype[1, 6], 7), *[number(x.scribe.s32, 9)] * 2),
        X.index_fill(0, torch.tensor(3), 7),
    ),
    "Gather": (
        lambda x: x.dtype[2, 6].Gather(
            x,
            rows(x),
            gather_dimension_numbers={
                "offset_dims": [1],
                "collapsed_slice_dims": [0],
                "start_index_map": [0],
                "index_vector_dim": 1,
            },
            gather_slice_sizes=[1, 6],
        ),
        X[[3, 1]],
    ),
    "GetDimensionSize": (lambda x: x.scribe.s32.GetDimensionSize(x, dimensions=[1]), torch.tensor(6).int()),
    "Iota": (lambda x: x.Iota(dimensions=[1]), torch.arange(6.0).expand(4, 6)),
    "IsFinite": (lambda x: x.scribe.pred[x.sizes].IsFinite(x.Acos(x)), X <= 1),
    "Map": (lambda x: x.Map(x, to_apply=squaring(x.dtype), dimensions=[0, 1]), X * X),
    "Pad": (
        lambda x: x.dtype[5, 8].Pad(
            x,
            number(x.dtype, 2),
            padding_config={"dimensions": [{"edge_padding_low": 1}, {"edge_padding_high": 2}]},
        ),
        F.pad(X, (0, 2, 1, 0), value=2),
    ),
    "Reduce": (
        lambda x: x.dtype[4].Reduce(
            x, number(x.dtype, 0), dimensions=[1], to_apply=combining(x.dtype, "Add")
        ),
        X.sum(1),
    ),
    "ReduceWindow": (
        lambda x: x.dtype[2, 3].ReduceWindow(
            x, number(x.dtype, float("-inf")), window=window(2, 2), to_apply=combining(x.dtype, "Maximum")
        ),
        F.max_pool2d(X[None], 2)[0],
    ),
    "Reverse": (lambda x: x.Reverse(x, dimensions=[1]), X.flip(1)),
    "Scatter": (
        lambda x: x.Scatter(
            x,
            rows(x),
            number(x.dtype[2, 6], 1),
            scatter_dimension_numbers={
                "update_window_dims": [1],
                "inserted_window_dims": [0],
                "scatter_dims_to_operand_dims": [0],
                "index_vector_dim": 1,
            },
            to_apply=combining(x.dtype, "Add"),
        ),
        X + torch.tensor([[0], [1], [0], [1]]),
    ),
    "Select": (
        lambda x: x.Select(
            x.scribe.pred[x.sizes].Compare(x, filled(x, 1), comparison_direction="GT"), x, filled(x, 0)
        ),
        X * (X > 1),
    ),
    "SelectAndScatter": (
        lambda x: x.SelectAndScatter(
            x,
            number(x.dtype[2, 3], 1),
            number(x.dtype, 0),
            window=window(2, 2),
            select=ordering(x, "GE"),
            scatter=combining(x.dtype, "Add"),
        ),
        pooled_back(X),
    ),
    "Slice": (
        lambda x: x.dtype[2, 3].Slice(
            x, slice_dimensions=[{"start": 1, "limit": 3, "stride": 1}, {"limit": 6, "stride": 2}]
        ),
        X[1:3, ::2],
    ),
    "TopK": (lambda x: pair_of(x, 2).TopK(x, k=2, largest=False), top(X, largest=False)),
    "Transpose": (lambda x: x.dtype[6, 4].Transpose(x, dimensions=[1, 0]), X.T),
    "While": (loop, X * 8),
    "ArgMax": (lambda x: custom(x.scribe.s32[4], targets.AwsNeuronArgMax, x, config="1"), X.argmax(1).int()),
    "ArgMin": (
        lambda x: custom(x.scribe.s32[1, 6], targets.AwsNeuronArgMin, x, config="0"),
        X.argmin(0)[None].int(),
    ),
    "Gelu": (lambda x: custom(x, targets.AwsNeuronGelu, x), F.gelu(X)),
    "GeluTanh": (lambda x: custom(x, targets.AwsNeuronGeluApprxTanh, x), F.gelu(X, approximate="tanh")),
    "Marker": (
        lambda x: custom(x.scribe.tuple(x, x), targets.AwsNeuronModuleMarkerStartForward, x, x.Abs(x)),
        (X, X),
    ),
    "NeuronTopK": (lambda x: custom(pair_of(x, 2), targets.AwsNeuronTopK, x, config="2"), top(X)),
    "RmsNorm": (
        lambda x: custom(
            x, targets.AwsNeuronRmsNorm, x, number(x.dtype[6], 2), number(x.dtype, 0.1), config="1"
        ),
        F.rms_norm(X, [6], eps=0.1) * 2,
    ),
    "Softmax": (lambda x: custom(x, targets.AwsNeuronSoftmax, x, config="0"), X.softmax(0)),
}


def every_instruction(x, n):
    def one(name, *operands):
        return xla_hlo_call(lambda *each: getattr(each[0], name)(*each))(*operands)

    results = {
        **{name: one(name, x / 2) for name in UNARY},
        **{name: one(name, x, x.flip(0)) for name in BINARY},
        **{name: one(name, n, n.abs() % 5) for name in BITWISE},
        **{name: xla_hlo_call(write)(x) for name, (write, _) in CASES.items()},
    }
    return tuple(results.values())


@pytest.mark.parametrize("is_traced", [True, False])
def test_each_instruction_gives_what_pytorch_gives(is_traced):
    if is_traced:
        found = torch_neuronx.trace(every_instruction, (X, N), compiler_args=EXACT)(X, N)
    else:
        found = every_instruction(X.to("xla"), N.to("xla"))
        xm.mark_step()
    expected = {
        **{name: function(X / 2) for name, function in UNARY.items()},
        **{name: function(X, X.flip(0)) for name, function in BINARY.items()},
        **{name: function(N, N.abs() % 5) for name, function in BITWISE.items()},
        **{name: value for name, (_, value) in CASES.items()},
    }
    torch.testing.assert_close(dict(zip(expected, found, strict=True)), expected, check_device=False)


@xla_hlo_call
def draws(x, distribution):
    return x.dtype[4000].Rng(number(x.dtype, 2), number(x.dtype, 5), distribution=distribution)


@pytest.mark.filterwarnings("ignore:Received an input tensor that was unused")
def test_a_traced_rng_draws_anew_at_each_call():
    model = torch_neuronx.trace(lambda x, n: (draws(x, 1), draws(x, 1), draws(x, 2), draws(n, 1)), (X, N))
    (uniform, other, normal, whole), later = model(X, N), model(X, N)
    assert uniform.min() >= 2 and uniform.max() < 5 and uniform.mean() == pytest.approx(3.5, abs=0.1)
    assert (normal.mean(), normal.std()) == pytest.approx((2, 5), abs=0.4)
    assert set(whole.tolist()) == {2, 3, 4}
    assert abs(torch.stack([uniform, other, later[0], later[1]]).corrcoef() - torch.eye(4)).max() < 0.1


def test_rng_on_the_device_follows_its_seed():
    def drawn(seed):
        xm.set_rng_state(seed)
        return draws(X.to("xla"), 1).cpu()

    assert drawn(1).equal(drawn(1)) and not drawn(1).equal(drawn(2))


class Exchanges(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = ColumnParallelLinear(6, 8, bias=False, gather_output=False)

    def forward(self, x):
        return self.exchange(self.linear(x))

    @staticmethod
    @xla_hlo_call
    def exchange(x):
        add, groups = combining(x.dtype, "Add"), [[0, 1]]
        results = (
            x.AllReduce(x, to_apply=add, replica_groups=groups),
            x.dtype[4, 8].AllGather(x, dimensions=[1], replica_groups=[]),
            x.dtype[2, 4].ReduceScatter(x, dimensions=[0], to_apply=add, replica_groups=groups),
            x.AllToAll(x, dimensions=[0], replica_groups=groups),
            x.CollectivePermute(x, source_target_pairs=[{"source": 1, "target": 0}]),
        )
        return x.scribe.tuple(*results).Tuple(*results)


def test_collectives_join_the_ranks_of_a_model():
    release_cores()  # The lazy device took one, and this model needs two.
    weight = torch.randn(8, 6)
    builder = ModelBuilder(None, 2, lambda: {"linear.weight": weight})
    model = builder.add("main", BaseModelInstance(Exchanges, {}), [(X,)]).trace()
    first, second = (X @ weight.T).chunk(2, 1)
    total = first + second
    expected = total, X @ weight.T, total[:2], torch.cat([first[:2], second[:2]]), second
    torch.testing.assert_close(tuple(model(X)), expected)


def test_a_trace_for_one_core_has_no_collectives():
    with pytest.raises(RuntimeError, match="no other ranks"):
        torch_neuronx.trace(Exchanges.exchange, torch.ones(4, 4))(torch.ones(4, 4))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x: x.dtype[6, 4].Add(x, x), r"give f32\[4,6\], which is not the declared f32\[6,4\]"),
        (lambda x: x.Add(x, number(x.dtype, 1)), "does not broadcast"),
        (lambda x: x.Add(x, 1), "1 is no instruction"),
        (lambda x: x.Multiplay(x, x), "Did you mean Multiply"),
        (lambda x: x.DynamicUpdateSlice(x, x, number(x.scribe.u32, 0)), "needs 2 starts"),
        (lambda x: x.dtype[4, 5].Broadcast(x, dimensions=[0, 1]), "size of operand dimension 1"),
        (lambda x: x.Call(x, to_apply=lambda scribe: x), "belongs to another computation"),
        (lambda x: custom(x, targets.AwsNeuronRmsNorm, x), "does not take these operands"),
        (lambda x: custom(x.dtype[3], targets.AwsNeuronGelu, x), "not the declared"),
    ],
)
def test_wrong_hlo_is_refused_with_its_cause(write, cause):
    with pytest.raises(RuntimeError, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
        xla_hlo_call(write)(X.to("xla"))


def test_cpu_tensors_and_unbuilt_instructions_raise():
    with pytest.raises(RuntimeError, match="not an XLA tensor"):
        draws(X, 1)
    with pytest.raises(NotImplementedError, match="Cholesky is not built"):
        xla_hlo_call(lambda x: x.Cholesky(x))(X.to("xla"))


def test_the_compiler_still_refuses_a_sort():
    sort = xla_hlo_call(lambda x: x.Sort(x, dimensions=[1], to_apply=ordering(x, "LT")))
    with pytest.raises(RuntimeError, match="the device has no sorting"):
        torch_neuronx.trace(sort, X)
