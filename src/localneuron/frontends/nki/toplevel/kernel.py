"""`nki.jit` and the other entry points: where a kernel runs, and on how many cores and ranks."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any

import numpy as np

from localneuron import differences, settings
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError, DeviceValueError, InputError
from localneuron.frontends import support
from localneuron.frontends.garbage import without_collections
from localneuron.frontends.nki import kernel as older
from localneuron.frontends.nki.frameworks import FRAMEWORKS
from localneuron.frontends.nki.recording import Argument, Call, Recording
from localneuron.frontends.nki.recording_cache import RecordingCache
from localneuron.frontends.nki.toplevel import dtypes, tracing, versions
from localneuron.frontends.nki.toplevel.recording import TARGET, USES_RANKS, Launch, map_arguments, recorded
from localneuron.kernels import ir, replay
from localneuron.kernels.collectives import OTHER_RANKS
from localneuron.kernels.errors import KernelTypeError
from localneuron.kernels.formats import STORAGE
from localneuron.kernels.interpreter import Interpreter
from localneuron.settings import kernels as kernel_settings
from localneuron.simulations import current_simulation
from localneuron.targets import releases
from localneuron.targets.chips import TARGETS
from localneuron.targets.instances import INSTANCE_TYPES

_HOST = "host"
_LNC = differences.Refusal(
    "From 2.33, a kernel's LNC must equal its graph's (`NCC_EVRF066`). It can never be larger "
    "(`NCC_ENKI003`).",
    "manual",
    fix="Set NEURON_LOGICAL_NC_CONFIG, and remove any kernel[n] or --lnc that disagrees with it.",
)
_UNSET_LNC = differences.PossibleRefusal(
    "A kernel with no LNC of its own in a graph of LNC 2. NKI 0.8 may have changed the default from 1 to 2."
)
_OPTIONS = differences.IgnoredOption(
    "`with_schedule` and the options of the top-level `nki.jit`", "A kernel has no compiler passes to steer."
)
differences.Harmless(
    "With no target named, `nki.simulate` takes Trn2 as `nki.jit` does, and Trn3 for a kernel that needs it. "
    "The SDK's simulator always takes Trn3."
)


class MultiRankExecutionError(RuntimeError):
    """A rank of a kernel failed. `rank_failures` maps each failed rank to its error."""

    def __init__(self, rank_failures: dict[int, Exception]) -> None:
        super().__init__("\n".join(f"Rank {rank} failed: {error}" for rank, error in rank_failures.items()))
        self.rank_failures = rank_failures

    def __reduce__(self) -> tuple:
        return type(self), (self.rank_failures,)


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _to_array(value: Any) -> np.ndarray:
    """Return a host tensor's elements, in the type that holds them in a kernel."""
    storage = STORAGE[dtypes.FORMATS[dtypes.name_of(value.dtype)]]
    if _is_torch(value):
        value = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(value).view(storage)


def _to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if not hasattr(torch, array.dtype.name):  # PyTorch's only e4m3 holds all of Neuron's finite values.
        array = array.astype(STORAGE["f8E4M3FN"])
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


