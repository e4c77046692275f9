"""What watching costs the watched, and whether the tools stay small.

python benchmarks/monitoring.py [overhead] [bounds] [page]
"""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from harness import Targets, main, ratio, status_bytes

import torch_neuronx
from localneuron.errors import Source
from localneuron.observe.profiles import ntff
from localneuron.observe.profiles.profiler import Profiler
from localneuron.simulations import current_events, current_simulation

ROUNDS, CALLS = 200, 200
MiB = 2**20


@contextmanager
def running(name: str, *arguments: object, **keywords: object) -> Iterator[subprocess.Popen]:
    command = [Path(sys.executable).with_name(name), *map(str, arguments)]
    with subprocess.Popen(command, **{"stdout": subprocess.PIPE, "text": True} | keywords) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def monitor(folder: Path, period: str) -> Iterator[subprocess.Popen]:
    """Of every group, once its first report is out."""
    groups = "neuroncore_counters execution_stats memory_used neuron_runtime_vcpu_usage".split()
    system = [{"type": name} for name in ("vcpu_usage", "memory_info", "neuron_hw_counters")]
    runtimes = [{"metrics": [{"type": name} for name in groups]}]
    config, log = folder / "monitor.conf", folder / "reports"
    config.write_text(json.dumps({"period": period, "neuron_runtimes": runtimes, "system_metrics": system}))
    with open(log, "w") as file, running("neuron-monitor", "-c", config, stdout=file) as process:
        while not log.stat().st_size:
            time.sleep(0.05)
        yield process


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def overhead(targets: Targets, folder: Path) -> None:
    x = torch.ones(1, 8)
    traced = torch_neuronx.trace(torch.nn.Linear(8, 8), x)

    def call_seconds() -> float:
        traced(x)
        start = time.process_time()
        for _ in range(CALLS):
            traced(x)
        return (time.process_time() - start) / CALLS

    plain, profiled = [], []
    profiler = current_events().observer(Profiler)
    for round in range(ROUNDS):
        plain.append(call_seconds())
        session = profiler.start(current_simulation().instance, folder / f"round{round}")
        traced(x)  # The first call writes the device profile.
        profiled.append(call_seconds())
        profiler.stop(session)
    print(f"  a call takes {min(plain) * 1e6:.0f} us")
    targets.at_most("profiling slows a tiny model's calls by", 100 * ratio(profiled, plain) - 100, 10, "%")

    # The watched process does the same with or without a monitor, which can only take CPU time from it.
    with monitor(folder, "1s") as process:
        start, used = time.monotonic(), cpu_seconds(process.pid)
        while time.monotonic() < start + 5:
            call_seconds()
        share = (cpu_seconds(process.pid) - used) / (time.monotonic() - start)
    targets.at_most("a monitor of 32 cores, each second, slows them by at most", 100 * share, 2, "%")


def bounds(targets: Targets, folder: Path) -> None:
    """Through the runtime's own model and with no values, so that a million executions take seconds."""
    from localneuron.device.artifact import Artifact
    from localneuron.device.model import Model

    torch_neuronx.trace(torch.nn.Linear(8, 8), torch.ones(1, 8), compiler_workdir=folder)
    model = Model(Artifact.of((folder / "graph.neff").read_bytes()))
    model.load()
    session, home = (
        current_events().observer(Profiler).start(current_simulation().instance, folder / "profile"),
        Path(os.environ["LOCALNEURON_HOME"]),
    )
    sizes = []
    with monitor(folder, "50ms") as process:
        for count in (100_000, 900_000):
            for _ in range(count):
                model.execute([], None)
            sizes.append(status_bytes("VmRSS", str(process.pid)))
    current_events().observer(Profiler).stop(session)
    targets.at_most("the monitor's growth over a million executions", (sizes[1] - sizes[0]) / MiB, 2, "MiB")
    for name, root, limit in ("the state folder", home, 1), ("the profile", session.folder, 11):
        nbytes = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
        targets.at_most(f"{name} after them", nbytes / MiB, limit, "MiB")


def page(targets: Targets, folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    engines = list(ntff.ENGINES)
    rows = [
        ntff.Instruction(engines[i % 7], 30 * i, 150, "MATMUL", Source("kernel.py", i % 300), f"tile {i}")
        for i in range(100_000)
    ]
    ntff.write(path := folder / "large.ntff", ntff.DeviceProfile("large", "trn1", rows))
    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.monotonic()
        with running("neuron-profile", "view", "-s", path, "--port", 0) as server:
            tab.goto(server.stdout.readline().split()[-1])
            tab.get_by_text("100,000 events").wait_for()
            targets.at_most(
                "from `view` to a drawn page of 100,000 events", time.monotonic() - start, 5, " s"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_grad_enabled(False)
    sys.exit(main({"overhead": overhead, "bounds": bounds, "page": page}))
