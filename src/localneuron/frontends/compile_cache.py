"""The cache classes of `libneuronxla`, through which libraries keep files of their own in the compile cache.

Their methods take whole paths, which start with `cache_path`.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from localneuron import differences
from localneuron.compiler import flags
from localneuron.compiler.cache import maintenance, options
from localneuron.compiler.cache.entry import HLO, key_of, open_store, release_folder
from localneuron.compiler.cache.maintenance import State
from localneuron.compiler.cache.store import FolderStore, Lock, Store
from localneuron.files import atomic_write
from localneuron.host import executables

PathName = str | os.PathLike[str]

differences.Harmless(
    "Graphs are looked up in the local cache alone, even if a library replaces `create_compile_cache` to "
    "search elsewhere too. A graph that is cached only there is compiled again.",
    "inferred",
)


@dataclass(frozen=True)
class CacheUrl:
    url: str
    url_type: str | None = None  # Callers may state it, and the URL decides.

    @classmethod
    def get_cache_url(cls, cache_dir: PathName | None = None) -> "CacheUrl":
        chosen = options.current()
        return cls((replace(chosen, cache_dir=os.fspath(cache_dir)) if cache_dir else chosen).location)

    def is_s3(self) -> bool:
        return self.url.startswith("s3://")


class CompileCache:
    """The files, locks and graphs of the cache at `cache_url`."""

    def __init__(self, cache_url: CacheUrl) -> None:
        self.cache_url = cache_url
        self.cache_path = options.CacheOptions(cache_dir=cache_url.url).location
        self._locks: dict[str, Lock] = {}

    @property
    def _store(self) -> Store:
        return open_store(self.cache_path)

    def _name(self, path: PathName) -> str:
        """The store's name for `path`, which must be inside the cache."""
        text, root = os.fspath(path), f"{self.cache_path}/"
        parts = [part for part in text.removeprefix(root).split("/") if part not in ("", ".")]
        if not text.startswith(root) or not parts or ".." in parts:
            raise ValueError(f"{text!r} is not a path inside the compile cache at {self.cache_path}")
        return "/".join(parts)

    def _read(self, path: PathName) -> bytes:
        if (data := self._store.read(self._name(path))) is None:
            raise FileNotFoundError(f"The compile cache has no file {os.fspath(path)}")
        return data

    def get_cache_dir_with_cache_key(self, cache_key: str) -> str:
        """The folder for `cache_key`, among those of this compiler version."""
        return f"{self.cache_path}/{self._name(f'{self.cache_path}/{release_folder()}/{cache_key}')}"

    def get_cache_dir(self, model_hash: str, compile_flags_str: str | Sequence[str]) -> str:
        """The folder of the graph that was compiled with these flags, and `model_hash` as its cache key."""
        is_json = isinstance(compile_flags_str, str) and compile_flags_str.startswith("[")
        words = json.loads(str(compile_flags_str)) if is_json else flags.split(compile_flags_str)
        return self.get_cache_dir_with_cache_key(key_of("", words, str(model_hash)))

    def exists(self, path: PathName) -> bool:
        return self._store.exists(self._name(path))

    def download_file(self, filename: PathName, dst_path: PathName) -> None:
        data = self._read(filename)
        with atomic_write(dst_path) as file:
            file.write(data)

    def download_file_to_string(self, filename: PathName, limit: int | None = None) -> str:
        return self._read(filename)[:limit].decode(errors="replace")

    def upload_file(self, cache_path: PathName, src_path: PathName) -> None:
        self._store.write(self._name(cache_path), Path(src_path).read_bytes())

    def upload_string_to_file(self, cache_path: PathName, data: str) -> None:
        self._store.write(self._name(cache_path), data.encode())

    def remove(self, path: PathName) -> None:
        self._store.remove(self._name(path))

    def hlo_acquire_lock(self, h: PathName) -> bool:
        """Take the lock of the graph at the path `h`, unless somebody holds it. Return whether we got it."""
        name = self._name(h)
        if lock := self._store.try_lock(f"{name}.lock"):
            self._locks[name] = lock
        return lock is not None

    def hlo_release_lock(self, h: PathName) -> None:
        if lock := self._locks.pop(self._name(h), None):
            lock.release()

    def get_hlos(self, failed_ok: object = False) -> tuple[set[str], ...]:
        """Return four sets of graphs: to do, locked, done and failed.

        With `failed_ok`, the failed ones also count as to do.
        """
        paths = {
            state: {entry.path(HLO) for entry in found}
            for state, found in maintenance.scan(self.cache_path).items()
        }
        paths[State.TODO] |= paths[State.FAILED] if failed_ok else set()
        return tuple(paths.values())

    def clean(self) -> None:
        maintenance.clean(self.cache_path)
        executables.clear(self.cache_path)

    def clear_locks(self) -> None:
        maintenance.clear_locks(self.cache_path)


class CompileCacheFs(CompileCache):
    cache_type = "fs"

    def get_cache_dir_with_cache_key(self, cache_key: str) -> str:
        # Callers create the folder themselves, some under a umask of 0. If that made its parents too,
        # every user could add entries to a private cache.
        if isinstance(store := self._store, FolderStore):
            store.make_folder(release_folder())
        return super().get_cache_dir_with_cache_key(cache_key)


class CompileCacheS3(CompileCache):
    cache_type = "s3"


def create_compile_cache(cache_url: CacheUrl) -> CompileCache:
    return CompileCacheS3(cache_url) if cache_url.is_s3() else CompileCacheFs(cache_url)