class _Invocation:
    """A kernel with the arguments of one call."""

    def __init__(self, kernel: "Kernel", args: tuple, kwargs: dict[str, Any], on_host: bool) -> None:
        self.tensors, self.kinds, arguments = list[Any](), set[str](), list[Argument]()

        def argument(value: Any) -> Any:
            if isinstance(value, np.ndarray) or (on_host and (_is_torch(value) or hasattr(value, "aval"))):
                kind, shape, dtype = _HOST, value.shape, value.dtype
            elif described := older.described(value):
                kind, shape, dtype = described
                if kind in FRAMEWORKS:  # Their graphs hold 64-bit values in 32 bits.
                    dtype = {"int64": "int32", "float64": "float32"}.get(np.dtype(dtype).name, dtype)
            else:
                return value
            arguments.append(Argument(len(arguments), tuple(shape), dtypes.FORMATS[dtypes.name_of(dtype)]))
            self.tensors.append(value)
            self.kinds.add(kind)
            return arguments[-1]

        args, kwargs = map_arguments(argument, (args, kwargs))
        if len(self.kinds) > 1 or self.kinds - {_HOST, *FRAMEWORKS}:
            raise KernelTypeError(
                f"Unsupported arguments for a kernel: it got {' and '.join(sorted(self.kinds))} tensors",
                cause="its tensors must all be NumPy's, all PyTorch's or all JAX's",
                fix="Pass tensors of one kind. For a constant, call nl.shared_constant in the kernel.",
            )
        version, target = versions.selected(), kernel.options.get("platform_target") or versions.target()
        target = kernel_settings.NKI_TARGETS.get(target, target)
        if target not in TARGETS or TARGETS[target].uses_neuron_cc:
            fix = f"Set {settings.INSTANCE.name}=trn2.48xlarge."
            raise DeviceError(
                f"NKI does not support the target {target!r}", cause="it needs Trainium", fix=fix
            )
        self.chosen_lnc = kernel.lnc
        if self.chosen_lnc is None and version.reads_lnc_setting and len(TARGETS[target].lnc_sizes) > 1:
            self.chosen_lnc = settings.LOGICAL_NC_CONFIG.get()
            if self.chosen_lnc is None and releases.named():
                text = "The kernel's LNC degree defaults to 1. Set NEURON_LOGICAL_NC_CONFIG."
                warnings.warn(text, stacklevel=3)
        cores = self.chosen_lnc or 1
        if cores not in TARGETS[target].lnc_sizes:
            raise DeviceValueError(
                f"LNC {cores} is not supported on {target}", cause="its cores are not paired"
            )
        has_grid = kernel.lnc is not None or cores > 1
        self.launch = Launch(kernel.func, args, kwargs, arguments, target, version, cores, has_grid)
        self._has_named_target = bool(kernel.options.get("platform_target"))

    def record(self, is_simulated: bool = False) -> Recording:
        cache = current_simulation().cache(RecordingCache)
        is_open = not (
            self._has_named_target or kernel_settings.NKI_TARGET.get() or versions.names_instance()
        )
        if is_simulated and is_open:
            # The SDK's simulator takes the newest chip, so a kernel that needs that one gets it.
            self.launch = self.launch._replace(may_need_newest=True)
        found = recorded(cache, self.launch, is_simulated)
        self.launch = self.launch._replace(target=found.kernel.memo[TARGET])
        if TARGETS[self.launch.target] is current_simulation().instance.chip:
            support.note_use("nki")
        return found

    def arrays(self) -> list[np.ndarray]:
        pairs = zip(self.tensors, self.launch.arguments, strict=True)
        return [_to_array(tensor).reshape(argument.shape or 1) for tensor, argument in pairs]

    def result(self, found: Recording, outputs: Sequence[np.ndarray]) -> Any:
        """Return the outputs as the kind of tensor that came in, and update the inputs that were written."""
        pairs = zip(outputs, found.kernel.outputs, strict=True)
        results: list[Any] = [
            np.array(x, STORAGE[y.dtype], order="C").view(dtypes.ON_HOST[y.dtype]) for x, y in pairs
        ]
        gives_torch = any(map(_is_torch, self.tensors))
        for position, output in found.updates.items():
            tensor, new = self.tensors[position], results[output].reshape(self.tensors[position].shape)
            if _is_torch(tensor):
                tensor.detach().copy_(_to_torch(new))
            elif isinstance(tensor, np.ndarray):
                tensor[...] = new.view(tensor.dtype)
        return found.result([_to_torch(x) for x in results] if gives_torch else results)

    def execution(self, found: Recording, rank: int, is_simulated: bool) -> replay.Execution:
        keeps_fp32 = is_simulated and not kernel_settings.NKI_PRECISE_FP.get()
        spreads_nan = TARGETS[self.launch.target].infinities_become_nan
        interpreter = Interpreter(spreads_nan, keeps_fp32, is_strict=True, rank=rank)
        return replay.execution(found.kernel, self.arrays(), interpreter)

    def standalone(self) -> tuple[Simulation, Call]:
        """Return a simulation that has the kernel's chip, and the call as `standalone` takes it."""
        launch, simulation = self.launch, current_simulation()
        chip, instance = TARGETS[launch.target], simulation.instance
        if not instance.chip.runs_neffs_of(chip) and not versions.names_instance():
            instance = replace(instance, type=next(x for x in INSTANCE_TYPES.values() if x.chip is chip))
        if len(instance.chip.lnc_sizes) > 1 and not simulation.cores.held:
            instance = replace(instance, chosen_lnc_size=settings.LOGICAL_NC_CONFIG.get() or launch.cores)
        if not instance.is_same(simulation.instance):
            simulation = simulation.cache(_Others).get(instance)
        # Unless the degree is configured, a kernel of one core also runs on a logical core of two.
        lnc = launch.cores if settings.LOGICAL_NC_CONFIG.get() else max(launch.cores, instance.lnc_size)
        lnc = lnc if lnc in chip.lnc_sizes else launch.cores
        options = {"target": launch.target, "lnc_size": lnc, "release": versions.release()}
        return simulation, Call(launch.function, (), {}, launch.arguments, (), chip, options)

    def tell_check(self, found: Recording) -> None:
        """Under `check`, compile a kernel that runs without a core, so that the report has its time."""
        if differences.is_checking():
            from localneuron.frontends.nki import standalone

            standalone.compiled(*self.standalone(), _in_words(found.kernel))

    def check_graph(self, found: Recording) -> None:
        if found.kernel.memo[USES_RANKS]:
            raise OTHER_RANKS.error(
                "A kernel's collectives are not built in a framework's graph",
                cause="the graph runs each rank's kernel by itself",
                fix="Try the kernel with nki.multi_rank_simulate, or call the framework's collective.",
            )
        support.note_use("nki")  # A graph runs on the instance's chip, whatever the kernel's target.
        simulation, cores = current_simulation(), self.launch.cores
        if simulation.instance.chip is not TARGETS[self.launch.target]:
            return
        graph, name = _graph_lnc(simulation), found.kernel.name
        is_checked = versions.release().checks_kernel_lnc and kernel_settings.NKI_LNC_CONSISTENCY.get()
        cause = f"the kernel is traced for LNC {cores}, and the graph is compiled for LNC {graph}"
        if cores != graph and is_checked:
            text = f"[NCC_EVRF066] The LNC degree of NKI kernel '{name}' does not match the compiler's"
            if self.chosen_lnc or self.launch.version.has_known_default_lnc:
                _LNC.refuse(text, cause=cause)
            elif releases.named():
                _UNSET_LNC.warn(text, cause=cause, fix=_LNC.fix)
        elif cores > graph:
            code = "[NCC_ENKI003] " * versions.release().checks_kernel_lnc
            _LNC.refuse(f"{code}NKI kernel '{name}' needs more cores than a logical core has", cause=cause)


