"""Keep the sysfs files of this process's devices up to date, once somebody has asked for the tree.

Until then it costs a thread that looks for the folder twice a second.
"""

import atexit
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from localneuron.device.core_table import Claim
from localneuron.errors import HostError
from localneuron.observe.activity import sysfs

_SECONDS = 0.5
_MOST_SHARE = 0.005  # Of a CPU. With many busy devices the files are written more rarely.


class SysfsUpdater:
    def __init__(self, claim: Claim, devices: Sequence[int]) -> None:
        self._claim, self._devices = claim, devices
        self._root = os.path.join(claim.table.folder, sysfs.TREE)
        self._stopped, self._lock = threading.Event(), threading.RLock()
        self._seen: dict[int, object] = {}
        atexit.register(self.stop)
        with suppress(RuntimeError):  # No thread can start, and the files are still right at the end.
            threading.Thread(target=self._keep, daemon=True, name="sysfs").start()

    def stop(self) -> None:
        """Write the last counts, with this process's memory as freed."""
        atexit.unregister(self.stop)
        if self._claim.active:  # A forked child has neither the thread nor the cores.
            self._stopped.set()
            self._update(is_leaving=True)

    def _keep(self) -> None:
        spent = 0.0
        while not self._stopped.wait(max(_SECONDS, spent / _MOST_SHARE)):
            start = time.thread_time()
            is_first = not self._seen  # That pass also imports, and visits the idle devices.
            self._update(is_leaving=False)
            spent = 0.0 if is_first else time.thread_time() - start

    def _update(self, is_leaving: bool) -> None:
        if not os.path.isdir(self._root):
            return
        table = self._claim.table
        # A full disk costs the readers their view, which is no reason to fail a program.
        with self._lock, suppress(HostError, OSError):
            if is_leaving or not self._stopped.is_set():
                for device in self._devices:
                    now = sysfs.fingerprint(table, device)
                    if is_leaving or self._seen.get(device) != now:
                        sysfs.update(table, device, gone=set(table.mine) if is_leaving else ())
                        self._seen[device] = now
