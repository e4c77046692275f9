"""Record an operator: find or build its fragment, and add one `call` node to the graph."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from localneuron import events
from localneuron.compiler.passes.stand_in import depending_on
from localneuron.compiler.refusals import DYNAMIC_SHAPE, check, refuse
from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dispatch import fragments
from localneuron.frontends.torch.dispatch.fragments import Argument, Fragment, Output
from localneuron.frontends.torch.dispatch.rules import Stack
from localneuron.frontends.torch.lazy import eager, live, recording, scalars, seeds, sources, stats, step
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lazy.materialize import graph_of, value_of
from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, snapshot, wrap, write
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.lowerings.registry import UnloweredError
from localneuron.frontends.torch.private import Op, aten
from localneuron.graph.ir import NO_ATTRS, Node
from localneuron.graph.rewrite import attribute_to
from localneuron.observe import journal
from localneuron.simulations import current_events

_MAX_FRAGMENTS = 20_000
_fragments: dict[Hashable, Fragment] = {}


def node_of(tensor: Tensor) -> Node:
    """Return the graph value of a device tensor or of a CPU tensor."""
    return read(tensor) if is_lazy(tensor) else recording.constant(tensor)


class _Operator:
    """What is looked up once for an operator. An `Op` itself is slow to hash."""

    __slots__ = ("is_watched", "name", "op", "plan", "rules")

    def __init__(self, op: Op) -> None:
        self.op, self.name, self.plan, self.rules = (
            op,
            private.schema(op).name,
            scalars.plan_for(op),
            Stack.rules,
        )
        self.is_watched = self.rules.watches(op) or op in (aten.bernoulli_.float, aten.fill_.Tensor)


_operators: dict[int, _Operator] = {}  # By `id`.
_ONLY_INTEGERS = frozenset({int})
_OWN_FRAMES = 3  # Those of `_call`, `_record` and the kernel.


def _key(x: Any, tensors: list[Tensor], numbers: list[Node]) -> Any:
    """Return an argument's part of the fragment's cache key, and collect its tensors and `Number`s."""
    kind = type(x)
    if kind is int or x is None:
        return x
    if kind is list or kind is tuple:
        is_flat = _ONLY_INTEGERS.issuperset(map(type, x))
        return tuple(x if is_flat else [_key(item, tensors, numbers) for item in x])
    if kind is Number:
        numbers.append(x)
        return kind, x.type
    if isinstance(x, Tensor):
        tensors.append(x)
        return x.shape, x.dtype
    # 1, 1.0 and True are equal, as are the two zeros, and a NaN is not equal to itself.
    return x.hex() if kind is float else kind if kind is torch.Generator else (kind, x)


def record(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """The device's default kernel."""
    return _record(op, args, kwargs)


def kernel_for(name: str) -> Callable[..., Any]:
    """Return `record` for one operator. It is found at its first call, which keeps the import fast."""
    find = cache(partial(private.find_op, name))
    return lambda *args, **kwargs: _record(find(), args, kwargs)


