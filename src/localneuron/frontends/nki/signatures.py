"""Check the arguments of `nki.language` and `nki.isa` functions: their keywords, and the values of `op=`."""

import difflib
import functools
import inspect
from collections.abc import Callable, Container
from typing import Any, TypeVar

from localneuron import differences
from localneuron.frontends.nki.core.trace import current
from localneuron.kernels.errors import KernelError, KernelTypeError

Result = TypeVar("Result")

_SIGNATURE = differences.Refusal(
    "A parameter that the SDK's reference makes keyword-only cannot be passed by position, and `dma_copy` "
    "and `local_gather` take no other keywords.",
    "manual",
    raises=KernelTypeError,
)
_UNKNOWN = differences.PossibleRefusal(
    "A keyword that a function of `nki.language` or `nki.isa` does not know. The SDK's take `**kwargs`, so "
    "the device may ignore it, as we do.",
    "manual",
)
_HINTS = differences.IgnoredOption(
    "A loop's `directives` and `precise_schedule`; `max_free_vec_size`; an instruction's `buffer`; "
    "`dge_mode`; `parallel_reduce` and `asynchronous` of `nl.all_reduce`; "
    "`skip_middle_end_transformations` and `enable_stack_allocator`",
    "They steer the compiler's schedule, and the predicted one is the same without them.",
)
differences.Harmless("The `name` of a tensor or an instruction is not kept. Profiles show its source line.")
_HINT_NAMES = frozenset({"buffer", "directives", "max_free_vec_size", "precise_schedule"})


def note_hint(option: str) -> None:
    trace = current()
    if trace.is_first(option, source := trace.source()):
        _HINTS.note(option, source)


def api(function: Callable[..., Result], takes_others: bool = True) -> Callable[..., Result]:
    """Check a call against `function`'s signature, which leaves out the SDK's `**kwargs`."""
    parameters = inspect.signature(function).parameters
    known, names = frozenset(parameters), list(parameters)
    kinds = [parameter.kind for parameter in parameters.values()]
    is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    most = 2**30 if is_variadic else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)

    def drop(keyword: str, value: Any) -> None:
        close = difflib.get_close_matches(keyword, names, 1)
        fix = f"Did you mean {close[0]}=?" if close else "Leave it out."
        cause = f"its parameters are {', '.join(names)}"
        if keyword == "name":
            return
        if not takes_others:
            text = f"{checked.__name__}() got an unexpected keyword argument '{keyword}'"
            current().once(_SIGNATURE.refuse, text, cause=cause, fix=fix)
        elif keyword not in _HINT_NAMES:
            text = f"'{checked.__name__}' has no parameter '{keyword}', which is ignored"
            current().once(_UNKNOWN.warn, text, cause=cause, fix=fix)
        elif value:
            note_hint(keyword)

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Result:
        if most < len(args) <= len(names):
            current().once(
                _SIGNATURE.refuse,
                f"{checked.__name__}() takes {most} positional arguments but {len(args)} were given",
                cause=f"'{names[most]}' and the parameters after it are keyword-only",
                fix=f"Write {names[most]}=.",
            )
            args, options = args[:most], dict(zip(names[most:], args[most:], strict=False)) | options
        if options and not known.issuperset(options):
            for keyword in [keyword for keyword in options if keyword not in known]:
                drop(keyword, options.pop(keyword))
        return function(*args, **options)

    return checked


closed_api = functools.partial(api, takes_others=False)


_ALIASES = {
    "absolute": "abs", "all": "logical_and", "amax": "maximum", "amin": "minimum", "any": "logical_or",
    "expit": "sigmoid", "identity": "copy", "max": "maximum", "min": "minimum", "mul": "multiply",
    "prod": "multiply", "remainder": "mod", "sub": "subtract", "sum": "add", "true_divide": "divide",
    "truediv": "divide",
}  # fmt: skip


def operator_name(op: Any, legal: Container[str], parameter: str, api: str) -> str:
    """Return the name of the NumPy or NKI function `op`, which must be among `legal`."""
    name = getattr(op, "__name__", repr(op))
    if _ALIASES.get(name, name) not in legal:
        raise KernelError(
            f"Unsupported operator '{name}' for parameter '{parameter}' of '{api}'",
            cause=f"it takes {', '.join(sorted(legal))}",  # type: ignore[call-overload]
            fix="Use one of those, from nki.language or NumPy.",
        )
    return _ALIASES.get(name, name)
