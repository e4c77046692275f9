"""The kernel decorators, and the `Kernel` that they return. They stack, and the outermost sets the mode."""

import difflib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from localneuron import differences, settings
from localneuron.errors import DeviceError
from localneuron.frontends.nki import ast_rewrite, collectives, recording
from localneuron.frontends.nki.core import dtypes, trace
from localneuron.frontends.nki.frameworks import FRAMEWORKS
from localneuron.frontends.nki.language.loops import spmd_dim
from localneuron.frontends.nki.recording import Argument, Call, Recording, map_tree
from localneuron.frontends.nki.recording_cache import RecordingCache
from localneuron.frontends.nki.typing import TensorSpec
from localneuron.kernels.errors import KernelError, KernelTypeError, KernelValueError, listed
from localneuron.settings import kernels as kernel_settings
from localneuron.simulations import current_simulation
from localneuron.targets.chips import TARGETS

_MODES = ("auto", "baremetal", "benchmark", "jax", "profile", "simulation", "torchxla", "trace")
_NUMPY = "numpy"
_TARGET_FLAG = r"--target[=\s'\",]+(\w+)"
_OPTIONS = frozenset(
    "additional_compile_opt artifacts_dir debug_kernel enable_out_of_bound_check enable_stack_allocator "
    "experimental_flags force_auto_alloc iters kernel_return mode num_execs overwrite platform_target "
    "profile_nth save_neff_name save_trace_name show_compiler_tb skip_middle_end_transformations warmup "
    "working_directory".split()
)

_NARROWED = differences.PossibleRefusal("A kernel's 64-bit argument, which we convert to 32 bits.")
_NO_SUCH_CORES = differences.PossibleRefusal("`nl.nc` for more physical cores than a logical core has.")
_EMPTY_GRID = differences.PossibleRefusal(
    "A grid with an axis of 0. It runs one instance, as a kernel in AWS's samples expects.", "public client"
)
_UNKNOWN_OPTION = differences.PossibleRefusal("An unknown option of `nki.jit` or another kernel decorator.")
_COMPILER_OPTIONS = differences.IgnoredOption(
    "A kernel's `additional_compile_opt`, but for `--target`", "A kernel has no compiler passes to steer."
)
differences.Harmless(
    "`debug_kernel` and `show_compiler_tb` add no output, and bounds are checked whatever "
    "`enable_out_of_bound_check` says."
)
differences.Matched(
    "`nki.simulate_kernel` keeps on-chip tiles of bf16, FP8 and tf32 in fp32, as the SDK's simulator does. "
    "On a core they are rounded.",
    "manual",
)
differences.NotBuilt(
    "`neuronxcc.nki`'s `compiler.backends`, and the private kernels "
    "that optimum-neuron does not call; its `docs`, but for LayerNorm; `FrameworkKernel`",
    "The import fails. They are the compiler's internals and samples, outside its API reference.",
)


