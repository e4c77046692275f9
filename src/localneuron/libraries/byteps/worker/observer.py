"""Records a rank's transfers: the timeline, sampled values and throughput."""

import json
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np

from localneuron import files
from localneuron.errors import HostError
from localneuron.libraries.byteps.job import invalid
from localneuron.libraries.byteps.logs import TRACE, ends_of, log, requested
from localneuron.libraries.byteps.worker.transfer import Transfer
from localneuron.settings import byteps

NO_SPEED = (0, -5.0)
_SPEED_SECONDS = 10.0
_MOST_SPEEDS = 1024


class Observer:
    def __init__(self, local_rank: int) -> None:
        self._sampled = byteps.BYTEPS_SAMPLE_KEY.get()
        self._path: Path | None = None
        self._first, self._last = byteps.BYTEPS_TRACE_START.get(), byteps.BYTEPS_TRACE_END.get()
        if byteps.BYTEPS_TRACE.get():
            if self._first >= self._last:
                raise invalid(byteps.BYTEPS_TRACE_END, f"it must be above {byteps.BYTEPS_TRACE_START.name}")
            folder = files.make_folder(Path(byteps.BYTEPS_TRACE_DIR.get(), str(local_rank)).absolute())
            self._path = folder / "comm.json"
        self.watches_stages = self._path is not None or self._sampled is not None or log.isEnabledFor(TRACE)
        self._started: Counter[str] = Counter()
        self._finished: Counter[str] = Counter()
        self._tracing: set[str] = set()
        self._events: list[dict] = []
        self._measures_speed = byteps.BYTEPS_TELEMETRY.get()
        self._speeds: deque[tuple[int, float]] = deque(maxlen=_MOST_SPEEDS)
        self._window_start, self._window_bytes = time.monotonic(), 0

    def start(self, transfer: Transfer) -> None:
        if self._path is not None:
            self._started[transfer.name] += 1
            if self._first <= self._started[transfer.name] <= self._last:
                transfer.traced_from = time.time()
                self._tracing.add(transfer.name)

    def stage(
        self, transfer: Transfer, key: int, stage: str, since: float, output: np.ndarray | None
    ) -> float:
        """Record a stage that has just ended, and return the time."""
        now = time.time()
        self.span(transfer, key, stage, since, now)
        if key == self._sampled:
            requested.debug("Sample of key %d (%s) after %s: %s", key, transfer.name, stage, ends_of(output))
        return now

    def span(self, transfer: Transfer, key: int, stage: str, start: float, end: float) -> None:
        log.log(TRACE, "%s of key %d (%s) took %.0f us", stage, key, transfer.name, (end - start) * 1e6)
        if transfer.traced_from is not None:
            self._record(transfer.name, f".{stage}", str(key), start, end)

    def finish(self, transfer: Transfer) -> None:
        self._window_bytes += transfer.values.nbytes
        if self._path is None:
            return
        self._finished[transfer.name] += 1
        if transfer.traced_from is not None:
            self._record(transfer.name, "", "total", transfer.traced_from, time.time())
            if self._finished[transfer.name] == self._last:
                self._tracing.discard(transfer.name)
                if not self._tracing:
                    self.write_timeline()

    def tick(self) -> None:
        now = time.monotonic()
        if self._measures_speed and (seconds := now - self._window_start) >= _SPEED_SECONDS:
            if self._window_bytes:
                self._speeds.append((int(time.time() * 1000), self._window_bytes / seconds / 1e6))
            self._window_start, self._window_bytes = now, 0

    def take_speed(self) -> tuple[int, float]:
        return self._speeds.popleft() if self._speeds else NO_SPEED

    def write_timeline(self) -> None:
        if self._path is None:
            return
        try:
            files.write_text(self._path, json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}))
        except HostError as error:  # A failure to write the timeline must not end the job.
            log.error("%s", error)

    def _record(self, name: str, suffix: str, thread: str, start: float, end: float) -> None:
        row = f"Comm.byteps.{name}"
        times = {"ts": int(start * 1e6), "dur": int(end * 1e6) - int(start * 1e6)}
        self._events.append(
            {"ph": "X", "cat": "Comm", "name": row + suffix, "pid": row, "tid": thread, "args": {"name": row}}
            | times
        )
