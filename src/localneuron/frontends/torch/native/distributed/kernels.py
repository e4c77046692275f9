"""The kernels of the `c10d` operators, through which every call of `torch.distributed` passes."""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron import differences
from localneuron.device.collectives.calls import spans
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.native import backend, streams
from localneuron.frontends.torch.native.distributed import collectives, peers
from localneuron.frontends.torch.native.distributed.collectives import Group, Parts, Reduction
from localneuron.settings import native_torch

_COMBINERS = {"SUM": "add", "AVG": "add", "PREMUL_SUM": "add", "PRODUCT": "multiply"}
_COMBINERS |= {"MIN": "minimum", "MAX": "maximum", "BAND": "and", "BOR": "or", "BXOR": "xor"}

_SUBGROUP_BARRIER = differences.Refusal(
    "The `neuron` backend has no barrier on a subgroup.",
    "real library",
    fix="Let every rank call dist.barrier() on the default group, or all_reduce one element in the subgroup.",
)
_ANY_SOURCE = differences.Refusal(
    "The `neuron` backend cannot receive from any source. The wording is ours.", "manual", fix="Give `src`."
)
_HOST_ALL_TO_ALL = differences.Refusal(
    "With `TORCH_NEURONX_ENABLE_HOST_CC=1`, an all-to-all with equal splits fails on any stream but the "
    "default. The wording is ours.",
    "manual",
    fix="Call it on the default stream.",
)
_COALESCED_MAX = differences.PossibleRefusal(
    "`all_reduce_coalesced` of several tensors with `MAX` runs, though AWS lists it as a known failure.",
    "manual",
    fix="Call all_reduce for each tensor.",
)
_BY_INPUT = differences.Refusal(
    "On the `neuron` backend, `all_gather_coalesced` takes one list of outputs for each input.",
    "real library",
    fix="Call all_gather for each tensor.",
)
_BAD_SIZES = differences.Refusal(
    "The whole tensor of a gather or a reduce-scatter must hold one equal part for each rank.",
    "real library",
    fix="Pad it to a multiple of the group's size.",
    raises=DeviceValueError,
)
_IN_SOURCE = differences.PossibleRefusal(
    "The `neuron` backend's source, which may not be the release's, refuses more than its manual: gathers "
    "and "
    "scatters of empty or unequal parts, a reduce-scatter by product or by bits, and an all-to-all among "
    "other than 2, 4, 8, 16 or a multiple of 32 ranks, from a multiple of that number. These only warn.",
    "real library",
)
_OVERLAP = differences.IgnoredOption(
    "`TORCH_NEURONX_ENABLE_HOST_CC`", "Collectives are timed as if they overlapped no computation."
)
differences.Matched(
    "The `neuron` backend takes no CPU tensors, and has no `monitored_barrier`, `split_group` or "
    "`shrink_group`.",
    "manual",
)

GROUPS: dict[Any, Group] = {}  # By the inert backend that stands for each.
_options: ContextVar[Any] = ContextVar("options", default=None)  # Of the reduction that is being called.


def _reduction(boxed: Any, dtype: torch.dtype) -> Reduction:
    name = dist.ReduceOp.RedOpType(boxed.op()).name
    if name in ("BAND", "BOR", "BXOR") and (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"Cannot use ReduceOp.{name} with {dtype}")
    if name != "PREMUL_SUM":
        return Reduction(name, _COMBINERS[name])
    factor = _options.get().factor
    return Reduction(name, "add", collectives.flat(factor).item() if isinstance(factor, Tensor) else factor)


