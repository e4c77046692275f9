"""Run a kernel without a framework: compile it to a NEFF, run it on a core, or predict its latency."""

import itertools
import json
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from localneuron import differences, events, settings
from localneuron.compiler.flags import FP8_FLAG, Options
from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.device.model import Model, Weights
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError, DeviceValueError, code_at, user_source
from localneuron.files import atomic_write, make_folder
from localneuron.frontends.garbage import without_collections
from localneuron.frontends.nki.recording import Call, Recording, record
from localneuron.graph import ops, printer
from localneuron.graph.ir import Graph
from localneuron.graph.rewrite import attribute_to
from localneuron.host import xla
from localneuron.kernels import node
from localneuron.kernels.ir import Kernel
from localneuron.kernels.schedule import Timeline, schedule
from localneuron.locks import fork_safe
from localneuron.observe.profiles import ntff, summary, timeline
from localneuron.runtime_log import printable
from localneuron.targets.kernel_rates import rates_of

differences.Harmless(
    "`nki.benchmark` gives one predicted latency for every percentile, whatever `warmup` and `iters` are. "
    "Unless `overwrite` is set, `nki.profile` renames an earlier file to `NAME.1`, `NAME.2` and so on."
)

PERCENTILES = 0, 1, 10, 25, 50, 90, 99, 100
_MOST_TIMED = 150_000  # Instructions. The instances of a larger grid are sampled.
_LINES_SHOWN = 3
_running = fork_safe(threading.Lock())


@dataclass(frozen=True)
class Latency:
    """A predicted latency. It has no variance, so every percentile is the same."""

    seconds: float

    def get_latency_percentile(self, percentile: int) -> int:
        """Return the predicted latency in microseconds."""
        if percentile not in PERCENTILES:
            raise DeviceValueError(
                f"Invalid percentile {percentile!r}", cause=f"the available ones are {list(PERCENTILES)}"
            )
        return round(self.seconds * 1e6)


@dataclass(frozen=True)
class BenchmarkResult:
    nc_latency: Latency
    timeline: Timeline


def compiled(simulation: Simulation, call: Call, kernel: Kernel) -> Artifact:
    options = Options(
        target=call.options["target"],
        logical_nc_config=call.lnc_size(simulation.instance),
        reinterprets_fp8=any(FP8_FLAG in word for word in settings.CC_FLAGS.get()),
        release=call.options.get("release", simulation.release),
    )
    key = "artifact", options.target, options.lnc_size, options.reinterprets_fp8, options.release.name
    if key not in kernel.memo:
        inputs = [ops.parameter(node.type_of(x)) for x in kernel.inputs]
        attribute_to(user_source(), outputs := node.call(kernel, inputs))
        program = Program.of(Graph(inputs, outputs))
        kernel.memo[key] = Artifact.from_compiled(compile_program(program, options), kernel.name)
        simulation.events.record(events.Built(kernel.name, kernel.memo[key], program))
    return kernel.memo[key]


def _write(path: Path, data: Any, keeps_old: bool = False) -> None:
    if keeps_old and path.is_file() and path.read_bytes() != data:
        names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
    with atomic_write(path) as file:
        file.write(data)


def _save(simulation: Simulation, call: Call, kernel: Kernel) -> None:
    options = call.options
    neff, trace, artifacts = map(options.get, ("save_neff_name", "save_trace_name", "artifacts_dir"))
    if not (neff or trace or artifacts):
        return
    if artifacts and os.path.isdir(artifacts) and os.listdir(artifacts):
        raise DeviceError(
            f"The artifacts directory {artifacts} is not empty",
            cause="the compiler writes its files only to an empty one",
            fix="Empty it, or name another.",
        )
    artifact, is_profile = compiled(simulation, call, kernel), options["mode"] == "profile"
    folder = make_folder(options["working_directory"]) if is_profile else Path()
    keeps_old = is_profile and not options.get("overwrite")
    if artifacts:
        _write(make_folder(artifacts) / "file.neff", artifact.data)
        _write(Path(artifacts, "graph.mlir"), printer.to_text(artifact.compiled.program.graph).encode())
    if neff:
        _write(folder / neff, artifact.data, keeps_old)
    if not trace:
        return
    profile = timeline.of_neff(artifact.neff, simulation.instance.type)
    nth = options.get("profile_nth", 1)
    data, path = ntff.encode(profile), folder / trace
    for execution in range(nth, max(options.get("num_execs") or nth, nth) + 1, nth):
        name = path.name if execution == 1 else f"{path.stem}_exec_{execution}{path.suffix}"
        _write(path.with_name(name), data, keeps_old)
        if is_profile:
            report = json.dumps({"summary": [summary.summarise(profile)]}, indent=1)
            _write(
                make_folder(folder / "json_reports") / f"{Path(name).stem}.json", report.encode(), keeps_old
            )


