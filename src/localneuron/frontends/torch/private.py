"""Everything that we need from PyTorch's private API, which changes between releases."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch._decomp
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import Tensor

from localneuron import interfaces
from localneuron.errors import NotBuiltError

# What is looked up only when a function is called, here and under `native/`. The rest fails by itself.
_NATIVE_NAMES = """
    DisableTorchFunction ListType ModuleDict ScriptModule TensorType.get _AutoDispatchBelowADInplaceOrView
    _DisableTorchDispatch _ExcludeDispatchKeyGuard _acc.register_python_privateuseone_device_guard
    _autograd._get_sequence_nr _create_function_from_graph _current_autograd_node _current_graph_task_id
    _dispatch_get_registrations_for_dispatch_key _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key
    _dispatch_tls_is_dispatch_key_included _dispatch_tls_set_dispatch_key_included
    _distributed_c10d._create_work_from_future _get_schema _jit_pass_inline _len_torch_function_stack
    _profiler._ExperimentalConfig _profiler._RecordFunctionFast _set_conj _set_neg
    _should_allow_numbers_as_tensors _storage_Use_Count
    _are_functorch_transforms_active _autograd._top_saved_tensors_default_hooks
    _is_torch_function_mode_enabled _len_torch_dispatch_stack
"""
_PYTHON_NAMES = """
    Tensor._base Tensor._lazy_clone Tensor._make_subclass Tensor._make_wrapper_subclass Tensor._use_count
    Tensor._version UntypedStorage._cdata UntypedStorage._swap_data_ptr_ _disable_dynamo
    _jit_internal.createResolutionCallbackFromEnv autograd.Variable._execution_engine.queue_callback
    autograd.forward_ad._current_level jit._recursive.create_script_module jit._recursive.wrap_cpp_module
    jit._trace._trace_module_map serialization._serialization_tls.map_location
"""
interfaces.require(f"torch._C.{name}" for name in _NATIVE_NAMES.split())
interfaces.require(f"torch.{name}" for name in _PYTHON_NAMES.split())

_C: Any = torch._C

Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket

DISPATCH_KEY = "XLA"
DEVICE = torch.device("xla", 0)

to_dlpack: Callable[[Tensor], Any] = _C._to_dlpack
from_dlpack: Callable[[Any], Tensor] = _C._from_dlpack


def onednn_matmul(x: Tensor, y: Tensor) -> Tensor:
    """Multiply two fp32 matrices with oneDNN, which only some builds of PyTorch have."""
    return torch.ops.mkldnn._linear_pointwise.default(x, y.t(), None, "none", [], "")


DECOMPOSITIONS: Mapping[Any, Callable[..., Any]] = torch._decomp.decomposition_table
MODULE_CALL_CODE = torch.nn.Module._call_impl.__code__


# The device

_XLA_TYPE = _C._autograd.DeviceType.XLA


class _Guard(_C._acc.DeviceGuard):
    def type_(self) -> Any:
        return _XLA_TYPE


_guard = _Guard()


def register_device() -> None:
    """Give `DeviceType::XLA` a device guard.

    Python can register a guard only for PrivateUse1, so it is registered there and moved. Renaming
    PrivateUse1 to "xla" instead aborts in ordinary use.
    """
    name = "libc10.dylib" if sys.platform == "darwin" else "libc10.so"
    c10 = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", name))
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    borrowed = int(_C._autograd.DeviceType.PrivateUse1)
    previous, guards[borrowed] = guards[borrowed], None
    _C._acc.register_python_privateuseone_device_guard(_guard)
    guards[int(_XLA_TYPE)], guards[borrowed] = guards[borrowed], previous


class _Seed(Tensor):
    """A wrapper subclass, which is the only way to make a tensor on a device that has no allocator."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Op, *_: Any) -> Any:  # type: ignore[override]
        raise AssertionError(op)


_make_wrapper: Any = Tensor._make_wrapper_subclass


