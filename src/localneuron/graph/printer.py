"""Print a graph as StableHLO text, in MLIR's generic form."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from localneuron.errors import Source
from localneuron.graph import forms
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType

# Attributes of ours that travel with an operator, and the separator inside a location's name.
MARK_PREFIX = "localneuron."
SCOPE_SEPARATOR = "|"
# Rows of ranks, the shorter ones padded with -1, and the width of an empty table.
RANK_TABLES = {"replica_groups": 0, "source_target_pairs": 2}
_NOT_INLINED = '{mhlo.frontend_attributes = {inlineable = "false"}}'


def to_text(graph: Graph, *, sources: bool = True, aliases: Mapping[int, int] | None = None) -> str:
    """Print `graph` as a module. `aliases` maps an output's index to the input whose memory it may reuse."""
    printer = _Printer(sources)
    donated = {i: f" {{tf.aliasing_output = {output} : i32}}" for output, i in (aliases or {}).items()}
    parameters = ", ".join(printer.declare([x]) + donated.get(i, "") for i, x in enumerate(graph.inputs))
    results = _types(output.type for output in graph.outputs)
    printer.lines.append(f"module @graph {{\nfunc.func @main({parameters}) -> ({results}) {{")
    printer.body(graph, "func.return")
    for number, function in enumerate(printer.functions):
        results = _types(output.type for output in function.outputs)
        printer.lines.append(
            f"}}\nfunc.func private @f{number}({printer.declare(function.inputs)}) -> ({results}) {{"
        )
        printer.body(function, "func.return")
    return "\n".join([*printer.lines, "}", "}", ""])


def fingerprint(graph: Graph, aliases: Mapping[int, int] | None = None) -> str:
    """A hash that is equal for equal programs, in any process and whatever their source lines."""
    return hashlib.sha256(to_text(graph, sources=False, aliases=aliases).encode()).hexdigest()


@lru_cache(maxsize=4096)
def _quoted(text: str) -> str:
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in encoded) + '"'


def _types(types: Iterable[TensorType]) -> str:
    return ", ".join(map(str, types))


def _attribute(name: str, value: Any) -> str:
    if name == "comparison_direction":
        return f"#stablehlo<comparison_direction {value}>"
    if name == "padding":
        rows = [list(pair) for pair in value]
        return f"dense<{rows or ''}> : tensor<{len(rows)}x2xi64>"
    if name in RANK_TABLES:
        width = max(map(len, value), default=0)
        rows = [[*row, *[-1] * (width - len(row))] for row in value]
        return f"dense<{rows or ''}> : tensor<{len(rows)}x{width if rows else RANK_TABLES[name]}xi64>"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value} : {'i32' if name.endswith('_bits') else 'i64'}"
    if isinstance(value, tuple):
        return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"
    return _quoted(value) if isinstance(value, str) else str(value)


