"""A run's predicted memory, speed and cost on one instance type."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from localneuron.analysis import hosts, limits
from localneuron.analysis.check import failures
from localneuron.analysis.check.run import Run
from localneuron.analysis.check.steps import device_seconds, mean_step
from localneuron.analysis.prices import Prices, per_million
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import host_seconds, queued_seconds, served_seconds
from localneuron.observe.journal.entries import Entry
from localneuron.targets.calibration import SCRATCHPAD_DOUBT
from localneuron.targets.chips import FIXED_CODE_BYTES, PARTITIONS
from localneuron.targets.instances import INSTANCE_TYPES

PREFILL, DECODE = "context_encoding", "token_generation"  # How NxD Inference's keys for its graphs begin.


class Request(NamedTuple):
    times: float  # How often it was served.
    launches: Mapping[str, float]  # By graph: its executions in a mean request.
    batch: int | None
    prefill: Mapping[str, float] | None = (
        None  # For a language model, the executions that count towards TTFT.
    )
    tokens: float = 0  # Generated for each sequence.
    decode: Mapping[str, float] | None = None  # Those of one token, if other prompts' prefill comes between.


def _mean(total: Mapping[str, float], times: float) -> dict[str, float]:
    return {graph: count / times for graph, count in total.items() if count}


def _journaled(run: Run) -> Iterator[Request]:
    times, tokens, batches = Counter[str](), Counter[str](), {}
    launches: dict[str, Counter[str]] = defaultdict(Counter)
    prefill: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in run.entries("request"):
        times[entry["request"]] += entry["count"]
        batches[entry["request"]] = entry.get("batch")
    for entry in run.entries("tokens"):
        tokens[entry["request"]] += entry["count"]
    for entry in (entry for entry in run.entries("launch") if entry["graph"] in run.graphs):
        launches[entry["request"]][entry["graph"]] += entry["count"]
        prefill[entry["request"]][entry["graph"]] += entry["count"] * entry.get("is_prefill", False)
    for name, count in (+times).items():
        mean = _mean(launches[name], count)
        if mean and tokens[name]:
            yield Request(count, mean, batches[name], _mean(prefill[name], count), tokens[name] / count)
        elif len(mean) == 1:  # Calls of one graph are a request each.
            yield from (_single_call(run, graph, total) for graph, total in (+launches[name]).items())
        elif mean:
            yield _with_phases(run, Request(count, mean, run.graphs[next(iter(mean))]["batch"]))


def _served(run: Run) -> Request | None:
    """Return a full batch of a server's mean request. Each has its own prefill, and they decode together."""
    # Extra tokens are accepted drafts. Riders are decode rounds that share a step with a prompt's chunk.
    prompts, rounds, extra, riders = (
        sum(e["count"] for e in run.entries(f"served {x}"))
        for x in ("prompts", "tokens", "extra tokens", "riders")
    )
    prefill, decode = Counter[str](), Counter[str]()
    for entry in (entry for entry in run.entries("served launch") if entry["graph"] in run.graphs):
        phase = prefill if run.graphs[entry["graph"]]["name"].startswith(PREFILL) else decode
        phase[entry["graph"]] += entry["count"]
    if not prompts or not prefill:
        return None
    batch = max((run.graphs[graph]["batch"] or 1 for graph in decode), default=1)
    first, step = _mean(prefill, prompts), _mean(decode, decode.total())
    launches = {graph: count * batch for graph, count in first.items()}
    launches |= {graph: count * (rounds - riders) / prompts for graph, count in step.items()}
    token = _mean(step, 1 + extra / max(rounds, 1))
    return Request(prompts / batch, launches, batch, first, 1 + (rounds + extra) / prompts, token)


def _with_phases(run: Run, request: Request) -> Request:
    """Find prefill and decode in a request that the program's own token loop made."""
    prefill, decode = (
        {
            graph: count
            for graph, count in request.launches.items()
            if run.graphs[graph]["name"].startswith(key)
        }
        for key in (PREFILL, DECODE)
    )
    if not prefill or not decode:
        return request
    return request._replace(prefill=prefill, tokens=1 + sum(decode.values()))