def _graph_lnc(simulation: Simulation) -> int:
    from localneuron.compiler import flags

    options, _ = flags.parse_exactly(settings.CC_FLAGS.get(), target=simulation.instance.type.target)
    return options.logical_nc_config or simulation.instance.lnc_size


class _Others:
    """Simulations that differ from the process's only in their instance."""

    def __init__(self, simulation: Simulation) -> None:
        self.get = functools.cache(
            lambda instance: Simulation(
                instance, versions.release(), simulation.shapes_only, simulation.events, simulation.faults
            )
        )


class Kernel:
    """A decorated kernel. `kernel[2](...)` runs it on both cores of a logical core."""

    def __init__(self, func: Callable[..., Any], options: dict[str, Any], lnc: int | None = None) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func, self.options, self.lnc = func, options, lnc

    def __repr__(self) -> str:
        return f"<kernel {getattr(self, '__name__', self.func)}{f'[{self.lnc}]' if self.lnc else ''}>"

    def __get__(self, instance: Any, owner: Any = None) -> "Kernel":
        is_method = instance is not None and self.func.__code__.co_varnames[:1] == ("self",)
        return Kernel(MethodType(self.func, instance), self.options, self.lnc) if is_method else self

    __reduce_ex__ = older.Kernel.__reduce_ex__

    def __getitem__(self, lnc: Any) -> "Kernel":
        degree = lnc[0] if isinstance(lnc, tuple | list) and len(lnc) == 1 else lnc
        if not isinstance(degree, int | np.integer) or degree not in (1, 2):
            raise DeviceValueError(
                f"Invalid LNC degree {lnc!r}",
                cause="the brackets give the physical cores of a logical one, 1 or 2, and no launch grid",
                fix="Loop inside the kernel.",
            )
        return Kernel(self.func, self.options, int(degree))

    def with_schedule(self, edges: Any) -> "Kernel":
        """Order named instructions. Values are those of the program's order either way."""
        _OPTIONS.note("with_schedule")
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing.active():
            return self.func(*args, **kwargs)
        if kernel_settings.NKI_SIMULATOR.get():
            return _simulate(self, *args, **kwargs)
        call = _Invocation(self, args, kwargs, on_host=False)
        if call.kinds <= {_HOST}:
            return _execute(call)
        call.check_graph(found := call.record())
        return found.result(FRAMEWORKS[call.kinds.pop()].call(found, call.tensors))


def _in_words(kernel: ir.Kernel) -> ir.Kernel:
    """Return the kernel with int64 inputs and outputs as pairs of int32, which a graph does not narrow."""

    def paired(x: ir.Access) -> ir.Access:
        strides = *(2 * stride for stride in x.strides), 1
        return ir.Access(x.buffer, "i32", 2 * x.offset, (*x.shape, 2), strides) if x.dtype == "i64" else x

    if all(x.dtype != "i64" for x in kernel.inputs + kernel.outputs):
        return kernel
    inputs, outputs = list(map(paired, kernel.inputs)), list(map(paired, kernel.outputs))
    return kernel.memo.setdefault("in words", replace(kernel, inputs=inputs, outputs=outputs, memo={}))