class _Printer:
    def __init__(self, sources: bool) -> None:
        self.lines: list[str] = []
        self.functions: list[Graph] = []  # Those that the lines so far call.
        self._sources = sources
        self._names: dict[Node, str] = {}
        self._numbers = itertools.count()
        self._locations: dict[Source, str] = {}

    def _name(self, node: Node) -> str:
        self._names[node] = name = f"%v{next(self._numbers)}"
        return name

    def declare(self, parameters: Sequence[Node]) -> str:
        return ", ".join(f"{self._name(node)}: {node.type}" for node in parameters)

    def _uses(self, nodes: Sequence[Node]) -> tuple[str, str]:
        return ", ".join(self._names[node] for node in nodes), _types(node.type for node in nodes)

    def body(self, graph: Graph, terminator: str) -> None:
        grouped, names, lines = forms.of(graph), self._names, self.lines
        # For each form, the text before and after the operands. Most operators differ only in their names.
        arounds: list[tuple[str, str] | None] = [None] * len(grouped.examples)
        for node, form in zip(graph.nodes, grouped.numbers, strict=True):
            if around := arounds[form]:
                operands = ", ".join([names[x] for x in node.operands])
                names[node] = name = f"%v{next(self._numbers)}"
                location = self._location(node.source) if self._sources else ""
                if "combiner" in node.attrs:
                    operands += f") ({{{self._combiner(node.attrs['combiner'], node.dtype)}}})"
                lines.append(f"  {name}{around[0]}({operands}{around[1]}{location}")
            elif node.op == "result":
                names[node] = f"{names[node.operands[0]]}#{node.attrs['index']}"
            elif node.op == "call":
                self._call(node)
            else:
                self._operator(node)
                if not (node.regions or node.is_tuple):
                    head, _, rest = lines[-1].removesuffix(self._location(node.source)).partition("(")
                    tail = rest[rest.index(")") :]
                    if "combiner" in node.attrs:  # Its region has names of its own.
                        tail = tail[tail.index("})") + 2 :]
                    arounds[form] = head[head.index(" = ") :], tail
        lines.append('  "{}"({}) : ({}) -> ()'.format(terminator, *self._uses(graph.outputs)))

    def _call(self, node: Node) -> None:
        """Print a call of a function, which XLA is told not to inline."""
        names, types = self._uses(node.operands)
        self.lines.append(
            f"  {self._name(node)}:{len(node.result_types)} = func.call @f{len(self.functions)}({names}) "
            f"{_NOT_INLINED} : ({types}) -> ({_types(node.result_types)})"
        )
        self.functions += node.regions

    def _operator(self, node: Node) -> None:
        op, attrs = node.op, dict(node.attrs)
        combiner = attrs.pop("combiner", None)
        own = len(node.operands) - attrs.pop("captures", 0)
        if op in ("erf", "top_k"):
            arguments = f"{{k = {attrs['k']} : i64, largest = true}}" if op == "top_k" else "{}"
            target = f"mhlo.{op.replace('_', '')}"
            op, attrs = "custom_call", {"call_target_name": target, "mhlo.version": 1}
            printed = [f"mhlo.attributes = {arguments}"]
        else:
            printed = []
        printed += [f"{name} = {_attribute(name, value)}" for name, value in sorted(attrs.items())]
        names, types = self._uses(node.operands[:own])
        count = f":{len(node.result_types)}" if node.is_tuple else ""
        text = f'  {self._name(node)}{count} = "stablehlo.{op}"({names})'
        if combiner:
            text += f" ({{{self._combiner(combiner, node.result_types[0].dtype)}}})"
        for index, region in enumerate(node.regions):
            self.lines.append(text + (", {" if index else " ({"))
            self._region(region, node.operands[own:])
            text = "  })" if index == len(node.regions) - 1 else "  }"
        text += f" {{{', '.join(printed)}}}" if printed else ""
        self.lines.append(f"{text} : ({types}) -> ({_types(node.result_types)}){self._location(node.source)}")

    def _combiner(self, combiner: str, dtype: str) -> str:
        a, b, c = (f"%v{next(self._numbers)}" for _ in range(3))
        scalar = f"tensor<{dtype}>"
        header = f"^bb0({a}: {scalar}, {b}: {scalar}):"
        if combiner == "replace":
            return f"{header} stablehlo.return {b} : {scalar}"
        return f"{header} {c} = stablehlo.{combiner} {a}, {b} : {scalar} stablehlo.return {c} : {scalar}"

    def _region(self, region: Graph, captured: Sequence[Node]) -> None:
        own = len(region.inputs) - len(captured)
        for parameter, outer in zip(region.inputs[own:], captured, strict=True):
            self._names[parameter] = self._names[outer]
        self.lines.append(f"  ^bb0({self.declare(region.inputs[:own])}):")
        self.body(region, "stablehlo.return")

    def _location(self, source: Source | None) -> str:
        if source is None or not self._sources:
            return ""
        if (location := self._locations.get(source)) is None:
            scope = _quoted(f"{source.module}{SCOPE_SEPARATOR}{source.operator}")
            location = self._locations[source] = f" loc({scope}({_quoted(source.file)}:{source.line}:0))"
        return location
