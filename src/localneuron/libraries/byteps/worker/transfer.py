"""One rank's push and pull of one tensor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from localneuron.libraries.byteps.compressors import Compressor
from localneuron.libraries.byteps.net.wire import Kind


@dataclass(eq=False, slots=True)
class Transfer:
    """`values` and `result` are flat, and may be one array. The engine owns both until it is done."""

    name: str
    kind: Kind
    values: np.ndarray
    result: np.ndarray
    divisor: int = 1
    priority: int = 0
    compressor: Compressor | None = None
    rate: float = 0.0
    # The engine sets these:
    on_done: Callable[["Transfer"], None] | None = None
    is_done: bool = False
    number: int = 0  # The tensor's number, which determines its keys.
    traced_from: float | None = None

    @property
    def form(self) -> str:
        return f"{self.values.size} values of {self.values.dtype}"

    def finish(self, number: int) -> None:
        assert self.on_done is not None
        self.number = number
        self.on_done(self)
