"""Turn a run into findings: one for each kind of problem and line, however often it happened."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from localneuron.analysis import limits
from localneuron.analysis.check import eager, failures, graph_breaks, numerics, performance, replicas
from localneuron.analysis.check.finding import ERROR, NOTE, SEVERITIES, WARNING, Finding, located
from localneuron.analysis.check.run import Run, graph_names, largest_tensors, place_of
from localneuron.analysis.units import counted, in_bytes
from localneuron.errors import is_library
from localneuron.observe.journal.entries import Entry
from localneuron.observe.recompiles import GENERATE_FIXES
from localneuron.targets import releases, stacks
from localneuron.targets.instances import INSTANCE_TYPES

_FIX_MEMORY = "Use a smaller batch or a 16-bit type, or split the model over several cores."
_TENSORS_NAMED = 3
_FEWEST_UNMARKED_STEPS = 3
_MOST_MINOR_RECOMPILES = 3  # Logging, a last batch and an evaluation each add one to a healthy job.


class _LibraryFix(NamedTuple):
    kinds: str  # Kinds of finding or of recompile, separated by spaces.
    driver: str  # What runs the model, or empty for anything.
    path: str  # A part of the path of the library's file, or empty for any.
    text: str


_GENERATE_KINDS = "shape constant growth branch sync"
_PADDING = (
    'Pad in the collator, with padding="max_length" or pad_to_multiple_of. Set dataloader_drop_last=True in '
    "TrainingArguments, and give evaluation the batch size of training."
)
# The first fix that matches is used.
_LIBRARY_FIXES = (
    _LibraryFix(
        "unsupported",
        "generate",
        "logits_process.py",
        "Sample with top_k, and leave top_p and typical_p at 1.",
    ),
    _LibraryFix(_GENERATE_KINDS, "static generate", "", GENERATE_FIXES["static generate"]),
    _LibraryFix(_GENERATE_KINDS, "generate", "", GENERATE_FIXES["generate"]),
    _LibraryFix(
        "fallback",
        "generate",
        "stopping_criteria.py",
        "Generate a fixed length with eos_token_id=None, or serve the model with NxD Inference.",
    ),
    _LibraryFix("shape", "trainer", "", _PADDING),
    _LibraryFix(
        "sync branch",
        "",
        "transformers/masking_utils.py",
        'Load the model with attn_implementation="eager", which never reads the mask.',
    ),
    _LibraryFix(
        "sync",
        "trainer",
        "transformers/trainer.py",
        "In TrainingArguments raise logging_steps, and leave include_num_input_tokens_seen off.",
    ),
)


def _file(entry: Entry) -> str:
    return entry["source"][0] if entry["source"] else ""


def _library_fix(kind: str, entry: Entry) -> str:
    """Look up the fix for a line inside a library. It is empty for the user's line, or if none is known."""
    known = (
        fix.text
        for fix in _LIBRARY_FIXES
        if kind in fix.kinds.split() and entry["driver"].endswith(fix.driver) and fix.path in _file(entry)
    )
    # The shape of a batch is the collator's doing, whoever wrote the line that it reaches.
    return next(known, "") if is_library(_file(entry)) or kind == "shape" else ""


def _with_library_fix(finding: Finding, kind: str, entry: Entry, is_minor: bool) -> Iterator[Finding]:
    """Yield the finding with a fix that the user can apply, or drop a library's minor cost that has none."""
    fix, is_in_library = _library_fix(kind, entry), is_library(_file(entry)) and bool(entry["source"][4:])
    if not is_in_library or kind in ("shape", "growth"):
        yield replace(finding, fix=fix or finding.fix)
    elif fix and not (is_minor and fix == GENERATE_FIXES["static generate"]):  # That one is no small step.
        yield replace(finding, fix=fix, severity=NOTE if is_minor else finding.severity)
    elif not is_minor:
        package = _file(entry).rpartition("-packages" + os.sep)[2].partition(os.sep)[0] or "the library"
        advice = f"Choose options of {package} that avoid this line, or override the method that holds it"
        yield replace(finding, fix=f"{advice}. There: {finding.fix[0].lower()}{finding.fix[1:]}")


def _refused(run: Run) -> Iterator[Finding]:
    for entry in run.grouped("refused", "operator"):
        title, cause = f"{entry['operator']} is not supported", f"the device has no {entry['lacks']}"
        fix = _library_fix("unsupported", entry) or entry["fix"]
        yield Finding("unsupported", ERROR, title, cause, fix, located(entry["source"]))


