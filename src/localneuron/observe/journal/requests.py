"""Group executions into requests, which are timed and priced as a whole.

A call of `generate` is one request, and so is each prompt that vLLM schedules. Other executions of
traced models belong to one request until the program comes round to its start again.
"""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from localneuron.errors import is_internal
from localneuron.observe import stack
from localneuron.observe.journal.entries import JournalWriter

_MOST_GRAPHS = 64  # Of one request.
_TRANSFORMERS = stack.GENERATE[0]
_NXD_INFERENCE = "/localneuron/libraries/nxdi/adapter.py"  # transformers-neuronx generates through it too.
_VLLM_STEP = "/vllm/v1/engine/core.py", "execute_model_with_error_logging"
# The variable that has the prompts' shape, and the one that has the sequences so far, or their length.
_PROMPTS = {(_TRANSFORMERS, "generate"): "input_ids", (_NXD_INFERENCE, "generate"): "mask"}
_SEQUENCES = {
    (_TRANSFORMERS, "_sample"): "input_ids",
    (_TRANSFORMERS, "_assisted_decoding"): "input_ids",
    (_TRANSFORMERS, "_beam_search"): "cur_len",
    (_NXD_INFERENCE, "generate"): "ids",
    # optimum-neuron's decoders replace the token loops of transformers.
    **{("/generation/generation_utils.py", name): "input_ids" for name in ("_sample", "_assisted_decoding")},
}


def _variable(frame: FrameType | None, names: dict[tuple[str, str], str]) -> Any:
    function = frame and stack.function_of(frame, names)
    return stack.local_variable(frame, names[function]) if frame and function else None


@dataclass
class _Request:
    site: Hashable  # The stack from which it began.
    launches: Counter[str] = field(default_factory=Counter)


@dataclass
class _Generation:
    request: str = ""
    tokens: int = 0
    has_first_token: bool = False
    uncounted: list[str] = field(default_factory=list)


class _Thread(threading.local):
    request: _Request | None = None
    previous: Counter[str] | None = None  # The launches of the request before.
    latest_site: Hashable = None
    # With no end token to look for, a lazy `generate` leaves all its work to whatever reads the result.
    unread: str = ""


def _call_site() -> tuple[Hashable, bool]:
    """Return the program's stack, and whether this same call of a model has already run a graph."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    outside = next((i for i, f in enumerate(frames) if not is_internal(f.f_code.co_filename)), None)
    if outside is None:
        return None, False
    notes = stack.notes_of(frames[outside - 1])
    has_run, notes["has_run"] = "has_run" in notes, True
    return tuple((frame.f_code, frame.f_lasti) for frame in frames[outside:]), has_run


class Requests:
    """Journals requests. It counts as each one goes, since nothing says when the last has ended."""

    def __init__(self, journal: Callable[[], JournalWriter]) -> None:
        self._journal, self._thread = journal, _Thread()
        self._decoded: list[tuple[Any, int]] = []  # vLLM's requests of the last step, with their tokens then.

    def launched(self, graph: str, is_lazy: bool, has_matmuls: bool) -> None:
        thread = self._thread
        if frame := stack.outermost_call(_PROMPTS):
            self._generated(frame, graph, is_lazy, has_matmuls)
        elif frame := stack.outermost_call([_VLLM_STEP]):
            self._scheduled(frame, graph)
        elif not is_lazy:
            self._called(graph)
        elif thread.unread and has_matmuls:
            self._note("launch", 1, request=thread.unread, graph=graph, is_prefill=True)
            thread.unread = ""

    def _note(self, kind: str, amount: int, **fields: Any) -> None:
        self._journal().add((kind, *fields.values()), lambda: {"kind": kind, **fields}, amount)

    def _scheduled(self, frame: FrameType, graph: str) -> None:
        """Count a step of a server that batches continuously, in which requests come and go."""
        self._note("served launch", 1, graph=graph)
        notes = stack.notes_of(frame)
        if "is_counted" in notes:
            return
        notes["is_counted"], step = True, stack.local_variable(frame, "scheduler_output")
        known = stack.local_variable(frame, "self").scheduler.requests
        decoding = [known[name] for name in step.num_scheduled_tokens if known[name].num_output_tokens]
        self._note("served prompts", len(step.scheduled_new_reqs))
        self._note("served tokens", len(decoding))
        if decoding and len(decoding) < len(step.num_scheduled_tokens):
            self._note("served riders", len(decoding))  # The device packs them into a prompt's chunk.
        # How many draft tokens a round of speculation accepted shows only at the next step.
        if extra := sum(max(each.num_output_tokens - had - 1, 0) for each, had in self._decoded):
            self._note("served extra tokens", extra)
        self._decoded = [(each, each.num_output_tokens) for each in decoding]

    def _generated(self, frame: FrameType, graph: str, is_lazy: bool, has_matmuls: bool) -> None:
        state: _Generation = stack.notes_of(frame).setdefault("generation", _Generation())
        prompts, sequences = (
            _variable(frame, _PROMPTS),
            _variable(stack.outermost_call(_SEQUENCES), _SEQUENCES),
        )
        state.uncounted.append(graph)
        if sequences is None or prompts is None:  # An encoder, or a check of the arguments.
            return
        if not state.request:
            batch = stack.local_variable(frame, "batch_size") or prompts.shape[0]
            state.request = f"generation of {batch} from {prompts.shape[-1]}"
            self._note("request", 1, request=state.request, batch=batch)
        new = (sequences if isinstance(sequences, int) else sequences.shape[-1]) - prompts.shape[-1]
        # A lazy device computes a token after it has been appended, and a traced model before.
        state.has_first_token |= new > 0 and not is_lazy
        for name in state.uncounted:
            self._note("launch", 1, request=state.request, graph=name, is_prefill=not state.has_first_token)
        state.uncounted.clear()
        state.has_first_token |= new > 0 and has_matmuls
        tokens = max(state.tokens, new + (not is_lazy))
        self._note("tokens", tokens - state.tokens, request=state.request)
        state.tokens = tokens
        self._thread.unread = state.request if is_lazy and not state.has_first_token else ""

    def _begins_request(self, request: _Request, graph: str, site: Hashable, is_same_call: bool) -> bool:
        launches = request.launches
        if len(launches) >= _MOST_GRAPHS:
            return True
        if is_same_call:
            return False
        if len(launches) == 1 and site == self._thread.latest_site:
            return True
        is_round = site == request.site or (len(launches) > 1 and graph == next(iter(launches)))
        return is_round or (launches == self._thread.previous and graph not in launches)

    def _called(self, graph: str) -> None:
        thread, (site, is_same_call) = self._thread, _call_site()
        request = thread.request
        if request is None or self._begins_request(request, graph, site, is_same_call):
            thread.previous = request.launches if request else None
            request = thread.request = _Request(site)
        thread.latest_site = site
        if graph in request.launches:
            request.launches[graph] += 1
            self._note("launch", 1, request=" ".join(request.launches), graph=graph)
        else:  # It is another kind of request than it seemed.
            self._count(request.launches, -1)
            request.launches[graph] = 1
            self._count(request.launches, 1)

    def _count(self, launches: Counter[str], sign: int) -> None:
        if request := " ".join(launches):
            self._note("request", sign, request=request)
        for graph, count in launches.items():
            self._note("launch", sign * count, request=request, graph=graph)
