"""Control messages: one JSON frame each, checked against a schema. Nothing is unpickled."""

import json
from collections.abc import Sequence
from typing import Any

from localneuron.libraries.byteps.net.wire import MalformedError

MOST_BYTES = 4 * 2**20

# A list or a dictionary gives the form of its items. Every whole number is 0 or more.
_SERVER = {"endpoint": str, "token": str, "encrypted": bool}
_FIELDS: dict[str, dict[str, Any]] = {
    # Between any hub and its members
    "join": {"role": str, "number": int, "process": str, "address": str, "terms": [[str]]},
    "welcome": {},
    "probe": {},
    "warn": {"text": str},
    "fail": {"text": str},
    "leave": {},
    "end": {},
    # Between the scheduler and a server
    "listen": {"number": int, "partition_bytes": int},
    "listening": _SERVER,
    "left": {"worker": int},
    "stalled": {"key": int, "workers": [int], "seconds": float},
    "abandoned": {"key": int, "worker": int},
    "disputed": {"key": int, "how": str},
    # Between the scheduler and a worker
    "servers": {"servers": [_SERVER]},
    "reserve": {"name": str},
    "declare": {"name": str, "form": str, "rank": str},
    "declared": {"name": str, "number": int},
    # Between a worker's root and its other ranks
    "ready": {
        "name": str,
        "kind": int,
        "dtype": int,
        "length": int,
        "divisor": int,
        "compressor": str,
        "memory": str,
        "offset": int,
    },
    "done": {"offset": int, "number": int},
}


def encode(message: str, /, **fields: Any) -> bytes:
    return json.dumps([message, fields]).encode()


def decode(frames: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    try:
        (frame,) = frames
        message, fields = json.loads(bytes(frame))
        form = _FIELDS[message]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise MalformedError("it is no known message") from None
    if not _fits(fields, form):
        raise MalformedError(f"its fields are not those of {message!r}")
    return message, fields


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        has_names = isinstance(value, dict) and value.keys() == form.keys()
        return has_names and all(_fits(value[name], inner) for name, inner in form.items())
    if isinstance(form, list):
        return isinstance(value, list) and all(_fits(item, form[0]) for item in value)
    return type(value) is form and (form is not int or 0 <= value < 2**64)
