"""One core's executions as one device profile, for `NEURON_RT_INSPECT_DEVICE_PROFILE=session`."""

from pathlib import Path

from localneuron import differences
from localneuron.observe.profiles import ntff

differences.Harmless(
    "A session's device profile has its executions back to back, without the host's pauses, and ends after "
    "100,000 rows."
)

_MOST_ROWS = 100_000


class JoinedProfile:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._executions: list[ntff.DeviceProfile] = []
        self._rows = self._written = self._left_out = 0

    def add(self, profile: ntff.DeviceProfile) -> None:
        if self._rows >= _MOST_ROWS:
            self._left_out += 1
            return
        self._executions.append(profile)
        self._rows += len(profile.instructions) + 1
        if len(self._executions) >= 2 * self._written:  # So a process that is killed leaves half at least.
            self.write()

    def write(self) -> None:
        rows, start, count = list[ntff.Instruction](), 0.0, len(self._executions)
        for profile in self._executions:
            rows += (row._replace(start=start + row.start) for row in profile.instructions)
            start += profile.duration
        first = self._executions[0]
        joined = ntff.DeviceProfile(
            f"{self._name}: {count} of {count + self._left_out} executions",
            first.target,
            rows,
            total_ns=start,
            lnc_size=first.lnc_size,
            device=first.device,
            nc=first.nc,
            spilled_bytes=sum(profile.spilled_bytes for profile in self._executions),
        )
        ntff.write(self._path, joined)
        self._written = count