def _single_call(run: Run, graph: str, times: float) -> Request:
    return Request(times, {graph: 1}, run.graphs[graph]["batch"])


def _unmarked_step(run: Run, main: str) -> Request:
    """Guess the step of a lazy program that marks none: the main graph, and those that run as often."""
    times = run.graphs[main]["count"]
    breaks = {entry["graph"] for entry in run.entries("trigger")}
    others = {
        name: graph["count"] // times
        for name, graph in run.graphs.items()
        if graph["is_lazy"] and graph["count"] >= times > 0 and (times > 1 or name in breaks)
    }
    return Request(times, others | {main: 1}, None)


def _requests_of(run: Run) -> list[Request]:
    """List the kinds of request, without a one-off such as a warm-up whose graphs all ran in others."""
    found = list(_journaled(run))
    steady = {graph for request in found if request.times > 1 for graph in request.launches}
    return [r for r in found if r.times > 1 or r.tokens or not steady.issuperset(r.launches)]


def _mean_generation(generations: Sequence[Request]) -> Request:
    """Average several generation requests that have the same batch size."""
    times = sum(request.times for request in generations)
    launches: dict[str, float] = defaultdict(float)
    prefill: dict[str, float] = defaultdict(float)
    for request in generations:
        for total, own in ((launches, request.launches), (prefill, request.prefill or {})):
            for graph, count in own.items():
                total[graph] += count * request.times
    tokens = sum(request.tokens * request.times for request in generations) / times
    return Request(times, _mean(launches, times), generations[0].batch, _mean(prefill, times), tokens)


class _Timing(NamedTuple):
    unit: str  # What is timed: a step, a call of one graph, or a request of several.
    seconds: float
    per_second: float  # Units, on all the cores.
    batch: int | None
    cores: int
    tokens: float = 0  # Generated for each sequence in one unit.


def _step_timing(run: Run, machine: Machine) -> _Timing | None:
    if not (step := mean_step(run, machine)):
        return None
    cores = min(step.workers, max(len(run.peaks()), 1))  # Jobs that ran in turn took the same cores.
    cores = max([cores, *(entry["workers"] for entry in run.entries("workers"))])  # A dry run starts fewer.
    # One process of JAX's spreads its batch over several cores.
    widest = max(graph["ranks"] for graph in run.graphs.values())
    spanned = widest if step.workers == 1 else max(cores, min(widest, len(run.peaks())))
    batches = cores / step.ranks_per_batch if step.batch else 1
    return _Timing("step", step.seconds, batches / step.seconds, step.batch, spanned)


def main_graph(run: Run, machine: Machine) -> Entry | None:
    """Return the graph that takes most of the device's time."""
    return max(
        run.graphs.values(), key=lambda g: device_seconds(g, machine) * (g["count"] or 1e-6), default=None
    )


def _seconds(
    run: Run, launches: Mapping[str, float], machine: Machine, by_server: bool = False
) -> tuple[float, float]:
    """Return the latency of these executions in sequence, and the time for which they occupy a core."""
    latency = busy = 0.0
    for name, count in launches.items():
        graph = run.graphs[name]
        device, host = device_seconds(graph, machine), host_seconds(graph["host_bytes"], machine)
        if by_server:  # Its work on the host counts too, as in `size`.
            work = {"prompts" if graph["name"].startswith(PREFILL) else "sequences": graph["batch"] or 1}
            host = served_seconds(0, graph["host_bytes"], machine, ranks=graph["ranks"], **work)
        latency, busy = latency + count * (device + host), busy + count * queued_seconds(device, host)
    return latency, busy


