"""Whose cache entries a run may use. An entry decides what a graph computes.

Every local user can write where the default cache lies, so there only this user's own entries count. Naming
a folder, even the default one, is consent to share it.
"""

import os
import stat
from functools import cache

from localneuron import differences, settings
from localneuron.compiler.cache.log import cache_log
from localneuron.targets import releases

# No real compiler has this version, so neither kind of cache entry is ever taken for the other.
VERSION_FOLDER = f"neuronxcc-{releases.selected().neuronx_cc}"

differences.Harmless(
    "The default compile cache serves only the user's own entries. In a folder that a setting names, new "
    "files follow the umask, so sharing takes its owner's consent.",
    "inferred",
)


def is_private(found: os.stat_result) -> bool:
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _own_location() -> str:
    folder = os.path.join(settings.XDG_CACHE_HOME.get(), "localneuron", "neuron-compile-cache")
    return os.path.abspath(os.path.expanduser(folder))


def is_default(location: str) -> bool:
    return location in (settings.COMPILE_CACHE_URL.default, _own_location())


def _is_safe(shared: str) -> bool:
    """Whether no other user can put entries there, or swap the folder that holds ours."""
    try:
        found = os.lstat(shared)
        if found.st_uid not in (0, os.geteuid()):
            return False
        found = os.stat(shared)
        is_guarded = found.st_mode & stat.S_ISVTX and found.st_uid in (0, os.geteuid())
        if not is_private(found) and not (is_guarded and os.access(shared, os.W_OK)):
            return False
        return is_private(os.lstat(os.path.join(shared, VERSION_FOLDER)))
    except FileNotFoundError:
        return True
    except OSError:
        return False


@cache
def _announce(shared: str, own: str) -> None:
    text = "[localneuron] Other users control %s, so the cache is %s. To share the first, name it in %s."
    cache_log.warning(text, shared, own, settings.COMPILE_CACHE_URL.name)


def default_location() -> str:
    """Neuron's own default, or a folder in the user's home if others could write to that."""
    if _is_safe(shared := settings.COMPILE_CACHE_URL.default):
        return shared
    _announce(shared, _own_location())
    return _own_location()
