"""Check that a library's private interface is still what we use it as, so that a change fails loudly.

The silent danger is a patch of a function that the library still has, but no longer calls.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from localneuron.errors import HostError


class Use(NamedTuple):
    """What we rely on in a function that we call or replace."""

    parameters: str = ""  # The names of its first parameters, which we pass or take by position.
    caller: str = ""  # A function that must reach it by name, directly or through others of its module.
    keywords: str = ""  # Parameters that we pass or take by name.


def unsupported(name: str, cause: str) -> HostError:
    library = name.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return HostError(
        f"localneuron does not work with {library} {version}",
        cause=f"{name} {cause}",
        fix=f"Install a version of {library} that localneuron supports. `localneuron doctor` names them.",
    )


def find(name: str) -> Any:
    """Return the object that has this dotted name."""
    path, _, attribute = name.rpartition(".")
    try:
        return sys.modules.get(name) or (getattr(find(path), attribute) if path else import_module(name))
    except AttributeError:
        try:
            return import_module(name)
        except ImportError:
            raise unsupported(name, "is gone") from None


def require(names: Iterable[str]) -> None:
    for name in names:
        find(name)


def check(name: str, use: Use) -> None:
    """Raise unless the named function exists, and suits `use`."""
    if (found := _parameters(name)) is not None:
        expected = use.parameters.split()
        if found[: len(expected)] != expected:
            raise unsupported(name, f"takes ({', '.join(found)}), and no longer ({', '.join(expected)})")
        if lost := set(use.keywords.split()).difference(found):
            raise unsupported(name, f"no longer takes {min(lost)}")
    if use.caller and (caller := _own_function(use.caller)) and name.rpartition(".")[2] not in _reach(caller):
        raise unsupported(name, f"is no longer called by {use.caller}")


def check_all(package: str, uses: Mapping[str, Use]) -> None:
    for name, use in uses.items():
        check(f"{package}.{name}", use)


@contextmanager
def importing_from(library: str) -> Iterator[None]:
    """Name the library if the block's imports ask it for an attribute, such as an overload, that is gone."""
    try:
        yield
    except AttributeError as error:
        owner = error.obj
        home = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
        if home.partition(".")[0] != library:
            raise
        raise unsupported(library, f"has changed: {error}") from error


def _parameters(name: str) -> list[str] | None:
    """List the parameters of the library's own function. A C++ method's leave out `self`."""
    if type(native := find(name)).__module__ == "nanobind":  # Its docstring starts with its signature.
        return re.findall(r"(\w+): ", native.__doc__.partition("\n")[0])
    if (function := _own_function(name)) is None:
        return None
    code = function.__code__
    return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _own_function(name: str) -> FunctionType | None:
    """Return the library's own Python function, or None if it is native or a program has replaced it."""
    function = inspect.unwrap(find(name))
    if not isinstance(function, FunctionType):
        return None
    home = str(function.__globals__.get("__name__"))
    return function if home.partition(".")[0] == name.partition(".")[0] else None


def _reach(function: FunctionType) -> set[str]:
    """Collect the names that a function uses, with those of the functions of its module that it names."""
    names, codes = set[str](), [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for name in set(code.co_names) - names:
            names.add(name)
            if isinstance(callee := function.__globals__.get(name), FunctionType):
                callee = inspect.unwrap(callee)
                if getattr(callee, "__globals__", None) is function.__globals__:
                    codes.append(callee.__code__)
    return names
