"""Encode a graph of common operators as an `HloModuleProto`, in a tenth of the time of XLA's converter.

Field numbers are those of XLA's `hlo.proto` and `xla_data.proto`, which protobuf's rules keep fixed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from localneuron.errors import Source
from localneuron.graph import forms, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.printer import SCOPE_SEPARATOR
from localneuron.graph.types import TensorType
from localneuron.graph.wire import field, message, packed, varint

# Each type's number, and the field of a literal that holds it.
_ELEMENTS = {
    "i1": (1, 2), "i8": (2, 15), "i16": (3, 17), "i32": (4, 4), "i64": (5, 5),
    "ui8": (6, 3), "ui16": (7, 16), "ui32": (8, 6), "ui64": (9, 7),
    "f16": (10, 11), "f32": (11, 8), "f64": (12, 9), "bf16": (16, 13),
    "f8E5M2": (19, 19), "f8E4M3FN": (20, 20), "f8E4M3": (28, 28),
}  # fmt: skip
_AS_VARINTS = frozenset({"i32", "i64", "ui32", "ui64"})
_LARGEST_VARINT_LITERAL = 4096  # Elements. Python encodes them one by one.
_TUPLE, _MAY_ALIAS, _ENTRY = 13, 1, 1
_ENTRY_NAME = f"main.{_ENTRY}"  # XLA's builder aborts on a name with no number.
_OPCODES = {
    "broadcast_in_dim": "broadcast",
    "dot_general": "dot",
    "optimization_barrier": "opt-barrier",
    "result": "get-tuple-element",
    "top_k": "topk",
}


@lru_cache(maxsize=4096)
def _shape(type: Any) -> bytes:
    if not isinstance(type, TensorType):
        return field(2, _TUPLE) + b"".join(field(4, _shape(each)) for each in type)
    rank = len(type.shape)
    layout = packed(1, reversed(range(rank))) + field(16, 1)
    return (
        field(2, _ELEMENTS[type.dtype][0]) + packed(3, type.shape) + field(5, layout) + packed(6, [0] * rank)
    )


def _repeated(number: int, *columns: Iterable[int]) -> bytes:
    """Encode one message for each row, whose fields 1, 2 and so on are the columns."""
    return b"".join(field(number, message(dict(enumerate(row, 1)))) for row in zip(*columns, strict=True))


def _lists(values: Sequence[Sequence[int] | int], numbers: Sequence[int]) -> bytes:
    pairs = zip(numbers, values, strict=True)
    return b"".join(field(n, value) if isinstance(value, int) else packed(n, value) for n, value in pairs)


def _constant(node: Node) -> bytes:
    value, number = node.attrs["value"], _ELEMENTS[node.dtype][1]
    is_varints = node.dtype in _AS_VARINTS
    elements = packed(number, value.array.ravel().tolist()) if is_varints else field(number, value.data)
    return field(8, field(1, _shape(node.type)) + elements)


def _window(sizes: Sequence[int], attrs: Mapping[str, Any], own: str, base: str) -> bytes:
    low, high = ([pair[side] for pair in attrs["padding"]] for side in (0, 1))
    columns = sizes, attrs["window_strides"], low, high, attrs[own], attrs.get(base, (1,) * len(sizes))
    return field(15, _repeated(1, *columns))


def _convolution(node: Node) -> bytes:
    attrs, dims = node.attrs, node.attrs["dimension_numbers"]
    parts = [part for tensor in astuple(dims) for part in (*tensor[:2], tensor[2:])]
    return (
        _window([node.operands[1].shape[d] for d in dims.kernel[2:]], attrs, "rhs_dilation", "lhs_dilation")
        + field(16, _lists(parts, (7, 8, 11, 4, 3, 6, 9, 10, 12)))
        + message({50: attrs["feature_group_count"], 58: attrs["batch_group_count"]})
    )


def _dimensions(name: str) -> Callable[[Node], bytes]:
    return lambda node: packed(14, value if isinstance(value := node.attrs[name], tuple) else [value])


def _columns(node: Node, *names: str) -> list[Sequence[int]]:
    return [node.attrs[name] for name in names]


def _unstretched(broadcast: Node) -> list[int]:
    pairs = zip(broadcast.attrs["broadcast_dimensions"], broadcast.operands[0].shape, strict=True)
    return [dim for dim, size in pairs if size == broadcast.shape[dim]]


def _squeezed(node: Node) -> TensorType | None:
    """HLO's broadcast only adds dimensions, so those of size one that it would stretch are removed first."""
    if node.op != "broadcast_in_dim" or len(dims := _unstretched(node)) == node.operands[0].rank:
        return None
    return TensorType(tuple(node.shape[dim] for dim in dims), node.dtype)


