"""Give a module of the SDK the names and the arguments that it has in the selected release.

The releases' records list what came and went. `sdk/` exports all of it, and then calls `follow_release`.
"""

import builtins
import dis
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from localneuron import differences, errors, settings
from localneuron.simulations import current_simulation
from localneuron.targets import releases, stacks
from localneuron.targets.releases import LATEST, RELEASES

_READS = "LOAD_ATTR", "LOAD_METHOD"
_XLA_BUILD = frozenset(
    "BucketModelConfig DataParallel PartitionerConfig analyze async_load bucket_model_trace dynamic_batch "
    "experimental lazy_load move_trace_to_device multicore_context neuron_cores_context replace_weights "
    "set_multicore set_neuron_cores trace xla_impl".split()
)


class _Missing(errors.DeviceError):
    def __init__(self, text: str, *, finding: str = "removed", **details: Any) -> None:
        self.finding = finding  # Its kind in `check`.
        super().__init__(text, **details)


# Each has Python's name, which people search logs for.
class AttributeError(_Missing, builtins.AttributeError):
    pass


class ImportError(_Missing, builtins.ImportError):
    pass


class ModuleNotFoundError(ImportError, builtins.ModuleNotFoundError):
    pass


class TypeError(_Missing, builtins.TypeError):
    pass


_NO_NAME = differences.Removed(
    "A name that the release's package does not have yet, or no longer has. `hasattr` does not find it.",
    "real library",
    raises=AttributeError,
)
_NO_IMPORT = differences.Removed("An import of such a name.", "real library", raises=ImportError)
_NO_MODULE = differences.Removed("An import of such a module.", "real library", raises=ModuleNotFoundError)
_NO_ARGUMENT = differences.Removed("Such a keyword argument.", "real library", raises=TypeError)
_UNSUPPORTED = differences.Ended(
    "A call that AWS no longer supports, though its package still has it. In an installed library, which was "
    "tested against that package, it is a warning.",
    "manual",
)

_COMING_OR_GOING = {*LATEST.new_names, *LATEST.removed_names}


def _first(table: str, name: str) -> str:
    return next(row.name for row in RELEASES.values() if name in getattr(row, table))


def _absence(name: str) -> dict[str, Any] | None:
    """The cause and the fix, if the selected release lacks this name."""
    release = releases.selected()
    if name in release.removed_names:
        cause = f"{name} is gone since Neuron {_first('removed_names', name)}"
        return {"cause": cause, "fix": release.removed_names[name]}
    if name in LATEST.new_names and name not in release.new_names:
        cause = f"{name} is new in Neuron {_first('new_names', name)}, and this is {release.name}"
        return {"cause": cause, "fix": f"{LATEST.new_names[name]} Or name a later release with --release."}
    return None


def exists(name: str) -> bool:
    return _absence(name) is None


def require_module(name: str) -> None:
    if absence := _absence(name):
        _NO_MODULE.refuse(f"No module named {name!r}", **absence)


def require_argument(name: str, argument: str) -> None:
    """Call when a program passes this argument. A class does so itself, since it cannot be wrapped."""
    if absence := _absence(f"{name}({argument})"):
        _NO_ARGUMENT.refuse(
            f"{name.rpartition('.')[2]}() got an unexpected keyword argument {argument!r}", **absence
        )


def _checked(name: str, function: Callable[..., Any], arguments: list[str]) -> Callable[..., Any]:
    @wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        for argument in arguments:
            if argument in kwargs:
                require_argument(name, argument)
        if name in LATEST.unsupported_names and name in (release := releases.selected()).unsupported_names:
            source = errors.user_source()
            _UNSUPPORTED.report(
                f"Neuron {release.name} does not support {name}",
                cause=f"AWS ended its support in {_first('unsupported_names', name)}",
                fix=release.unsupported_names[name],
                is_certain=not (source and errors.is_library(source.file)),
            )
        return function(*args, **kwargs)

    return checking


def _asking_instruction() -> str:
    """The bytecode instruction for which a module's `__getattr__`, the caller, is running."""
    frame = sys._getframe(2)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def missing_from_native_build(name: str) -> NoReturn:
    """The native `torch_neuronx`'s `__getattr__`. It explains the loss of the XLA build's names."""
    text, instruction = f"module 'torch_neuronx' has no attribute {name!r}", _asking_instruction()
    target = current_simulation().instance.type.target if name in _XLA_BUILD else None
    absence = target and stacks.absence_of("torch_xla", releases.selected(), target)
    if not absence or instruction not in ("IMPORT_FROM", *_READS):
        raise builtins.AttributeError(text)
    kind: Any = AttributeError
    if instruction == "IMPORT_FROM":
        kind, text = ImportError, f"cannot import name {name!r} from 'torch_neuronx'"
    raise kind(text, cause=f"{absence.text}: {absence.cause}", fix=absence.fix, finding="ended")


def require_native_build(module: str) -> None:
    """Call first in a submodule that only the native `torch_neuronx` has."""
    if not stacks.uses_native_torch():
        raise builtins.ModuleNotFoundError(
            f"No module named {module!r}\n[localneuron] It is part of native PyTorch, which needs a later "
            f"release in {settings.RELEASE.name}, and Trn2 or Trn3.",
            name=module,
        )


def follow_release(namespace: dict[str, Any]) -> None:
    """Make a module's names follow the release. Call it last in the module, with its `globals()`."""
    module, earlier = namespace["__name__"], namespace.get("__getattr__")
    varying = {}  # These are looked up at each use, since a script may name its release after its imports.
    for short in list(namespace):
        name = f"{module}.{short}"
        arguments = [x[len(name) + 1 : -1] for x in _COMING_OR_GOING if x.startswith(f"{name}(")]
        if (arguments or name in LATEST.unsupported_names) and not isinstance(namespace[short], type):
            namespace[short] = _checked(name, namespace[short], arguments)
        if name in _COMING_OR_GOING:
            varying[short] = namespace.pop(short)
    if not varying:
        return

    def find(short: str) -> Any:
        if short not in varying and earlier:
            return earlier(short)
        text = f"module {module!r} has no attribute {short!r}"
        if short not in varying:
            raise builtins.AttributeError(text, name=short, obj=sys.modules.get(module))
        if absence := _absence(f"{module}.{short}"):
            instruction = _asking_instruction()
            if instruction == "IMPORT_FROM":
                _NO_IMPORT.refuse(f"cannot import name {short!r} from {module!r}", **absence)
            elif instruction in _READS:
                _NO_NAME.refuse(text, **absence)
            else:  # A probe, such as `hasattr`, is no finding.
                raise builtins.AttributeError(f"{text}: {absence['cause']}")
        return varying[short]

    def present() -> list[str]:
        return sorted({*namespace, *(short for short in varying if exists(f"{module}.{short}"))})

    namespace |= {"__getattr__": find, "__dir__": present}
    if "__all__" in namespace:
        namespace["__all__"] = [
            x for x in namespace["__all__"] if x not in varying or exists(f"{module}.{x}")
        ]