def _differences(run: Run) -> Iterator[Finding]:
    for entry in run.grouped("difference", "finding", "fix", "text"):
        title, source = entry["text"].splitlines()[-1], located(entry["source"])
        yield Finding(
            entry["finding"], entry["severity"], title, entry["cause"], entry["fix"], source, entry["count"]
        )


def _ended_training(run: Run, instance: str) -> Iterator[Finding]:
    """Training has no package of its own, so only a graph with a backward pass shows it."""
    target = INSTANCE_TYPES[instance].target
    for graph in run.graphs.values():
        if graph["has_backward"] and graph["is_lazy"] and graph["is_release_named"]:
            release = releases.find(graph["release"])
            if not stacks.is_native(release, target) and (
                end := stacks.end_of("xla-training", release, target)
            ):
                yield Finding("ended", ERROR, *end, located(graph["source"]))
            return


def _fallbacks(run: Run) -> Iterator[Finding]:
    for entry in (entry for entry in run.grouped("fallback", "operator") if not entry.get("is_eager")):
        title = f"{entry['operator']} runs on the CPU"
        cause = "this is a graph break, and its tensors travel to the host and back"
        fix = "Express it with operators of fixed shape that the device has, or move it out of the step."
        finding = Finding("fallback", WARNING, title, cause, fix, located(entry["source"]), entry["count"])
        yield from _with_library_fix(finding, "fallback", entry, is_minor=entry["count"] == 1)


def _syncs(run: Run) -> Iterator[Finding]:
    costly = {
        place_of(trigger["source"])
        for trigger in run.entries("trigger")
        if trigger["graph"] in run.graphs and run.graphs[trigger["graph"]]["flops"]
    }
    for entry in run.grouped("sync"):
        if entry["count"] > 1:
            title = "A value is read in the middle of a step"
            cause = ".item(), print or a branch on a tensor runs a graph that the step computes again"
            fix = "Read it after xm.mark_step(), or in xm.add_step_closure."
            finding = Finding("sync", WARNING, title, cause, fix, located(entry["source"]), entry["count"])
            yield from _with_library_fix(finding, "sync", entry, place_of(entry["source"]) not in costly)


def _recompiles(run: Run) -> Iterator[Finding]:
    groups: dict[Any, list[Entry]] = {}
    for entry in run.recompiles():
        # One call of a library has one fix, at however many of its lines the change shows.
        place = entry["source"] and (
            tuple(entry["source"][4]) if entry["source"][4:] else entry["source"][:2]
        )
        groups.setdefault((entry["change"], str(place)), []).append(entry)
    what = {"shape": "A changing shape", "constant": "A changing Python value", "branch": "A branch"}
    for (change, _), entries in groups.items():
        last, count = entries[-1], len(entries)
        title = f"{what.get(change, 'A growing graph')} causes {counted(count, 'recompile')}"
        severity = WARNING if count > 1 else NOTE
        cause = f"{last['cause'].rstrip('.')}. {performance.recompile_cost(run, entries)}"
        finding = Finding("recompile", severity, title, cause, last["fix"], located(last["source"]), count)
        yield from _with_library_fix(finding, change, last, is_minor=count <= _MOST_MINOR_RECOMPILES)


def _sizes(run: Run) -> Iterator[Finding]:
    # NxD Inference compiles prefill with the modular flow, one layer at a time.
    whole = (graph for graph in run.graphs.values() if not graph["name"].startswith(performance.PREFILL))
    graph = max(whole, key=lambda graph: graph["instructions"], default=None)
    if graph and (concern := limits.size_concern(graph["instructions"])):
        title = f"The graph {graph_names(run)[graph['id']]!r} may be too large to compile"
        yield Finding("graph-size", WARNING, title, concern.text, concern.fix, located(graph["source"]))


def _unmarked_steps(run: Run) -> Iterator[Finding]:
    """Find a whole training loop that became one graph. One that is read on the way shows as recompiles."""
    for process in run.processes:
        if sum(x["count"] for x in process if x["kind"] == "graph" and x["has_backward"]) != 1:
            continue
        for entry in (
            x for x in process if x["kind"] == "optimizer" and x["count"] >= _FEWEST_UNMARKED_STEPS
        ):
            title = f"All {entry['count']:,} steps of the optimizer are in one graph"
            cause = "nothing ends a step, so the graph and its compile time grow with the number of steps"
            fix = "Call xm.mark_step() at the end of each step, or take the batches from an MpDeviceLoader."
            yield Finding("graph-size", WARNING, title, cause, fix, located(entry["source"]))