def data_less_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, strides: Any = None, offset: int | None = None
) -> Tensor:
    """Make a device tensor that has a shape and a dtype, and no memory. An `offset` needs `strides`."""
    with _C._DisableTorchDispatch():
        return _make_wrapper(_Seed, shape, strides, offset, None, dtype, torch.strided, DEVICE).data


_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)


def metadata_kernel(op: Op) -> Callable[..., Any]:
    """Return the CPU kernel of an operator that changes only sizes and strides, and so suits any device."""
    return partial(op._handle.redispatch_boxed, _CPU_KEYS)


def with_flags_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Mark `tensor`, which is new, as conjugated and negated if `model` is."""
    if model.is_conj() or model.is_neg():
        _C._set_conj(tensor, model.is_conj())
        _C._set_neg(tensor, model.is_neg())
    return tensor


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Return the tensor's count of in-place writes. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


# Operators


class MissingOp:
    """An ATen operator that this PyTorch lacks. No program can call it, so a table may as well name it."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, overload: str) -> "MissingOp":
        if overload.startswith("__"):
            raise AttributeError(overload)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotBuiltError(f"This needs aten::{self.__name__}, which PyTorch {torch.__version__} lacks")

    def overloads(self) -> list[str]:
        return []


class _Aten:
    """`torch.ops.aten`, but an operator that PyTorch has removed does not break the import that names it.

    A removed overload does, with the error of `interfaces.importing_from`.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not hasattr(torch.ops.aten, name):
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(torch.ops.aten, name, None) or MissingOp(name))


aten: Any = _Aten()


def schema(op: Op) -> Any:
    return op._schema


@cache
def base_name(op: Op) -> str:
    """Return the operator's name without its namespace, its overload or an in-place underscore."""
    name = op._schema.name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def by_name(op: Op, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Map a call's arguments to their names. The dispatcher leaves out those that have their default."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def written(op: Op, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    """List the tensors that a call writes to."""
    if not op._schema.is_mutable:
        return []
    given = by_name(op, args, kwargs)
    values = (given.get(argument.name) for argument in op._schema.arguments if argument.is_write)
    return [x for value in values for x in (value if isinstance(value, list) else [value]) if x is not None]


def find_op(name: str) -> Op:
    """Look an operator up by its qualified name, such as `aten::add.Tensor`."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def callable_of(op: Op) -> Callable[..., Any]:
    """Return what calling the operator calls, which saves a frame of Python."""
    return op._op


def takes_numbers_as_tensors(op: Op) -> bool:
    return _C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)


def explicit_composites() -> list[str]:
    """List the operators, other than views, whose composite kernel would take priority over our fallback."""
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    names = {name for key in keys for name in _C._dispatch_get_registrations_for_dispatch_key(key)}
    return sorted(name for name in names if name.startswith("aten::") and not _is_view_or_implicit(name))


def _is_view_or_implicit(name: str) -> bool:
    base, _, overload = name.partition(".")
    returns = _C._get_schema(base, overload).returns
    return has_kernel(name, "CompositeImplicitAutograd") or any(
        value.alias_info and not value.alias_info.is_write for value in returns
    )


def has_kernel(name: str, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(name, key)


def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """Return PyTorch's device-independent kernel, which is written in terms of other operators."""
    if not _C._dispatch_has_kernel(op.name()) or not has_kernel(op.name(), "CompositeExplicitAutograd"):
        return None
    # No kernel is registered for the IPU's key, so the composite is what it resolves to.
    keys = _C.DispatchKeySet(_C.DispatchKey.IPU)
    return lambda *args, **kwargs: op.redispatch(keys, *args, **kwargs)


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as its parts, as PyTorch does on a device that has no kernel for it."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Turn off autograd, autocast and torch function modes, for our own tensor work inside a kernel."""
    with torch.no_grad(), _C.DisableTorchFunction(), _C._DisableAutocast():
        yield


@contextmanager
def below_autograd() -> Iterator[None]:
    """Like `plain_dispatch`, for a kernel that calls its own operator again, which must count one write."""
    with _C._AutoDispatchBelowADInplaceOrView(), _C.DisableTorchFunction(), _C._DisableAutocast():
        yield


without_autocast = _C._DisableAutocast


def show_to_cuda_autocast(is_shown: bool) -> bool:
    """Set whether CUDA's autocast sees this thread's operators, and return the previous setting."""
    key = _C.DispatchKey.AutocastCUDA
    before = _C._dispatch_tls_is_dispatch_key_included(key)
    _C._dispatch_tls_set_dispatch_key_included(key, is_shown)
    return before


can_share_variable: Callable[[Tensor, Tensor], bool] = torch._has_compatible_shallow_copy_type


def spare_meta_kernels_dynamo() -> None:
    """Keep meta kernels from importing Dynamo, which takes over a second, only to switch it off."""

    def spare(wrapper: Any) -> None:
        function = wrapper.__closure__[wrapper.__code__.co_freevars.index("fn")].cell_contents

        def call(*args: Any, **kwargs: Any) -> Any:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            vars(function).pop("__dynamo_disable", None)
            return wrapper(*args, **kwargs)

        vars(function).setdefault("__dynamo_disable", call)  # Where the wrapper keeps what it calls.

    disabling = torch._disable_dynamo(print).__code__
    tables: Any = torch._decomp.global_decomposition_table.values()
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("torch._refs")]
    pending, seen = [value for table in (*tables, *modules) for value in table.values()], set()
    while pending:
        if type(each := pending.pop()) is FunctionType and each not in seen:
            seen.add(each)
            if each.__code__ is disabling:
                spare(each)
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    pending.append(cell.cell_contents)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from tracing a hook of ours, without importing Dynamo now."""
    return torch._disable_dynamo(function)


def is_intercepted() -> bool:
    """Whether a mode, a transform, a hook or anomaly detection must see each operator of this thread."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._autograd._top_saved_tensors_default_hooks(True)
        or torch.autograd.forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def newest_autograd_number() -> int:
    """Return the sequence number of the autograd node that this thread made last."""
    return _C._autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """Return the sequence number of the running autograd node, or None in a Python `backward`."""
    node = _C._current_autograd_node()
    is_own = node is None or isinstance(node, torch.autograd.function.BackwardCFunction)
    return None if is_own else node._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def finished_work(tensors: list[Tensor]) -> Any:
    """Return the `Work` of a collective that has already finished."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return _C._distributed_c10d._create_work_from_future(future)


def inert_backend(rank: int, size: int) -> Any:
    """Make a C++ backend for a process group to hold. It connects to nothing."""
    return _C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def backend_of(boxed_group: Any, device: torch.device) -> Any:
    """Return the backend for a device, of a process group as an operator's kernel gets it."""
    return _C._distributed_c10d.ProcessGroup.unbox(boxed_group)._get_backend(device)


