"""Write this folder's models and MXNet's own outputs. Needs mxnet==1.9.1 and numpy==1.23.5.

python export.py             cnn-* and operators-*
python export.py ZOO_NAME    a model of Gluon's zoo with random weights, in the current folder
"""

import json
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon, sym
from mxnet.gluon import nn

random = np.random.RandomState(0)


def normal(*shape):
    return random.randn(*shape).astype(np.float32)


class Residual(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = nn.HybridSequential()
        self.body.add(nn.Conv2D(8, 3, padding=1, groups=2, use_bias=False), nn.BatchNorm())

    def hybrid_forward(self, F, x):
        return F.Activation(self.body(x) + x, "relu")


def cnn():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(8, 5, strides=2, padding=2), nn.BatchNorm(), nn.Activation("relu"))
    net.add(nn.MaxPool2D(3, 2, ceil_mode=True), Residual(), nn.Conv2D(12, 1, activation="tanh"))
    net.add(nn.GlobalAvgPool2D(), nn.Flatten(), nn.Dropout(0.5), nn.Dense(10))
    return net


def export(net, prefix, data):
    net.initialize(mx.init.Xavier(magnitude=4))
    net.hybridize()
    net(mx.nd.array(data))
    for name, parameter in net.collect_params().items():
        if not name.endswith("weight"):
            parameter.set_data(parameter.data() + 0.1 * mx.nd.array(normal(*parameter.shape)))
    np.savez(f"{prefix}.npz", data=data, output=net(mx.nd.array(data)).asnumpy())
    net.export(prefix)


def uses(x, row, ids):
    """Each operator that is built, in each of its modes. `x` is an image, and `row` a sequence."""
    y, positive, lengths = sym.reverse(x, axis=(2, 3)), sym.abs(x) + 0.5, ids.slice_axis(1, 0, 1).reshape(-1)
    column, steps = sym.mean(x, axis=3, keepdims=True), sym.swapaxes(row, 0, 1)
    for name in "arctan ceil cos erf exp expm1 floor negative relu round sigmoid sign sin softsign".split():
        yield getattr(sym, name)(row)
    for name in "square tanh zeros_like ones_like identity BlockGrad flatten Dropout hard_sigmoid".split():
        yield getattr(sym, name)(row)
    for name in "log log1p reciprocal rsqrt sqrt".split():
        yield getattr(sym, name)(sym.abs(row) + 0.5)
    for name in "add sub mul div mod maximum minimum equal not_equal greater greater_equal lesser".split():
        yield getattr(sym, f"broadcast_{name}")(sym.round(row * 2), sym.round(row.max(1, keepdims=True)) + 3)
    yield from (x + y, x - y, x * y, x / positive, positive**y, sym.maximum(x, y), sym.add_n(x, y, x))
    yield from (row + 2, 2 - row, row - 2, row * 3, row / 3, 3 / (row + 9), row**2, row % -0.7)
    yield from (row > 0, row >= 0, row < 0, row <= 0, ids == 2, ids != 2, sym.minimum(row, 0.1))
    yield from (sym.clip(row, -0.5, 0.7), sym.where(x > 0, x, y), sym.where(lengths - 2, row, -row))
    yield from (sym.cast(row * 5, "int32"), sym.amp_cast(row, "float32"), sym.contrib.div_sqrt_dim(row))
    yield sym.amp_multicast(row, -row, num_outputs=2)[1]
    for name in "sum mean max min prod argmax argmin".split():
        yield from (getattr(sym, name)(row, axis=-2), getattr(sym, name)(ids))
    yield from (sym.sum(x, axis=(0, 2), exclude=True), sym.argmax(row, axis=1, keepdims=True))
    for kind in "relu sigmoid softrelu softsign tanh".split():
        yield sym.Activation(row * 9, kind)
    for kind in "leaky elu gelu prelu selu".split():
        yield sym.LeakyReLU(row, act_type=kind)
    yield from (sym.FullyConnected(x, num_hidden=3), sym.FullyConnected(row, num_hidden=2, flatten=False))
    yield from (sym.batch_dot(row, row, transpose_b=True), sym.batch_dot(row, row, transpose_a=True))
    yield from (sym.dot(row, row.transpose()), sym.dot(ids, ids, transpose_a=True))
    yield from (sym.BatchNorm(x), sym.BatchNorm(row, axis=-1, fix_gamma=False), sym.LayerNorm(row, axis=1))
    yield from (sym.InstanceNorm(x), sym.LRN(x, nsize=3, alpha=0.5), sym.L2Normalization(x, mode="channel"))
    yield from (sym.softmax(row, axis=1, temperature=2), sym.log_softmax(row), sym.SoftmaxOutput(row))
    yield sym.softmax(row, sym.cast(ids, "int32"), use_length=True)
    yield from (sym.SoftmaxOutput(x, multi_output=True), sym.SoftmaxActivation(x, mode="channel"))
    yield sym.Convolution(
        x, kernel=(3, 2), num_filter=6, num_group=2, stride=(2, 1), dilate=(1, 2), pad=(1, 0)
    )
    yield sym.Convolution(row, kernel=(3,), num_filter=2, no_bias=True)
    yield sym.Convolution(x.expand_dims(1), kernel=(2, 2, 2), num_filter=2)
    yield sym.Deconvolution(
        x, kernel=(3, 2), num_filter=2, num_group=2, stride=(2, 2), pad=(1, 0), adj=(1, 0)
    )
    yield sym.Deconvolution(
        row, kernel=(3,), num_filter=1, stride=(2,), target_shape=(22,), pad=(2,), adj=(1,), no_bias=False
    )
    yield sym.UpSampling(x, scale=2, sample_type="nearest")
    yield sym.UpSampling(x, sym.var("up"), scale=2, sample_type="bilinear", num_filter=4, num_args=2)
    for kind in "max avg sum lp".split():
        common = {"pool_type": kind, **({"p_value": 2} if kind == "lp" else {})}
        yield sym.Pooling(x, global_pool=True, **common)
        for convention in ("valid", "full"):
            yield sym.Pooling(
                x, kernel=(3, 3), stride=(2, 2), pad=(1, 1), pooling_convention=convention, **common
            )
    yield sym.Pooling(x, kernel=(3, 3), pad=(1, 1), pool_type="avg", count_include_pad=False)
    yield sym.contrib.AdaptiveAvgPooling2D(x, output_size=(3, 4))
    for shape in [(0, -1), (-3, -2), (0, -4, 2, -1, -3), (-1, 0, 0)]:
        yield x.reshape(shape)
    yield from (x.reshape((-1, 0), reverse=True), sym.reshape_like(x.flatten(), x), sym.squeeze(column))
    yield sym.reshape_like(x.flatten(), x, lhs_begin=1, lhs_end=2, rhs_begin=1)
    yield from (x.transpose((0, 2, 3, 1)), sym.concat(x, column, dim=3), sym.stack(row, -row, axis=-1))
    yield from (sym.split(x, 2)[1], sym.split(row, 3, squeeze_axis=True)[2], x.slice_axis(-1, 1, None))
    yield from (x.slice((None, 1, 4), (None, -1, 0), (None, 1, -2)), sym.slice_like(x, column, axes=(3,)))
    yield from (column.broadcast_axes(3, 2), column.broadcast_to((0, 0, 0, 3)), sym.broadcast_like(column, x))
    yield from (row.repeat(2, axis=1), ids.repeat(2), ids.tile((2, 1, 2)), row.tile((2,)))
    for mode in "constant edge reflect".split():
        yield sym.pad(x, mode, (0, 0, 0, 0, 2, 1, 0, 3), constant_value=1.5)
    yield from (sym.take(x, ids * 3, axis=2), sym.take(x, ids - 9, axis=1, mode="wrap"), sym.one_hot(ids, 4))
    yield from (sym.Embedding(ids, input_dim=5, output_dim=2), sym.gather_nd(x.swapaxes(0, 2), ids))
    yield from (sym.zeros((2,)), sym.ones((2, 1)), sym.full((2,), 1.5), sym.arange(1, 4, 0.5, repeat=2))
    yield from (sym.arange(3), sym.contrib.arange_like(row, axis=1), sym.contrib.arange_like(ids, start=2))
    yield sym.SequenceMask(row, lengths, use_sequence_length=True, value=-1, axis=1)
    for mode in "lstm gru rnn_tanh rnn_relu".split():
        both = mode != "rnn_relu"
        yield from sym.RNN(
            steps, mode=mode, state_size=2, num_layers=2, bidirectional=both, state_outputs=True
        )
    yield gluon.rnn.LSTM(2, layout="NTC", input_size=12)(row)
    scores = sym.contrib.interleaved_matmul_selfatt_qk(steps, heads=2)
    yield from (scores, sym.contrib.interleaved_matmul_selfatt_valatt(steps, scores, heads=2))
    scores = sym.contrib.interleaved_matmul_encdec_qk(steps.slice((0, 0, 0), (2, 2, 6)), steps, heads=2)
    yield from (scores, sym.contrib.interleaved_matmul_encdec_valatt(steps, scores, heads=2))


