"""Lower an FX graph of ATen operators to a program, by running it on lazy tensors."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from localneuron import differences
from localneuron.compiler import refusals
from localneuron.compiler.program import Program
from localneuron.errors import BACKWARD, Source, is_internal
from localneuron.frontends.torch import dtypes, private
from localneuron.frontends.torch.dispatch import fragments
from localneuron.frontends.torch.lazy import seeds
from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves
from localneuron.frontends.torch.lowerings.registry import UnloweredError
from localneuron.frontends.torch.native import backend, flash, layers, lowering
from localneuron.frontends.torch.native.compile import collectives, layouts
from localneuron.frontends.torch.native.compile.errors import NEFFCompilationError
from localneuron.frontends.torch.native.compile.layouts import Input, Layout, example_of
from localneuron.frontends.torch.private import aten
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Graph, Node, reachable

SYMBOLIC = differences.Refusal(
    "A graph of `torch.compile` with a symbolic size or number, as from `mark_dynamic`, or from `.item()` or "
    "`nonzero` under `fullgraph=True`.",
    "manual",
    fix="Remove mark_dynamic and pad to fixed shapes. Keep .item() and shapes that depend on values outside "
    "the compiled region.",
    raises=NEFFCompilationError,
)
differences.Harmless("`torch._assert_async` and `torch._check` do nothing inside a compiled graph.")

KERNEL = "localneuron::nki_kernel"  # The operator for a call of an NKI kernel. It takes the name first.

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)
_WITHOUT_EFFECT = re.compile(r"aten::(_assert_|sym_constrain_range|_functional_assert)|profiler::")
_BRANCHES_AND_LOOPS = "cond", "while_loop", "while_loop_stack_output"
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


class Lowered(NamedTuple):
    """A program whose inputs are `inputs`, and then a seed if it `is_random`.

    Its outputs are the new values of the inputs that `program.aliases` names, and then the layout's.
    """

    program: Program
    inputs: list[Input]
    is_random: bool
    activations: Sequence[int] = ()  # The outputs that only a backward graph reads.


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    """The compiler has no sort, so the backend builds one from top-k. That keeps equal values in order."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, positions = aten.topk(x.int() if x.dtype == torch.bool else x, x.shape[dim], dim, descending)
    return values.to(x.dtype), positions


