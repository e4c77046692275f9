"""Trace a call of a kernel on each of its cores, and keep the result for the next such call."""

import copy
import dataclasses
import dis
import functools
import inspect
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any, NamedTuple

from localneuron import differences
from localneuron.errors import Source
from localneuron.frontends.garbage import without_collections
from localneuron.frontends.nki.recording import Argument, Output, Recording, map_tree
from localneuron.frontends.nki.recording_cache import RecordingCache, snapshot
from localneuron.frontends.nki.toplevel import dtypes, tracing, versions
from localneuron.frontends.nki.toplevel.dtypes import NAMES
from localneuron.frontends.nki.toplevel.objects import NKIObject
from localneuron.frontends.nki.toplevel.tensors import NkiTensor, Storage
from localneuron.frontends.nki.toplevel.tracing import Trace
from localneuron.kernels import ir
from localneuron.kernels.errors import NkiValidationError
from localneuron.settings import kernels as kernel_settings
from localneuron.targets.chips import CHIPS, TARGETS

USES_RANKS, TARGET = "uses ranks", "target"  # Keys of a kernel's memo.
_PRIVATE_OUTPUT = differences.PossibleRefusal(
    "A kernel of one core that returns a tensor in `nl.hbm` or `nl.private_hbm`. The reference forbids it "
    "from NKI 0.3, and the guides to optimization and scheduling do it.",
    "manual",
)


class Launch(NamedTuple):
    """One call of a kernel, with all that determines its recording."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    arguments: list[Argument]
    target: str
    version: versions.Version
    cores: int
    has_grid: bool
    may_need_newest: bool = False  # No target is named, and the call is a simulation.


def map_arguments(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `map_tree`, and also through the fields of dataclasses and of `NKIObject`s."""

    def leaf(value: Any) -> Any:
        is_record = isinstance(value, NKIObject) or dataclasses.is_dataclass(value)
        if not is_record or isinstance(value, type) or not hasattr(value, "__dict__"):
            return function(value)
        changed = copy.copy(value)
        vars(changed).update(map_tree(leaf, vars(value)))
        return changed

    return map_tree(leaf, tree)


def _refuse(text: str, cause: str, fix: str, source: Source | None) -> None:
    raise NkiValidationError(text, cause=cause, fix=fix, source=source)


def _input(trace: Trace, argument: Argument, source: Source | None) -> NkiTensor:
    shape = argument.shape or (1,)
    if 0 in shape:
        _refuse(
            f"A kernel's argument of shape {shape} is empty", "a tensor has elements", "Pass None.", source
        )
    tensor = tracing.scratch(argument.format, shape)
    return NkiTensor(
        Storage(tensor.buffer, dtypes.INPUT, "", trace.top), NAMES[argument.format], shape, tensor.strides
    )


def _outputs(trace: Trace, returned: Any) -> tuple[Any, list[ir.Access]]:
    outputs: list[ir.Access] = []

    def output(value: Any) -> Any:
        if type(value) is not NkiTensor:
            return value
        fix = "Copy the result to a tensor allocated with buffer=nl.shared_hbm, and return that."
        text, source = "A kernel's output must be in nl.shared_hbm", value.access().buffer.source
        if not dtypes.is_hbm(value.buffer) or value.is_indirect():
            _refuse(text, f"it returns {value}", fix, source)
        if not dtypes.is_shared(value.buffer) and trace.version.returns_only_shared_hbm:
            if trace.cores > 1:
                _refuse(text, f"it returns {value}, of which each of the two cores has its own", fix, source)
            cause = f"it returns {value}. AWS's reference forbids that, although some of its tutorials do it"
            fix = "Allocate it with buffer=nl.shared_hbm."
            trace.once(_PRIVATE_OUTPUT.warn, text, cause=cause, fix=fix, source=source)
        outputs.append(value.access())
        return Output(len(outputs) - 1)

    return map_tree(output, returned), outputs


def record(launch: Launch) -> Recording:
    try:
        return _record(launch)
    except tracing.NeedsNewestChip:
        pass
    return _record(launch._replace(target=CHIPS[-1].targets[0], may_need_newest=False))


@without_collections()
def _record(launch: Launch) -> Recording:
    trace = Trace(TARGETS[launch.target], launch.version, launch.cores, launch.has_grid)
    trace.may_need_newest = launch.may_need_newest
    code = getattr(inspect.unwrap(launch.function), "__code__", None)
    source = code and Source(code.co_filename, code.co_firstlineno)
    tensors = [_input(trace, argument, source) for argument in launch.arguments]
    results = []
    with tracing.activate(trace):
        for core in range(launch.cores):
            trace.begin(core)
            args, kwargs = map_arguments(
                lambda x: tensors[x.position] if type(x) is Argument else x, (launch.args, launch.kwargs)
            )
            results.append(_outputs(trace, launch.function(*args, **kwargs)))
            trace.end()
        inputs = [tensor.access() for tensor in tensors]
    trace.top.is_open = False
    structure, outputs = results[0]
    written = {x.buffer for _, each in trace.instances for instruction in each for x in instruction.dsts if x}
    updates = {}
    for position, access in enumerate(inputs):
        if access.buffer in written:
            outputs += [] if access in outputs else [access]
            updates[position] = outputs.index(access)
    visible = {x.buffer for x in (*inputs, *outputs)}
    for buffer, line in trace.scalar_tensors:
        if buffer in visible:
            cause = "scalars are loaded from and stored to a kernel's own tiles"
            _refuse("A kernel's input or output is used as a scalar", cause, "Copy it through SBUF.", line)
    kernel = ir.Kernel(getattr(launch.function, "__name__", "kernel"), inputs, outputs, trace.instances)
    kernel.is_strict = True
    kernel.memo |= {USES_RANKS: trace.uses_ranks, TARGET: launch.target}
    return Recording(kernel, structure, updates, {})


@functools.lru_cache(maxsize=1024)
def _only_read(code: CodeType) -> frozenset[str]:
    """Return the globals and closed-over variables that the code reads and never assigns."""
    used = {
        (x.opname, x.argval) for x in dis.get_instructions(code) if x.opname.endswith(("GLOBAL", "DEREF"))
    }
    return frozenset(name for _, name in used) - {name for op, name in used if op.startswith("STORE")}


def _constants(function: Any) -> Hashable:
    """Return the numbers and strings that a kernel reads from outside, such as a tile size."""
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return ()
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    values = (
        cells[name].cell_contents if name in cells else function.__globals__.get(name)
        for name in _only_read(function.__code__)
    )
    return tuple(repr(value) for value in values if isinstance(value, int | float | str))


def recorded(cache: RecordingCache, launch: Launch, is_simulated: bool) -> Recording:
    """Return the recording of `launch`. A kernel is traced once for each set of arguments.

    The SDK's simulator keeps no trace, so a simulation also follows all else that the kernel can read.
    """
    key = snapshot([launch.args, launch.kwargs, launch.function if is_simulated else None])
    if key is not None:
        switches = kernel_settings.NKI_STRICT, kernel_settings.NKI_FRONTEND, kernel_settings.NKI_PE_TRANSPOSE
        key = key, launch.function, _constants(launch.function), *launch[4:], *(x.get() for x in switches)
    return cache.kept(key, lambda: record(launch))