def make_plugin_default(group: Any) -> None:
    group._set_default_backend(group.BackendType.CUSTOM)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def kernel_for(op: Op, key: str) -> Callable[..., Any]:
    """Return an operator's present kernel, which stays callable when another replaces it."""
    kernel, keys = torch.library.get_kernel(op, key), _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


def gloo_group(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """Make a Gloo group that `torch.distributed` does not know, and that listens on `host` alone."""
    gloo = _C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, timeout
    return gloo(store, rank, size, options)


# Tracing


def module_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """Return the module's own parameters and buffers, as mappings that can be written to."""
    return module._parameters, module._buffers


def children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Like `named_children`, but list a shared child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


# TorchScript


def script_without_methods(module: torch.nn.Module) -> Any:
    """Make a ScriptModule with the attributes of `module`, and a new type to `define` methods on."""
    return torch.jit._recursive.create_script_module(module, lambda _: [], share_types=False)


def define(module: Any, source: str, names: Mapping[str, Any]) -> None:
    """Like `module.define`, which would look names up in its caller's frame and keep that frame alive."""
    scope: Any = SimpleNamespace(**names)
    resolve = torch._jit_internal.createResolutionCallbackFromEnv(scope)
    module._c._define(module._concrete_type, source, resolve)


def inline_calls(graph: Any) -> None:
    _C._jit_pass_inline(graph)


@contextmanager
def named_scopes(names: Mapping[torch.nn.Module, str]) -> Iterator[None]:
    """Have `torch.jit.trace` label each operator with the names of the modules that are being called."""
    tracing: Any = torch.jit._trace
    outer, tracing._trace_module_map = tracing._trace_module_map, names
    try:
        yield
    finally:
        tracing._trace_module_map = outer


def unfrozen_view(module: Any) -> torch.jit.ScriptModule:
    """Wrap a native module so that it lists its children even if it is frozen."""
    return torch.jit._recursive.wrap_cpp_module(module)


def hidden_children_of(module: torch.nn.Module) -> torch.jit.ScriptModule | None:
    """Return a view that lists the children of a frozen module, or None if it hides none."""
    if isinstance(module, torch.jit.RecursiveScriptModule) and not any(True for _ in module.children()):
        return unfrozen_view(module._c) if _C.ModuleDict(module._c).items() else None
    return None


is_copy_on_write = _C._is_cow_tensor


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """Mark a storage copy-on-write, or return False if PyTorch does not own its memory.

    The clone is dropped at once, so the next write copies nothing.
    """
    try:
        tensor._lazy_clone()
    except RuntimeError:
        return False
    return True


def is_only_view(tensor: Any) -> bool:
    """Whether nothing but one module, and a call of it, holds the tensor or its memory."""
    # The storage is held by the tensor and by its own Python object. DLPack holds the tensor itself.
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2 and tensor._use_count() <= 3


def function_of_graph(name: str, graph: Any) -> Any:
    """Make a ScriptFunction of a TorchScript graph. Inline calls to it, since they do not keep it alive."""
    return _C._create_function_from_graph(name, graph)


def _without_attributes(module: Any) -> tuple[Any, list[torch.Tensor]]:
    """Return the graph of `forward` with the module's tensors as extra inputs, and those tensors."""
    graph, tensors = module.inlined_graph, []
    owners = {next(graph.inputs()): module._c}
    # A list, such as an LSTM's, may hold other tensors on the same data.
    parameters = {(x.data_ptr(), x.shape, x.stride()): x for x in module.parameters()}

    def as_value(value: Any, kind: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(parameters.get((value.data_ptr(), value.shape, value.stride()), value))
            return graph.addInput().setType(_C.TensorType.get())
        if isinstance(value, list) and isinstance(kind, _C.ListType):
            items = [as_value(item, kind.getElementType()) for item in value]
            return graph.insertNode(graph.create("prim::ListConstruct", items)).output().setType(kind)
        return graph.insertConstant(value)

    reads = graph.findAllNodes("prim::GetAttr")
    for node in (node for node in reads if node.input() in owners):
        if isinstance(value := owners[node.input()].getattr(node.s("name")), _C.ScriptModule):
            owners[node.output()] = value
        else:
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(as_value(value, node.output().type()))
    for node in reversed(reads):
        if not node.hasUses():
            node.destroy()
    graph.eraseInput(0)  # Raises if the module is still needed.
    return graph, tensors


def as_function(module: Any) -> Callable[..., Any]:
    """Turn a ScriptModule's `forward` into a function that `torch.jit.trace` can call and inline."""
    graph, tensors = _without_attributes(module)
    function = function_of_graph("forward", graph)
    defaults = [x.default_value for x in module.forward.schema.arguments[1:]]
    return lambda *args: function(*args, *defaults[len(args) :], *tensors)
