"""`PT_XLA_DEBUG`: log why each graph is compiled or executed, in torch-xla's layout."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from localneuron import events, settings
from localneuron.frontends import jit
from localneuron.frontends.torch.lazy import step
from localneuron.simulations import current_events, current_simulation

_RULE_WIDTH = 80
_GIB = 2**30
_OURS = os.path.dirname(events.__file__) + os.sep


class _Trigger(threading.local):
    cause = "most likely user code trying to access tensor value before mark_step"
    name = ""


_trigger = _Trigger()


@contextmanager
def triggered_by(cause: str, name: str = "") -> Iterator[None]:
    outer, (_trigger.cause, _trigger.name) = (_trigger.cause, _trigger.name), (cause, name)
    try:
        yield
    finally:
        _trigger.cause, _trigger.name = outer


def _write(title: str, lines: Sequence[str]) -> None:
    framed = ["=" * _RULE_WIDTH, *lines, "-" * _RULE_WIDTH, "=" * _RULE_WIDTH]
    text = "\n" + "".join(f"{title} Analysis: {line}\n" for line in framed)
    if path := settings.DEBUG_FILE.get():
        with open(path, "a") as file:
            file.write(text)
    else:
        sys.stderr.write(text)


def _frames() -> list[str]:
    """Format the Python stack, starting at the localneuron function that the script called."""
    stack, most = traceback.extract_stack()[::-1], settings.DEBUG_MAX_FRAME.get()
    first = next((i for i, frame in enumerate(stack) if not frame.filename.startswith(_OURS)), 1)
    lines = [f"  {frame.name} ({frame.filename}:{frame.lineno})" for frame in stack[first - 1 :]]
    return lines[:most] + ["  .........."] * (len(lines) > most)


def _explain(title: str, found: jit.GraphInfo) -> None:
    graph = found.program.graph
    lines = [f"{title} Cause", f"  {_trigger.cause}", "Graph Info: "]
    lines += [f"  Graph Name: {_trigger.name}"] * bool(_trigger.name)
    lines.append(f"  Graph Hash: {found.fingerprint[:32]}")
    lines.append(f"  Number of Graph Inputs: {len(graph.inputs)}")
    lines.append(f"  Number of Graph Outputs: {len(graph.outputs)}")
    _write(title, [*lines, "Python Frame Triggered Execution: ", *_frames()])


def _sizes(found: jit.GraphInfo) -> list[str]:
    graph, plan = found.program.graph, found.artifact.compiled.memory if found.artifact else None
    sizes = {
        "Graph input": sum(x.type.nbytes for x in graph.inputs),
        "Graph output": sum(x.type.nbytes for x in graph.outputs),
        "Aliased Input": sum(graph.inputs[i].type.nbytes for i in found.program.aliases.values()),
    }
    predicted = {
        "Intermediate tensor": plan.scratchpad if plan else None,
        "Compiled program": plan.code if plan else None,
    }
    lines = [f"{name} size: {size / _GIB:.6f} GB" for name, size in sizes.items()]
    for name, size in predicted.items():
        lines.append(f"{name} size: {'Unknown GB' if size is None else f'{size / _GIB:.6f} GB (predicted)'}")
    return lines


def _on_event(event: events.Event) -> None:
    if not isinstance(event, events.Compile | events.Reuse) or step.mode.is_eager:
        return
    chosen = settings.DEBUG_LEVEL.get()
    level = 2 * settings.DEBUG.get() if chosen is None else chosen
    if (
        level
        and not settings.LOCAL_RANK.get()
        and (found := current_simulation().cache(jit.GraphCache).find(event.name))
    ):
        if isinstance(event, events.Compile):
            _explain("Compilation", found)
            _write("Post Compilation", _sizes(found))
        if level > 1:
            _explain("Execution", found)


current_events().subscribe(_on_event)
