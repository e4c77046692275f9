"""Refuse a CPU tensor beside device tensors, except in the operators where torch-xla accepts one."""

from typing import Any

from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import recording, sources
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.private import Op
from localneuron.simulations import current_simulation

_CPU_OPERAND = differences.Refusal(
    "A CPU tensor in a device operator, in a trace too. Arithmetic, bitwise operators and indices take one, "
    "and most pointwise operators take one with no dimensions. An `out=` may be on the CPU, but "
    "cannot be the only tensor on the device.",
    "real library",
    fix="Move the model, the inputs and the labels with .to(device), and give new tensors a device=.",
)
_MAYBE_MOVED = differences.PossibleRefusal(
    "`trace` is taken to move the tensors that a model or a function holds. In one that holds some beside "
    "its parameters and buffers, another CPU tensor may have been computed from those.",
    fix="Give tensors that the model makes a device=, such as that of its input.",
)

# Each name stands for the in-place form too.
_ANY_CPU_OPERAND = frozenset(
    """
    __ilshift__ __irshift__ __lshift__ __rshift__ bincount repeat_interleave
    add addr binary_cross_entropy_with_logits bitwise_and bitwise_or bitwise_xor dist div floor_divide fmod
    mul pow rsub soft_margin_loss soft_margin_loss_backward sub
    """.split()
)
_CPU_ARGUMENTS = {
    "_index_put_impl": {"indices", "values"},
    "_native_batch_norm_legit": {"weight", "bias"},
    "_unsafe_index": {"indices"},
    "_unsafe_masked_index": {"indices"},
    "_unsafe_masked_index_put_accumulate": {"indices"},
    "masked_select": {"mask"},
    "ctc_loss": {"targets", "input_lengths", "target_lengths"},
    "index": {"indices"},
    "index_put": {"indices", "values"},
    "native_batch_norm": {"weight", "bias", "running_mean", "running_var"},
    "native_batch_norm_backward": {"weight", "running_mean", "running_var", "save_mean", "save_invstd"},
    "nll_loss2d_backward": {"weight"},
    "nll_loss2d_forward": {"weight"},
    "nll_loss_backward": {"weight"},
    "nll_loss_forward": {"weight"},
}
_NO_CPU_SCALARS = frozenset(
    """
    _prelu_kernel addmm atan2 baddbmm cat embedding gather index_add index_copy index_fill index_select lerp
    masked_scatter mse_loss normal put remainder scatter scatter_add select_scatter smooth_l1_loss stack where
    xlogy
    """.split()
)
_INDEXED_ON_CPU = (
    "indices should be either on cpu or on the same device as the indexed tensor (XLA). When using XLA, the "
    "indexed tensor must be an XLA tensor."
)


def check(op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    """Refuse a call's first stray CPU tensor. Under `localneuron check`, the tensor is then uploaded."""
    name = private.base_name(op)
    if op.namespace != "aten":
        return
    # torch-xla computes the result first, and then copies it to an `out=` on any device.
    outputs = (
        {argument.name for argument in private.schema(op).arguments if argument.is_out} if kwargs else ()
    )
    if outputs and not any(map(is_lazy, leaves(args))):
        if stray := [x for x in leaves(args) if isinstance(x, Tensor) and not recording.would_move(x)]:
            _refuse(stray[0], name, private.schema(op).arguments[0].name)
        return
    if name in _ANY_CPU_OPERAND:
        return
    if name == "masked_select" and current_simulation().release.masked_select_takes_cpu_input:
        return
    for argument, value in private.by_name(op, args, kwargs).items():
        for x in leaves(value) if argument not in (*outputs, *_CPU_ARGUMENTS.get(name, ())) else ():
            is_stray = isinstance(x, Tensor) and x.is_cpu and (x.dim() or name in _NO_CPU_SCALARS)
            if is_stray and not recording.would_move(x):
                return _refuse(x, name, argument)


def _refuse(x: Tensor, name: str, argument: str) -> None:
    active = recording.current()
    # A built-in backward formula only meets again what the forward pass was given.
    if (active or private.is_in_backward()) and not sources.program_file():
        return
    is_indexed = argument == "self" and "indices" in _CPU_ARGUMENTS.get(name, ())
    text = _INDEXED_ON_CPU if is_indexed else f"Input tensor is not an XLA tensor: {x.type()}"
    cause = f"aten::{name} got device tensors, and as `{argument}` a CPU one of shape {list(x.shape)}"
    if active and active.movable:
        _MAYBE_MOVED.warn(f"The tracer may refuse this. {text}", cause=cause)
    else:
        _CPU_OPERAND.refuse(text, cause=cause)