@without_collections()
def _execute(call: _Invocation) -> Any:
    from localneuron.frontends.nki import standalone  # It brings the compiler and the executor with it.

    found = call.record()
    arrays = [x[..., None].view(np.int32) if x.dtype == np.int64 else x for x in call.arrays()]
    outputs = zip(
        standalone.execute(*call.standalone(), _in_words(found.kernel), arrays),
        found.kernel.outputs,
        strict=True,
    )
    return call.result(found, [x.view(np.int64)[..., 0] if y.dtype == "i64" else x for x, y in outputs])


def _simulate(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    call = _Invocation(kernel, args, kwargs, on_host=True)
    call.tell_check(found := call.record(is_simulated=True))
    world = sys.modules.get("torch.distributed")
    if not (found.kernel.memo[USES_RANKS] and world and world.is_initialized()):
        return call.result(found, replay.run_ranks([call.execution(found, 0, True)])[0])

    def gather(own: list[Any]) -> list[Any]:
        world.all_gather_object(offers := [None] * world.get_world_size(), own[0])
        return offers

    return call.result(found, replay.run_ranks([call.execution(found, world.get_rank(), True)], gather)[0])


def jit(fn: Any = None, **kwargs: Any) -> Any:
    """Make a kernel, which runs where its arguments are: NumPy's on a core, a framework's in its graph."""
    if fn is None:
        return functools.partial(jit, **kwargs)
    if isinstance(fn, Kernel):
        return Kernel(fn.func, fn.options | kwargs, fn.lnc)
    if not callable(fn):
        raise KernelTypeError(f"Expected a kernel function, but got {fn!r}", cause="it cannot be called")
    return Kernel(fn, kwargs)


def simulate(kernel: Any) -> Callable[..., Any]:
    """Return a function that runs a kernel on NumPy arrays or PyTorch's CPU tensors, without a core."""
    tracing.require_name("simulate", versions.selected())
    return functools.partial(_simulate, jit(kernel))


def execute(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compile a kernel and run it on a core, on NumPy arrays or PyTorch's CPU tensors."""
    tracing.require_name("execute", versions.selected())
    return _execute(_Invocation(jit(kernel), args, kwargs, on_host=True))


def _on_ranks(api: str, kernel: Any, world_size: int, inputs: Sequence[tuple[Any, Any]]) -> list[Any]:
    tracing.require_name(api, versions.selected())
    is_simulated = api == "multi_rank_simulate"
    if not 0 < world_size == len(inputs) or any(len(x) != 2 or not isinstance(x[1], dict) for x in inputs):
        raise InputError(
            f"Invalid per_rank_inputs for a world_size of {world_size}",
            cause=f"it has {len(inputs)} entries, and needs one (args, kwargs) for each rank",
            fix="Pass [((x,), {}) for x in arrays].",
        )
    calls = [_Invocation(jit(kernel), tuple(args), kwargs, on_host=True) for args, kwargs in inputs]
    found, failures = [], {}
    for rank, call in enumerate(calls):
        try:
            found.append(call.record(is_simulated))
        except Exception as error:
            failures[rank] = error
    if failures:
        raise MultiRankExecutionError(failures) from next(iter(failures.values()))
    if not is_simulated and world_size > (cores := len(calls[0].standalone()[0].instance.visible_cores)):
        fix = f"Choose a larger instance with {settings.INSTANCE.name}, or call nki.multi_rank_simulate."
        raise DeviceError(
            f"{world_size} ranks need as many cores", cause=f"the instance has {cores}", fix=fix
        )
    calls[0].tell_check(found[0])
    executions = [call.execution(found[rank], rank, is_simulated) for rank, call in enumerate(calls)]
    outputs = replay.run_ranks(executions, failed=lambda rank, error: MultiRankExecutionError({rank: error}))
    return list(map(_Invocation.result, calls, found, outputs))


def multi_rank_simulate(
    kernel: Any, *, world_size: int, per_rank_inputs: Sequence[tuple[Any, Any]]
) -> list[Any]:
    """Simulate a kernel on several ranks. Each has its `(args, kwargs)`, and gets its place in the result."""
    return _on_ranks("multi_rank_simulate", kernel, world_size, per_rank_inputs)


def multi_rank_execute(
    kernel: Any, *, world_size: int, per_rank_inputs: Sequence[tuple[Any, Any]]
) -> list[Any]:
    """Run a kernel on several ranks, each on a core of the instance."""
    return _on_ranks("multi_rank_execute", kernel, world_size, per_rank_inputs)
