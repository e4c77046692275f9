"""Turn a device graph into an executable for this host, and run it."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from localneuron.graph import ops, printer
from localneuron.graph.ir import Graph, reachable
from localneuron.graph.rewrite import simplify
from localneuron.host import checks, cpu, xla
from localneuron.host.checks import Check, Checked
from localneuron.host.hoist import SMALL_BYTES, Precomputation, Split, hoist, weights_last
from localneuron.host.interpreter import Interpreted, Library, Run
from localneuron.host.kernel_selection import assign_cpu_kernels
from localneuron.host.layout import lay_out
from localneuron.host.precision import widen
from localneuron.host.rounding import round_stochastically
from localneuron.host.segments import Exchange, SegmentedExecutable, build_executable
from localneuron.host.slice_writes import merge_slice_writes
from localneuron.host.workers import in_parallel
from localneuron.locks import fork_safe


class Weight(NamedTuple):
    """A constant input of a program."""

    array: np.ndarray
    identity: Hashable | None = None  # Equal for equal data. Such weights are prepared once for all models.
    evict: Callable[[], None] | None = None  # Lets the pages of `array` go, once a prepared copy exists.


_prepared: weakref.WeakValueDictionary[Hashable, xla.Buffer] = weakref.WeakValueDictionary()
_preparing = fork_safe(threading.Lock())


def _keys(precomputation: Precomputation, weights: Mapping[int, Weight]) -> tuple[str, Hashable | None]:
    """Return the fingerprint of a precomputation, and the key of its result if models can share that."""
    fingerprint = printer.fingerprint(precomputation.graph)
    identities = tuple(weights[position].identity for position in precomputation.parameters)
    is_shareable = len(precomputation.graph.outputs) == 1 and None not in identities
    return fingerprint, (fingerprint, identities) if is_shareable else None


class HostProgram:
    """A graph after the host's passes, with its executable and the precomputations for its weights."""

    def __init__(
        self,
        checked: Checked,
        fixed: Sequence[int],
        stochastic: bool = False,
        aliases: Mapping[int, int] | None = None,
        library: Library | None = None,
    ) -> None:
        """Run the host's passes, and build the executable.

        `fixed` are the positions of the weights. If `stochastic`, a ui32 seed follows the inputs. The inputs
        that `aliases` names are overwritten, and must come before any weight. With a `library`, the graph is
        interpreted on its kernels.
        """
        graph, self.stochastic = checked.graph, stochastic
        is_segmented = any(map(ops.is_runtime_op, graph.nodes))
        if library is None or stochastic or is_segmented:
            graph = simplify(
                widen(graph if library else lay_out(merge_slice_writes(graph)), cpu.has_bf16_instructions())
            )
        graph, self._salts = round_stochastically(graph, set(fixed)) if stochastic else (graph, [])
        build: Callable[[Graph, Mapping[int, int] | None], Run] = build_executable
        if library:
            build = partial(Interpreted, library=library, build=_build_region)
            main, self._precomputations = weights_last(graph, fixed)
        else:
            graph = assign_cpu_kernels(graph, fixed, may_loop=not stochastic, aliases=aliases)
            # A training step has constants alone to prepare, which is not worth a build of its own.
            main, self._precomputations = (
                hoist(graph, fixed) if fixed or aliases is None else Split(graph, [])
            )
        self._executable: SegmentedExecutable | Run = (
            SegmentedExecutable(main, aliases or {}, checked.infinities_become_nan, build)
            if is_segmented and any(map(ops.is_runtime_op, main.nodes))
            else build(main, aliases)
        )
        self._outputs = len(main.outputs)
        self._checks = checked.checks
        self._built: dict[str, xla.Executable] = {}

    def prepare(self, weights: Mapping[int, Weight]) -> list[xla.Buffer]:
        """Return the arguments that follow the inputs and any seed. `weights` are keyed by position."""
        salts = [xla.from_numpy(np.array(salt, np.uint32)) for salt in self._salts]
        with _preparing:
            self._build_precomputations(weights)
            return salts + [
                buffer
                for precomputation in self._precomputations
                for buffer in self._precompute(precomputation, weights)
            ]

    def _build_precomputations(self, weights: Mapping[int, Weight]) -> None:
        missing = {}
        for each in self._precomputations:
            fingerprint, key = _keys(each, weights)
            if each.graph.nodes and fingerprint not in self._built and key not in _prepared:
                missing[fingerprint] = partial(xla.Executable, each.graph)
        self._built.update(zip(missing, in_parallel(missing.values(), xla.build_thread_count()), strict=True))

    def _precompute(self, precomputation: Precomputation, weights: Mapping[int, Weight]) -> list[xla.Buffer]:
        used = [weights[position] for position in precomputation.parameters]
        fingerprint, key = _keys(precomputation, weights)
        if (shared := _prepared.get(key)) is not None:
            return [shared]
        buffers = [xla.from_numpy(weight.array) for weight in used]
        if precomputation.graph.nodes:
            if fingerprint not in self._built:  # Another model's prepared copy has just gone.
                self._built[fingerprint] = xla.Executable(precomputation.graph)
            buffers = self._built[fingerprint](buffers)
            for weight in used:
                if weight.evict:
                    weight.evict()
        if key:
            _prepared[key] = buffers[0]
        return buffers

    def hand_over(self, inputs: list[xla.Buffer]) -> list[xla.Buffer] | None:
        """Consume `inputs` as a run would, and return buffers that a run then leaves as they are.

        Only the interpreter, which overwrites nothing, can do so without a copy. Built code gives None.
        """
        return self._executable.hand_over(inputs) if isinstance(self._executable, Interpreted) else None

    def run(
        self, arguments: list[xla.Buffer], exchange: Exchange | None = None
    ) -> tuple[list[xla.Buffer], Sequence[Check]]:
        """Return the outputs, and the checks that fired."""
        run = self._executable
        outputs = (run(arguments, exchange) if isinstance(run, SegmentedExecutable) else run(arguments))[
            : self._outputs
        ]
        if not self._checks:
            return outputs, ()
        flags = bytes(memoryview(outputs.pop()))
        return outputs, [c for c, flag in zip(self._checks, flags, strict=True) if flag] if 1 in flags else ()


