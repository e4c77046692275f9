"""Record LSTM, GRU and RNN layers that need gradients.

As in torch-xla, PyTorch unrolls them. The thousands of operators of each pass are replayed.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.dispatch.replay import Replay, can_replay, rehearsing
from localneuron.frontends.torch.lazy import live, sources
from localneuron.frontends.torch.lazy.cells import Cell, Leaf, ViewCell, ViewStep
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy, read, with_cell, with_steps, wrap
from localneuron.frontends.torch.private import Op, aten
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType

_MOST_KEPT = 32  # Signatures. Each holds a few megabytes for a sequence of a hundred steps.


class _Form(NamedTuple):
    """What the operators on a tensor depend on. Those on a view read its base."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    stored: TensorType
    steps: tuple[ViewStep, ...]

    def tensor(self, stored: Node) -> Tensor:
        tensor = private.data_less_tensor(self.shape, self.dtype)
        if not self.steps:
            return with_cell(tensor, Cell(stored))
        patches.keep_from_autograd(view := with_steps(tensor, ViewCell(Cell(stored), self.steps, ())))
        return view

    def placeholder(self) -> Tensor:
        return self.tensor(ops.parameter(self.stored)).requires_grad_(self.requires_grad)


def _operand(tensor: Tensor) -> tuple[Node, _Form]:
    value, source = read(tensor), cell(tensor)
    is_through_base = source.steps and not isinstance(value, Leaf) and not tensor.is_neg()
    value, steps = (source.base.value, source.steps) if is_through_base else (value, ())
    return value, _Form(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, value.type, steps)


