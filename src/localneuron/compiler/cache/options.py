"""The cache's location and options, from `NEURON_CC_FLAGS` and `NEURON_COMPILE_CACHE_URL`.

The cache's flags never reach the compiler, and are no part of an entry's name.

An entry decides what a graph computes, and every local user can write to the default location. So the default
cache serves only this user's own entries. Naming a folder, even the default one, shares it.
"""

import argparse
import logging
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from localneuron import differences, settings
from localneuron.compiler import flags
from localneuron.compiler.cache.log import cache_log
from localneuron.compiler.cache.store import is_private
from localneuron.settings.torch_compile import NEFF_CACHE_DIR
from localneuron.targets import releases


# No real compiler has this version, so neither kind of cache entry is ever taken for the other.
def release_folder() -> str:
    return f"neuronxcc-{releases.selected().neuronx_cc}"


differences.Harmless(
    "The default compile cache serves only the user's own entries. In a folder that a setting names, new "
    "files follow the umask, so sharing takes its owner's consent.",
    "inferred",
)


_NATIVE_DEFAULT = "/tmp/neff_cache"  # Of native PyTorch, which reads neither the flags nor the variable.


def _own_location() -> str:
    folder = os.path.join(settings.XDG_CACHE_HOME.get(), "localneuron", "neuron-compile-cache")
    return os.path.abspath(os.path.expanduser(folder))


def is_default(location: str) -> bool:
    return location in (settings.COMPILE_CACHE_URL.default, _NATIVE_DEFAULT, _own_location())


def _is_safe(shared: str) -> bool:
    """Whether no other user can add entries to `shared`, or swap the folder that holds ours."""
    try:
        found = os.lstat(shared)
        if found.st_uid not in (0, os.geteuid()):
            return False
        found = os.stat(shared)
        is_guarded = found.st_mode & stat.S_ISVTX and found.st_uid in (0, os.geteuid())
        if not is_private(found) and not (is_guarded and os.access(shared, os.W_OK)):
            return False
        return is_private(os.lstat(os.path.join(shared, release_folder())))
    except FileNotFoundError:
        return True
    except OSError:
        return False


@cache
def _log_location(shared: str, own: str, variable: str) -> None:
    text = "[localneuron] Other users control %s, so the cache is %s. To share the first, name it in %s."
    cache_log.warning(text, shared, own, variable)


def default_location(is_native: bool = False) -> str:
    """Neuron's own default, or a folder in the user's home if others could write to that."""
    if _is_safe(shared := _NATIVE_DEFAULT if is_native else settings.COMPILE_CACHE_URL.default):
        return shared
    _log_location(shared, _own_location(), (NEFF_CACHE_DIR if is_native else settings.COMPILE_CACHE_URL).name)
    return _own_location()


_DEFAULT_SIZE = 100 * 10**9
_DEFAULT_DAYS = 30
# Older releases kept the cache in this subfolder of `--cache_dir`.
_OLD_SUBFOLDER = "neuron-compile-cache"

differences.Matched("`--cache_dir=X` means `X`, unless an older release's `X/neuron-compile-cache` exists.")
differences.Matched(
    "Cache entries are evicted only under `--cache_size` or `--cache_ttl`, which Neuron has dropped."
)


@dataclass(frozen=True)
class CacheOptions:
    cache_dir: str | None = None
    cache_size: int | None = None
    cache_ttl: int | None = None
    no_cache: bool = False
    retry_failed_compilation: bool = False
    log_level: int = logging.INFO
    dump: str | None = None
    is_native: bool = False

    @property
    def is_named(self) -> bool:
        variable = "" if self.is_native else os.environ.get(settings.COMPILE_CACHE_URL.name, "")
        return bool(self.cache_dir or variable.strip())

    @property
    def location(self) -> str:
        """The cache's absolute path or URL."""
        if not self.is_named:
            return default_location(self.is_native)
        given = self.cache_dir or settings.COMPILE_CACHE_URL.get()
        if "://" in given and not given.startswith("file://"):
            return given.rstrip("/")
        folder = os.path.abspath(os.path.expanduser(given.removeprefix("file://")))
        older = os.path.join(folder, _OLD_SUBFOLDER)
        return older if self.cache_dir and os.path.isdir(older) else folder

    @property
    def limits(self) -> tuple[int, int] | None:
        """The size limit in bytes and the days for which a used entry is kept, or None for no eviction."""
        size, days = self.cache_size, self.cache_ttl
        if size is None and days is None:
            return None
        return _DEFAULT_SIZE if size is None else size, _DEFAULT_DAYS if days is None else days


@cache
def _parser() -> flags.Parser:
    parser = flags.Parser(allow_abbrev=False, add_help=False, argument_default=argparse.SUPPRESS)
    for flag in flags.CACHE_FLAGS:
        parser.add_argument(*flag.names, **flag.keywords)
    return parser


def separate(words: Sequence[str]) -> tuple[CacheOptions, list[str]]:
    """Split `words` into the cache's options and the words that are left for the compiler."""
    given, rest = _parser().parse_known_args(list(words))
    return CacheOptions(**vars(given)), rest


def current() -> CacheOptions:
    return separate(settings.CC_FLAGS.get())[0]
