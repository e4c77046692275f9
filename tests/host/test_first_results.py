"""What keeps the wait for a first result short, and its growth linear."""

import re
import threading

import numpy as np
import pytest
import torch

import torch_xla
from localneuron import settings
from localneuron.errors import Source
from localneuron.graph import collectives, hlo, hlo_writer, mlir, ops, portable, printer, reader
from localneuron.graph.attributes import DotDims
from localneuron.graph.ir import Graph
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import cpu, outlining, progress, xla
from support import python


def test_a_first_trace_does_not_import_dynamo():
    script = """
        import sys, torch, torch_neuronx
        model, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(1, 3, 8)
        torch_neuronx.trace(model, x)(x)
        print("torch._dynamo" in sys.modules)
    """
    assert python(script).split()[-1] == "False"


@pytest.mark.parametrize(
    ("dim", "order", "most_writes"),
    [
        (0, range(40), 0),
        (1, range(35, 2, -1), 1),
        (0, [*range(10, 25), *range(20, 5, -1)], 2),
        (1, [*range(12), 30, *range(0, 24, 2)], 14),
    ],
)
def test_a_buffer_that_is_filled_slice_by_slice_takes_few_writes(dim, order, most_writes, monkeypatch):
    built, build = [], xla._load_or_build
    monkeypatch.setattr(xla, "_load_or_build", lambda *args: built.extend(args[1].nodes) or build(*args))

    def filled(device):
        buffer, state = torch.full((40, 40), -1.0).to(device), torch.arange(40.0).to(device)
        for position in order:
            state = state + 1
            buffer.select(dim, position).copy_(state)
        torch_xla.sync()
        return buffer.cpu()

    assert torch.equal(filled("xla"), filled("cpu"))
    assert built
    assert sum(node.op == "dynamic_update_slice" for node in built) <= most_writes


def test_many_aliases_keep_their_value_when_the_tensor_is_updated_in_place():
    x = torch.ones(4).to("xla")
    aliases = [x.clone() for _ in range(100)]
    for expected in 2, 3:
        torch_xla.sync()
        del aliases[:45]
        x += 1
        torch_xla.sync()
        assert (x.cpu()[0], aliases[-1].cpu()[0]) == (expected, 1)


def _graph_of_common_operators():
    x, index = ops.parameter(TensorType((1, 2, 4), "f32")), ops.parameter(TensorType((3,), "i32"))
    same, other = ops.literal(np.full((2, 2, 1), 0.5, np.float32)), ops.literal(np.array([1, 0, 2], np.int32))
    y = ops.convolution(ops.select(x > 0, x, -x), same, [1], [(0, 1)])
    y = ops.reduce_window("maximum", y, (1, 1, 2), (1, 1, 1), [(0, 0)] * 3)
    y = ops.scatter(y, (2,), (other,), ops.take(y, 2, index), "add", at=2)
    image, groups = ops.parameter(TensorType((2, 4, 5, 6), "f32")), [[0, 2], [1, 3]]
    filters = ops.slice_(image, [0, 1, 0, 1], [2, 3, 4, 4], [1, 1, 2, 1])
    dilations = {"input_dilation": [2, 1], "kernel_dilation": [1, 2]}
    outputs = [
        ops.reduce("add", y, [1]),
        x,
        ops.iota((2, 3), 1),
        ops.convolution(image, filters, [1, 3], [(1, -1), (0, 2)], **dilations, groups=2),
        ops.reduce_window("add", image, (1, 2, 2, 1), (1, 1, 2, 3), [(0, 0), (1, 0)] * 2, (1, 2, 1, 1)),
        ops.dot_general(image, ops.transpose(image, (1, 3, 0, 2)), DotDims((0,), (2,), (2,), (3,))),
        ops.pad(ops.reverse(x, [1, 2]), 3, [0, 1, -1], [2, 0, 1], [0, 2, 1]),
        ops.update_slice(x, ops.dynamic_slice(x, [0, 1, 2], [1, 1, 2]), [0, 0, 1]),
        ops.scatter(image, (1, 3), (index, index), ops.gather(image, (1, 3), (index, index), 1), at=1),
        ops.concatenate(
            [ops.reduce_precision(x, 5, 10), ops.broadcast_in_dim(ops.reshape(x, (2, 4)), (3, 2, 4), (1, 2))],
            0,
        ),
        ops.bitcast(ops.optimization_barrier(x), "i16"),
        *ops.top_k(image, 2),
        *collectives.all_reduce("add", [x, image], groups).results(),
        collectives.all_gather([x], 2, groups),
        collectives.reduce_scatter("maximum", x, 1, groups),
        *(ops.unary(op, x) for op in sorted(ops.TRANSCENDENTAL - {"atan2", "power"})),
        *(
            ops.unary(op, x)
            for op in "abs ceil floor is_finite round_nearest_afz round_nearest_even sign".split()
        ),
        *(ops.unary(op, index) for op in ("count_leading_zeros", "not", "popcnt")),
        *(
            ops.binary(op, x, 2)
            for op in "atan2 divide maximum minimum multiply power remainder subtract".split()
        ),
        *(
            ops.binary(op, index, 2)
            for op in "and or shift_left shift_right_arithmetic shift_right_logical xor".split()
        ),
        *(
            ops.literal(np.array([-3, 0, 100]).astype(numpy))
            for dtype, numpy in NUMPY_TYPES.items()
            if hlo_writer.can_write(Graph([ops.parameter(TensorType((), dtype))], []))
        ),
    ]
    return Graph([x, index, image], outputs)


