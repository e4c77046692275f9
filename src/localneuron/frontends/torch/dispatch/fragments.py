"""Lower one call of an operator to a fragment: a small graph from its tensor arguments to its results.

A fragment is built once for each operator, shapes and options, while the user's line is still on the stack.
It comes from the first of these implementations that accepts the arguments:

1. our lowering, and then our decomposition, both in `lowerings/`;
2. for an in-place or `out=` operator, its functional variant followed by a write;
3. PyTorch's decomposition in Python, and then its composite kernel in C++.
"""

import gc
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron import differences
from localneuron.compiler.passes.stand_in import SORT_ORDER
from localneuron.compiler.refusals import REFUSED_OPERATORS
from localneuron.frontends.garbage import without_collections
from localneuron.frontends.torch import lowerings, private
from localneuron.frontends.torch.dispatch.rules import Stack
from localneuron.frontends.torch.dtypes import to_numpy, type_of
from localneuron.frontends.torch.lazy import recording, seeds
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy, read, wrap
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.lowerings import complex_numbers
from localneuron.frontends.torch.lowerings.registry import UnloweredError
from localneuron.frontends.torch.private import Op
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType
from localneuron.observe import journal

UNLOWERED = differences.NotBuilt(
    "Operators with no lowering, such as `hash_tensor`, and LDL factors in a trace",
    "Neither we nor PyTorch's decompositions express them in StableHLO. The error is at the user's line.",
)


class Argument(NamedTuple):
    """A result that is the call's own tensor argument at `position`."""

    position: int


class Output(NamedTuple):
    """A result that is the fragment's output at `position`."""

    position: int


