"""A rank's communication engine, which accepts transfers from any thread and runs them.

A thread that waits turns the loop itself, which spares a small transfer two changes of thread. A background
thread turns it whenever nobody does: all the time while transfers are under way, and else once a tick.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from localneuron.errors import HostError, LocalNeuronError
from localneuron.libraries.byteps import arithmetic, logs
from localneuron.libraries.byteps.job import JobError, RankInfo
from localneuron.libraries.byteps.logs import log
from localneuron.libraries.byteps.net.loop import TICK_SECONDS, Loop
from localneuron.libraries.byteps.tensors import MOST_PARTS
from localneuron.libraries.byteps.worker.follower import Follower
from localneuron.libraries.byteps.worker.observer import Observer
from localneuron.libraries.byteps.worker.root import Root
from localneuron.libraries.byteps.worker.transfer import Transfer
from localneuron.settings import byteps

_NO_SCHEDULER_SECONDS = 5.0  # How long a worker that sent nothing waits for a scheduler at exit.
_STRAGGLER_SECONDS = 1.0  # How long to wait for news that all ranks did join after all.


class Engine:
    def __init__(self, place: RankInfo, generation: int) -> None:
        logs.configure(f"rank {place.rank}")
        self.place, self.observer = place, Observer(place.local_rank)
        self._pid = os.getpid()
        self._grace = byteps.PS_GRACE.get()
        self._least_compressed = byteps.BYTEPS_MIN_COMPRESS_BYTES.get()
        self.seeded: set[str] = set()  # The asynchronous totals to which this rank has sent its weights.
        self._forms: dict[str, tuple[int, np.dtype]] = {}
        self._variants: dict[str, list[object]] = {}
        self._unfinished: set[Transfer] = set()
        self._loop_lock = threading.Lock()
        self._changed, self._sleepers = threading.Condition(), 0
        self._has_work, self._noticed, self._stopped = threading.Event(), threading.Event(), threading.Event()
        self._failure: str | None = None
        self._closing_since: float | None = None
        self._has_left = False
        self._loop = Loop()
        try:
            self._route = (Root if place.is_root else Follower)(self._loop, place, self.observer, generation)
        except BaseException:
            self._loop.close()
            raise
        self._loop.tickers.append(self.observer.tick)
        self._finished_rank_seen_at: float | None = None
        # After a `resume`, ranks of the earlier job may well have gone.
        if not generation and (finished := byteps.PS_FINISHED.get()):
            self._loop.tickers.append(partial(self._check_finished_ranks, Path(finished)))
        log.info("Started as %s, of %d ranks", place.describe(place.local_rank), place.size)
        self._has_work.set()
        threading.Thread(target=self._run, name="byteps", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the engine's threads."""
        return os.getpid() != self._pid

    def reserve(self, name: str) -> None:
        self._loop.call_soon(partial(self._route.reserve, name))
        self._has_work.set()

    def variant(self, name: str, form: object) -> str:
        """Return a name for this size and type: `name` for the first, then `name#2`, and so on."""
        forms = self._variants.setdefault(name, [])
        if form not in forms:
            forms.append(form)
        return f"{name}#{index + 1}" if (index := forms.index(form)) else name

    def submit(self, transfer: Transfer, waits: bool = False) -> None:
        """Start a transfer. With `waits`, the caller promises to call `wait` at once."""
        self._check(transfer)
        values = transfer.values
        if transfer.compressor and not (
            arithmetic.is_float(values.dtype) and values.nbytes >= max(1, self._least_compressed)
        ):
            transfer.compressor = None
        transfer.on_done = self._on_done
        self.observer.start(transfer)
        self._unfinished.add(transfer)
        self._loop.call_soon(partial(self._route.start, transfer), wake=not waits)
        if not waits:
            self._has_work.set()

    def poll(self, transfer: Transfer) -> bool:
        if not transfer.is_done:
            self._raise_failure()
        return transfer.is_done

    def wait(self, transfer: Transfer) -> None:
        self._wait_until(lambda: transfer.is_done)

    def wait_for_everyone(self) -> None:
        self._wait_until(lambda: self._route.has_joined)

    def close(self, failure: str | None = None) -> None:
        """Wait for every other rank to finish too, or else end the job with `failure`.

        Raises if the job has failed and the script has yet to hear of it.
        """
        is_news = not self._noticed.is_set() and failure is None
        self._noticed.set()
        if failure is not None:
            self._fail(failure)
        self._closing_since = time.monotonic()
        self._wake()
        self._stopped.wait()
        if is_news:
            self._raise_failure()

    def _check(self, transfer: Transfer) -> None:
        if self.is_inherited:
            raise HostError(
                "BytePS cannot be used in a forked process",
                cause="its connections belong to the process that called bps.init()",
            )
        self._raise_failure()
        name, values = transfer.name, transfer.values
        known = self._forms.get(name)
        if known is None:
            if values.nbytes > MOST_PARTS * self.place.partition_bytes:
                raise ValueError(
                    f"Tensor {name!r} would have over {MOST_PARTS} parts: "
                    f"raise {byteps.BYTEPS_PARTITION_BYTES.name}"
                )
            self._forms[name] = values.size, values.dtype
        elif known != (values.size, values.dtype):
            raise ValueError(
                f"A name keeps its first size and type: {name!r} had {known[0]} values of {known[1]}, "
                f"and now has {transfer.form}"
            )

    def _check_finished_ranks(self, finished: Path) -> None:
        """Fail if a rank exited without joining. One that has joined stays until the job ends."""
        if self._route.has_joined:
            return
        with suppress(OSError):
            if names := finished.read_text().splitlines():
                self._finished_rank_seen_at = self._finished_rank_seen_at or time.monotonic()
                if time.monotonic() - self._finished_rank_seen_at > _STRAGGLER_SECONDS:
                    raise JobError(f"The job cannot start: {logs.listed(names)} finished without joining it")

    def _raise_failure(self) -> None:
        if self._failure is not None:
            self._noticed.set()
            raise JobError(self._failure)

    def _wake(self) -> None:
        self._loop.wake()
        self._has_work.set()

    def _wait_until(self, is_met: Callable[[], bool]) -> None:
        if self._loop_lock.acquire(False):
            try:
                self._run_loop_until(is_met)
            finally:
                self._loop_lock.release()
                if self._unfinished or self._failure is not None:
                    self._has_work.set()
        elif not is_met():
            self._wake()
            self._sleep_until(is_met)
        if not is_met():
            self._raise_failure()
            raise JobError("BytePS was shut down while this call waited")

    def _sleep_until(self, is_met: Callable[[], bool]) -> None:
        with self._changed:
            self._sleepers += 1
            try:
                while not is_met() and self._failure is None and not self._stopped.is_set():
                    self._changed.wait(TICK_SECONDS)
            finally:
                self._sleepers -= 1

    def _run_loop_until(self, is_met: Callable[[], bool], catches_up: bool = False) -> None:
        try:
            while catches_up and self._failure is None and self._loop.turn(0):
                pass
            while self._failure is None and not self._route.has_ended and not is_met():
                self._loop.turn()
        except LocalNeuronError as error:
            self._fail(str(error))
        except BaseException as error:
            # Whatever was cut short, such as by Ctrl-C, may have been half done.
            self._fail(f"{self.place.describe(self.place.local_rank).capitalize()} stopped with {error!r}")
            if threading.current_thread().name != "byteps":
                self._noticed.set()
                raise

    def _on_done(self, transfer: Transfer) -> None:
        self.observer.finish(transfer)
        self._unfinished.discard(transfer)
        transfer.is_done = True
        if self._sleepers:
            with self._changed:
                self._changed.notify_all()

    def _fail(self, text: str) -> None:
        with self._changed:
            if self._failure is None:
                log.fatal("%s", text)
                self._failure = text
            self._changed.notify_all()

    def _is_idle(self) -> bool:
        if self._unfinished:
            return False
        if self._closing_since is None:
            return self._route.has_joined
        if not self._has_left:
            self._has_left = True
            self._route.leave()
        if isinstance(self._route, Root) and time.monotonic() - self._closing_since > _NO_SCHEDULER_SECONDS:
            self._route.end_if_no_scheduler()
        return self._route.has_ended

    def _run(self) -> None:
        while self._failure is None and not self._route.has_ended:
            self._has_work.wait(TICK_SECONDS)
            self._has_work.clear()
            with self._loop_lock:
                self._run_loop_until(self._is_idle, catches_up=True)
        try:
            with self._loop_lock:
                self._stop()
        finally:
            self._stopped.set()
        # A script that is busy elsewhere would hold on to its cores long after its job has gone.
        is_unattended = self._failure is not None and self._grace and not hasattr(sys, "ps1")
        if is_unattended and not self._noticed.wait(self._grace):
            log.fatal(
                "Ending this rank, which has made no call in the %g s since its job failed", self._grace
            )
            os.kill(os.getpid(), signal.SIGTERM)

    def _stop(self) -> None:
        self.observer.write_timeline()
        if self._failure is None:
            log.info("The job has ended")
        else:
            self._route.fail(self._failure)
        self._route.close()
        self._loop.close()