def _build_region(graph: Graph) -> Run:
    program = HostProgram(Checked(graph, []), [], aliases={})
    return lambda arguments: program.run(list(arguments))[0]


_MOST_SHARE = 1 / 20  # Of the elements that the graph computes, that may be computed twice.


class IndexPrecheck:
    """Checks a step's indices from its inputs alone, so that the step can run in the background.

    Once launched, a step can fail only on an index that is out of range. Most indices are inputs, such as
    token ids and labels, and are cheap to check in advance.
    """

    def __init__(self, graph: Graph, library: Library | None = None) -> None:
        search, self._program = checks.bounds_search(graph), None
        needed = set(reachable(search.graph.outputs))
        self._positions = [position for position, x in enumerate(graph.inputs) if x in needed]
        is_cheap = _elements(search.graph) <= _MOST_SHARE * _elements(graph) and not any(
            node.op in ops.MATRIX or node.op == "while" for node in needed
        )
        # Kernels and collectives have errors of their own.
        self._is_possible = is_cheap and not any(map(ops.is_runtime_op, graph.nodes))
        if self._is_possible and search.checks:
            short = Graph([graph.inputs[position] for position in self._positions], search.graph.outputs)
            self._program = HostProgram(search._replace(graph=short), [], aliases={}, library=library)

    def is_safe(self, inputs: Sequence[xla.Buffer]) -> bool:
        """Whether the step is certain not to fail on these inputs."""
        if self._program is None:
            return self._is_possible
        return not self._program.run([inputs[position] for position in self._positions])[1]


def _elements(graph: Graph) -> int:
    return sum(type.size for node in graph.nodes for type in node.result_types)


class Spill(ExitStack):
    """A temporary file that backs large weights. If the disk is full, a weight stays in memory."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._map: mmap.mmap | None = None
        self._end = 0
        if most_bytes > SMALL_BYTES and cpu.processor():
            with suppress(OSError):
                self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                self._file.truncate(2 * most_bytes)  # With room to align each. What is unused takes no space.
                self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def weight(self, array: np.ndarray) -> Weight:
        start, data = self._end, array.reshape(-1).view(np.uint8).data
        if self._map is None or array.nbytes <= SMALL_BYTES:
            return Weight(array, object())
        try:
            while data:
                data = data[os.pwrite(self._file.fileno(), data, start + array.nbytes - len(data)) :]
        except OSError:
            return Weight(array, object())
        self._end += array.nbytes + -array.nbytes % mmap.PAGESIZE
        mapped = (
            np.frombuffer(self._map, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)
        )
        return Weight(mapped, object(), partial(self._map.madvise, mmap.MADV_DONTNEED, start, array.nbytes))
