"""Streams and events. Streams promise an order and no concurrency, so all run in the program's order."""

from typing import Any

import torch

from localneuron.frontends.torch.native import backend, devices
from localneuron.frontends.torch.native.devices import Device


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **existing: int) -> "Stream":
        if existing:
            return super().__new__(cls, **existing)
        return super().__new__(cls, torch.device(backend.NAME, devices.index_of(device)), priority=priority)


class _AnyEvent(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == backend.NAME


class Event(metaclass=_AnyEvent):
    """A point in a stream. `elapsed_time` is in milliseconds by the host's clock, as on the device.

    It makes a plain `torch.Event`, whose methods refuse a subclass.
    """

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Any:
        return torch.Event(backend.NAME, enable_timing=enable_timing, blocking=blocking)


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


def _existing(model: torch.Stream, number: int) -> Stream:
    return Stream(stream_id=number, device_index=model.device_index, device_type=model.device_type)


def current_stream(device: Device = None) -> Stream:
    found = torch.accelerator.current_stream(devices.index_of(device))
    return _existing(found, found.stream_id)


def default_stream(device: Device = None) -> Stream:
    return _existing(current_stream(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def wait_stream(stream: torch.Stream) -> None:
    current_stream().wait_stream(stream)


def wait_event(event: torch.Event) -> None:
    current_stream().wait_event(event)


def record_event(event: torch.Event | None = None) -> torch.Event:
    event = torch.Event(backend.NAME) if event is None else event
    event.record(current_stream())
    return event


def query() -> bool:
    return current_stream().query()
