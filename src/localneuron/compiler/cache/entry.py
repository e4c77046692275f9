"""A cache entry: the folder that holds one graph. `docs/formats.md` describes its name and files."""

import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from localneuron import differences, version
from localneuron.compiler import flags
from localneuron.compiler.cache import log, options
from localneuron.compiler.cache.options import release_folder
from localneuron.compiler.cache.s3 import S3Store
from localneuron.compiler.cache.store import FolderStore, Store, unusable
from localneuron.compiler.errors import CompileError
from localneuron.compiler.neff import header, read, write
from localneuron.compiler.pipeline import compile_program, reporting
from localneuron.compiler.program import Program
from localneuron.errors import LocalNeuronError, Source
from localneuron.graph import hlo, portable
from localneuron.settings.torch_compile import NEFF_CACHE_DIR
from localneuron.stored import MALFORMED
from localneuron.targets import releases


@dataclass(frozen=True)
class Request:
    """Everything that a compile needs, in a form that can be stored.

    Every cached compile starts from this, so the process that recorded a graph and a later worker make the
    same NEFF.
    """

    fingerprint: str
    flags: tuple[str, ...]
    graph: bytes  # Portable StableHLO, with source lines.
    aliases: Mapping[int, int]
    positions: Mapping[Source, int]  # `Program.source_positions` of the graph as it was recorded.

    @classmethod
    def of(cls, program: Program, fingerprint: str, flags: Sequence[str]) -> "Request":
        """Make the request for `program`, whose parameters must all be plain inputs."""
        graph = portable.write(program.graph)
        return cls(fingerprint, tuple(flags), graph, program.aliases, program.source_positions())

    @classmethod
    def from_table(cls, table: Mapping[str, Any], graph: bytes) -> "Request":
        positions = {Source(*source): position for *source, position in table["positions"]}
        return cls(table["fingerprint"], tuple(table["flags"]), graph, dict(table["aliases"]), positions)

    def table(self) -> dict[str, Any]:
        """Every field but the graph, as data for JSON."""
        return {
            "fingerprint": self.fingerprint,
            "flags": self.flags,
            "aliases": sorted(self.aliases.items()),
            "positions": [[*source, position] for source, position in self.positions.items()],
        }

    @cached_property
    def program(self) -> Program:
        return Program.of(portable.read(self.graph), self.aliases)

    @cached_property
    def hlo(self) -> bytes:
        return hlo.write_quickly(self.program.graph, self.aliases)

    def compile(self, name: str) -> bytes:
        """Compile the graph, and return the bytes of its NEFF."""
        options, stream = flags.parse_exactly(self.flags)[0], io.BytesIO()
        console = log.console.stream if log.is_verbose() else io.StringIO()
        with reporting(options, always_dots=True, console=console):
            write.write(compile_program(self.program, options), stream, name)
        return stream.getvalue()


# Raise this with any change to what an entry holds, and keep reading the older ones.
FORMAT_VERSION = 1

HLO, FLAGS, NEFF = "model.hlo_module.pb", "compile_flags.json", "model.neff"
DONE, LOG, LOCK = "model.done", "model.log", f"{HLO}.lock"
MANIFEST, GRAPH = "localneuron.json", "model.stablehlo"
# In the order in which they are removed: the markers of a finished entry come first.
FILES = (DONE, LOG, MANIFEST, NEFF, GRAPH, HLO, FLAGS, LOCK)

differences.Matched(
    "A cache entry's name, its log lines, and the replay of a failure until it is retried.", "manual"
)
differences.Matched(
    "A cache entry's files, and the commands `scan`, `scan-with-failed` and `clear-neffs`.", "public log"
)


class UnusableEntryError(Exception):
    """The entry must be compiled again. The message says why."""


class Failure(NamedTuple):
    """A stored refusal by the device's compiler."""

    status: int
    diagnostic: str
    cause: str
    fix: str
    source: Source | None


class Manifest(NamedTuple):
    request: Request
    build: str  # Of the compiler that wrote it.
    failure: Failure | None


def open_store(location: str) -> Store:
    return _open_store(location, os.getpid())


@cache
def _open_store(location: str, pid: int) -> Store:
    """One store for each process, because a forked child must not share its parent's sockets."""
    if location.startswith("s3://"):
        return S3Store(location)
    if not os.path.isabs(location):
        raise unusable(location, "a cache is a folder or an s3://bucket/prefix URL", "Correct the URL")
    return FolderStore(location, partial(_is_private, location))


