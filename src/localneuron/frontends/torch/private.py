"""Everything that we need from PyTorch's private API, which changes between releases."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch._decomp
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import Tensor

_C: Any = torch._C

Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket

DISPATCH_KEY = "XLA"
DEVICE = torch.device("xla", 0)

to_dlpack: Callable[[Tensor], Any] = _C._to_dlpack
from_dlpack: Callable[[Any], Tensor] = _C._from_dlpack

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
    """The only way to a tensor on a device with no allocator. It never escapes `data_less_tensor`."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Op, *_: Any) -> Any:  # type: ignore[override]
        raise AssertionError(op)


def data_less_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, strides: Any = None, offset: int | None = None
) -> Tensor:
    """An `offset` needs `strides`."""
    with _C._DisableTorchDispatch():
        seed = Tensor._make_wrapper_subclass(_Seed, shape, strides, offset, dtype=dtype, device=DEVICE)
        return Tensor._make_subclass(Tensor, seed)


_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)


def metadata_kernel(op: Op) -> Callable[..., Any]:
    """The CPU's kernel for an operator that touches only sizes and strides, and so suits any device."""
    return lambda *args, **kwargs: op.redispatch(_CPU_KEYS, *args, **kwargs)


def with_flags_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Mark `tensor`, which is new, as conjugated and negated if `model` is."""
    if model.is_conj() or model.is_neg():
        _C._set_conj(tensor, model.is_conj())
        _C._set_neg(tensor, model.is_neg())
    return tensor


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version(tensor: Tensor) -> int:
    """Counts in-place writes. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


# Operators


def schema(op: Op) -> Any:
    return op._schema


@cache
def base_name(op: Op) -> str:
    """Without its namespace, its overload and the underscore of an in-place form."""
    name = op._schema.name.partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def by_name(op: Op, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gave. The dispatcher leaves out those that have their default."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def packet(op: Op) -> OpPacket:
    return op.overloadpacket


def find_op(name: str) -> Op:
    """By its qualified name, such as `aten::add.Tensor`."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def takes_numbers_as_tensors(op: Op) -> bool:
    return _C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)


def explicit_composites() -> list[str]:
    """The operators with a kernel for every device that would win over a fallback, views left out."""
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
    """PyTorch's own device-independent kernel, which is written in terms of other operators."""
    if not _C._dispatch_has_kernel(op.name()) or not has_kernel(op.name(), "CompositeExplicitAutograd"):
        return None
    # No kernel is registered for the IPU's key, so the composite is what it resolves to.
    keys = _C.DispatchKeySet(_C.DispatchKey.IPU)
    return lambda *args, **kwargs: op.redispatch(keys, *args, **kwargs)


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as PyTorch would on a device that has no kernel for it."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """For tensor work of our own inside a kernel, whatever modes the user has on."""
    with torch.no_grad(), _C.DisableTorchFunction(), _C._DisableAutocast():
        yield


without_autocast = _C._DisableAutocast


def show_to_cuda_autocast(is_shown: bool) -> bool:
    """Send this thread's operators through CUDA's autocast, while that is on. Gives the setting before."""
    key = _C.DispatchKey.AutocastCUDA
    before = _C._dispatch_tls_is_dispatch_key_included(key)
    _C._dispatch_tls_set_dispatch_key_included(key, is_shown)
    return before


can_share_variable: Callable[[Tensor, Tensor], bool] = torch._has_compatible_shallow_copy_type


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def newest_autograd_number() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return _C._autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """That of the node that the backward pass is at. None in a `backward` that is written in Python."""
    node = _C._current_autograd_node()
    is_own = node is None or isinstance(node, torch.autograd.function.BackwardCFunction)
    return None if is_own else node._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, to be called at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def finished_work(tensors: list[Tensor]) -> Any:
    """What a process group returns for a collective that needs no waiting."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return _C._distributed_c10d._create_work_from_future(future)


def gloo_group(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """Apart from `torch.distributed`'s own groups, and listening on `host` alone."""
    gloo = _C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, timeout
    return gloo(store, rank, size, options)


# Tracing


def module_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """The module's own parameters and buffers, as mappings that can be written to."""
    return module._parameters, module._buffers


def children(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """As `named_children`, but with each name of a child that has several."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


# TorchScript


def script_without_methods(module: torch.nn.Module) -> Any:
    """A ScriptModule with the attributes of `module`, and a type of its own to `define` methods on."""
    return torch.jit._recursive.create_script_module(module, lambda _: [], share_types=False)


def define(module: Any, source: str, names: Mapping[str, Any]) -> None:
    """As `module.define`, which looks names up in its caller's frame, and keeps that until a collection."""
    scope: Any = SimpleNamespace(**names)
    resolve = torch._jit_internal.createResolutionCallbackFromEnv(scope)
    module._c._define(module._concrete_type, source, resolve)


def inline_calls(graph: Any) -> None:
    _C._jit_pass_inline(graph)


@contextmanager
def named_scopes(names: Mapping[torch.nn.Module, str]) -> Iterator[None]:
    """`torch.jit.trace` gives each operator a scope: the names of the modules that were being called."""
    tracing: Any = torch.jit._trace
    outer, tracing._trace_module_map = tracing._trace_module_map, names
    try:
        yield
    finally:
        tracing._trace_module_map = outer


def unfrozen_view(module: Any) -> torch.jit.ScriptModule:
    """A module that shares this native one's attributes, and lists its children even if it is frozen."""
    return torch.jit._recursive.wrap_cpp_module(module)


def hidden_children_of(module: torch.nn.Module) -> torch.jit.ScriptModule | None:
    """For a frozen module that has children, a view of it that lists them."""
    if isinstance(module, torch.jit.RecursiveScriptModule) and not any(True for _ in module.children()):
        return unfrozen_view(module._c) if _C.ModuleDict(module._c).items() else None
    return None


is_copy_on_write = _C._is_cow_tensor


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """The clone is dropped at once, so the next write copies nothing. False for foreign memory."""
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
    """A ScriptFunction that runs a TorchScript graph. Inline calls to it: they do not keep it alive."""
    return _C._create_function_from_graph(name, graph)


def _without_attributes(module: Any) -> tuple[Any, list[torch.Tensor]]:
    """The graph of `forward`, with further inputs in place of the module, and their tensors."""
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
    """A ScriptModule's `forward` with its present tensors, for `torch.jit.trace` to call and inline."""
    graph, tensors = _without_attributes(module)
    function = function_of_graph("forward", graph)
    defaults = [x.default_value for x in module.forward.schema.arguments[1:]]
    return lambda *args: function(*args, *defaults[len(args) :], *tensors)