def _groups(node: Node) -> bytes:
    return b"".join(field(49, packed(1, group)) for group in node.attrs["replica_groups"])


# The fields that each operator has beside its name, shape and operands.
_FIELDS: dict[str, Callable[[Node], bytes]] = {
    **dict.fromkeys(ops.ELEMENTWISE - {"clamp", "complex", "imag", "real"}, lambda _: b""),
    **dict.fromkeys(
        "bitcast_convert dynamic_update_slice optimization_barrier reshape".split(), lambda _: b""
    ),
    "all_gather": lambda node: _groups(node) + _dimensions("all_gather_dim")(node),
    "all_reduce": _groups,
    "broadcast_in_dim": lambda node: packed(14, _unstretched(node)),
    "compare": lambda node: field(63, node.attrs["comparison_direction"]),
    "concatenate": _dimensions("dimension"),
    "constant": _constant,
    "convolution": _convolution,
    "dot_general": lambda node: field(30, _lists(astuple(node.attrs["dot_dimension_numbers"]), (3, 4, 1, 2))),
    "dynamic_slice": lambda node: packed(20, node.attrs["slice_sizes"]),
    "gather": lambda node: (
        field(33, _lists(astuple(node.attrs["dimension_numbers"]), (1, 2, 5, 6, 3, 4)))
        + packed(34, node.attrs["slice_sizes"])
    ),
    "iota": _dimensions("iota_dimension"),
    "pad": lambda node: field(
        21, _repeated(1, *_columns(node, "edge_padding_low", "edge_padding_high", "interior_padding"))
    ),
    "reduce": _dimensions("dimensions"),
    "reduce_precision": lambda node: _lists(_columns(node, "exponent_bits", "mantissa_bits"), (18, 19)),
    "reduce_scatter": lambda node: _groups(node) + _dimensions("scatter_dimension")(node),
    "reduce_window": lambda node: _window(
        node.attrs["window_dimensions"], node.attrs, "window_dilations", "base_dilations"
    ),
    "result": lambda node: field(13, node.attrs["index"]),
    "reverse": _dimensions("dimensions"),
    "scatter": lambda node: field(
        48, _lists(astuple(node.attrs["scatter_dimension_numbers"]), (1, 2, 5, 6, 3, 4))
    ),
    "slice": lambda node: _repeated(17, *_columns(node, "start_indices", "limit_indices", "strides")),
    "top_k": lambda node: message({81: node.attrs["k"], 85: True}),
    "transpose": _dimensions("permutation"),
}
_KNOWN_ATTRIBUTES = frozenset(
    """
    all_gather_dim base_dilations batch_group_count broadcast_dimensions combiner comparison_direction
    dimension dimension_numbers dimensions dot_dimension_numbers edge_padding_high edge_padding_low
    exponent_bits feature_group_count index interior_padding iota_dimension k lhs_dilation limit_indices
    mantissa_bits padding permutation replica_groups rhs_dilation scatter_dimension scatter_dimension_numbers
    slice_sizes start_indices strides value window_dilations window_dimensions window_strides
    """.split()
)


def _is_common(node: Node) -> bool:
    if node.op not in _FIELDS or node.regions or not _KNOWN_ATTRIBUTES.issuperset(node.attrs):
        return False
    if node.op == "constant" and node.dtype in _AS_VARINTS and node.size > _LARGEST_VARINT_LITERAL:
        return False
    return all(type.dtype in _ELEMENTS for type in node.result_types)


def can_write(graph: Graph) -> bool:
    """Whether `write` knows every operator, attribute and type of the graph."""
    return all(x.dtype in _ELEMENTS for x in graph.inputs) and all(map(_is_common, forms.of(graph).examples))


def _opcode(op: str) -> str:
    return _OPCODES.get(op) or op.replace("_", "-")


def _instruction(
    opcode: str, type: Any, number: int, operands: Iterable[int] = (), rest: bytes = b""
) -> bytes:
    head = message({1: f"{opcode}.{number}", 2: opcode, 3: _shape(type), 35: number})
    return field(2, head + packed(36, operands) + rest)


def _signature(parameters: Sequence[TensorType], result: Any) -> bytes:
    shapes = b"".join([field(1, _shape(type)) for type in parameters])
    return shapes + field(2, _shape(result)) + b"".join([field(3, f"p{i}") for i in range(len(parameters))])


