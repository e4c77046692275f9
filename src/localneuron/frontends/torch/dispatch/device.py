"""Register the `xla` device, with the kernels of the operators that allocate, copy or read tensors."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, events
from localneuron.device.executions import LossScaled
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.dispatch import recurrent, view_kernels
from localneuron.frontends.torch.dispatch.recorder import kernel_for, node_of, record
from localneuron.frontends.torch.dispatch.rules import Stack
from localneuron.frontends.torch.dtypes import element_type
from localneuron.frontends.torch.lazy import eager, live, recording, sources
from localneuron.frontends.torch.lazy.materialize import to_cpu, value_of
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap, write, zeros_strided
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.private import Op, aten
from localneuron.graph import ops, rewrite
from localneuron.graph.ir import Node
from localneuron.graph.types import Shape
from localneuron.simulations import current_events


def _converted(value: Node, dtype: torch.dtype) -> Node:
    converted = ops.convert(value, element_type(dtype))
    if converted is not value and not recording.is_lowering():
        rewrite.attribute_to(sources.source_of("aten::to"), [converted])
    return converted


def empty(size: Sequence[int], *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    if live.state.is_tracking:
        Stack.rules.check_placement(device)
    shape, zero = _empty(tuple(size), dtype or torch.get_default_dtype())
    return wrap(ops.broadcast_in_dim(zero.clone(()), shape, ()))


@lru_cache(maxsize=4096)
def _empty(size: tuple[int, ...], dtype: torch.dtype) -> tuple[Shape, Node]:
    shape = tuple(torch.empty(size, device="meta").shape)  # Checks the sizes.
    return shape, ops.full((), 0, element_type(dtype))


def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    if not recording.is_lowering():
        return empty(size, dtype=dtype)
    return zeros_strided(tuple(size), tuple(stride), element_type(dtype or torch.get_default_dtype()))


def copy_(self: Tensor, src: Tensor | float, non_blocking: bool = False) -> Tensor:
    source = src if isinstance(src, Tensor) else torch.tensor(src, dtype=self.dtype, device="cpu")
    if not is_lazy(self):
        return self.copy_(to_cpu(source))
    if source.shape != self.shape and torch.broadcast_shapes(source.shape, self.shape) != self.shape:
        raise RuntimeError(
            f"output with shape {list(self.shape)} doesn't match the shape {list(source.shape)}"
        )
    if source.is_cpu and live.state.is_tracking:
        source = source.detach().to(self.dtype)
    write(self, ops.broadcast_to(_converted(node_of(source), self.dtype), self.shape))
    return self


def _to_copy(
    self: Tensor | float, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor:
    source = self if isinstance(self, Tensor) else torch.tensor(self, device="cpu")
    dtype = dtype or source.dtype
    if torch.nn.parameter.is_lazy(source):  # Of a module such as `nn.LazyLinear`, which has no shape yet.
        return torch.empty(0, dtype=dtype, device=device or source.device)
    if device is None or device.type == "xla":
        if source.is_cpu and live.state.is_tracking:
            Stack.rules.check_placement(device)
            source = source.detach().to(dtype)  # torch-xla converts on the host.
        return wrap(_converted(node_of(source), dtype))
    if device.type == "meta":
        return torch.empty(source.shape, dtype=dtype, device=device)
    return to_cpu(source).to(device, dtype, copy=True)


def _with_masks_resolved(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replace masks by positions: on the CPU in training, and in a trace if the mask is a constant."""
    resolved: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0
        if index is None or not is_mask:
            resolved.append(index)
        elif live.state.is_tracking:
            resolved += index.nonzero().unbind(1)
        elif recording.is_lowering() or recording.is_variable(node_of(index)):
            resolved.append(index)
        else:
            resolved += value_of(node_of(index)).nonzero().unbind(1)
    return resolved