def _capacity(run: Run, rows: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    name = rows[0]["instance"]
    graph = max(run.graphs.values(), key=lambda graph: graph["instances"][name]["hbm_bytes"], default=None)
    tensors = largest_tensors(run, graph)[:_TENSORS_NAMED] if graph and graph["profile"] else []
    largest = ", ".join(f"{t['name'] or t['role']} {t['type']} ({in_bytes(t['bytes'])})" for t in tensors)
    failure = failures.out_of_memory(run)
    for row in rows:
        if failure and row is rows[0]:
            title = f"The job does not fit in a core of {name}"
            cause = f"{failure['text'].splitlines()[-1]}\n{failure['cause']}"
            yield Finding("memory", ERROR, title, cause, failure["fix"], located(failure["source"]))
        elif not row["fits"]:
            title = f"The job does not fit in a core of {row['instance']}"
            cause = f"it needs {in_bytes(row['hbm_bytes'])} of {in_bytes(row['hbm_capacity_bytes'])}"
            cause += f". The largest tensors: {largest}" if largest else ""
            yield Finding(
                "memory", ERROR, title, cause, _FIX_MEMORY, located(graph["source"] if graph else None)
            )
        elif concern := limits.memory_concern(
            row["hbm_bytes"],
            performance.scratchpad_bytes(run, row["instance"]),
            performance.machine_of(run, row["instance"]),
        ):
            title, source = (
                f"The job may not fit in a core of {row['instance']}",
                graph["source"] if graph else None,
            )
            yield Finding("may-refuse", WARNING, title, concern.text, concern.fix, located(source))
        if (speed := row["speed"]) and speed["cores"] > row["cores"]:
            cause = f"it has {speed['cores']} workers, and the instance {row['cores']} NeuronCores"
            fix = "Start fewer workers, or choose a larger instance."
            yield Finding("cores", ERROR, f"The job does not fit on {row['instance']}", cause, fix, None)


def _own_line(finding: Finding) -> tuple[str, int] | None:
    return (finding.source["file"], finding.source["line"]) if finding.source else None


def findings_of(run: Run, rows: Sequence[dict[str, Any]]) -> list[Finding]:
    """List all of a run's findings, the most severe first."""
    found = [*_refused(run), *_capacity(run, rows), *failures.findings_of(run), *_differences(run)]
    found += _ended_training(run, rows[0]["instance"])
    found += [*numerics.findings_of(run), *replicas.findings_of(run)]
    found += [
        *_recompiles(run),
        *_fallbacks(run),
        *graph_breaks.findings_of(run),
        *eager.findings_of(run),
        *_syncs(run),
        *_sizes(run),
        *_unmarked_steps(run),
    ]
    covered = {"recompile" if run.recompiles() else None, *(finding.kind for finding in found)}
    for entry in run.grouped("warning", "fix"):
        if entry["topic"] not in covered:
            source = located(entry["source"])
            found.append(
                Finding(
                    "warning", WARNING, entry["text"], entry["cause"], entry["fix"], source, entry["count"]
                )
            )
    if dropped := sum(entry["count"] for entry in run.entries("dropped")):
        cause = f"{dropped:,} events came after a process's journal was full"
        found.append(Finding("incomplete", NOTE, "Some events are left out", cause, "", None))
    errors = {(finding.title, _own_line(finding)) for finding in found if finding.severity == ERROR}
    unique: dict[tuple, Finding] = {}
    for finding in sorted(found, key=lambda finding: SEVERITIES.index(finding.severity)):
        # Each graph of a model that is traced in several shapes drifts at the same line.
        detail = "" if finding.kind in ("drift", "overflow", "nan") else finding.title
        # A library may try a call, catch its error, and then make it again in earnest.
        detail = detail.removesuffix(failures.CAUGHT_MARK)
        is_caught = finding.title.endswith(failures.CAUGHT_MARK)
        if not (is_caught and (detail, _own_line(finding)) in errors):
            unique.setdefault((finding.kind, is_caught, detail, str(finding.source)), finding)
    return list(unique.values())
