"""The findings about native PyTorch's eager device."""

import re
from collections.abc import Iterator

from localneuron import settings
from localneuron.analysis.check.finding import ERROR, NOTE, WARNING, Finding, located
from localneuron.analysis.check.run import Run, place_of
from localneuron.analysis.units import counted, percent, rounded
from localneuron.observe.journal.entries import Entry
from localneuron.targets import releases
from localneuron.targets.instances import INSTANCE_TYPES

_NOTABLE_IDLE_SHARE = 0.25
# What PyTorch raises for the device, its module, its compiler or its process group where there is none.
_NO_DEVICE = re.compile(
    r"device string: neuron|has no attribute '(is_)?neuron'|(Invalid backend:|backend type) '?neuron"
    r"|'torch_neuron\.in_torch' has no attribute '(is_available|device_count|manual_seed|synchronize)",
    re.IGNORECASE,
)


def without_device(crash: Entry) -> Finding | None:
    """Explain a crash of a program that is written for the native stack, under another."""
    if not _NO_DEVICE.search(crash["text"]):
        return None
    first = next(release for release in releases.RELEASES.values() if release.native_torch_neuronx)
    targets = sorted(
        {str(each.target).title() for each in INSTANCE_TYPES.values() if each.chip.runs_native_torch}
    )
    return Finding(
        "refused",
        ERROR,
        "This release and instance have no neuron device",
        f"the program is written for native PyTorch, which needs release {first.name} or later on "
        f"{' or '.join(targets)}",
        f"Check it with --release {first.name} --instance {first.default_instance}, or set "
        f"{settings.RELEASE.name} and {settings.INSTANCE.name}.",
        located(crash["source"]),
    )


def _fallbacks(run: Run) -> Iterator[Finding]:
    times = {
        (place_of(x["source"]), x["operator"]): x["count"] for x in run.grouped("fallback time", "operator")
    }
    found = [
        (times.get((place_of(x["source"]), x["operator"])), x) for x in run.grouped("fallback", "operator")
    ]
    for nanoseconds, entry in sorted((pair for pair in found if pair[0]), key=lambda pair: -(pair[0] or 0)):
        each, in_all = (rounded((nanoseconds or 0) / 1e6 / calls) for calls in (entry["count"], 1))
        yield Finding(
            "fallback",
            WARNING if entry["count"] > 1 else NOTE,
            f"{entry['operator']} runs on the CPU",
            f"the device waits while its tensors travel to the host and back, for a predicted {each} ms a "
            "call "
            f"and {in_all} ms in all, besides the CPU's own time",
            "Express it with operators that the device has, or move it out of the step.",
            located(entry["source"]),
            entry["count"],
        )


def _compile_gains(run: Run) -> Iterator[Finding]:
    """Say what `torch.compile` would gain on each model that is called more than once."""
    passes: dict[tuple, list[Entry]] = {}
    for entry in run.grouped("compile gain", "model", "is_backward"):
        passes.setdefault((place_of(entry["source"]), entry["model"]), []).append(entry)
    for (_, model), entries in passes.items():
        eager, compiled, launches = (
            sum(x[key] for x in entries) for key in ("eager_ms", "compiled_ms", "launches")
        )
        if compiled <= eager * (1 - _NOTABLE_IDLE_SHARE):
            what = "a call and its backward pass take" if len(entries) > 1 else "a call takes"
            yield Finding(
                "launch-bound",
                NOTE,
                f"torch.compile would make {model} a predicted {rounded(eager / compiled)} times as fast",
                f"{what} {rounded(eager)} ms as {counted(launches, 'eager operator')}, and "
                f"{rounded(compiled)} ms compiled without graph breaks",
                'Compile it with torch.compile(backend="neuron"), and keep its shapes fixed.',
                located(entries[0]["source"]),
            )


def _launch_costs(run: Run) -> Iterator[Finding]:
    """Say how much of the repeated work outside any model the device spends waiting."""
    repeated = [graph for graph in run.graphs.values() if graph["count"] > 1]
    eager = [graph for graph in repeated if "idle_ms" in graph]
    total = sum(next(iter(graph["instances"].values()))["device_ms"] * graph["count"] for graph in repeated)
    idle = sum(graph["idle_ms"] * graph["count"] for graph in eager)
    if total and idle / total >= _NOTABLE_IDLE_SHARE:
        worst = max(eager, key=lambda graph: graph["idle_ms"] * graph["count"])
        what = "the loss and optimizer.step" if worst["has_backward"] else "its operators"
        yield Finding(
            "launch-bound",
            NOTE,
            f"Launches take a predicted {percent(idle / total)} of the repeated work",
            "eager mode launches each operator by itself, and this call has "
            f"{counted(worst['launches'], 'operator')}",
            f'Compile {what} with torch.compile(backend="neuron"), which launches a whole graph at once and '
            "so saves up to that share, besides what it gains by fusion.",
            located(worst["source"]),
        )


def findings_of(run: Run) -> Iterator[Finding]:
    yield from _fallbacks(run)
    yield from list(_compile_gains(run)) or _launch_costs(run)