def _request_timing(run: Run, request: Request, machine: Machine) -> _Timing:
    """Time a request. A traced model has a copy on every core, or on every group of cores that it spans."""
    graphs = [run.graphs[name] for name in request.launches]
    is_lazy = any(graph["is_lazy"] for graph in graphs)
    ranks = 1 if is_lazy else max(graph["ranks"] for graph in graphs)
    copies = 1 if is_lazy else max(machine.cores // ranks, 1)
    latency, busy = _seconds(run, request.launches, machine, by_server=bool(request.decode))
    if request.decode:  # A server's steps do not overlap, since each needs the tokens of the one before.
        busy = latency
    unit = "request" if len(graphs) > 1 or request.tokens else "call"
    return _Timing(unit, latency, copies / busy, request.batch, copies * ranks, request.tokens)


def _generation(run: Run, request: Request, machine: Machine) -> dict[str, Any] | None:
    """Compute TTFT, TPOT and tokens per second. A model that never ran is timed by its slowest buckets."""
    tpot: float | None
    if request.prefill is not None and request.decode:
        ttft, tpot = (
            _seconds(run, launches, machine, True)[0] for launches in (request.prefill, request.decode)
        )
        tokens, batch = request.tokens, request.batch
    elif request.prefill is not None:
        ttft, tokens, batch = _seconds(run, request.prefill, machine)[0], request.tokens, request.batch
        is_decoded = tokens > 1 and request.launches != request.prefill
        tpot = (_seconds(run, request.launches, machine)[0] - ttft) / (tokens - 1) if is_decoded else None
    else:
        prefill, decode = (
            [
                (_seconds(run, {n: 1}, machine)[0], g["batch"])
                for n, g in run.graphs.items()
                if g["name"].startswith(key)
            ]
            for key in (PREFILL, DECODE)
        )
        if not prefill or not decode:
            return None
        ttft, (tpot, batch), tokens = max(prefill)[0], max(decode), 0
    return {
        "ttft_ms": ttft * 1e3,
        "tpot_ms": tpot and tpot * 1e3,
        "tokens_per_second": (batch or 1) / tpot if tpot else (batch or 1) * tokens / ttft,
        "tokens": tokens or None,
    }


def _decode_timing_if_unused(run: Run, main: Entry, machine: Machine) -> _Timing | None:
    """Time one token of a language model that was compiled and never ran, by its slowest bucket."""
    if main["count"] or not main["name"].startswith((PREFILL, DECODE)):
        return None
    steps = (
        Request(1, {n: 1}, g["batch"], tokens=1)
        for n, g in run.graphs.items()
        if g["name"].startswith(DECODE)
    )
    timings = (_request_timing(run, step, machine)._replace(unit="token") for step in steps)
    return max(timings, key=lambda timing: timing.seconds, default=None)


def _speed(run: Run, main: Entry, machine: Machine, usd_per_hour: float | None) -> dict[str, Any]:
    """Predict the speed and cost of a step, or else of the request that takes most of the device's time."""
    served, steps = _requests_of(run), _step_timing(run, machine)
    candidates = [request for request in served if main["id"] in request.launches]
    alone = _unmarked_step(run, main["id"]) if main["is_lazy"] else _single_call(run, main["id"], 1)
    request = max(candidates, key=lambda r: r.times * _seconds(run, r.launches, machine)[0], default=alone)
    if batched := _served(run):
        request = batched
    elif request.tokens:
        request = _mean_generation([each for each in served if each.tokens and each.batch == request.batch])
    timing = (
        steps if steps and main["is_lazy"] and not request.tokens else _request_timing(run, request, machine)
    )
    others = [_seconds(run, each.launches, machine)[0] for each in served]
    if decoding := _decode_timing_if_unused(run, main, machine):
        timing, others = decoding, [*others, timing.seconds]
    throughput, is_step = (
        timing.per_second * (timing.batch or 1) * (timing.tokens or 1),
        timing.unit == "step",
    )
    return {
        "unit": timing.unit,
        "ms": timing.seconds * 1e3,
        "range_ms": limits.range_of(timing.seconds * 1e3, machine, is_step),
        "slowest_ms": max([timing.seconds, *others]) * 1e3,
        "cores": timing.cores,
        "batch": timing.batch,
        "throughput": throughput,
        "throughput_range": limits.range_of(throughput, machine, is_step),
        "throughput_unit": "tokens" if timing.tokens else "samples" if timing.batch else f"{timing.unit}s",
        "cost_per_million": per_million(usd_per_hour, throughput),
        "cost_range": usd_per_hour
        and limits.range_of(per_million(usd_per_hour, throughput) or 0, machine, is_step),
        "generation": _generation(run, request, machine),
    }


def recompile_cost(run: Run, recompiles: Sequence[Entry]) -> str:
    """Say how long the real compiler would take over these recompiles."""
    sizes = {graph["name"]: graph["instructions"] for graph in run.graphs.values()}
    seconds = hosts.compile_seconds(sizes.get(entry["graph"], 0) for entry in recompiles)
    return f"On the device that costs {hosts.roughly(seconds)} of compiling, to an order of magnitude"


def machine_of(run: Run, name: str) -> Machine:
    sizes = (graph["instances"][name]["lnc_size"] for graph in run.graphs.values())
    return Machine(INSTANCE_TYPES[name], next(sizes, INSTANCE_TYPES[name].chip.lnc_sizes[0]))


def peak_bytes(run: Run, name: str, ran_on: str) -> int:
    """Return the most memory that a core held or was asked for, or that an unloaded graph would need."""
    fixed = FIXED_CODE_BYTES * (machine_of(run, name).lnc_size - machine_of(run, ran_on).lnc_size)
    has_recovered = failures.has_recovered_from_oom(run)  # What did not fit is then no need of the program's.
    kept = [graph for graph in run.graphs.values() if graph["count"] or not has_recovered]
    needs = [graph["instances"][name]["hbm_bytes"] for graph in kept]
    needs += [] if has_recovered else [entry["count"] for entry in run.entries("demand")]
    return max([*needs, *(peak + fixed for peak in run.peaks().values())], default=0)


def scratchpad_bytes(run: Run, name: str) -> int:
    ran = (
        graph for graph in run.graphs.values() if graph["count"] or not failures.has_recovered_from_oom(run)
    )
    return max((graph["instances"][name].get("scratchpad_bytes", 0) for graph in ran), default=0)


def _instance_count(run: Run, machine: Machine, ran_on: str) -> int:
    """Return how many instances a served model takes. Only one on several nodes outgrows the first."""
    served = (graph["ranks"] for graph in run.graphs.values() if graph["name"].startswith((PREFILL, DECODE)))
    ranks = max(served, default=1)
    spans = ranks > machine_of(run, ran_on).cores and machine.instance.joins_other_instances
    return -(-ranks // machine.cores) if spans else 1


def on_instance(run: Run, name: str, ran_on: str, prices: Prices) -> dict[str, Any]:
    machine, hbm_bytes = machine_of(run, name), peak_bytes(run, name, ran_on)
    chip, graph = machine.instance.chip, main_graph(run, machine)
    count = _instance_count(run, machine, ran_on)
    price = (each := prices.get(name)) and each * count
    is_short = name == ran_on and failures.out_of_memory(run) is not None
    least = hbm_bytes - SCRATCHPAD_DOUBT * scratchpad_bytes(run, name)
    return {
        "instance": name,
        "fits": least - FIXED_CODE_BYTES * machine.lnc_size <= chip.usable_bytes and not is_short,
        "hbm_bytes": hbm_bytes,
        "hbm_capacity_bytes": chip.bank_bytes,
        "cores": machine.cores * count,
        "peak_flops": float(2 * PARTITIONS**2 * machine.rates[0]),
        "peak_hbm_bytes_per_second": float(machine.rates[3]),
        "caveat": limits.caveat(machine, bool(graph and graph["name"].startswith((PREFILL, DECODE)))),
        "usd_per_hour": price,
        "price_source": getattr(prices, "sources", {}).get(name),
        "speed": graph and _speed(run, graph, machine, price),
    }
