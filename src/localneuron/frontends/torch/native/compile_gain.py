"""Predict what `torch.compile` would gain over eager mode, for `localneuron check`.

The operators of a model's second call are lowered as one graph, and so are those of its backward pass.
Views never reach the device, so an operand is known by its storage and its place in that.
"""

import itertools
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from localneuron import errors
from localneuron.compiler.program import Program
from localneuron.device.eager import Measured, ModelCall
from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.native import backend, lowering, operators, runtime
from localneuron.frontends.torch.native.compile import fx_lowering, layouts
from localneuron.frontends.torch.private import Op
from localneuron.graph import rewrite
from localneuron.observe import journal, stack

_MOST_MODELS = 8
_MOST_OPERATORS = 1500  # The rest of a longer pass is taken to gain in proportion.


class _Operand(NamedTuple):
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Pass:
    """The operators of a forward or a backward pass."""

    def __init__(self) -> None:
        self.launches, self.seconds = 0, 0.0
        self._kept_seconds = (
            0.0  # Of transfers, fallbacks and collectives, which compiling leaves as they are.
        )
        self._recorded_seconds = 0.0
        self._calls: list[tuple[Op, Any, list[Any]]] = []
        self._numbers, self._count = WeakKeyDictionary[Any, int](), itertools.count()
        self._inputs: dict[int, Tensor] = {}
        self._outlasting: set[int] | None = None

    def launched(self, plan: runtime.Plan) -> None:
        self.launches, self.seconds = self.launches + 1, self.seconds + plan.work.cost.total_seconds
        self._kept_seconds += plan.work.cost.total_seconds * (plan.work.kind != "execution")

    def _operand(self, x: Any, is_result: bool) -> Any:
        if not backend.is_on_device(x):
            return lowering.for_recording(x)
        storage = x.untyped_storage()
        if storage not in self._numbers:
            self._numbers[storage] = number = next(self._count)
            if not is_result:
                shape, order = (storage.nbytes() // x.itemsize,), layouts.order_of(x)
                if x.nbytes == storage.nbytes() and (order or x.is_contiguous()):
                    shape = tuple(x.shape[dim] for dim in order or range(x.dim()))
                self._inputs[number] = torch.empty(shape, dtype=x.dtype, device="meta")
        return _Operand(self._numbers[storage], x.dtype, tuple(x.shape), x.stride(), x.storage_offset())

    def ran(self, plan: runtime.Plan, op: Op, given: Any, results: Any) -> None:
        if plan.work.kind != "execution" or self._outlasting is not None:
            return
        operands = map_leaves(lambda x: self._operand(x, False), given)
        self._calls.append((op, operands, [self._operand(x, True) for x in leaves(plain(results))]))
        self._recorded_seconds += plan.work.cost.total_seconds
        if len(self._calls) == _MOST_OPERATORS:
            self._outlasting = set(self._numbers.values())

    def _replay(self, *inputs: Tensor) -> list[Tensor]:
        memory = dict(zip(self._inputs, inputs, strict=True))

        def tensor(x: Any) -> Any:
            if type(x) is not _Operand:
                return x
            whole = memory[x.storage]
            whole = whole if whole.dtype == x.dtype else whole.view(-1).view(x.dtype)
            return whole.as_strided(x.shape, x.strides, x.offset)

        for op, operands, results in self._calls:
            args, kwargs = map_leaves(tensor, operands)
            compute = fx_lowering.LOWERINGS.get(private.schema(op).name, op)
            for value, result in zip(leaves(plain(compute(*args, **kwargs))), results, strict=False):
                if type(result) is _Operand and result.storage not in memory:
                    order = sorted(range(len(result.shape)), key=lambda dim: -result.strides[dim])
                    value = value.reshape(result.shape).permute(order).to(result.dtype)
                    memory[result.storage] = value.clone(memory_format=torch.contiguous_format)
        outlasting = self._outlasting or set(self._numbers.values())
        return [x for number, x in memory.items() if number in outlasting and number not in self._inputs]

    def compiled_seconds(self) -> float:
        """Predict the pass as one graph, whose outputs are the tensors that are still alive."""
        if not self._calls:
            return self.seconds
        fragment = lowering.lower(self._replay, tuple(self._inputs.values()))
        program = Program.of(
            rewrite.fold_transposed_products(fragment.graph), dict(enumerate(fragment.written))
        )
        cost = operators.cost_of_graph(program, runtime.current().simulation)
        on_device = cost.device_seconds * (self.seconds - self._kept_seconds) / self._recorded_seconds
        return self._kept_seconds + max(on_device, cost.total_seconds)


@dataclass
class _Study:
    call: ModelCall
    source: Source | None
    running: _Pass | None = field(default_factory=_Pass)
    is_in_backward: bool = False


class Gains:
    """Follows the launches of a process, and journals one prediction for each pass that it studies."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, int] = {}
        self._call: ModelCall | None = None
        self._study: _Study | None = None

    def launched(self, plan: runtime.Plan, call: ModelCall | None) -> None:
        study, is_in_backward = self._study, private.is_in_backward()
        if study and study.running and not (is_in_backward if study.is_in_backward else call is study.call):
            self._finish(study, study.running, plan)
        if call is not None and call is not self._call:
            count = self._calls[call.model] = self._calls.get(call.model, 0) + 1
            if count == 2 and sum(each >= 2 for each in self._calls.values()) <= _MOST_MODELS:
                study = self._study = _Study(call, stack.current_own_line())
        elif study and is_in_backward and not study.is_in_backward:
            study.running, study.is_in_backward = _Pass(), True
        self._call = call
        if study and study.running:
            study.running.launched(plan)
            if plan.work.kind == "graph":
                self._study = None  # The program compiles already.

    def ran(self, plan: runtime.Plan, op: Op, args: tuple, kwargs: dict[str, Any], results: Any) -> None:
        if self._study and self._study.running:
            self._study.running.ran(plan, op, (args, kwargs), results)

    def _finish(self, study: _Study, ended: _Pass, plan: runtime.Plan) -> None:
        study.running, seconds = None, None
        # What the compiler refuses in one graph has no gain to tell of, and the program itself is not at
        # fault.
        with journal.suspended(), errors.witnessing(), private.plain_dispatch(), suppress(Exception):
            seconds = ended.compiled_seconds()
        if seconds is None:
            self._study = None
            return
        entry: dict[str, Any] = {"kind": "compile gain", "model": study.call.name, "source": study.source}
        entry |= {"is_backward": study.is_in_backward, "launches": ended.launches}
        plan.core.events.record(
            Measured(entry | {"eager_ms": ended.seconds * 1e3, "compiled_ms": seconds * 1e3})
        )
