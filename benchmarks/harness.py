"""Timing in which every contender meets the same machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

THREADS = len(os.sched_getaffinity(0))
_PAUSE_SECONDS = 0.05  # Lets the last contender's threads stop spinning.


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> dict[str, list[float]]:
    """For each contender and round, the median seconds of a call. Contenders take turns within a round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            call()
            times[name].append(statistics.median(seconds(call) for _ in range(calls)))
    return times


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def ratio(ours: list[float], peers: list[float]) -> float:
    """The median of the rounds' own ratios, which slow drifts of the machine do not move."""
    return statistics.median(a / b for a, b in zip(ours, peers, strict=True))


def status_bytes(field: str, pid: str = "self") -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    line = next(line for line in lines if line.startswith(field))
    return int(line.split()[1]) * 1024


def in_new_process(script: str, *arguments: object) -> list[float]:
    """The numbers on the last line that one of the benchmarks' scripts prints, on an instance of its own."""
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
        environment = {**os.environ, "LOCALNEURON_HOME": home}
        output = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    return [float(word) for word in output.splitlines()[-1].split()]


class Targets:
    """Prints each figure beside its target, and remembers any that missed."""

    def __init__(self) -> None:
        self.missed: list[str] = []

    def at_most(self, name: str, value: float, limit: float, unit: str = "x") -> None:
        verdict = "ok" if value <= limit else "MISSED"
        print(f"  {name:<66} {value:7.2f}{unit:<3} (at most {limit:g}{unit}) {verdict}", flush=True)
        self.missed += [name] if value > limit else []


def main(parts: Mapping[str, Callable[[Targets, Path], None]]) -> int:
    """Run the parts that the command line names, or all. Each has a folder, with caches of its own in it."""
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    targets = Targets()
    with tempfile.TemporaryDirectory(prefix="localneuron-benchmark-") as home:
        os.environ.update(
            LOCALNEURON_HOME=home, LOCALNEURON_THREADS=str(THREADS), NEURON_CC_FLAGS="--log_level=ERROR"
        )
        for name in sys.argv[1:] or parts:
            print(f"{name} ({THREADS} threads)", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                os.environ.update(
                    NEURON_COMPILE_CACHE_URL=f"{folder}/neffs", LOCALNEURON_HOST_CACHE=f"{folder}/host"
                )
                parts[name](targets, Path(folder))
    return 1 if targets.missed else 0
