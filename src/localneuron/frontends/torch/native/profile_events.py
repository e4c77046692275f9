"""Put the device's predicted activity among the events of `torch.profiler`.

Each launch leaves a numbered mark in the CPU's trace. Afterwards the mark becomes the device's event, and
what this host did to compute the launch is taken out.
"""

import gzip
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from localneuron.device.eager import Work
from localneuron.files import atomic_write
from localneuron.frontends.torch.native import backend

scope: Any = torch._C._profiler._RecordFunctionFast  # Names a block. It costs nothing without a profiler.

_MARK = "neuron launch "
_TITLES = {"upload": "Memcpy HtoD", "download": "Memcpy DtoH", "fallback": "Memcpy for CPU fallback"}
_FIRST_DEVICE_PID = 2**30  # No real process has it.


class Launch(NamedTuple):
    work: Work
    device: int
    seconds: float

    @property
    def title(self) -> str:
        return f"{_TITLES.get(self.work.kind, self.work.name)} (predicted)"


class _Span(NamedTuple):
    thread: Any
    start: float  # Microseconds, as is the next.
    end: float
    name: str
    event: Any


class _Placed(NamedTuple):
    launch: Launch
    start: float  # On the device, where it waits for the launch before it.
    operator: Any  # The CPU's event that launched it, or None.


def mark(number: int) -> None:
    with scope(f"{_MARK}{number}"):
        pass


def _placed(spans: list[_Span], launches: Sequence[Launch]) -> tuple[list[_Placed], set[int]]:
    """Place each launch on its device's timeline. Also return the `id` of each event to leave out."""
    spans.sort(key=lambda span: (str(span.thread), span.start, -span.end))
    marks: list[tuple[float, Launch, _Span | None]] = []
    parents: dict[int, _Span | None] = {}
    enclosing: list[_Span] = []
    for span in spans:
        while enclosing and (enclosing[-1].thread != span.thread or enclosing[-1].end < span.end):
            enclosing.pop()
        parents[id(span.event)] = enclosing[-1] if enclosing else None
        if span.name.startswith(_MARK):
            launch = launches[int(span.name.removeprefix(_MARK))]
            named = (
                x
                for x in reversed(enclosing)
                if x.name == launch.work.name.partition(".")[0] or x.name == launch.work.name
            )
            marks.append((span.start, launch, next(named, None)))
        enclosing.append(span)
    operators, hidden = {id(x.event) for *_, x in marks if x}, set()
    for span in spans:
        parent = parents[id(span.event)]
        is_inside = parent is not None and (id(parent.event) in operators or id(parent.event) in hidden)
        if span.name.startswith(_MARK) or (is_inside and id(span.event) not in operators):
            hidden.add(id(span.event))
    placed, free = [], dict[int, float]()
    for start, launch, operator in sorted(marks, key=lambda each: each[0]):
        placed.append(
            _Placed(launch, max(start, free.get(launch.device, start)), operator and operator.event)
        )
        free[launch.device] = placed[-1].start + launch.seconds * 1e6
    return placed, hidden


def with_device_events(events: list[Any], launches: Sequence[Launch]) -> list[Any]:
    spans = [_Span(x.thread, x.time_range.start, x.time_range.end, x.name, x) for x in events]
    placed, hidden = _placed(spans, launches)
    kept, first = [x for x in events if id(x) not in hidden], max((x.id for x in events), default=0) + 1
    for number, (launch, start, operator) in enumerate(placed, first):
        duration = launch.seconds * 1e6
        if operator:
            operator.append_kernel(launch.title, launch.device, duration)
        kept.append(
            FunctionEvent(
                number,
                launch.title,
                0,
                start,
                start + duration,
                trace_name=launch.title,
                stack=[],
                input_shapes=[],
                use_device=backend.NAME,
                device_type=DeviceType.PrivateUse1,
                device_index=launch.device,
                device_resource_id=0,
            )
        )
    return sorted(kept, key=lambda x: (x.time_range.start, -x.time_range.end))


def _chrome_events(placed: Sequence[_Placed]) -> Iterator[dict[str, Any]]:
    for device in {each.launch.device for each in placed}:
        about = {"name": f"neuron:{device} (predicted by localneuron)"}
        yield {"ph": "M", "name": "process_name", "pid": _FIRST_DEVICE_PID + device, "tid": 0, "args": about}
    for launch, start, operator in placed:
        details = {"device": launch.device, "operands": launch.work.operands, "is_predicted": True}
        details["External id"] = operator.get("args", {}).get("External id", 0) if operator else 0
        yield {
            "ph": "X",
            "cat": "gpu_memcpy" if launch.work.kind in _TITLES else "kernel",
            "name": launch.title,
            "pid": _FIRST_DEVICE_PID + launch.device,
            "tid": 0,
            "ts": start,
            "dur": launch.seconds * 1e6,
            "args": details,
        }


def add_to_chrome_trace(path: Any, launches: Sequence[Launch]) -> None:
    """Rewrite a trace that PyTorch has just exported."""
    is_packed = str(path).endswith(".gz")
    with (gzip.open if is_packed else open)(path, "rb") as exported:
        trace = json.loads(exported.read().decode(errors="replace"), strict=False)
    timed = (x for x in trace["traceEvents"] if x.get("ph") == "X")
    spans = [_Span(x["tid"], x["ts"], x["ts"] + x["dur"], x["name"], x) for x in timed]
    placed, hidden = _placed(spans, launches)
    trace["traceEvents"] = [
        *(x for x in trace["traceEvents"] if id(x) not in hidden),
        *_chrome_events(placed),
    ]
    data = json.dumps(trace).encode()
    with atomic_write(path) as file:
        file.write(gzip.compress(data) if is_packed else data)
