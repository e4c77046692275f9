"""Convert the arguments that torch-xla's lowerings accept and PyTorch's kernels do not."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.frontends.torch.private import Op

differences.Matched(
    "Matmuls and convolutions take operands of different dtypes, and give the first one's.", "real library"
)
differences.Matched(
    "`where`, `masked_fill` and `masked_scatter` take a mask of any dtype, and `gather`, `take` and "
    "`scatter` an index of any integer dtype.",
    "real library",
)
differences.Matched(
    "`nll_loss` and `cross_entropy` take class numbers in a tensor of any dtype. A number that is no class "
    "is ignored, like `ignore_index`.",
    "real library",
)
differences.Matched(
    "`pack_padded_sequence` takes its lengths on the device too, and reads them.", "real library"
)

# Takes the positional arguments, and gives the converted ones by position.
Coercion = Callable[[tuple], dict[int, Any]]


def _operands(*positions: int) -> Coercion:
    def coerce(args: tuple) -> dict[int, Tensor]:
        operands = {i: args[i] for i in positions if args[i] is not None}
        common = functools.reduce(torch.promote_types, (x.dtype for x in operands.values()))
        return {i: x.to(common) for i, x in operands.items() if x.dtype != common}

    return coerce


def _mask(position: int) -> Coercion:
    return lambda args: {} if args[position].dtype == torch.bool else {position: args[position] != 0}


def _index(position: int, *also: torch.dtype) -> Coercion:
    narrow = torch.uint8, torch.int8, torch.int16, *also
    return lambda args: {position: args[position].long()} if args[position].dtype in narrow else {}


def _convolution_gradients(args: tuple) -> dict[int, Any]:
    """Also supply the bias's sizes, which PyTorch's meta kernel needs and its real kernels infer."""
    return _operands(0, 1, 2)(args) | {3: args[3] or [args[0].shape[1]]}


def _class_numbers(first: int) -> Coercion:
    """Ignore a target that is no class. torch-xla compares with each class, where PyTorch indexes."""

    def coerce(args: tuple) -> dict[int, Tensor]:
        scores, target, _, _, ignored = args[first : first + 5]
        numbers = target.long()
        is_class = (numbers >= 0) & (numbers < scores.shape[min(scores.dim() - 1, 1)])
        is_class = is_class & (numbers == target) if target.is_floating_point() else is_class
        return {first + 1: torch.where(is_class, numbers, ignored)}

    return coerce


_COERCIONS: dict[Any, Coercion] = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot), _operands(0, 1)),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addmv), _operands(0, 1, 2)),
    aten.convolution: _operands(0, 1, 2),
    aten.convolution_backward: _convolution_gradients,
    aten.where: _mask(0),
    **dict.fromkeys((aten.masked_fill, aten.masked_scatter, aten.masked_scatter_backward), _mask(1)),
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_add), _index(2)),
    aten.take: _index(1, torch.int32),
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward), _class_numbers(0)),
    **dict.fromkeys((aten.nll_loss_backward, aten.nll_loss2d_backward), _class_numbers(1)),
}
# The argument whose dtype the result keeps.
_LIKE = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot, aten.convolution, aten.baddbmm), 0),
    **dict.fromkeys((aten.addmm, aten.addmv), 1),
}


def coerced(op: Op, args: tuple, run: Callable[[tuple], Any]) -> Any:
    """Call `run` with the converted arguments, and give its result the dtype that torch-xla would."""
    coerce = None if private.schema(op).is_mutable else _COERCIONS.get(op.overloadpacket)
    converted = coerce(args) if coerce else {}
    result = run(tuple(converted.get(position, x) for position, x in enumerate(args)))
    like = _LIKE.get(op.overloadpacket)
    return result.to(args[like].dtype) if like is not None and like in converted else result


@functools.cache
def allow_device_lengths() -> torch.library.Library:
    """Have `pack_padded_sequence` fetch its lengths. The cached result keeps the registration alive."""
    op, library = aten._pack_padded_sequence.default, torch.library.Library("aten", "IMPL")
    pack = private.kernel_for(op, private.DISPATCH_KEY)
    library.impl(
        op, lambda x, lengths, batch_first: pack(x, lengths.cpu(), batch_first), private.DISPATCH_KEY
    )
    return library