@dataclass(frozen=True)
class Fragment:
    graph: Graph
    results: Any  # The call's return value, with `Argument` or `Output` in place of each tensor.
    written: tuple[int, ...]  # The tensor arguments that the graph's first outputs overwrite.
    is_random: bool  # The graph's inputs are the tensors, the `Number`s, and then a seed if this is set.
    violation: Callable[[], None] | None = None  # Raises or reports, at each call, what torch-xla would do.

    @cached_property
    def type(self) -> Any:
        """The type of a node that calls this fragment."""
        types = tuple(output.type for output in self.graph.outputs)
        return types[0] if len(types) == 1 else types

    @cached_property
    def regions(self) -> tuple[Graph]:
        return (self.graph,)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the call returns one new tensor, and writes to none."""
        return type(self.results) is Output and not self.written


def build(op: Op, args: tuple, kwargs: dict[str, Any], key: Any) -> Fragment:
    if recording.is_in_fragment(key):
        raise UnloweredError(f"{op.name()} is only ever decomposed into itself")
    violation = Stack.rules.find_violation(op, args, kwargs)
    if violation:
        violation()
    with recording.fragment(key), private.plain_dispatch(), seeds.derived() as stream:
        fragment = _recorded(partial(_returned, op), args, kwargs, stream, private.schema(op).is_mutable)
    return replace(fragment, violation=violation)


def _returned(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    results = _run(op, args, kwargs)
    return results if private.schema(op).returns else None


def of_function(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Fragment:
    """Record a function of tensors as one fragment, inside which PyTorch's rules hold and not torch-xla's."""
    with recording.fragment(object()), private.plain_dispatch(), seeds.derived() as stream:
        return _recorded(lambda args, kwargs: function(*args, **kwargs), args, kwargs, stream, True)


def _recorded(
    run: Callable[..., Any], args: tuple, kwargs: dict[str, Any], stream: seeds.Stream, may_alias: bool
) -> Fragment:
    def placeholder(x: Any) -> Any:
        if isinstance(x, Number):
            return Number(x.value, x.dtype)
        return wrap(ops.parameter(type_of(x))) if isinstance(x, Tensor) else x

    args, kwargs = map_leaves(placeholder, (args, kwargs))
    numbers = [x for x in leaves((args, kwargs)) if isinstance(x, Number)]
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    inputs = [cell(x).value for x in tensors]
    returned = plain(run(args, kwargs))
    written = tuple(
        i for i, x in enumerate(tensors) if cell(x).value is not inputs[i] or x.shape != inputs[i].shape
    )
    outputs = [read(tensors[i]) for i in written]
    # A decomposition may hand back an argument where the operator promises a new tensor.
    aliased = {id(x): i for i, x in enumerate(tensors)} if may_alias else {}

    def slot(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) in aliased:
            return Argument(aliased[id(x)])
        outputs.append(read(x) if is_lazy(x) else ops.literal(to_numpy(x)))
        return Output(len(outputs) - 1)

    results = map_leaves(slot, returned)
    graph = Graph([*inputs, *numbers, *([stream.parameter] if stream.drawn else [])], outputs)
    return Fragment(rewrite.inline(graph), results, written, bool(stream.drawn))


def _run(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    is_lowered = private.schema(op).name in complex_numbers.LOWERED  # The release decides if these compile.
    if not private.schema(op).is_mutable and not is_lowered and is_refused(op, args, kwargs):
        return _refused(op, args, kwargs)
    return Stack.rules.coerced(op, args, lambda converted: _by_first_implementation(op, converted, kwargs))


def _by_first_implementation(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    declined: Exception = UnloweredError(f"{op.name()} has no lowering")
    for implementation in _implementations(op):
        result = implementation(*args, **kwargs)
        if result is not NotImplemented:
            return result
        declined = UnloweredError(f"{op.name()} has no lowering for these arguments")
    if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
        raise NeedsValuesError
    raise declined


@cache
def _implementations(op: Op) -> list[Callable[..., Any]]:
    """List the ways to compute `op`, best first. Each may decline by returning `NotImplemented`."""
    found: list[Callable[..., Any] | None] = [
        (lambda *args, **kwargs: _lowered(op, args, kwargs)) if op in lowerings.LOWERINGS else None,
        lowerings.DECOMPOSITIONS.get(op),
        _through_functional_variant(op, _call_variant),
        private.DECOMPOSITIONS.get(op),
        private.composite_kernel(op),
    ]
    return [implementation for implementation in found if implementation is not None]


def _call_variant(variant: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    # PyTorch's dispatcher cannot carry a `Number`.
    has_numbers = any(isinstance(x, Number) for x in leaves((args, kwargs)))
    return _run(variant, args, kwargs) if has_numbers else variant(*args, **kwargs)


@cache
def _prepare_meta_kernels() -> None:
    """They import SymPy on first use, which leaves the whole stack in a reference cycle.

    Without a collection, the first model would keep its device memory after its user had dropped it.
    """
    if "torch._dynamo" not in sys.modules:
        with without_collections(), private.plain_dispatch():
            private.spare_meta_kernels_dynamo()
            importlib.import_module("torch.fx.experimental.symbolic_shapes")
            gc.collect(0)


def _on_meta(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run the meta kernel, which checks the user's arguments and gives the types of the results."""

    def meta(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty(x.shape, dtype=x.dtype, device="meta")
        if isinstance(x, Number):
            return x.value
        return torch.device("meta") if isinstance(x, torch.device) else x

    _prepare_meta_kernels()
    args, kwargs = map_leaves(meta, (args, kwargs))
    if not private.takes_numbers_as_tensors(op):
        declared = private.schema(op).arguments
        args = tuple(
            torch.tensor(x, device="meta") if str(d.type) == "Tensor" and isinstance(x, int | float) else x
            for x, d in zip(args, declared, strict=False)
        )
    return map_leaves(lambda x: type_of(x) if isinstance(x, Tensor) else x, plain(op(*args, **kwargs)))


def _nodes(tree: Any) -> Any:
    return map_leaves(lambda x: read(x) if isinstance(x, Tensor) else x, tree)


def _lowered(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    types = _on_meta(op, args, kwargs)
    if all(type.size == 0 for type in leaves(types) if isinstance(type, TensorType)):
        return map_leaves(
            lambda t: wrap(ops.full(t.shape, 0, t.dtype)) if isinstance(t, TensorType) else t, types
        )
    values = lowerings.LOWERINGS[op](types, *_nodes(args), **_nodes(kwargs))
    if values is NotImplemented:
        return values
    remaining = leaves(values)

    def result(type: TensorType | None) -> Tensor | None:
        value: Node | None = next(remaining)
        if value is None or type is None:
            return None
        if value.shape != type.shape:
            raise AssertionError(f"The lowering of {op.name()} gave {value.type}, and not {type}")
        return wrap(ops.convert(value, type.dtype))

    return map_leaves(result, types)


def is_refused(op: Op, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the compiler refuses this operator, or the complex numbers in its arguments."""

    def is_complex(x: Any) -> bool:
        if isinstance(x, Tensor):
            return x.is_complex()
        return isinstance(x, complex) or (isinstance(x, torch.dtype) and x.is_complex)

    name = private.schema(op).name
    return name in REFUSED_OPERATORS or name in _MAKE_COMPLEX or any(map(is_complex, leaves((args, kwargs))))


_MAKE_COMPLEX = frozenset({"aten::complex", "aten::polar", "aten::linalg_eig", "aten::_linalg_eigvals"})


def _refused(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Record the operator by name. The compiler refuses it if the outputs turn out to need it."""
    types = _on_meta(op, args, kwargs)
    operands = [x for x in leaves(_nodes((args, kwargs))) if isinstance(x, Node)]
    results = ops.custom_call(private.schema(op).name, operands, list(leaves(types)))
    if private.schema(op).name == "aten::sort" and journal.carries_on() and operands[0].size > 1:
        given = dict(zip(("self", "dim", "descending"), args, strict=False)) | kwargs
        order = f"{given.get('dim', -1) % operands[0].rank},{given.get('descending', False):d}"
        results = results[0].operands[0].clone(operands, None, None, **{SORT_ORDER: order}).results()
    values = iter(results)
    return map_leaves(lambda _: wrap(next(values)), types)


# In-place and `out=` variants

_TRUNCATE = frozenset({"div_", "mul_"})  # torch-xla converts their results to any dtype.
_ACCUMULATE_IN_TARGET = frozenset({"cumprod", "cumsum", "nansum", "prod", "sum"})


def _signature(arguments: list[Any]) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in arguments]


def _functional_variant(op: Op) -> Op | None:
    declared = private.schema(op)
    name = declared.name.partition("::")[2]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = _signature([argument for argument in declared.arguments if not argument.is_out])
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        variant = getattr(packet, overload)
        if not private.schema(variant).is_mutable and _signature(private.schema(variant).arguments) == wanted:
            return variant
    return None


def _store(target: Tensor, value: Tensor, may_resize: bool) -> None:
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if target.shape != value.shape:
        if not may_resize:
            shapes = list(target.shape), list(value.shape)
            raise RuntimeError("output with shape {} doesn't match the broadcast shape {}".format(*shapes))
        target.data = torch.empty_like(value, dtype=target.dtype)
    target.copy_(value)


def _through_functional_variant(op: Op, call: Callable[..., Any]) -> Callable[..., Any] | None:
    """Implement an in-place or `out=` operator by its functional variant, which `call` runs."""
    declared = private.schema(op).arguments
    outs = [argument.name for argument in declared if argument.is_out]
    in_place = [i for i, argument in enumerate(declared) if argument.is_write] == [0]
    variant = _functional_variant(op) if outs or in_place else None
    if variant is None:
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        targets = tuple(kwargs.pop(name) for name in outs) or args[:1]
        if op.overloadpacket.__name__.rstrip("_") in _ACCUMULATE_IN_TARGET and kwargs.get("dtype") is None:
            kwargs["dtype"] = targets[0].dtype
        for target, value in zip(leaves(targets), leaves(plain(call(variant, args, kwargs))), strict=True):
            value = value.to(target.dtype) if op.overloadpacket.__name__ in _TRUNCATE else value
            _store(target, value, may_resize=bool(outs))
        return targets if len(targets) > 1 else targets[0]

    return run