class Kernel:
    """A decorated kernel. `kernel(...)` runs one instance, and `kernel[4, 2](...)` runs a grid."""

    def __init__(
        self,
        func: Callable[..., Any],
        options: dict[str, Any],
        grid: tuple[spmd_dim, ...] = (),
        parent: Any = None,
    ) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func, self.options, self.grid, self._parent = func, options, grid, parent
        self.benchmark_result: Any = None

    @classmethod
    def of(cls, func: Any, **options: Any) -> "Kernel":
        if not callable(func):
            raise KernelTypeError(
                f"Expected a kernel function, but got {func!r}", cause="it cannot be called"
            )
        if options.get("mode", "auto") not in _MODES:
            raise KernelValueError(
                f"Unsupported mode {options['mode']!r}", cause=f"it must be one of {_MODES}"
            )
        if isinstance(func, Kernel):
            return cls(func.func, func.options | options, func.grid)
        return cls(func, options)

    def __get__(self, instance: Any, owner: Any = None) -> "Kernel":
        """Bind a kernel that is a method. A kernel that is merely a class's attribute stays unbound."""
        if instance is None:
            return self
        if not isinstance(instance, type) and list(inspect.signature(self.func).parameters)[:1] != ["self"]:
            return self
        bound = Kernel(MethodType(self.func, instance), self.options, self.grid, self)
        bound.benchmark_result = self.benchmark_result
        return bound

    def recorded_state(self) -> Any:
        """Return what the recording cache compares."""
        return self.func, self.options, self.grid

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle by name. The function itself cannot be, since its name now refers to the kernel."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else object.__reduce_ex__(self, protocol)

    def __repr__(self) -> str:
        grid = listed([dim.size for dim in self.grid]) if self.grid else ""
        return f"<kernel {getattr(self, '__name__', self.func)}{grid}>"

    def __getitem__(self, grid: Any) -> "Kernel":
        try:
            dims = tuple(map(spmd_dim, grid if isinstance(grid, tuple | list) else [grid]))
        except TypeError:
            dims = (spmd_dim(-1),)
        if any(dim.size < 0 for dim in dims):
            raise KernelValueError(
                f"Invalid SPMD grid {grid!r}", cause="each axis must be a positive integer"
            )
        if any(dim.size == 0 for dim in dims):
            cause = "the device may refuse it, or run one instance, as we do"
            _EMPTY_GRID.warn("An axis of a kernel's grid is 0", cause=cause, fix="Round the grid's sizes up.")
            dims = tuple(dim if dim.size else spmd_dim(1) for dim in dims)
        return Kernel(self.func, self.options, dims, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace.active():
            if self.grid:
                sizes = ",".join(str(dim.size) for dim in self.grid)
                raise KernelError(
                    f"Calling kernel with spmd grid ({getattr(self, '__name__', 'kernel')}[{sizes}]) inside "
                    "another kernel is not supported",
                    cause="only the outermost kernel is launched, and those that it calls are inlined",
                    fix="Call it without the grid, in a loop.",
                )
            return trace.inlined(ast_rewrite.rewritten(self.func), args, kwargs)
        tensors, kinds, call = self._call(args, kwargs)
        _check_options(self.options)
        mode = self._mode(kinds)
        if mode == "simulation":
            found, outputs = recording.simulate(call, _arrays(tensors), kernel_settings.NKI_FP32.get())
            return _on_host(found, outputs, tensors)
        simulation = current_simulation()
        _check_cores(call, call.lnc_size(simulation.instance))
        if mode in FRAMEWORKS:
            found = simulation.cache(RecordingCache).get(call)
            if mode != "torchxla":
                _check_alone(found)
            return found.result(FRAMEWORKS[mode].call(found, tensors))
        from localneuron.frontends.nki import standalone  # It brings the compiler and the executor with it.

        if mode == "baremetal":
            found = simulation.cache(RecordingCache).get(call)
            outputs = standalone.execute(simulation, call, found.kernel, _arrays(tensors))
            return _on_host(found, outputs, tensors)
        found, result = standalone.measure(simulation, call, prints=mode == "benchmark")
        kernel: Any = self
        while kernel is not None:
            kernel.benchmark_result, kernel = result, kernel._parent
        return found.result([np.zeros(x.shape, dtypes.SHOWN[x.dtype]) for x in found.kernel.outputs])

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> tuple[list[Any], set[str], Call]:
        tensors, kinds, arguments = list[Any](), set[str](), list[Argument]()

        def argument(value: Any) -> Any:
            if (found := described(value)) is None:
                return value
            kind, shape, dtype = found
            if np.dtype(dtype) in dtypes.NARROWED:
                _NARROWED.warn(
                    f"A kernel's argument of type {np.dtype(dtype)} is converted to "
                    f"{dtypes.SHOWN[dtypes.name_of(dtype)]}",
                    cause="the engines do not have its type, and the device may refuse it",
                    fix="Convert it before the call.",
                )
            arguments.append(Argument(len(tensors), tuple(shape), dtypes.name_of(dtype)))
            tensors.append(value)
            kinds.add(kind)
            return arguments[-1]

        args, kwargs = map_tree(argument, (args, kwargs))
        options = self.options | {"target": _target(self.options)}
        return (
            tensors,
            kinds,
            Call(self.func, args, kwargs, arguments, self.grid, TARGETS[options["target"]], options),
        )

    def _mode(self, kinds: set[str]) -> str:
        mode = self.options.get("mode", "auto")
        if mode in ("auto", "trace"):
            mode = next((kind for kind in kinds if kind in FRAMEWORKS), "baremetal")
        if mode == "torchxla" and mode not in FRAMEWORKS:
            raise DeviceError(
                "No XLA device is set up", cause="torch_xla has not been imported", fix="Import it."
            )
        if mode == "jax":
            _start_jax()
        if mode not in ("benchmark", "profile") and kinds - {mode if mode in FRAMEWORKS else _NUMPY}:
            raise KernelTypeError(
                f"Unsupported arguments for a kernel in the mode '{mode}': it got "
                f"{' and '.join(sorted(kinds))} tensors",
                cause="simulation and baremetal take NumPy arrays, and a framework its own tensors. Only "
                "nki.benchmark and nki.profile take tensors without data",
                fix="Pass tensors of one kind.",
            )
        return mode


def _check_options(options: dict[str, Any]) -> None:
    for name in options.keys() - _OPTIONS:
        close = difflib.get_close_matches(name, _OPTIONS, 1)
        _UNKNOWN_OPTION.warn(
            f"A kernel's decorator has no option '{name}', which is ignored",
            cause="the SDK's reference does not list it",
            fix=f"Did you mean {close[0]}=?" if close else "Leave it out.",
        )
    if re.sub(_TARGET_FLAG, "", options.get("additional_compile_opt") or "").strip(" '\","):
        _COMPILER_OPTIONS.note("additional_compile_opt")


def _start_jax() -> None:
    """Start JAX's platforms, since its front end registers only then, and JAX may be tracing already."""
    if "jax" not in FRAMEWORKS:
        importlib.import_module("jax").devices()
    if "jax" not in FRAMEWORKS:
        raise DeviceError(
            "JAX has no neuron platform in this process",
            cause="JAX_PLATFORMS leaves it out, or the process uses Neuron through PyTorch",
            fix="Set JAX_PLATFORMS=neuron,cpu, or pass NumPy arrays.",
        )


def described(value: Any) -> tuple[str, Any, Any] | None:
    """Return a tensor's kind, shape and dtype, and None for any other argument."""
    if isinstance(value, np.ndarray):
        return _NUMPY, value.shape, value.dtype
    if isinstance(value, TensorSpec):
        return "data-less", value.shape or (), np.float32 if value.dtype is None else value.dtype
    if hasattr(value, "aval"):
        _start_jax()
    for mode, framework in FRAMEWORKS.items():
        if found := framework.describe(value):
            return mode, *found
    if hasattr(value, "is_xla"):
        raise DeviceError(
            f"Input tensor is not an XLA tensor: {value.type()}",
            cause="a kernel takes PyTorch's tensors only on the xla device",
            fix="Move it with .to(xm.xla_device()), or pass a NumPy array.",
        )
    return None


def _target(options: dict[str, Any]) -> str:
    flags = f"{' '.join(settings.CC_FLAGS.get())} {options.get('additional_compile_opt') or ''}"
    named = re.findall(_TARGET_FLAG, flags)
    target = options.get("platform_target") or (
        named[-1] if named else current_simulation().instance.type.target
    )
    if target not in TARGETS:
        raise DeviceError(
            f"NKI does not support the target {target or 'inf1'!r}",
            cause=f"kernels run on {', '.join(TARGETS)}",
            fix=f"Set {settings.INSTANCE.name} to one of those types, or pass platform_target.",
        )
    return target


def _check_cores(call: Call, size: int) -> None:
    wanted = np.prod([dim.cores for dim in call.grid])
    if wanted > size:
        _NO_SUCH_CORES.warn(
            f"The grid asks for {wanted} physical cores, but a logical core here has {size}",
            cause="nl.nc shards a kernel only on Trn2, and the device may refuse it. "
            "Here it runs on one core",
            fix=f"Set {settings.INSTANCE.name}=trn2.48xlarge, or leave nl.nc out.",
        )


def _arrays(tensors: list[np.ndarray]) -> list[np.ndarray]:
    return [dtypes.stored(np.asarray(tensor)) for tensor in tensors]


def _check_alone(found: Recording) -> None:
    if found.reductions:
        raise collectives.UNBUILT.error(
            "nccl is not built here", cause="only PyTorch's kernels have other ranks"
        )


def _on_host(found: Recording, outputs: list[np.ndarray], tensors: list[np.ndarray]) -> Any:
    _check_alone(found)
    pairs = zip(outputs, found.kernel.outputs, strict=True)
    arrays = [np.array(x, order="C").view(dtypes.SHOWN[access.dtype]) for x, access in pairs]
    for position, output in found.updates.items():
        tensors[position][...] = arrays[output]
    return found.result(arrays)


def _decorator(func: Any, options: dict[str, Any]) -> Any:
    return functools.partial(Kernel.of, **options) if func is None else Kernel.of(func, **options)


def jit(func: Any = None, mode: str = "auto", **kwargs: Any) -> Any:
    """Make a kernel, which runs where its arguments are: NumPy's on a core, a framework's in its graph."""
    return _decorator(func, {"mode": mode, "kernel_return": mode != "trace", **kwargs})


def baremetal(kernel: Any = None, **kwargs: Any) -> Any:
    """Make a kernel that is compiled and run on a core by itself, on NumPy arrays."""
    return _decorator(kernel, {**kwargs, "mode": "baremetal"})


def benchmark(kernel: Any = None, **kwargs: Any) -> Any:
    """Make a kernel that only predicts its latency, which it prints and keeps in `benchmark_result`."""
    return _decorator(kernel, {**kwargs, "mode": "benchmark"})


def profile(func: Any = None, **kwargs: Any) -> Any:
    """Make a kernel that writes its NEFF, its predicted profile and a JSON report to `working_directory`."""
    defaults = {"save_neff_name": "file.neff", "save_trace_name": "profile.ntff"}
    return _decorator(func, {**defaults, **kwargs, "mode": "profile"})


def traced(func: Any = None, grid: Any = None, **kwargs: Any) -> Any:
    """Make a kernel for others to call, or one that writes its results to its arguments."""
    if func is None:
        return functools.partial(traced, grid=grid, **kwargs)
    kernel = Kernel.of(func, **{"mode": "trace", "kernel_return": False, **kwargs})
    return kernel if grid is None else kernel[grid]


def simulate_kernel(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel on NumPy arrays, without a core. Only here does `nl.device_print` print."""
    if isinstance(kernel, functools.partial):
        return simulate_kernel(kernel.func, *kernel.args, *args, **kernel.keywords | kwargs)
    return Kernel.of(kernel, mode="simulation")(*args, **kwargs)