def _with_seed(seed: Node, op: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    with seeds.derived() as stream:
        stream.parameter = seed
        return op(*args, **kwargs)


# Operators that eager mode lacks or lowers otherwise, by name. Others add theirs.
LOWERINGS: dict[str, Callable[..., Any]] = {
    "aten::sort": _sort,
    "aten::_thnn_fused_lstm_cell": layers.lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": layers.lstm_cell_backward,
    **{private.schema(op).name: function for op, function in flash.LOWERINGS.items()},
    # A lazy tensor may have other strides than the traced one had. No view of it is written to.
    "aten::_unsafe_view": aten.reshape,
    "aten::view": lambda x, how: x.contiguous().view(how) if isinstance(how, torch.dtype) else x.reshape(how),
    "aten::view_as_complex": lambda x: aten.view_as_complex(x.contiguous()),
    "aten::lift_fresh_copy": torch.clone,
    **collectives.LOWERINGS,
}


def name_of(node: fx.Node) -> str:
    target: Any = node.target
    return private.schema(target).name if isinstance(target, private.Op) else getattr(target, "__name__", "")


def source_of(node: fx.Node, is_backward: bool = False) -> Source | None:
    """Return the innermost line of the program that led to a node. A gradient has its operator's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = next((frame for frame in reversed(frames) if not is_internal(frame[0])), ("", 0))
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    kind = modules[-1][1] if modules else ""
    module = BACKWARD if is_backward else getattr(kind, "__name__", kind).rpartition(".")[2]
    name = name_of(node)
    name = name if "::" in name else f"torch::{name}"
    return Source(file, int(line), module, f"nki::{node.args[0]}" if name == KERNEL else name)


def first_symbolic(graph: fx.Graph) -> fx.Node | None:
    """Find a node whose size or value is unknown before the graph runs. Operators come before inputs."""

    def is_symbolic(x: Any) -> bool:
        sizes = (*x.shape, *x.stride()) if isinstance(x, Tensor) else (x,)
        return any(isinstance(size, _SYMBOLS) and not size.node.expr.is_number for size in sizes)

    found = [node for node in graph.nodes if node.users and any(map(is_symbolic, leaves(example_of(node))))]
    return next((node for node in found if node.op != "placeholder"), found[0] if found else None)


def use_seeds_as_rng_states(graph: fx.Graph) -> None:
    """Retype the generator's states that a checkpoint saves. They were traced as the CPU's."""
    seed = torch.empty((), dtype=torch.uint32, device="meta")
    for node in graph.nodes:
        if name_of(node) == "run_with_rng_state":
            node.all_input_nodes[0].meta["val"] = seed
        elif name_of(node) == "run_and_save_rng_state":
            for state in (user for user in node.users if user.args[1] == 0):
                state.meta["val"] = seed


def _reads_logsumexp(attention: fx.Node) -> bool:
    """Whether any operator but attention's own gradient reads the second result of its forward operator."""
    is_forward = len(example_of(attention)) == 2
    readers = [x for user in attention.users if is_forward and user.args[1] == 1 for x in user.users]
    while readers:
        if layouts.is_view(reader := readers.pop()):
            readers += reader.users
        elif reader.op != "output" and reader.target not in flash.LOWERINGS:
            return True
    return False


def _on_lazy_device(x: Any) -> Any:
    """The whole graph runs on the device, even what was traced on the CPU."""
    return private.DEVICE if isinstance(x, torch.device) else x


def _laid_out_as(example: Tensor, x: Tensor) -> Tensor:
    """Give a value the strides that it was traced with, for an operator that addresses its memory."""
    size = 1 + sum((size - 1) * stride for size, stride in zip(example.shape, example.stride(), strict=True))
    laid_out = x.new_zeros(max(size, 0)).as_strided(example.shape, example.stride())
    return laid_out.copy_(x)


class _Interpreter:
    def __init__(self, module: fx.GraphModule, is_backward: bool) -> None:
        self._module, self._is_backward = module, is_backward
        self.values: dict[fx.Node, Any] = {}
        self.exchanged: list[Tensor] = []  # The results of collectives.

    def run(self) -> None:
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = _constant(operator.attrgetter(str(node.target))(self._module))
            elif node.op in ("call_function", "call_method", "call_module"):
                self.values[node] = self._call(node)

    def _call(self, node: fx.Node) -> Any:
        name, source = name_of(node), source_of(node, self._is_backward)
        if name in _BRANCHES_AND_LOOPS:
            control_flow = next(row for row in refusals.REFUSALS if "if" in row.operators)
            raise refusals.refuse(f"torch.{name}", control_flow, source)
        if _WITHOUT_EFFECT.match(name):
            return None
        args, kwargs = map_leaves(_on_lazy_device, self.values_of((node.args, node.kwargs)))
        try:
            result = self._compute(node, name, args, kwargs)
        except NeedsValuesError:
            raise refusals.refuse(name, refusals.DYNAMIC_SHAPE, source) from None
        except UnloweredError as failure:
            fix = "Express that step with other operators, or keep it out of the compiled region."
            text = f"The operator {name or node.target} is not built"
            raise fragments.UNLOWERED.error(text, cause=str(failure), fix=fix, source=source) from None
        # A view takes the line of its first use.
        if not layouts.is_view(node) and node.target is not operator.getitem:
            tensors = [x for x in leaves(result) if is_lazy(x)]
            rewrite.attribute_to(source, map(read, tensors))
            self.exchanged += tensors if name in collectives.LOWERINGS else []
        return result

    def values_of(self, argument: Any) -> Any:
        """Replace nodes by their values, and FX's immutable containers by plain ones."""
        if isinstance(argument, dict):
            return {name: self.values_of(x) for name, x in argument.items()}
        if isinstance(argument, list | tuple):
            return (list if isinstance(argument, list) else tuple)(map(self.values_of, argument))
        return self.values[argument] if isinstance(argument, fx.Node) else argument

    def _compute(self, node: fx.Node, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        if target in flash.LOWERINGS and _reads_logsumexp(node):
            raise UnloweredError("its second result, the logsumexp, is not computed in a compiled graph")
        if name in LOWERINGS:
            return LOWERINGS[name](*args, **kwargs)
        if name.startswith("aten::as_strided"):
            return self._addressed(node, name, private.by_name(target, args, kwargs))
        if name == "run_and_save_rng_state":  # With the next, a checkpoint draws the same numbers twice.
            return wrap(seed := seeds.draw()), _with_seed(seed, args[0], args[1:], kwargs)
        if name == "run_with_rng_state":
            return _with_seed(read(args[0]), args[1], args[2:], kwargs)
        if node.op != "call_function" or isinstance(target, torch._ops.HigherOrderOperator):
            raise UnloweredError(f"{name or target} is no ATen operator")
        return target(*args, **kwargs)

    def _addressed(self, node: fx.Node, name: str, given: dict[str, Any]) -> Any:
        """Run `as_strided` or one of its relatives, whose strides and offset count in the traced memory."""
        operand: Any = node.args[0]
        base = layouts.base_of(operand)
        memory, offset = _laid_out_as(example_of(base), self.values[base]), given.get("storage_offset")
        offset = example_of(operand).storage_offset() if offset is None else offset
        part = memory.as_strided(given["size"], given["stride"], offset - example_of(base).storage_offset())
        if name != "aten::as_strided_scatter":
            return part
        part.copy_(given["src"])
        return memory.as_strided(*layouts.within(operand, base))


def _constant(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return getattr(value, "real_obj", value)
    host = backend.host_view(value) if backend.is_on_device(value) else value
    return wrap(ops.literal(dtypes.to_numpy(host).copy()))


def _in_memory_order(x: Tensor, order: layouts.Order) -> Tensor:
    return x if order is None else x.permute(order)


def lower(
    module: fx.GraphModule, layout: Layout, arguments: Sequence[Any] = (), is_backward: bool = False
) -> Lowered:
    """Lower a graph whose nodes have example values. `arguments` give those inputs that are no tensors."""
    interpreter, inputs, examples = _Interpreter(module, is_backward), [], []
    for position, node in enumerate(layout.placeholders):
        if not isinstance(example := example_of(node), Tensor):
            interpreter.values[node] = arguments[position] if arguments else example
        elif node.users and example.numel():
            inputs.append(Input(position, layouts.order_of(layout.stored(node))))
            shape = [example.shape[dim] for dim in inputs[-1].order or range(example.dim())]
            examples.append(torch.empty(shape, dtype=example.dtype, device="meta"))

    def run(*tensors: Tensor) -> list[Tensor]:
        for node in layout.placeholders:
            if isinstance(example := example_of(node), Tensor) and not example.numel():
                interpreter.values[node] = wrap(
                    ops.full(example.shape, 0, dtypes.element_type(example.dtype))
                )
        for (position, order), x in zip(inputs, tensors, strict=True):
            interpreter.values[layout.placeholders[position]] = _in_memory_order(
                x, order and tuple(layouts.inverse(order))
            )
        interpreter.run()
        outputs = []
        for node, (example, _, is_computed) in zip(layout.computed, layout.outputs, strict=True):
            if is_computed:
                value = interpreter.values[node].to(example.dtype).reshape(example.shape)
                outputs.append(_in_memory_order(value, layouts.order_of(example)).clone())
        return outputs + [x.clone() for x in interpreter.exchanged]

    return of_function(run, examples, inputs, lambda: len(interpreter.exchanged))


def lower_as_written(module: fx.GraphModule) -> Program:
    """Lower a graph with all its tensor inputs and outputs in order, and then the inputs it updates."""
    interpreter, placeholders = _Interpreter(module, False), module.graph.find_nodes(op="placeholder")
    interpreter.values = {node: _constant(example_of(node)) for node in placeholders if not _is_tensor(node)}
    given = list(filter(_is_tensor, placeholders))

    def run(*tensors: Tensor) -> list[Tensor]:
        interpreter.values.update(zip(given, tensors, strict=True))
        interpreter.run()
        return [
            x.clone() for x in leaves(interpreter.values_of(module.graph.output_node().args)) if is_lazy(x)
        ]

    program = of_function(run, list(map(example_of, given)), []).program
    updated, outputs = len(program.aliases), program.graph.outputs
    aliases = {len(outputs) - updated + output: position for output, position in program.aliases.items()}
    return Program.of(Graph(program.graph.inputs, [*outputs[updated:], *outputs[:updated]]), aliases)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(example_of(node), Tensor)


def of_function(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    inputs: list[Input],
    count_exchanged: Callable[[], int] = int,
) -> Lowered:
    """Lower a function that returns new tensors. The last so many of them are only there to be computed."""
    fragment = lowering.lower(function, tuple(examples))
    graph = rewrite.fold_transposed_products(fragment.graph)
    outputs = list(graph.outputs[: len(graph.outputs) - count_exchanged()])
    # Another rank may need a collective whose result this one drops, so a corner of that is an output.
    needed = set(reachable(outputs))
    unneeded = [
        node.results()[0] for node in graph.nodes if node.op in ops.COLLECTIVES and node not in needed
    ]
    outputs += [ops.slice_(x, [0] * x.rank, [min(size, 1) for size in x.shape]) for x in unneeded]
    program = Program.of(Graph(graph.inputs, outputs), dict(enumerate(fragment.written)))
    return Lowered(program, inputs, fragment.is_random)
