"""Run a kernel's function once for each instance of its grid, and collect what it does."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.device.instance import Instance
from localneuron.errors import Source, is_internal
from localneuron.frontends.garbage import without_collections
from localneuron.frontends.nki import ast_rewrite, collectives, overloads
from localneuron.frontends.nki.core import accesses
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import Storage, Trace, activate, refuse
from localneuron.frontends.nki.language.loops import spmd_dim
from localneuron.frontends.nki.signatures import note_hint
from localneuron.kernels import ir
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.interpreter import Interpreter, one_blas_thread
from localneuron.targets.chips import Chip

differences.Matched("In simulation a kernel may return a tile in SBUF or PSUM.", "public client")


class Argument(NamedTuple):
    """A placeholder for a tensor among a call's arguments."""

    position: int
    shape: tuple[int, ...]
    format: str


class Output(NamedTuple):
    position: int


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)([map_tree(function, item) for item in tree])
    if type(tree) is dict:
        return {key: map_tree(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields") and type(tree) not in (Argument, Output):
        return type(tree)(*[map_tree(function, item) for item in tree])
    return function(tree)


@dataclass
class Call:
    """One call of a kernel, with everything that determines its recording."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    arguments: list[Argument]
    grid: tuple[spmd_dim, ...]
    chip: Chip
    options: dict[str, Any]

    def lnc_size(self, instance: Instance) -> int:
        """The physical cores in a logical one: the instance's, or the default of another target."""
        if "lnc_size" in self.options:
            return self.options["lnc_size"]
        return instance.lnc_size if self.chip is instance.chip else self.chip.lnc_sizes[0]


@dataclass
class Recording:
    """A traced kernel, with the structure of what it returns."""

    kernel: ir.Kernel
    returned: Any  # With an `Output` in place of each tensor.
    updates: dict[int, int]  # For each argument that the kernel writes to, the output that is its new value.
    reductions: dict[int, collectives.Reduction]  # By output.

    def result(self, outputs: Sequence[Any]) -> Any:
        return map_tree(lambda x: outputs[x.position] if type(x) is Output else x, self.returned)


def _layers(function: Any) -> Iterator[Any]:
    """Yield a function, and then each function that it wraps."""
    while function is not None:
        yield function
        function = (
            function.func
            if isinstance(function, functools.partial)
            else getattr(function, "__wrapped__", None)
        )


def _parameters(call: Call) -> dict[int, tuple[str, bool]]:
    """Map each tensor's position to its parameter's name, and whether that is annotated as mutable."""
    signature, found = inspect.signature(call.function), dict[int, tuple[str, bool]]()
    for name, value in signature.bind(*call.args, **call.kwargs).arguments.items():
        note = signature.parameters[name].annotation
        is_mutable = "mutable" in note if isinstance(note, str) else getattr(note, "is_mutable", False)
        leaves: list[Any] = []
        map_tree(leaves.append, value)
        found |= {leaf.position: (name, is_mutable) for leaf in leaves if type(leaf) is Argument}
    return found


class _Recorder:
    def __init__(self, call: Call, interpreter: Interpreter | None) -> None:
        self.call, self.function = call, ast_rewrite.rewritten(call.function)
        self.trace = trace = Trace(call.chip, call.options, overloads, interpreter)
        trace.grid = tuple(dim.size for dim in call.grid)
        codes = [x.__code__ for x in (*_layers(call.function), self.function) if hasattr(x, "__code__")]
        codes = [code for code in codes if not is_internal(code.co_filename)]
        trace.bodies = frozenset(codes)
        self.source = Source(codes[0].co_filename, codes[0].co_firstlineno) if codes else None
        self.parameters = _parameters(call)
        self.tensors = [self._parameter(argument) for argument in call.arguments]

    def _parameter(self, argument: Argument) -> Tensor:
        storage = Storage(self.trace, ir.HBM, argument.format, argument.shape, self.source)
        storage.label, is_mutable = self.parameters[argument.position]
        storage.is_immutable = self.call.options.get("kernel_return", False) and not is_mutable
        storage.owners = ()
        if not storage.row:
            raise KernelError(
                f"The argument `{storage.label}` of shape {listed(argument.shape)} is empty",
                cause="a kernel's tensors have at least one element",
            )
        return Tensor(storage, argument.format, 0, argument.shape, ir.dense_strides(argument.shape))

    def run(self, most_instructions: float) -> Any:
        call, trace, returned = self.call, self.trace, None
        for program in itertools.product(*map(range, trace.grid)):
            core = sum(dim.core_of(position) for dim, position in zip(call.grid, program, strict=True))
            trace.begin(program, core)
            for tensor in self.tensors:
                tensor.storage.scope = trace.scope
            args, kwargs = map_tree(
                lambda x: self.tensors[x.position] if type(x) is Argument else x, (call.args, call.kwargs)
            )
            returned = self.function(*args, **kwargs)
            trace.flush()
            collectives.check_ended(trace)
            cores = math.prod(dim.cores for dim in call.grid)
            if trace.count > most_instructions and cores == 1 and "all_reduce" not in trace.private:
                break
        return returned

    def finish(self, returned: Any) -> Recording:
        trace, outputs = self.trace, list[Tensor]()

        def output(value: Any) -> Any:
            if type(value) is not Tensor:
                return value
            if value.storage.space != ir.HBM and not trace.is_simulated:
                refuse(
                    f"Expected operand 'return' of '{self.name}' to be in address space 'hbm', but got a "
                    f"tile in '{value.storage.space}' instead.",
                    cause="a kernel's results lie in HBM. Only the simulator can return a tile",
                    fix="Store it in a tensor of nl.shared_hbm, and return that.",
                    source=value.storage.source,
                )
            outputs.append(value)
            return Output(len(outputs) - 1)

        structure, updates = map_tree(output, returned), {}
        self._check_outputs(outputs)
        for position, tensor in enumerate(self.tensors):
            if tensor.storage.is_written:
                same = [i for i, x in enumerate(outputs) if x is tensor]
                updates[position] = same[0] if same else len(outputs)
                outputs += [] if same else [tensor]
        self._check_allocation(outputs)
        if self.source:  # Nobody can act on the spills of a built-in kernel.
            trace.checker.finish()
        if loop := trace.left_early:
            trace.report_traced_once(
                "A loop of a kernel is left early",
                cause="the device traces a loop's body once, so `break` and `return` do not stop its trips",
                fix="Use a mask or an `if` on the loop's index, or nl.static_range.",
                source=loop.source,
            )
        sampling = math.prod(trace.grid) / len(trace.instances)
        inputs, results = ([accesses.untracked(trace, x) for x in each] for each in (self.tensors, outputs))
        kernel = ir.Kernel(self.name, inputs, results, trace.instances, sampling)
        return Recording(kernel, structure, updates, collectives.reductions(trace, outputs))

    @property
    def name(self) -> str:
        return next((x.__name__ for x in _layers(self.call.function) if hasattr(x, "__name__")), "kernel")

    def _check_outputs(self, outputs: list[Tensor]) -> None:
        given, returned = [x.storage for x in self.tensors], [x.storage for x in outputs]
        for position, storage in enumerate(given):
            _, is_mutable = self.parameters[position]
            if is_mutable and storage not in returned and self.call.options.get("kernel_return"):
                refuse(
                    f"Mutable kernel parameter not returned by `return` statement: `{storage.name}`",
                    cause="a framework learns of the new value only through the kernel's results",
                    fix=f"Add {storage.name} to what the kernel returns.",
                    source=self.source,
                )
        unwritten = next(
            (x for x in returned if x.space == ir.HBM and not x.is_written and x not in given), None
        )
        if not unwritten and (outputs or any(x.is_written for x in given)):
            return
        text = (
            f"Tensor `{unwritten.name}` is an output of the kernel but was never written to."
            if unwritten
            else "A tensor was either passed as an output parameter to kernel but never written to, or no "
            "output parameter was passed to the kernel at all. At least one output parameter "
            "must be provided to kernels."
        )
        cause = "no store to an output ran: a loop may have no trips, or the kernel may lack its `return`"
        fix = "Check the loops' bounds, rounding them up with math.ceil, and return the output."
        if unwritten or not (self.trace.is_simulated and self.trace.count):
            raise KernelError(
                text, cause=cause, fix=fix, source=unwritten.source if unwritten else self.source
            )
        self.trace.warn_may_refuse(text, cause=cause, fix=fix, source=self.source)

    def _check_allocation(self, outputs: list[Tensor]) -> None:
        options, trace = self.call.options, self.trace
        if options.get("enable_stack_allocator") and not options.get("skip_middle_end_transformations"):
            refuse(
                "enable_stack_allocator must be used together with skip_middle_end_transformations",
                cause="the stack allocator needs the instructions in the order in which they were written",
                fix="Add @nki.compiler.skip_middle_end_transformations.",
                source=self.source,
            )
        for hint in ("enable_stack_allocator", "skip_middle_end_transformations"):
            if options.get(hint):
                note_hint(hint)
        kept = {x.storage.source for x in outputs}
        others = [x for at, x in trace.private.get("hbm", {}).items() if at not in kept]
        if trace.direct and others:
            refuse(
                "Non IO HBM tensor is not supported in allocated NKI kernel: "
                f"{', '.join(x.name for x in others)}",
                cause="[NKI005] a kernel that allocates directly can have only inputs and outputs in HBM",
                fix="Return the tensor too, or keep it on the chip.",
                source=others[0].source,
            )


@without_collections()
def record(call: Call, most_instructions: float = math.inf) -> Recording:
    """Trace a call. After `most_instructions`, the instances so far are a sample of the whole grid."""
    recorder = _Recorder(call, None)
    with activate(recorder.trace):
        return recorder.finish(recorder.run(most_instructions))


@one_blas_thread()
def simulate(
    call: Call, arrays: Sequence[np.ndarray], keeps_fp32: bool
) -> tuple[Recording, list[np.ndarray]]:
    """Trace a call and run each instruction at once, so that a debugger or a print sees its progress."""
    interpreter = Interpreter(call.chip.infinities_become_nan, keeps_fp32, is_simulator=True)
    recorder = _Recorder(call, interpreter)
    with activate(recorder.trace):
        for tensor, array in zip(recorder.tensors, arrays, strict=True):
            interpreter.memory.lend(tensor.storage.buffer(recorder.trace), array)
        recording = recorder.finish(recorder.run(math.inf))
    for instance, instruction in ir.in_order(recording.kernel.instances):
        if instruction.op != ir.BARRIER:
            interpreter.execute(instruction, instance)
    return recording, interpreter.results(recording.kernel.outputs)
