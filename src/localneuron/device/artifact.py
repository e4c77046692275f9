"""A parsed NEFF, with the CPU programs that compute it. A process holds equal NEFFs only once."""

import io
import mmap
import tempfile
import threading
import weakref
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from localneuron import settings
from localneuron.compiler.compiled import Compiled
from localneuron.compiler.neff import header, read, write
from localneuron.compiler.program import Role
from localneuron.compiler.refusals import warn_of_possible_refusals
from localneuron.device import known_neffs
from localneuron.errors import HostError, NotBuiltError
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.host import checks, progress, xla
from localneuron.host.executors import Executor
from localneuron.host.interpreter import Library
from localneuron.host.program import HostProgram, Weight
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

# A larger NEFF is kept in an unnamed file and mapped. Weights that the host needs in another form then
# leave memory once they are prepared, and the module can still be saved.
_LARGEST_IN_MEMORY = 2**20

_held: weakref.WeakValueDictionary[bytes, "Artifact"] = weakref.WeakValueDictionary()


class Artifact:
    def __init__(self, data: mmap.mmap, is_file: bool) -> None:
        self.data = data
        self._is_file = is_file
        digest = header.Header.unpack(data[: header.SIZE]).hash
        is_known = known_neffs.has(digest)
        self.neff = read.parse(memoryview(data), is_known)
        if self.neff.is_trusted and not is_known:
            known_neffs.add(digest)
        self.compiled = self.neff.compiled
        warn_of_possible_refusals(self.compiled)
        self._lock = threading.RLock()
        self._hosts: dict[tuple[type, bool, bool, Library | None], HostProgram] = {}
        self._search: HostProgram | None = None
        self._inlined: dict[HostProgram, list[xla.Buffer]] = {}

    @classmethod
    def of(cls, neff: bytes | memoryview) -> "Artifact":
        """Check the bytes of a NEFF and take a copy of them."""
        try:
            uuid = read.verify(memoryview(neff)).uuid
            artifact = _held.get(uuid) or cls(*_mapped(neff))
        except header.NeffError as error:
            newer = isinstance(error, header.NeffVersionError)
            status = Status.UNSUPPORTED_NEFF_VERSION if newer else Status.INVALID
            log(
                "ERROR",
                "NMGR",
                "kmgr_load_nn_post_metrics",
                f"{error.text}\nFailed to load NN, err: {status}",
            )
            text = f"{error.text} (status {status}, NRT_{status.name})"
            raise NrtError(status, text, cause=error.cause, fix=error.fix) from None
        return _held.setdefault(uuid, artifact)

    @classmethod
    def from_compiled(cls, compiled: Compiled, name: str) -> "Artifact":
        if sum(weight.nbytes for weight in compiled.program.weights.values()) <= _LARGEST_IN_MEMORY:
            write.write(compiled, stream := io.BytesIO(), name)
            artifact = cls(*_mapped(stream.getbuffer()))
        else:
            try:
                with tempfile.TemporaryFile() as file:
                    write.write(compiled, file, name)
                    artifact = cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), is_file=True)
            except OSError as error:
                raise HostError(
                    f"Cannot write the NEFF in {tempfile.gettempdir()}",
                    cause=str(error.strerror),
                    fix="Make room there, or point TMPDIR at a larger disk.",
                ) from None
        return _held.setdefault(artifact.neff.header.uuid, artifact)

    def host(self, executor: Executor, in_place: bool = False, library: Library | None = None) -> HostProgram:
        """Return the CPU program for the current rounding mode.

        If `in_place`, it overwrites inputs. With a `library`, it is interpreted.
        """
        stochastic, program = settings.rounds_stochastically(), self.compiled.program

        def build() -> HostProgram:
            if not self.has_weight_data:
                raise NotBuiltError(
                    "This model has no weights to compute with",
                    cause="it was traced from meta tensors, which is enough for sizes but not for values",
                    fix="Trace it with real weights.",
                )
            nan = self.compiled.chip.infinities_become_nan
            checked = checks.with_checks(program.graph, nan, repeatable=not in_place)
            aliases = program.aliases if in_place else None
            with progress.shown(f"Building this CPU's code for {len(program.graph.nodes):,} operators"):
                return HostProgram(checked, self._fixed(), stochastic, aliases, library)

        with self._lock:
            if (key := (type(executor), stochastic, in_place, library)) not in self._hosts:
                self._hosts[key] = executor.program(program.graph, build, is_shareable=in_place)
            return self._hosts[key]

    def infinity_search(self) -> HostProgram:
        with self._lock:
            if self._search is None:
                self._search = HostProgram(checks.infinity_search(self.compiled.program.graph), self._fixed())
            return self._search

    def _fixed(self) -> list[int]:
        return self.compiled.program.indices(Role.WEIGHT, Role.SEPARATED)

    def prepared(
        self, executor: Executor, host: HostProgram, separated: Mapping[int, Weight]
    ) -> list[xla.Buffer]:
        """Return the weights in the layout that `host` reads. `separated` is keyed by parameter position."""
        if separated:
            return executor.prepare(host, partial(self.weights, separated))
        with self._lock:
            if host not in self._inlined:
                self._inlined[host] = executor.prepare(host, partial(self.weights, {}))
            return self._inlined[host]

    @cached_property
    def collectives(self) -> list[Node]:
        return [node for node in self.compiled.program.graph.nodes if node.op in ops.COLLECTIVES]

    @cached_property
    def ranks(self) -> int:
        """The number of ranks that its collectives name, or 1."""
        nodes = self.compiled.program.graph.nodes
        named = (node.attrs.get("replica_groups") or node.attrs.get("source_target_pairs") for node in nodes)
        return 1 + max((max(map(max, groups)) for groups in named if groups), default=0)

    @cached_property
    def replica_groups(self) -> int:
        """The number of different groupings of the ranks that its collectives use."""
        named = (node.attrs.get("replica_groups") for node in self.compiled.program.graph.nodes)
        return len({frozenset(map(tuple, groups)) for groups in named if groups})

    @property
    def has_weight_data(self) -> bool:
        program = self.compiled.program
        return all(program.parameters[i].name in program.weights for i in program.indices(Role.WEIGHT))

    def weights(self, separated: Mapping[int, Weight]) -> dict[int, Weight]:
        program, weights = self.compiled.program, dict(separated)
        for position in program.indices(Role.WEIGHT):
            name = program.parameters[position].name
            array = program.weights[name]
            evict = partial(self._evict, array) if self._is_file else None
            weights[position] = Weight(array, self.neff.digests[name], evict)
        return weights

    def _evict(self, array: np.ndarray) -> None:
        start = array.ctypes.data - np.frombuffer(self.data, np.uint8, 1).ctypes.data
        self.data.madvise(
            mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE
        )


def _mapped(neff: bytes | memoryview) -> tuple[mmap.mmap, bool]:
    """Return a page-aligned copy of a NEFF, and whether a file backs it."""
    if len(neff) > _LARGEST_IN_MEMORY:
        try:
            with tempfile.TemporaryFile() as file:
                file.write(neff)
                file.flush()
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), True
        except OSError:
            pass  # With no room on disk, memory still works.
    data = mmap.mmap(-1, len(neff), flags=mmap.MAP_PRIVATE)
    data.write(neff)
    return data, False
