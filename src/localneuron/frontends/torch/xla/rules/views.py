"""The views and resizes that torch-xla refuses or gets wrong."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from localneuron import differences, settings
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import live, recording, sources
from localneuron.frontends.torch.lazy.cells import register_aliased_copy
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.frontends.torch.private import Op
from localneuron.frontends.torch.xla.rules.refusals import warn_without_functionalization

differences.Matched(
    "Every device tensor is contiguous, so `view` takes any tensor and `contiguous` copies none.",
    "real library",
)
_VIEW_IN_INFERENCE_MODE = differences.Refusal(
    "Under `torch.inference_mode`, a view of a tensor that was made outside it. `nn.Linear` takes one.",
    "real library",
    fix="Use torch.no_grad() in place of torch.inference_mode().",
)
_UNEVEN_SPLIT = differences.DeviceFault(
    "`split` by a list of sizes, along another dimension than the first, gives the wrong elements unless "
    "`XLA_DISABLE_FUNCTIONALIZATION=0`.",
    "manual",
    fix="Use torch.tensor_split or slices, or set XLA_DISABLE_FUNCTIONALIZATION=0.",
    is_certain=True,
)
_VIEW_NEEDS_FUNCTIONALIZATION = differences.Refusal(
    "`Tensor.unfold` outside a trace, unless `XLA_DISABLE_FUNCTIONALIZATION=0`. A plain run warns and goes "
    "on.",
    "public log",
    fix="Set XLA_DISABLE_FUNCTIONALIZATION=0, or take the windows with slices and torch.stack.",
)
_FUNCTIONALIZED_VIEW = differences.Refusal(
    "Under `XLA_DISABLE_FUNCTIONALIZATION=0`, a view cannot grow, and `out=` cannot change a slice's rank.",
    "real library",
    fix="Give the view the shape that it needs when you make it.",
)
_RESIZED_VIEW = differences.DeviceFault(
    "When `out=` or `resize_` changes how many elements a view has, torch-xla loses the write or zeroes "
    "elements of the viewed tensor. Here the view is resized as in PyTorch.",
    "real library",
    fix="Give the view the shape that it needs when you make it.",
    is_certain=True,
)
_RESIZED_IN_VIEW_ORDER = differences.WrongResult(
    "`resize_` of a transposed or sliced tensor takes its elements in the order that it shows them. PyTorch "
    "takes them in the order of its memory.",
    "real library",
    fix="Use reshape, which gives the same elements on both.",
)
differences.Matched(
    "`copy.copy` of a device tensor copies its values, and `copy.deepcopy` parts a view from its base.",
    "real library",
)
_SLICE_BEFORE_START = differences.Refusal(
    "A slice cannot count back past the start of a dimension, as in `x[-9:]` on five elements. Where "
    "transformers' sliding-window cache does so, a plain run warns and goes on.",
    "real library",
    fix="Limit the bound, as in x[-min(n, len(x)):].",
)


def refuse_in_inference_mode() -> None:
    _VIEW_IN_INFERENCE_MODE.refuse(
        "Cannot set version_counter for inference tensor",
        cause="under inference mode, torch-xla cannot take a view of a tensor that was made outside it",
    )


def _unfold(*_: Any) -> None:
    if not live.state.is_tracking:
        warn_without_functionalization("Tensor.unfold")
    elif settings.DISABLE_FUNCTIONALIZATION.get() and sources.program_file():
        cause = "torch-xla lowers it only through functionalization, which is off by default on Neuron"
        _VIEW_NEEDS_FUNCTIONALIZATION.tolerate("The device refuses Tensor.unfold", cause=cause)


def _split(self: Tensor, sizes: Sequence[int], dim: int) -> None:
    is_scattered = len(sizes) > 1 and math.prod(self.shape[:dim]) > 1
    if is_scattered and settings.DISABLE_FUNCTIONALIZATION.get() and sources.program_file():
        _UNEVEN_SPLIT.report(
            "The parts of this split hold the wrong elements on the device",
            cause="torch-xla takes each part as if it lay in one piece, which is a known issue of Neuron "
            "2.24",
        )


def _resize(self: Tensor, sizes: tuple[int, ...]) -> None:
    if private.viewed_tensor(self) is not None and math.prod(sizes) != self.numel():
        cause = f"a view of shape {list(self.shape)} is resized to {list(sizes)}"
        if settings.DISABLE_FUNCTIONALIZATION.get():
            _RESIZED_VIEW.report("On the device, the viewed tensor gets wrong values here", cause=cause)
        elif math.prod(sizes) > self.numel():
            _FUNCTIONALIZED_VIEW.refuse("Attempted to resize a view tensor to a larger size", cause=cause)
    steps = cell(self).steps
    if steps and not steps[-1].view.is_dense and math.prod(sizes) > 1 and sources.program_file():
        _RESIZED_IN_VIEW_ORDER.report(
            "This tensor has other elements on the device than on the CPU",
            cause=f"a view that is not contiguous on the CPU is resized to {list(sizes)}",
        )


def _slice(self: Tensor, dim: int, start: int | None, end: int | None) -> None:
    bound = min(start or 0, end or 0)
    if bound < 0 and 0 < (size := self.shape[dim]) < -bound and (file := sources.program_file()):
        text = f"Value out of range (expected to be in range of [{-size}, {size - 1}], but got {bound})"
        cause = f"a slice counts back {-bound} elements in a dimension of {size}, which only PyTorch allows"
        if file.endswith("transformers/cache_utils.py"):
            # The versions of transformers that the manual's examples use have no such slice.
            fix = "The sequence is shorter than the sliding window. Pass use_cache=False, or a static cache."
            _SLICE_BEFORE_START.tolerate(text, cause=cause, fix=fix)
        else:
            _SLICE_BEFORE_START.refuse(text, cause=cause)


_CHECKS: dict[Op, Callable[..., None]] = {
    aten.resize_.default: _resize,
    aten.slice.Tensor: _slice,
    aten.split_with_sizes.default: _split,
    aten.unfold.default: _unfold,
    aten.view.dtype: lambda *_: warn_without_functionalization("Tensor.view(dtype)"),
}


def check(op: Op, *args: Any) -> None:
    _CHECKS[op](*args)


def check_output(out: Tensor, sizes: tuple[int, ...]) -> None:
    viewed = private.viewed_tensor(out) if is_lazy(out) else None
    is_slice = viewed is not None and viewed.dim() == out.dim() and viewed.shape != out.shape
    if is_slice and out.dim() != len(sizes) and not settings.DISABLE_FUNCTIONALIZATION.get():
        text = "Error while lowering: xla::unselect: The rank of the operand and the update must match"
        cause = f"out= is a slice of shape {list(out.shape)}, and the result has shape {list(sizes)}"
        _FUNCTIONALIZED_VIEW.refuse(text, cause=cause)


def watching_contiguous(contiguous: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `Tensor.contiguous`, to notice when it returns a view where the CPU would make a copy."""

    @wraps(contiguous)
    def watched(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = contiguous(self, *args, **kwargs)
        if not is_lazy(self) or result is not self or recording.is_lowering():
            return result
        if torch.compiler.is_compiling() or isinstance(self, FakeTensor):  # It stands for a device tensor.
            return result
        steps = cell(self).steps
        if not steps or steps[-1].view.is_dense:
            return result
        if steps[-1].view.is_expanded:
            return self.clone()
        result = self.view(self.shape)
        register_aliased_copy(cell(result))
        return result

    return watched