def operators(prefix):
    inputs = {"x": normal(2, 4, 5, 6), "row": normal(2, 3, 12), "ids": np.float32([[2, 1, 3], [3, 2, 1]])}
    group = sym.Group(list(uses(*map(sym.var, inputs))))
    executor = group.simple_bind(mx.cpu(), grad_req="null", **{name: x.shape for name, x in inputs.items()})
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = np.abs(normal(*array.shape)) if name.endswith("_var") else normal(*array.shape) / 2
    outputs = [x.asnumpy() for x in executor.forward(**inputs)]
    args = {name: x for name, x in executor.arg_dict.items() if name not in inputs and "label" not in name}
    mx.model.save_checkpoint(prefix, 0, group, args, executor.aux_dict, remove_amp_cast=False)
    flat = np.concatenate([x.ravel() for x in outputs]).astype(np.float32)
    types = json.dumps([[x.shape, x.dtype.name] for x in outputs])
    np.savez_compressed(f"{prefix}.npz", **inputs, outputs=flat, types=types)


if __name__ == "__main__":
    mx.random.seed(0)
    if names := sys.argv[1:]:
        for name in names:
            export(
                gluon.model_zoo.vision.get_model(name),
                name,
                normal(1, 3, *[299 if "incep" in name else 224] * 2),
            )
    else:
        here = Path(__file__).parent
        export(cnn(), str(here / "cnn"), normal(2, 3, 20, 20))
        operators(str(here / "operators"))
        for path in here.glob("*-symbol.json"):
            path.write_text(json.dumps(json.loads(path.read_text())) + "\n")