def _noting_reduction(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = (getattr(x, "reduceOp", x) for x in (*args, *kwargs.values()))
        token = _options.set(next((x for x in given if type(x) is dist.ReduceOp), None))
        try:
            return method(*args, **kwargs)
        finally:
            _options.reset(token)

    return call


def _only(place: int, part: Tensor, size: int) -> Parts:
    return [part if each == place else None for each in range(size)]


def _one_each(group: Group, parts: Sequence[Tensor], model: Tensor) -> Sequence[Tensor]:
    if len(parts) != group.size:
        raise ValueError(f"Expected {group.size} tensors, one for each rank, but got {len(parts)}")
    _check_types(parts, model)
    return parts


def _check_types(tensors: Sequence[Tensor], model: Tensor) -> None:
    if other := next((x.dtype for x in tensors if x.dtype != model.dtype), None):
        raise TypeError(f"The tensors of a collective must have one type, but got {model.dtype} and {other}")


def _chunks(group: Group, whole: Tensor, part: Tensor) -> Sequence[Tensor]:
    """Split the tensor that holds every rank's part."""
    _check_types([whole], part)
    if whole.numel() != part.numel() * group.size:
        raise _BAD_SIZES.error(
            f"The tensor for all ranks has {whole.numel()} elements, where {part.numel() * group.size} are "
            "expected",
            cause=f"the group's size is {group.size}, and one rank's part has {part.numel()}",
        )
    if whole.is_contiguous():
        return whole.view(group.size, *part.shape).unbind()
    return whole.tensor_split(group.size)


def _doubt(name: str, why: str, fix: str) -> None:
    _IN_SOURCE.warn(f"The neuron backend may refuse this {name}", cause=why, fix=fix)


def _equal_parts(name: str, group: Group, parts: Sequence[Tensor], own: Tensor) -> Sequence[Tensor]:
    if not own.is_cpu and (not own.numel() or any(x.numel() != own.numel() for x in parts)):
        _doubt(name, "its parts are empty, or differ in size", "Pad them to one size.")
    return _one_each(group, parts, own)


def all_reduce(group: Group, tensors: list[Tensor], op: Any, *_: Any) -> None:
    how = _reduction(op, tensors[0].dtype)
    if how.name == "MAX" and len(tensors) > 1:
        _COALESCED_MAX.warn("all_reduce_coalesced with MAX may fail", cause="AWS's tests expect it to")
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        alike = [x for x in tensors if x.dtype == dtype]
        group.reduce("all_reduce", how, alike, alike)


def reduce(group: Group, tensors: list[Tensor], op: Any, root: int, *_: Any) -> None:
    (x,) = tensors
    group.reduce("reduce", _reduction(op, x.dtype), [x], [x if root == group.place else None], root)


def reduce_scatter(group: Group, outputs: list[Tensor], inputs: list[list[Tensor]], op: Any, *_: Any) -> None:
    if (how := _reduction(op, outputs[0].dtype)).combiner not in ("add", "minimum", "maximum"):
        _doubt("reduce_scatter", f"it has no {how.name}", "Use all_reduce, and take this rank's part.")
    for output, parts in zip(outputs, inputs, strict=True):
        if (
            own := _equal_parts("reduce_scatter", group, parts, output)[group.place].numel()
        ) != output.numel():
            raise ValueError(f"The output has {output.numel()} elements, but this rank's input has {own}")
        group.reduce("reduce_scatter", how, parts, _only(group.place, output, group.size))


def reduce_scatter_tensors(
    group: Group, outputs: list[Tensor], inputs: list[Tensor], op: Any, *_: Any
) -> None:
    parts = [list(_chunks(group, whole, output)) for output, whole in zip(outputs, inputs, strict=True)]
    reduce_scatter(group, outputs, parts, op)


def all_gather(group: Group, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> None:
    for parts, x in zip(outputs, inputs, strict=True):
        group.exchange(
            "all_gather", "all_gather", x, [x] * group.size, _equal_parts("all_gather", group, parts, x)
        )


def all_gather_coalesced(group: Group, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any) -> None:
    if len(outputs) != len(inputs):
        text = f"output_tensors_list size ({len(outputs)}) must match input_tensors size ({len(inputs)})"
        raise _BY_INPUT.error(
            text, cause="the backend takes a list for each input, where gloo takes one for each rank"
        )
    all_gather(group, outputs, inputs)


def all_gather_tensors(group: Group, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> None:
    all_gather(
        group, [list(_chunks(group, whole, x)) for whole, x in zip(outputs, inputs, strict=True)], inputs
    )


def broadcast(group: Group, tensors: list[Tensor], root: int, *_: Any) -> None:
    for x in tensors:
        sent = [x if root == group.place != each else None for each in range(group.size)]
        received = [x if root == each != group.place else None for each in range(group.size)]
        group.exchange("broadcast", "all_reduce", x, sent, received, root)


def gather(group: Group, outputs: list[list[Tensor]], inputs: list[Tensor], root: int, *_: Any) -> None:
    (x,) = inputs
    received = _equal_parts("gather", group, outputs[0], x) if root == group.place else [None] * group.size
    group.exchange("gather", "all_gather", x, _only(root, x, group.size), received, root)


def scatter(group: Group, outputs: list[Tensor], inputs: list[list[Tensor]], root: int, *_: Any) -> None:
    (x,) = outputs
    sent = _equal_parts("scatter", group, inputs[0], x) if root == group.place else [None] * group.size
    group.exchange("scatter", "reduce_scatter", x, sent, _only(root, x, group.size), root)


def all_to_all(group: Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *_: Any) -> None:
    sent, received = (_one_each(group, parts, inputs[0]) for parts in (inputs, outputs))
    if _is_on_host_path() and len({x.numel() for x in (*sent, *received)}) == 1:
        cause = "host collectives are all_reduce, all_gather and reduce_scatter, and nothing falls back"
        _HOST_ALL_TO_ALL.refuse("all_to_all with equal splits is not supported on this stream", cause=cause)
    is_usual = group.size in (1, 2, 4, 8, 16) or not group.size % 32
    if not sent[0].is_cpu and (not is_usual or min(group.ranks) % group.size):
        fix = "Use 2, 4, 8, 16 or a multiple of 32 consecutive ranks, as a mesh's last dimension has."
        _doubt("all_to_all", f"its group has the ranks {spans(group.ranks)}", fix)
    group.exchange("all_to_all", "all_to_all", sent[0], sent, received)


def all_to_all_single(
    group: Group, output: Tensor, x: Tensor, received: list[int], sent: list[int], *_: Any
) -> None:
    def split(whole: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        if not sizes and len(whole) % group.size:
            raise ValueError(
                f"Tensor's dim 0, {len(whole)}, does not divide equally across {group.size} ranks"
            )
        return whole.split(sizes or [len(whole) // group.size] * group.size)

    all_to_all(group, split(output, received), split(x, sent))


def barrier(group: Group, token: Tensor, *_: Any) -> None:
    if group.size < dist.get_world_size() and not token.is_cpu:
        cause = f"this group has {group.size} of the {dist.get_world_size()} ranks"
        _SUBGROUP_BARRIER.refuse("Barrier is implemented only for default group", cause=cause)
    group.barrier(token)


def receive_from_any(group: Group, *_: Any) -> None:
    raise _ANY_SOURCE.error(
        "The neuron backend does not support recv from any source", cause="it names no peer"
    )


def _is_on_host_path() -> bool:
    return native_torch.ENABLE_HOST_CC.get() and streams.current_stream().stream_id != 0


def _of_one(many: Callable[..., None]) -> Callable[..., None]:
    return lambda group, output, x, *rest: many(group, [output], [x], *rest)


def _transfer(is_send: bool) -> Callable[..., Any]:
    return lambda group, tensors, peer, tag: peers.post(group, peer, tensors[0], is_send, tag)


_KERNELS: dict[str, Callable[..., Any]] = {
    "allreduce_": all_reduce,
    "allreduce_coalesced_": all_reduce,
    "reduce_": reduce,
    "reduce_scatter_": reduce_scatter,
    "reduce_scatter_tensor_coalesced_": reduce_scatter_tensors,
    "_reduce_scatter_base_": _of_one(reduce_scatter_tensors),
    "allgather_": all_gather,
    "allgather_coalesced_": all_gather_coalesced,
    "allgather_into_tensor_coalesced_": all_gather_tensors,
    "_allgather_base_": _of_one(all_gather_tensors),
    "broadcast_": broadcast,
    "gather_": gather,
    "scatter_": scatter,
    "alltoall_": all_to_all,
    "alltoall_base_": all_to_all_single,
    "barrier": barrier,
    "send": _transfer(True),
    "recv_": _transfer(False),
    "recv_any_source_": receive_from_any,
}


def _kernel(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a function above to its operator, which has the group among its arguments and returns a work."""
    schema = private.schema(private.find_op(f"c10d::{name}"))
    position = [argument.name for argument in schema.arguments].index("process_group")

    def kernel(*args: Any) -> Any:
        tensors = [x for x in leaves(args[:position]) if isinstance(x, Tensor)]
        if len(devices := {x.device for x in tensors}) > 1:
            raise ValueError(
                f"The tensors of a collective must be on one device, but got {sorted(map(str, devices))}"
            )
        group = GROUPS[private.backend_of(args[position], tensors[0].device)]
        if _is_on_host_path():
            _OVERLAP.note(native_torch.ENABLE_HOST_CC.name)
        with private.below_autograd(), torch.no_grad():
            work = call(group, *args[:position], *args[position + 1 :])
            if work is None:
                peers.advance()
                work = private.finished_work([x for x in leaves(args[:1]) if isinstance(x, Tensor)])
        return (args[0], work.boxed()) if len(schema.returns) == 2 else work.boxed()

    return kernel


def _in_one_batch(op: Any) -> Callable[..., Any]:
    @wraps(post := private.composite_kernel(op))  # type: ignore[arg-type]
    def kernel(*args: Any) -> Any:
        assert post
        with peers.batch():
            return post(*args)

    return kernel


@cache
def install(also_on_cpu: bool) -> list[torch.library.Library]:
    """Register the kernels. The cached result keeps the registrations alive."""
    plain, functional = (torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that its own kernels, which call C++, are replaced.
        for name, call in _KERNELS.items():
            for key in (backend.DISPATCH_KEY, "CPU")[: 1 + also_on_cpu]:
                plain.impl(name, _kernel(name, call), key)
    batched = torch.ops._c10d_functional.batch_p2p_ops.default
    functional.impl("batch_p2p_ops", _in_one_batch(batched), backend.DISPATCH_KEY)
    patches.wrap(_noting_reduction, *patches.REDUCTIONS)
    return [plain, functional]