def _indexing(op: private.Op) -> Callable[..., Any]:
    def kernel(self: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Any:
        Stack.rules.check_masks(self, indices)
        return record(op, self, _with_masks_resolved(indices), *rest)

    return kernel


def _determinant(op: private.Op) -> Callable[..., Any]:
    """Transpose a contiguous matrix, whose transpose's factors autograd expects. Fragments see no strides."""

    def kernel(a: Tensor) -> Any:
        is_on_cpu = live.state.is_tracking and Stack.rules.falls_back(op, (a,), {})
        return record(op, a.mT if a.dim() >= 2 and a.is_contiguous() and not is_on_cpu else a)

    return kernel


def _embedding_bag_backward(*args: Any) -> Tensor:
    """torch-xla gives a dense gradient, whatever the argument `sparse` says."""
    return record(aten._embedding_bag_backward.default, *args[:9], False, *args[10:])


def item(self: Tensor) -> Any:
    value = to_cpu(self).item()
    if live.state.is_tracking:
        current_events().emit(events.Fallback(events.SCALAR_READ, None))
    return value


def equal(self: Tensor, other: Tensor) -> bool:
    if live.state.is_tracking:
        return Stack.rules.on_cpu(aten.equal.default, (self, other), {})
    return self.shape == other.shape and bool(torch.eq(self, other).all())


def allclose(self: Tensor, other: Tensor, *tolerances: Any) -> bool:
    return bool(torch.isclose(self, other, *tolerances).all())


def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    if live.state.is_tracking or recording.is_lowering() or recording.is_variable(node_of(mask)):
        return record(aten.masked_select.default, self, mask)
    self, mask = torch.broadcast_tensors(self, mask)
    return aten.index(self.flatten(), [mask.flatten()])


def _nested_tensor_from_mask_left_aligned(t: Tensor, mask: Tensor) -> bool:
    """Read the mask without a warning: `nn.TransformerEncoder` skips its fast path whatever the answer."""
    values = mask.cpu() if live.state.is_tracking else value_of(node_of(mask))
    return aten._nested_tensor_from_mask_left_aligned(torch.empty(*t.shape[:2], 0, device="cpu"), values)


def _check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler`'s fused unscale, recorded as the operators that it fuses."""
    current_events().record(LossScaled())
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """`GradScaler`'s fused update of the scale, recorded as the operators that it fuses."""
    has_failed, is_due = found_inf.reshape(()) != 0, streak + 1 == interval
    grown = scale * growth
    kept = torch.where(is_due.reshape(()) & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(has_failed, scale * backoff, kept))


_METADATA_ONLY = "view_as_complex", "view_as_real"


_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default


KERNELS: dict[private.Op, Callable[..., Any]] = {
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty_strided,
    aten.copy_.default: copy_,
    aten._to_copy.default: _to_copy,
    aten.clone.default: lambda self, **_: wrap(read(self)),
    aten._local_scalar_dense.default: item,
    aten._embedding_bag_backward.default: _embedding_bag_backward,
    aten.equal.default: equal,
    aten.allclose.default: allclose,
    aten.masked_select.default: masked_select,
    aten._nested_tensor_from_mask_left_aligned.default: _nested_tensor_from_mask_left_aligned,
    **view_kernels.KERNELS,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _check_and_unscale,
    aten._amp_update_scale_.default: _update_scale,
    **{op: _indexing(op) for op in _INDEXING},
    **{op: _determinant(op) for op in (aten._linalg_det.default, aten._linalg_slogdet.default)},
    **{op: private.metadata_kernel(op) for op in (getattr(aten, name).default for name in _METADATA_ONLY)},
}


_RECURRENT = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
# PyTorch would decompose these before any device sees them. Their parts would unroll a loop, read lengths
# out of tensors, or copy slice by slice.
_NOT_DECOMPOSED = (
    *_RECURRENT,
    aten.ctc_loss.Tensor,
    aten.ctc_loss.IntList,
    aten._pad_circular.default,
)


def _undecomposed_kernel(op: Op) -> Callable[..., Any]:
    """Make a kernel that records a composite operator as one, unless its parts are needed."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = (x for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            parts = recurrent.unroll if op in _RECURRENT else private.decompose
            return parts(op, *args, **kwargs)  # Only the parts have derivatives.
        if live.state.is_tracking and op.overloadpacket is aten.ctc_loss:
            return private.decompose(op, *args, **kwargs)  # One of them runs on the CPU.
        return record(op, *args, **kwargs)

    return kernel


# These change only metadata, make an empty tensor or read a CPU one, and PyTorch's own kernels suit us.
_LEFT_TO_PYTORCH = frozenset(
    "_has_same_storage_numel _new_zeros_with_same_feature_meta detach_ empty_like empty_permuted "
    "is_pinned is_same_size lift lift_fresh new_empty new_empty_strided resize_as_ set_ squeeze_ t_ "
    "transpose_ unsafe_split unsafe_split_with_sizes unsqueeze_ _pack_padded_sequence".split()
)


differences.Matched(
    "There is no `torch.xla` module, so `torch.random.fork_rng` refuses the device; nor is there a "
    '`torch.Generator(device="xla")`.',
    "real library",
)
_DATA_ACROSS_DEVICES = differences.Refusal(
    "`tensor.data = other` between the CPU and the device.",
    "real library",
    fix="Move the whole module with .to(device), or make a new nn.Parameter from the moved tensor.",
)


def _can_assign_data(self: Tensor, data: Tensor) -> bool:
    if is_lazy(self) != is_lazy(data):
        _DATA_ACROSS_DEVICES.refuse(
            "Attempted to call `variable.set_data(tensor)`, but `variable` and `tensor` have incompatible "
            "tensor type.",
            cause=f"a tensor on {self.device} cannot take one on {data.device} as its .data",
        )
    return True


@cache
def install() -> None:
    """Register the device, so that a program's own code can be recorded on it."""
    install_kernels()
    patches.keep_backward_on_calling_thread()
    patches.wrap(lambda original: lambda: recording.is_tracing() or original(), "torch._C._is_tracing")


@cache
def install_kernels() -> tuple[torch.library.Library, ...]:
    """Register the kernels that record lazy tensors. The cached result keeps the registrations alive."""
    key = private.DISPATCH_KEY
    private.register_device()
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(record, key)
    kernels = {op: kernel for op, kernel in KERNELS.items() if isinstance(op, Op)}
    for op, kernel in kernels.items():
        library.impl(op, live.exclusive(eager.allocating(kernel) if op in eager.ALLOCATORS else kernel), key)
    # A fallback loses to a composite kernel, so those operators are claimed by name.
    own = {op.name() for op in kernels}
    for name in private.explicit_composites():
        short = name.removeprefix("aten::")
        if name not in own and short.partition(".")[0] not in _LEFT_TO_PYTORCH and "_foreach" not in name:
            library.impl(short, kernel_for(name), key)
    for prefix in ("", "Autograd"):
        library.impl("_has_compatible_shallow_copy_type", _can_assign_data, prefix + key)
        for op in (op for op in _NOT_DECOMPOSED if isinstance(op, Op)):
            library.impl(op, _undecomposed_kernel(op), prefix + key)
    return library, everything