class _Writer:
    def __init__(self) -> None:
        self.computations: list[bytes] = []
        self._combiners: dict[tuple[str, str], int] = {}
        self._metadata: dict[Source | None, bytes] = {None: b""}
        self._frames: dict[tuple[str, int], int] = {}
        self._count = _ENTRY  # Computations and instructions share one range of numbers.

    def _number(self) -> int:
        self._count += 1
        return self._count

    def _combiner(self, combiner: str, dtype: str) -> int:
        if (combiner, dtype) not in self._combiners:
            scalar, (own, x, y, root) = TensorType((), dtype), [self._number() for _ in range(4)]
            body = _instruction("parameter", scalar, x) + _instruction(
                "parameter", scalar, y, (), field(9, 1)
            )
            body += b"" if combiner == "replace" else _instruction(combiner, scalar, root, (x, y))
            tail = message(
                {4: _signature([scalar] * 2, scalar), 5: own, 6: y if combiner == "replace" else root}
            )
            self.computations.append(field(1, f"{combiner}_{dtype}.{own}") + body + tail)
            self._combiners[combiner, dtype] = own
        return self._combiners[combiner, dtype]

    def _form(self, node: Node) -> tuple[bytes, bytes, TensorType | None]:
        """Return the start of a name and the fields that a form's nodes share, and any reshape's type."""
        opcode = _opcode(node.op)
        shared = message({2: opcode, 3: _shape(node.type)}) + _FIELDS[node.op](node)
        if combiner := node.attrs.get("combiner"):
            shared += packed(38, [self._combiner(combiner, node.result_types[0].dtype)])
        return f"{opcode}.".encode(), shared, _squeezed(node)

    def _located(self, source: Source) -> bytes:
        frame = self._frames.setdefault((source.file, source.line), len(self._frames) + 1)
        name = f"{source.module}{SCOPE_SEPARATOR}{source.operator}"
        self._metadata[source] = encoded = field(7, message({2: name, 15: frame}))
        return encoded

    def stack_frames(self) -> bytes:
        """Return the table of source lines. Each is a stack of one frame, in a function with no name."""
        files = {file: n for n, file in enumerate(dict.fromkeys(file for file, _ in self._frames), 1)}
        places = (field(3, message({1: files[file], 2: 1, 3: line})) for file, line in self._frames)
        frames = (field(4, field(1, number)) for number in self._frames.values())
        return b"".join([*(field(1, file) for file in files), field(2, ""), *places, *frames])

    def entry(self, graph: Graph) -> tuple[bytes, bytes]:
        """Return the graph's computation, and its signature."""
        grouped, metadata = forms.of(graph), self._metadata
        shared = list(map(self._form, grouped.examples))
        ids, parts = dict[Node, bytes](), list[bytes]()
        for position, node in enumerate(graph.inputs):
            ids[node] = varint(number := self._number())
            parts.append(_instruction("parameter", node.type, number, (), field(9, position)))
        for node, form in zip(graph.nodes, grouped.numbers, strict=True):
            (start, fields, squeezed), operands = shared[form], b"".join([ids[x] for x in node.operands])
            if (located := metadata.get(node.source)) is None:
                located = self._located(node.source)  # type: ignore[arg-type]
            if squeezed:
                parts.append(
                    _instruction("reshape", squeezed, self._number(), (), field(36, operands) + located)
                )
                operands = varint(self._count)
            ids[node] = own = varint(number := self._number())
            name = b"%b%d" % (start, number)
            # The keys of fields 1, 35 and 36, written out, since this runs for every operator.
            encoded = b"\n%c%b%b%b\x98\x02%b\xa2\x02%b%b" % (
                len(name), name, fields, located, own, varint(len(operands)), operands
            )  # fmt: skip
            parts += b"\x12", varint(len(encoded)), encoded
        results, root = tuple(x.type for x in graph.outputs), self._number()
        parts.append(
            _instruction("tuple", results, root, (), field(36, b"".join(map(ids.__getitem__, graph.outputs))))
        )
        signature = _signature([x.type for x in graph.inputs], results)
        return field(1, _ENTRY_NAME) + b"".join(parts) + message(
            {4: signature, 5: _ENTRY, 6: root}
        ), signature


def write(graph: Graph, aliases: Mapping[int, int]) -> bytes:
    """Encode a graph for which `can_write` holds. Its result is a tuple."""
    writer = _Writer()
    entry, signature = writer.entry(graph)
    pairs = (packed(1, [output]) + message({2: input, 4: _MAY_ALIAS}) for output, input in aliases.items())
    return (
        message({1: "graph", 2: _ENTRY_NAME})
        + b"".join(field(3, computation) for computation in (*writer.computations, entry))
        + message({4: signature, 6: _ENTRY, 8: b"".join(field(1, pair) for pair in pairs)})
        + field(17, writer.stack_frames())
    )