def _record(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    operator = _operators.get(id(op))
    if operator is None or operator.rules is not Stack.rules:
        operator = _operators[id(op)] = _Operator(op)
    with live.lock:
        if not live.state.is_tracking:
            Stack.rules.check_call(op, args, kwargs)
            return _call(operator, args, kwargs, False)
        if operator.is_watched:
            Stack.rules.check_call(op, args, kwargs)
            if Stack.rules.falls_back(op, args, kwargs):
                return Stack.rules.on_cpu(op, args, kwargs)
            if op is aten.bernoulli_.float:  # A decomposition cannot take the rate as an input.
                return args[0].copy_(record(aten.bernoulli.p, args[0], *(args[1:] or [0.5])))
            if op is aten.fill_.Tensor and not args[1].dim():  # torch-xla reads the value.
                return record(aten.fill_.Scalar, args[0], args[1].item())
        started = stats.now()
        if operator.plan:
            args, kwargs = scalars.lifted(operator.plan, args, kwargs)
        result = _call(operator, args, kwargs, True)
        stats.lap("LazyTracing", started)
        if step.mode.is_eager:
            eager.execute(result, (args, kwargs))
        return result


def _call(operator: _Operator, args: tuple, kwargs: dict[str, Any], is_tracking: bool) -> Any:
    tensors: list[Tensor] = []
    numbers: list[Node] = []
    parts: list[Hashable] = [operator, torch.get_default_dtype(), *kwargs]
    for x in (*args, *kwargs.values()) if kwargs else args:
        parts.append(_key(x, tensors, numbers))
    key, op, is_lowering = tuple(parts), operator.op, not is_tracking and recording.is_lowering()
    is_on_device = all(map(_is_on_device, tensors))
    if not is_on_device and not is_lowering and any(map(_is_on_cpu, tensors)):
        Stack.rules.check_cpu_operands(op, args, kwargs)
    if (fragment := _fragments.get(key)) is None:
        try:
            fragment = fragments.build(op, args, kwargs, key)
        except (NeedsValuesError, UnloweredError) as failure:
            if is_lowering:
                raise
            return _handle_unlowered(op, args, kwargs, failure)
        if len(_fragments) >= _MAX_FRAGMENTS:
            _fragments.clear()
        _fragments[key] = fragment
    elif fragment.violation:
        fragment.violation()
    if is_tracking:
        live.operator_counts[operator.name] += 1
        step.count_operators()

    operands = [*map(read if is_on_device else node_of, tensors), *numbers]
    if fragment.is_random:
        generators = (x for x in leaves((args, kwargs)) if isinstance(x, torch.Generator))
        operands.append(seeds.draw(next(generators, None)))
    source = None if is_lowering else sources.source_of(operator.name, _OWN_FRAMES)
    if source and is_tracking and current_events().journal:
        source = sources.forward_line(source)
    for x in operands:
        if x.source is None and x.op != "parameter":
            attribute_to(source, (x,))  # A view has no line of its own, and takes that of its first use.
    call = Node("call", operands, fragment.type, NO_ATTRS, fragment.regions, source)
    if fragment.is_plain:
        return wrap(call)
    return _returned(fragment, call.results(), tensors)


_is_on_cpu, _is_on_device = attrgetter("is_cpu"), attrgetter("is_xla")


def _returned(fragment: Fragment, values: list[Node], tensors: list[Tensor]) -> Any:
    for index, value in zip(fragment.written, values, strict=False):
        _overwrite(tensors[index], value)

    def result(slot: Any) -> Any:
        kind = type(slot)
        if kind is Output:
            return wrap(values[slot.position])
        return tensors[slot.position] if kind is Argument else slot

    return map_leaves(result, fragment.results)


def _overwrite(tensor: Tensor, value: Node) -> None:
    if tensor.shape != value.type.shape:
        Stack.rules.check_output(tensor, value.shape)
        tensor.resize_(value.shape)
    if is_lazy(tensor):
        write(tensor, value)
    else:
        tensor.copy_(wrap(value))


def _handle_unlowered(op: Op, args: tuple, kwargs: dict[str, Any], failure: Exception) -> Any:
    """Handle a call that has no fragment: run it on the CPU, fold it to a constant, or raise."""
    name = private.schema(op).name
    source = sources.source_of(name)
    decides_shape = torch.Tag.dynamic_output_shape in op.tags or name in _DECIDE_SHAPES
    is_dynamic = isinstance(failure, NeedsValuesError) and decides_shape
    if live.state.is_tracking and (is_dynamic or op.namespace != "aten"):
        return Stack.rules.on_cpu(op, args, kwargs)
    if not is_dynamic:
        # If the device refuses what leads up to this operator, report that instead.
        check(graph_of([read(x) for x in leaves((args, kwargs)) if is_lazy(x)])[0])
        cause = str(failure) or f"PyTorch's decomposition of {op.name()} reads the values of tensors"
        fix = "Express that step with other operators, or run it outside the traced function."
        text = f"The operator {name} is not built"
        raise fragments.UNLOWERED.error(text, cause=cause, fix=fix, source=source) from None
    on_device = [x for x in leaves((args, kwargs)) if is_lazy(x)]
    if private.schema(op).is_mutable or any(recording.is_variable(read(x)) for x in on_device):
        refusal = DYNAMIC_SHAPE
        if "out" in kwargs or not journal.carries_on():
            raise refuse(name, refusal, source) from None
        current_events().record(events.Refused(name, refusal.what, refusal.fix, source))
        return _example_result(op, args, kwargs, source)
    # No call can change the operands, so the shape is fixed after all, and the result is a constant.
    args, kwargs = map_leaves(lambda x: value_of(read(x)) if is_lazy(x) else x, (args, kwargs))
    return map_leaves(lambda x: wrap(node_of(x)) if isinstance(x, Tensor) else x, plain(op(*args, **kwargs)))


# These lack PyTorch's tag for a shape that depends on data.
_DECIDE_SHAPES = frozenset({"aten::index_put", "aten::index_put_", "aten::_index_put_impl_"})


def _example(tensor: Tensor) -> Tensor:
    """Return a tensor's value in the example. If that is unknown, return ones, which select everything."""
    value = read(tensor)
    if any(leaf.data.is_meta for leaf in graph_of([value])[1]):
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    return value_of(value).clone()


def _example_result(op: Any, args: tuple, kwargs: dict[str, Any], source: Source | None) -> Any:
    """Under `check`, stand in for a refused operator whose shape depends on data.

    The result is the example's, but it depends on the operands, so that the layers before it stay in the
    graph.
    """
    operands = [read(x) for x in leaves((args, kwargs)) if is_lazy(x)]

    def on_device(result: Tensor) -> Node:
        attribute_to(source, [value := depending_on(snapshot(result), operands)])
        return value

    examples, keywords = map_leaves(lambda x: _example(x) if is_lazy(x) else x, (args, kwargs))
    results = plain(op(*examples, **keywords))
    if not private.schema(op).is_mutable:
        return map_leaves(lambda x: wrap(on_device(x)) if isinstance(x, Tensor) else x, results)
    if is_lazy(args[0]):
        write(args[0], on_device(examples[0]))
    return args[0]