def test_a_graph_that_was_just_written_reads_as_it_does_in_another_process():
    graph = _graph_of_common_operators()
    for line, node in enumerate(graph.nodes[::3], 1):
        node.source = Source("model.py", line, "", "aten::add")
    data = portable.write(graph)
    assert printer.to_text(portable.read(data)) == printer.to_text(reader.read(mlir.parse_portable(data)))


def test_xla_reads_our_hlo_as_the_graph_that_it_came_from():
    graph = portable.read(portable.write(_graph_of_common_operators()))
    graph.outputs[0].source = source = Source("caf\u00e9.py", 7, "layers.0", "aten::sum")
    assert hlo_writer.can_write(graph)
    protos = hlo_writer.write(graph, {1: 0}), mlir.to_hlo(printer.to_text(graph, aliases={1: 0}))
    ours = hlo.read_trusted(protos[0])

    def expression(node):
        position = node.op == "parameter" and [*ours.inputs, *graph.inputs].index(node) % len(ours.inputs)
        return node.op, node.type, dict(node.attrs), position, list(map(expression, node.operands))

    for own, other in zip(ours.outputs, graph.outputs, strict=True):
        assert expression(own) == expression(other)
    assert ours.outputs[0].source == source
    headers = [mlir.hlo_text(proto).splitlines()[0] for proto in protos]
    assert headers[0] == headers[1] and "{1}: (0, {}, may-alias)" in headers[0]


def test_our_hlo_stretches_no_dimension_in_a_broadcast():
    x = ops.parameter(TensorType((1, 3, 1), "f32"))
    text = mlir.hlo_text(hlo_writer.write(Graph([x], [ops.broadcast_to(x, (2, 4, 3, 1))]), {}), True)
    assert re.search(r"= f32\[2,4,3,1\]\S* broadcast\(f32\[3,1\]\S* %reshape\S*\), dimensions=\{2,3\}", text)


def test_only_long_work_shows_progress(monkeypatch, capsys):
    with progress.shown("Quick work"):
        pass
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    with progress.shown("Long work"):
        while not (shown := capsys.readouterr().err):
            threading.Event().wait(0.05)
    assert shown.startswith("[localneuron] Long work: 0.01 s so far.")


def test_a_long_unrolled_scan_is_never_built_and_keeps_what_it_read(monkeypatch):
    built, build = [], xla._load_or_build
    monkeypatch.setattr(xla, "_load_or_build", lambda *args: built.extend(args[1].nodes) or build(*args))

    def scan(device):
        steps, out = torch.arange(450.0).view(3, 150).to(device), torch.ones(3, 150).to(device)
        for i in range(1, 150):
            old = out[:, i].clone()
            out[:, i] = out[:, i - 1] + steps[:, i]
            out[:, i - 1] -= old
        torch_xla.sync()
        return out.cpu()

    assert torch.equal(scan("xla"), scan("cpu"))
    assert not built


@pytest.fixture
def built_texts(monkeypatch):
    texts, build = [], xla._build
    monkeypatch.setattr(xla, "_build", lambda s, text, options: texts.append(text) or build(s, text, options))
    return texts


@pytest.mark.parametrize("stride", [1, 3])
def test_slices_at_many_offsets_are_not_built_one_by_one(stride, built_texts):
    def steps(device):
        table, out = torch.arange(600.0).view(100, 6).to(device), torch.zeros(3, 200, 2).to(device)
        for row in range(70):
            out[1, 2 * row : 2 * row + 2] = table[row : row + 2 * stride : stride, 1:3].sqrt()
            out[2, 2 * row + 1] = table[row, 4:]
        torch_xla.sync()
        return out.cpu()

    with settings.temporarily(settings.INTERPRETED_STEPS.name, "0"):
        torch.testing.assert_close(steps("xla"), steps("cpu"))
    assert built_texts
    if cpu.processor():
        assert len(set(re.findall(r"start_indices = array<(.*?)>", "".join(built_texts)))) < 8


def test_a_long_graph_is_built_as_functions_and_gives_the_same_bits(built_texts, monkeypatch):
    def run():
        generator = torch.Generator().manual_seed(0)
        x, state = (torch.randn(4, 4, generator=generator).to("xla") for _ in range(2))
        first, kept = x.t(), []
        for step in range(12):
            x = torch.tanh(x @ first) + x.topk(4).values
            kept += [x[0]] * (step % 5 == 0)
            state[step % 4] += x.sum(0)
        torch_xla.sync()
        return torch.cat([x, state, torch.stack(kept)]).cpu()

    whole = run()
    assert "func.call" not in "".join(built_texts)
    monkeypatch.setattr(outlining, "_MOST_KERNELS_IN_ONE", 5)
    monkeypatch.setattr(outlining, "_KERNELS_IN_A_FUNCTION", 3)
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")  # So that it is another graph.
    assert torch.equal(run(), whole)
    assert "".join(built_texts).count("func.call") > 10


def test_weights_of_any_size_share_the_code_of_their_update(built_texts, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INTERPRETED_STEPS", "0")

    def trained(device):
        sizes = 2, 3, 15, 16, 17, 100, 8192, 8193, 8207, 20_000, 70_001
        weights = [torch.linspace(-1, 2, size).to(device).requires_grad_() for size in sizes]
        optimizer = torch.optim.AdamW(weights, lr=0.1)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.linspace(1, 3, len(weight)).to(device)
            optimizer.step()
            torch_xla.sync()
        return torch.cat([weight.detach().cpu() for weight in weights])

    torch.testing.assert_close(trained("xla"), trained("cpu"))
    assert 1 <= len(set(re.findall(r"localneuron_\w+", built_texts[-1]))) <= 2 or not cpu.processor()
