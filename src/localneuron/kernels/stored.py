"""The stored format of a kernel: a versioned prefix, then compressed JSON tables in base 64."""

import base64
import json
import math
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from localneuron import stored
from localneuron.errors import InputError, LocalNeuronError
from localneuron.kernels.errors import stored_body
from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.ir import (
    CONTROL,
    ENGINES,
    SPACES,
    Access,
    Buffer,
    Gather,
    Instance,
    Instruction,
    Kernel,
)
from localneuron.kernels.semantics import OPERATIONS

PREFIX = "localneuron-kernel:"
VERSION = 2
_FIRST_VERSION = 1  # It lacks loops, collectives, `by_rows` and `is_strict`.
_LARGEST_BYTES = 2**31  # Of the tables. Ten million instructions take a fifth of this.
_LARGEST_BUFFER = 2**40  # Bytes. Far more than any core has.


class _Table(dict):
    """Numbers its keys in the order of their first use."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = number = len(self)
        return number


def encode(kernel: Kernel) -> str:
    buffers, patterns, forms, sources = _Table(), _Table(), _Table(), _Table()

    def operand(x: Any) -> Any:
        if type(x) is not Access:
            return x
        gathers = [[operand(gather.indices), *gather[1:]] for gather in x.gathers]
        return [buffers[x.buffer], patterns[x.dtype, x.shape, x.strides], x.offset, *gathers]

    def row(x: Instruction) -> list:
        form = (x.op, x.engine, len(x.dsts), x.params, sources[x.source], x.keep, x.combine)
        form = forms[(*form, x.by_rows) if kernel.is_strict else form]
        return [form, *map(operand, x.dsts), *map(operand, x.srcs)]

    def described(x: Buffer) -> list:
        data = None if x.data is None else base64.b64encode(x.data).decode()
        return [x.space, x.dtype, x.partitions, x.row, sources[x.source], x.address, data]

    tables = {
        "name": kernel.name,
        "sampling": kernel.sampling,
        "inputs": [operand(x) for x in kernel.inputs],
        "outputs": [operand(x) for x in kernel.outputs],
        "instances": [[core, [row(x) for x in instructions]] for core, instructions in kernel.instances],
        "buffers": [described(x) for x in buffers],
        "patterns": list(patterns),
        "forms": list(forms),
        "sources": list(sources),
    }
    # A kernel that needs nothing newer keeps the first format, and with that its place in compile caches.
    version = VERSION if kernel.is_strict else _FIRST_VERSION
    packed = zlib.compress(json.dumps(tables, separators=(",", ":")).encode(), 1)
    return f"{PREFIX}{version}:{base64.b64encode(packed).decode()}"


def decode(text: str) -> Kernel:
    is_first = text.startswith(f"{PREFIX}{_FIRST_VERSION}:")
    body = stored_body(text, PREFIX, _FIRST_VERSION if is_first else VERSION, "A kernel")
    try:
        kernel = _kernel(json.loads(zlib.decompressobj().decompress(base64.b64decode(body), _LARGEST_BYTES)))
    except (zlib.error, *stored.MALFORMED) as error:
        raise _damaged(error) from None
    kernel.memo["was_read"], kernel.is_strict = True, not is_first
    return kernel


def _damaged(error: Exception) -> InputError:
    cause = f"{type(error).__name__}: {error!s:.200}"
    return InputError("A kernel in this graph is damaged", cause=cause, fix="Compile it again.")


@contextmanager
def reporting_damage(kernel: Kernel) -> Iterator[None]:
    """Turn an error in a kernel that was read from a file into an `InputError`.

    Only tracing checks each instruction's operands, so a file's wrong operands show when they are used.
    """
    try:
        yield
    except (ArithmeticError, *stored.MALFORMED) as error:
        if isinstance(error, LocalNeuronError) or "was_read" not in kernel.memo:
            raise
        raise _damaged(error) from error


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _kernel(tables: dict[str, Any]) -> Kernel:
    sources = list(map(stored.source, tables["sources"]))
    patterns, forms = _tuples(tables["patterns"]), _tuples(tables["forms"])
    buffers = [
        Buffer(
            space, dtype, partitions, row, sources[source], _tuples(address), data and base64.b64decode(data)
        )
        for space, dtype, partitions, row, source, address, data in tables["buffers"]
    ]
    if not all(x.space in SPACES and stored.count(x.nbytes, _LARGEST_BUFFER) for x in buffers):
        raise ValueError("a buffer is empty, or in no known memory")
    if not all(
        dtype in ITEMSIZES and len(a) == len(b) and stored.count(math.prod(a)) for dtype, a, b in patterns
    ):
        raise ValueError("an access pattern is malformed")
    if not all((op in OPERATIONS or op in CONTROL) and engine in ENGINES for op, engine, *_ in forms):
        raise ValueError("an instruction is unknown")

    def operand(x: Any) -> Any:
        if type(x) is not list:
            return x
        dtype, shape, strides = patterns[x[1]]
        gathers = tuple(Gather(operand(indices), *rest) for indices, *rest in x[3:])
        return Access(buffers[x[0]], dtype, x[2], shape, strides, gathers)

    def instruction(row: list) -> Instruction:
        op, engine, count, params, source, *rest = forms[row[0]]
        operands = tuple(map(operand, row[1:]))
        return Instruction(op, engine, operands[:count], operands[count:], params, sources[source], *rest)

    return Kernel(
        tables["name"],
        [operand(x) for x in tables["inputs"]],
        [operand(x) for x in tables["outputs"]],
        [Instance(core, [instruction(row) for row in rows]) for core, rows in tables["instances"]],
        tables["sampling"],
    )