def _is_private(location: str) -> bool:
    if not options.is_default(location):
        return False
    native = options.CacheOptions(NEFF_CACHE_DIR.get(), is_native=True)
    return not any(chosen.is_named and chosen.location == location for chosen in (options.current(), native))


@cache
def compiler_build() -> str:
    """A digest of the compiler's source code, so that an old entry cannot hide a change to it."""
    package, digest = Path(version.__file__).parent, hashlib.sha256()
    for part in ("compiler", "graph", "kernels", "targets"):
        for path in sorted((package / part).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{version.LOCALNEURON}+{digest.hexdigest()[:12]}"


def key_of(fingerprint: str, flags: Sequence[str], label: str | None = None) -> str:
    """The name of an entry's folder. A `label` replaces the number that comes from the fingerprint."""
    # The first release shares its folder with runs that name none, whose integers differ.
    words = [*flags, releases.FIRST.name] if releases.named() is releases.FIRST else list(flags)
    flag_hash = hashlib.md5(json.dumps(words).encode(), usedforsecurity=False).hexdigest()[:8]
    return f"MODULE_{label or int(fingerprint[:16], 16)}+{flag_hash}"


def _checksum(table: dict[str, Any], graph: bytes) -> str:
    return hashlib.sha256(json.dumps(table).encode() + graph).hexdigest()


@dataclass(frozen=True)
class Entry:
    location: str
    key: str
    version_folder: str = field(default_factory=release_folder)

    @property
    def store(self) -> Store:
        return open_store(self.location)

    @property
    def neff_name(self) -> str:
        return f"model.{self.key}.neff"

    def name(self, file: str) -> str:
        return f"{self.version_folder}/{self.key}/{file}"

    def path(self, file: str) -> str:
        return f"{self.location}/{self.name(file)}"

    def has(self, file: str) -> bool:
        return self.store.read(self.name(file)) is not None

    def _read(self, file: str) -> bytes:
        data = self.store.read(self.name(file))
        if data is None:
            raise UnusableEntryError(f"its entry is damaged: {file} is missing")
        return data

    def manifest(self) -> Manifest:
        text, graph = self._read(MANIFEST), self._read(GRAPH)
        try:
            table = json.loads(text)
            if table["format"] > FORMAT_VERSION:
                raise UnusableEntryError(
                    f"its entry has format {table['format']}, and this release reads up to {FORMAT_VERSION}"
                )
            if table.pop("sha256") != _checksum(table, graph):
                raise ValueError
            failure = table["failure"] and Failure(**table["failure"])
            failure = failure and failure._replace(source=failure.source and Source(*failure.source))
            return Manifest(Request.from_table(table, graph), table["build"], failure)
        except MALFORMED:
            raise UnusableEntryError(
                f"its entry is damaged: {MANIFEST} and {GRAPH} do not match their hash"
            ) from None

    def neff(self) -> bytes:
        data = self._read(NEFF)
        try:
            name = header.text_of(read.verify(memoryview(data)).name)
        except LocalNeuronError as error:
            raise UnusableEntryError(f"its entry is damaged: {error.text}: {error.cause}") from None
        if name != self.neff_name:
            raise UnusableEntryError(f"its entry is damaged: it holds another graph's NEFF, {name}")
        return data

    # The caller of each method below holds the entry's lock.

    def write_request(self, request: Request) -> None:
        """Store the graph as uncompiled, and discard any earlier result."""
        for file in (DONE, LOG, NEFF):
            self.store.remove(self.name(file))
        self.store.write(self.name(HLO), request.hlo)
        self.store.write(self.name(FLAGS), json.dumps(request.flags).encode())
        self.store.write(self.name(GRAPH), request.graph)
        self._write_manifest(request, None)

    def write_neff(self, neff: bytes) -> None:
        self.store.write(self.name(NEFF), neff)
        self.store.write(self.name(DONE), b"")

    def write_failure(self, request: Request, error: CompileError) -> None:
        failure = Failure(error.exit_status, error.diagnostic, error.cause, error.fix, error.source)
        self._write_manifest(request, failure)
        self.store.write(self.name(LOG), f"{error}\n".encode(errors="replace"))

    def _write_manifest(self, request: Request, failure: Failure | None) -> None:
        table = {
            "format": FORMAT_VERSION,
            "build": compiler_build(),
            **request.table(),
            "failure": failure and failure._asdict(),
        }
        sealed = {**table, "sha256": _checksum(table, request.graph)}
        self.store.write(self.name(MANIFEST), json.dumps(sealed).encode())
