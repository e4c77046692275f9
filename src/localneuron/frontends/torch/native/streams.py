"""Streams and events. Streams promise an order and no concurrency, so all run in the program's order."""

import itertools
import threading
import time
from typing import Any

import torch

from localneuron.frontends.torch.native import backend, devices
from localneuron.frontends.torch.native.devices import Device

_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_numbers = itertools.count(1)  # The default stream is 0.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # The current one of each device.
        self.entered: list[StreamContext] = []


_thread = _Thread()


class Event(torch._C.Event):
    """A point in a stream. `elapsed_time` is in milliseconds by the host's clock, as on the device."""

    _is_timed: bool
    _recorded_at: float | None

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        *,
        device: Device = None,
    ) -> "Event":
        event = super().__new__(cls, backend.NAME, enable_timing=enable_timing, blocking=blocking)
        event._is_timed, event._recorded_at = enable_timing, None
        return event

    def record(self, stream: torch.Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Whatever came before the event has finished."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """Likewise."""

    def elapsed_time(self, end_event: Any) -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1e3


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, *, stream_id: int | None = None) -> "Stream":
        number = next(_numbers) if stream_id is None else stream_id
        return super().__new__(
            cls, stream_id=number, device_index=devices.index_of(device), device_type=_TYPE
        )

    def record_event(self, event: Any = None) -> Event:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: torch.Stream) -> None:
        self.wait_event(Event())

    def __enter__(self) -> "Stream":
        _thread.entered.append(StreamContext(self))
        _thread.entered[-1].__enter__()
        return self

    def __exit__(self, *_: Any) -> None:
        _thread.entered.pop().__exit__()


class StreamContext:
    """Make a stream, and its device, the current ones for a block. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = current_stream(self.stream.device), current_stream()
            set_stream(self.stream)

    def __exit__(self, *_: Any) -> None:
        for before in self._before if self.stream is not None else ():
            set_stream(before)


def current_stream(device: Device = None) -> Stream:
    return Stream(device, stream_id=_thread.streams.get(devices.index_of(device), 0))


def default_stream(device: Device = None) -> Stream:
    return Stream(device, stream_id=0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        devices.set_device(stream.device)
        _thread.streams[stream.device_index] = stream.stream_id


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def wait_stream(stream: torch.Stream) -> None:
    current_stream().wait_stream(stream)


def wait_event(event: Event) -> None:
    current_stream().wait_event(event)


def record_event(event: Event | None = None) -> Event:
    return current_stream().record_event(event)


def query() -> bool:
    return current_stream().query()
