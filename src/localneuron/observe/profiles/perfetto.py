"""Write tracks in Perfetto's protobuf format. The numbers are those of its `perfetto_trace.proto`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from localneuron.graph.wire import field, message
from localneuron.observe.profiles.spans import Track

Counters = Mapping[str, Sequence[tuple[int, float]]]

_BEGIN, _END, _COUNTER = 1, 2, 4
_SEQUENCE = field(10, 1)


def _descriptor(fields: dict[int, Any]) -> bytes:
    return field(1, field(60, message(fields)) + _SEQUENCE)


def _event(time: int, body: bytes) -> bytes:
    return field(1, field(8, time) + field(11, body) + _SEQUENCE)


def encode(tracks: Sequence[Track], counters: Counters) -> Iterator[bytes]:
    @cache
    def annotation(name: str, value: Any) -> bytes:
        return field(4, field(10, name) + (field(4, value) if isinstance(value, int) else field(6, value)))

    groups = {group: number for number, group in enumerate(dict.fromkeys(t.group for t in tracks), 1)}
    for group, number in groups.items():
        yield _descriptor({1: number, 3: message({1: number, 6: group})})
    for uuid, track in enumerate(tracks, len(groups) + 1):
        yield _descriptor({1: uuid, 2: track.name, 5: groups[track.group]})
        begin, end = message({9: _BEGIN, 11: uuid}), message({9: _END, 11: uuid})
        for span in track.spans:
            notes = b"".join(annotation(*pair) for pair in span.details.items())
            yield _event(span.start, begin + field(23, span.name) + notes)
            yield _event(span.start + span.duration, end)
    for uuid, (name, points) in enumerate(counters.items(), len(groups) + len(tracks) + 1):
        yield _descriptor({1: uuid, 2: name, 8: b""})
        for time, value in points:
            yield _event(time, message({9: _COUNTER, 11: uuid, 44: float(value)}))