@without_collections()
def execute(
    simulation: Simulation, call: Call, kernel: Kernel, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Run the kernel on a core. A process that holds no core takes one until the call ends."""
    _save(simulation, call, kernel)
    artifact = compiled(simulation, call, kernel)
    with _running:
        is_borrowed, model = not simulation.cores.held, Model(artifact)
        try:
            model.load(simulation, among=[simulation.worker_core()], with_tensors=True)
            started = time.perf_counter()
            outputs = model.execute(
                [xla.from_numpy(x) for x in arrays], Weights(simulation.executor, artifact, {})
            )
        finally:
            model.unload()
            if is_borrowed:
                simulation.cores.release()
    simulation.events.emit(
        events.Execute(kernel.name, 1, time.perf_counter() - started, artifact.compiled.schedule.seconds)
    )
    return [xla.to_numpy(x) for x in outputs]


def _check_profile_options(options: dict[str, Any]) -> None:
    if not options.get("working_directory") or not os.path.isabs(options["working_directory"]):
        raise DeviceValueError(
            f"Invalid working_directory: {options.get('working_directory')!r}",
            cause="nki.profile needs an absolute path for its files",
            fix="Pass working_directory=os.path.abspath(...).",
        )
    if not isinstance(nth := options.get("profile_nth", 1), int) or nth < 1:
        raise DeviceValueError(f"Invalid profile_nth: {nth!r}", cause="executions are counted from 1")


@without_collections()
def measure(simulation: Simulation, call: Call, prints: bool) -> tuple[Recording, BenchmarkResult]:
    if call.options["mode"] == "profile":
        _check_profile_options(call.options)
    found = record(call, _MOST_TIMED)
    times = schedule(found.kernel, call.chip, call.lnc_size(simulation.instance))
    result = BenchmarkResult(Latency(times.seconds + rates_of(call.chip).launch_seconds), times)
    _save(simulation, call, found.kernel)
    if differences.is_checking():  # The report has the time of what is compiled.
        compiled(simulation, call, found.kernel)
    if prints:
        print(_report(call, found.kernel, result))
    return found, result


def _report(call: Call, kernel: Kernel, result: BenchmarkResult) -> str:
    times, latency = result.timeline, result.nc_latency
    lines = ["Latency results are:", "NCLatency:"]
    lines += [f"p{p} = {latency.get_latency_percentile(p)}us" for p in PERCENTILES]
    busy = ", ".join(
        f"{lane} {seconds / latency.seconds:.0%}" for lane, seconds in times.busy.items() if seconds
    )
    lines += [
        f"[localneuron] Predicted for {call.options['target']}, not measured. "
        f"Bottleneck: {times.bottleneck}.",
        f"  busy:  {busy}",
        f"  work:  {times.instructions:,} instructions, {times.flops / 1e9:,.2f} GFLOP, "
        f"{times.hbm_bytes / 2**20:,.1f} MiB moved, of which {times.spilled_bytes / 2**20:,.1f} spilled",
    ]
    if kernel.sampling != 1:
        lines.append(f"  grid:  scaled up from its first {len(kernel.instances)} instances")
    for source, share in times.lines(times.bottleneck)[:_LINES_SHOWN]:
        place = f"{source}  {code_at(source)}" if source else "an unknown line"
        lines.append(f"  {share:5.0%}  {printable(place)}")
    return "\n".join([*lines, f"  fix:   {times.advice}"])
