"""The `backend_config` of a custom C++ operator's node. It names the library, and holds none of its code."""

import json
import re
from typing import NamedTuple

from localneuron.errors import InputError
from localneuron.kernels.errors import stored_body
from localneuron.stored import MALFORMED
from localneuron.targets.scratchpads import GPSIMD_CORES

PREFIX = "localneuron-operator:"
VERSION = 1
# For each element that is read or written. From the 8.1, 220.7 and 269.9 inferences a second that AWS gives
# for its MLP at an assumed batch of 32. It gives no figure for streams, which lie between.
SECONDS_BY_ACCESSOR = {"indexed": 300e-9, "stream": 25e-9, "tcm": 2.4e-9}
_START_SECONDS = 5e-6


class Call(NamedTuple):
    library: str
    digest: str  # Of the built library.
    operator: str
    arguments: tuple[str | bool | int | float, ...]  # A number, or for the next operand its element type.
    result: str  # Its element type.
    accessor: str  # The slowest kind that the operator uses.
    is_multicore: bool

    def seconds(self, elements: int) -> float:
        cores = GPSIMD_CORES if self.is_multicore else 1
        return _START_SECONDS + elements * SECONDS_BY_ACCESSOR[self.accessor] / cores


def encode(call: Call) -> str:
    return f"{PREFIX}{VERSION}:{json.dumps(call, separators=(',', ':'))}"


def decode(text: str) -> Call:
    body = stored_body(text, PREFIX, VERSION, "A custom operator")
    try:
        call = Call(*json.loads(body))
        if not re.fullmatch("[0-9a-f]{64}", call.digest) or call.accessor not in SECONDS_BY_ACCESSOR:
            raise ValueError("its digest or its accessor is malformed")
        return call._replace(arguments=tuple(call.arguments))
    except MALFORMED as error:
        raise InputError(
            "A custom operator in this graph is damaged", cause=str(error), fix="Compile it again."
        ) from None
