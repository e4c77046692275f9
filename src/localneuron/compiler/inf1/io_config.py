"""`--io-config`: the shapes and types of a model's inputs, and the names of its outputs."""

import json
import math
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.compiler.errors import CompileError
from localneuron.compiler.inf1.flags import usage_error
from localneuron.graph.types import ELEMENT_TYPES, TensorType

differences.Harmless(
    "A NEFF's tensors are `input0` and `output0` onwards, in the order of `--io-config`.", "manual"
)

MAX_BYTES = 2**22
MAX_RANK = 32
MAX_ELEMENTS = 2**40
_TYPES = {numpy.name: name for numpy, name in ELEMENT_TYPES.items()}
_EXAMPLE = 'Write it as {"inputs": {"data": [[1, 3, 224, 224], "float32"]}, "outputs": ["name"]}.'


class IoConfig(NamedTuple):
    inputs: dict[str, TensorType]
    outputs: list[str]


def _invalid(why: str) -> CompileError:
    return usage_error(f"argument --io-config: {why}", _EXAMPLE)


def _contents(text: str) -> str | bytes:
    if text.lstrip().startswith("{"):
        return text
    path = Path(text.removeprefix("file://"))
    try:
        if not path.is_file():
            raise _invalid(f"{reprlib.repr(text)} is neither a JSON object nor a local file")
        if path.stat().st_size > MAX_BYTES:
            raise _invalid(f"{path} has over {MAX_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise _invalid(f"cannot read {reprlib.repr(text)}: {error.strerror}") from None


def _type(name: str, entry: Any) -> TensorType:
    match entry:
        case [list(shape), str(dtype)] if all(type(size) is int and size > 0 for size in shape):
            if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
                raise _invalid(f"the input {name!r} has over {MAX_RANK} dimensions or 2**40 elements")
            if dtype not in _TYPES:
                raise _invalid(f"the input {name!r} has the unknown type {reprlib.repr(dtype)}")
            return TensorType(tuple(shape), _TYPES[dtype])
    raise _invalid(f"the input {name!r} needs sizes above 0 and a type, and has {reprlib.repr(entry)}")


def read(text: str) -> IoConfig:
    """Parse `--io-config`, whose value is JSON or the name of a JSON file."""
    contents = _contents(text)
    try:
        config = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"it is not JSON ({error})") from None
    match config:
        case {"inputs": dict(inputs), "outputs": list(outputs)} if all(isinstance(x, str) for x in outputs):
            return IoConfig({name: _type(name, entry) for name, entry in inputs.items()}, outputs)
    raise _invalid('it needs an object "inputs" and a list of names "outputs"')