class _Layers(NamedTuple):
    """A call without dropout, as a function of the input, the states and the weights."""

    op: Op
    has_biases: bool
    depth: int
    train: bool
    bidirectional: bool
    batch_first: bool

    def unrolled(self, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        """Return the output, by step, and the last states."""
        start, weights = (rest[:2], rest[2:]) if self.op is aten.lstm.input else (rest[0], rest[1:])
        options = self.has_biases, self.depth, 0.0, self.train, self.bidirectional, False
        return private.decompose(
            self.op, x.transpose(0, 1) if self.batch_first else x, start, weights, *options
        )


class _Passes:
    """The forward pass for one signature, and a backward pass for each set of gradients that has come."""

    def __init__(self, layers: _Layers, forms: Sequence[_Form]) -> None:
        with rehearsing() as rehearsal:
            self._inputs = [form.placeholder() for form in forms]
            self._outputs = layers.unrolled(*self._inputs)
        own = {each for x in (*self._inputs, *self._outputs) for each in (cell(x), cell(x).base)}
        saved = [each for each in rehearsal.cells if each not in own]
        self._saved = [each for each in saved if isinstance(each, Cell)]
        # A step between the passes computes the saved views too.
        views = [x for x in saved if isinstance(x, ViewCell) and not x.is_stale and not x.is_reshape]
        outputs = [*map(read, self._outputs), *(x.value for x in self._saved), *(x.value for x in views)]
        self.forward = Replay([cell(x).base.value for x in self._inputs], outputs, rehearsal.counts)
        for each in self._saved:
            each.value = ops.parameter(each.value.type)
        self.outputs, self.saved = len(self._outputs), len(self._saved)
        self._backward: dict[Hashable, tuple[Replay, dict[int, _Form]]] = {}

    def backward(self, forms: tuple[_Form | None, ...]) -> tuple[Replay, dict[int, _Form]]:
        """Return the pass, and the form of each gradient that it gives, by the input's position.

        It takes the outputs' gradients, the inputs and the saved values.
        """
        if forms not in self._backward:
            wanted = [n for n, x in enumerate(self._inputs) if x.requires_grad]
            with rehearsing() as rehearsal:
                given = {x: form.placeholder() for x, form in zip(self._outputs, forms, strict=True) if form}
                grads = torch.autograd.grad(
                    list(given),
                    [self._inputs[n] for n in wanted],
                    list(given.values()),
                    retain_graph=True,
                    allow_unused=True,
                )
            found = {n: _operand(grad) for n, grad in zip(wanted, grads, strict=True) if grad is not None}
            cells = [*(cell(x).base for x in (*given.values(), *self._inputs)), *self._saved]
            replay = Replay([each.value for each in cells], [x for x, _ in found.values()], rehearsal.counts)
            self._backward[forms] = replay, {n: form for n, (_, form) in found.items()}
        return self._backward[forms]


@lru_cache(maxsize=_MOST_KEPT)
def _passes(layers: _Layers, forms: tuple[_Form, ...], source: Hashable) -> _Passes:
    with torch.enable_grad():
        return _Passes(layers, forms)


class _Unrolled(torch.autograd.Function):
    @staticmethod
    @live.exclusive
    def forward(ctx: Any, layers: _Layers, *inputs: Tensor) -> tuple[Tensor, ...]:
        values, forms = zip(*map(_operand, inputs), strict=True)
        passes = _passes(layers, forms, sources.source_of(private.schema(layers.op).name))
        results = passes.forward(values)
        # Autograd frees a saved tensor, and with it these cells, at the end of the backward pass.
        holder = with_cell(torch.empty(0, device="cpu"), list(map(Cell, results[passes.outputs :])))  # type: ignore[arg-type]
        ctx.save_for_backward(holder, *inputs)
        ctx.set_materialize_grads(False)
        ctx.layers, ctx.passes, ctx.forms = layers, passes, forms
        return tuple(map(wrap, results[: passes.outputs]))

    @staticmethod
    @live.exclusive
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        holder, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled() or not can_replay():
            return None, *_gradients_by_parts(ctx.layers, inputs, grads)
        given = [None if grad is None else _operand(grad) for grad in grads]
        replay, wanted = ctx.passes.backward(tuple(pair and pair[1] for pair in given))
        values = [pair[0] for pair in given if pair]
        values += [
            cell(x).base.value if form.steps else read(x) for x, form in zip(inputs, ctx.forms, strict=True)
        ]
        values += [each.value for each in cell(holder)[: ctx.passes.saved]]  # type: ignore[index]
        found = {n: form.tensor(x) for (n, form), x in zip(wanted.items(), replay(values), strict=True)}
        return None, *map(found.get, range(len(inputs)))


def _gradients_by_parts(
    layers: _Layers, inputs: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Record both passes again, as for a second derivative. The compiler merges the two forward passes."""
    is_higher = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.view_as(x) for x in inputs]  # One tensor may be given twice, or come from another.
        with private.without_autocast():
            outputs = layers.unrolled(*inputs)
    given = {x: grad for x, grad in zip(outputs, grads, strict=True) if grad is not None}
    wanted = [x for x in inputs if x.requires_grad]
    found = torch.autograd.grad(
        list(given), wanted, list(given.values()), create_graph=is_higher, allow_unused=True
    )
    return list(map(dict(zip(wanted, found, strict=True)).get, inputs))


def unroll(op: Op, *args: Any) -> tuple[Tensor, ...]:
    """Record one of ATen's recurrent operators as its parts."""
    x, start, weights, has_biases, count, dropout, train, bidirectional, batch_first = args
    states = [start] if isinstance(start, Tensor) else start
    is_plain = all(is_lazy(t) and t.is_floating_point() and t.numel() for t in (x, *states, *weights))
    if not is_plain or not can_replay() or any(len(state) != count * (1 + bidirectional) for state in states):
        return private.decompose(op, *args)
    first_layer = weights[: len(weights) // count]
    if not any(weight.requires_grad for weight in first_layer[:: len(first_layer) // (1 + bidirectional)]):
        x = x.clone()  # Only the gradient of `weight_ih_l0` needs the input, so the program may overwrite it.
    if not (dropout and train) or count == 1:
        layers = _Layers(op, has_biases, count, train, bidirectional, batch_first)
        x, *last = _Unrolled.apply(layers, x, *states, *weights)
        return x.transpose(0, 1) if batch_first else x, *last
    size, directions, ends = len(weights) // count, 1 + bidirectional, []
    for n in range(count):
        layer = _Layers(op, has_biases, 1, train, bidirectional, batch_first and not n)
        starts = (state[n * directions : (n + 1) * directions] for state in states)
        x, *last = _Unrolled.apply(
            layer, torch.dropout(x, dropout, train) if n else x, *starts, *weights[n * size : (n + 1) * size]
        )
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))
