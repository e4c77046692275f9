"""`xm`'s collectives on device tensors. Each adds nodes to the graph, and data moves when that executes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.distributed import membership
from localneuron.frontends.torch.lazy import collectives as recorded
from localneuron.frontends.torch.lazy import live, step
from localneuron.frontends.torch.lazy.tensor import read, wrap, write
from localneuron.frontends.torch.xla import devices, steps, world
from localneuron.frontends.torch.xla.world import Groups
from localneuron.graph import collectives as nodes
from localneuron.graph.ir import Node

_COMBINERS = {"sum": "add", "mul": "multiply", "and": "and", "or": "or", "min": "minimum", "max": "maximum"}
REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX = _COMBINERS

Tensors = Tensor | Sequence[Tensor]

_ON_THE_CPU = differences.Refusal(
    "Collectives refuse CPU tensors, so `torch.distributed`'s `*_object` calls fail on the `xla` backend.",
    "real library",
    fix="Move the tensor with .to(device), or use xm.mesh_reduce for values on the host.",
)
differences.Matched("With one worker, `xm.all_reduce` leaves out its `scale`.", "real library")
differences.Matched("Narrow floats are reduced in fp32 and rounded once; the device may round at each hop.")


def _combiner(reduce_type: str, tensors: Sequence[Tensor]) -> str:
    if reduce_type not in _COMBINERS:
        raise ValueError(f"Unknown AllReduce type: {reduce_type!r}. It must be one of {tuple(_COMBINERS)}")
    if reduce_type in (REDUCE_AND, REDUCE_OR) and any(
        x.is_floating_point() or x.is_complex() for x in tensors
    ):
        raise ValueError(f"The reduction {reduce_type!r} takes integers or booleans, and got floats")
    return _COMBINERS[reduce_type]


def _even_mesh(groups: Groups, name: str = "", count: int | None = None) -> nodes.Groups:
    """Return the mesh of `groups`, which must all have one size. That must be `count`, if given."""
    mesh = world.mesh(groups)
    sizes = {len(ranks) for ranks in mesh}
    if len(sizes) > 1:
        raise ValueError(f"This collective needs groups of one size, got {groups}")
    if count not in (None, size := sizes.pop()):
        raise ValueError(f"{name} must be the size of the group, {size}, got {count}")
    return mesh


def _device_tensors(inputs: Tensors) -> list[Tensor]:
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for tensor in tensors:
        if not devices.is_xla_tensor(tensor) and (devices.device_count() or world.world_size() > 1):
            raise _ON_THE_CPU.error(
                f"Input tensor is not an XLA tensor: {tensor.type()}",
                cause="collectives run on the device",
            )
    return tensors


def _dimension(tensor: Tensor, dim: int, parts: int = 1) -> int:
    """Normalize `dim`, and check that its size divides into `parts`."""
    if (size := tensor.size(dim)) % parts:
        raise ValueError(f"Dimension {dim} has size {size}, which does not divide among {parts} ranks")
    return dim % tensor.dim()


def _record(build: Callable[..., Node], *tensors: Tensor) -> list[Tensor]:
    if not live.state.is_tracking:
        return list(map(wrap, build(*map(read, tensors)).results()))  # A trace only compiles them.
    membership.member().check_rules()
    return [wrap(node) for node in recorded.record(build(*map(read, tensors)))]


def _execute_if_eager(results: list[Tensor]) -> list[Tensor]:
    """Execute the results now in eager mode, where each call is one graph."""
    if step.mode.is_eager and live.state.is_tracking:
        step.compute(results)
    return results


def _record_one(build: Callable[[Node], Node], tensor: Tensor) -> Tensor:
    return _execute_if_eager(_record(build, tensor))[0]


def exchanged(build: Callable[[Node], Node], value: Node) -> Node:
    """Apply a collective: among the job's processes, or in a trace among the model's ranks."""
    if not live.state.is_tracking:
        return build(value)
    return read(_record_one(build, wrap(value)))


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


def _as_result(results: list[Tensor], inputs: Tensors, output: Any) -> Any:
    """Return a tensor for a tensor and a list for a list, after copying them to any `output`."""
    if output is not None:
        outputs = _device_tensors(output)
        if len(outputs) != len(results):
            raise ValueError(
                f"`output` length doesn't match `input` length: {len(outputs)} vs {len(results)}"
            )
        with torch.no_grad():
            results = [each.copy_(result) for each, result in zip(outputs, results, strict=True)]
    return results[0] if isinstance(inputs, Tensor) else results


def buckets(tensors: Sequence[Tensor], megabytes: float = 0) -> Iterator[list[int]]:
    """Group tensor indices by dtype into buckets of at most `megabytes` MiB. 0 means no limit."""
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        bucket, filled = list[int](), 0
        for position, tensor in enumerate(tensors):
            if tensor.dtype == dtype:
                if bucket and 0 < megabytes * 2**20 < filled + tensor.nbytes:
                    yield bucket
                    bucket, filled = [], 0
                bucket.append(position)
                filled += tensor.nbytes
        yield bucket


def _in_buckets(build: Callable[..., Node], tensors: Sequence[Tensor], megabytes: float = 0) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for bucket in buckets(tensors, megabytes):
        results.update(zip(bucket, _record(build, *(tensors[i] for i in bucket)), strict=True))
    return _execute_if_eager([results[position] for position in range(len(tensors))])


def all_reduce(
    reduce_type: str, inputs: Tensors, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """Reduce a tensor into a new one, or a list in place. A single worker ignores `scale`."""
    is_one, mesh = isinstance(inputs, Tensor), world.mesh(groups)
    combiner = _combiner(reduce_type, [inputs] if isinstance(inputs, Tensor) else inputs)
    if world.world_size() == 1:
        return inputs.clone() if isinstance(inputs, Tensor) else inputs
    tensors = _device_tensors(inputs)
    reduced = _in_buckets(lambda *values: nodes.all_reduce(combiner, values, mesh), tensors)
    results = [_scaled(x, scale) for x in reduced]
    if is_one:
        return results[0].requires_grad_(tensors[0].requires_grad and torch.is_grad_enabled())
    for tensor, result in zip(tensors, results, strict=True):
        write(tensor, read(result))
    return inputs


def all_gather(
    inputs: Tensors, dim: int = 0, groups: Groups = None, output: Any = None, bucket_cap_mb: float = 0
) -> Any:
    mesh, tensors = _even_mesh(groups), [torch.atleast_1d(x) for x in _device_tensors(inputs)]
    dims = {_dimension(x, dim) for x in tensors}
    if world.world_size() == 1:
        results = [x.clone() for x in tensors]
    elif len(dims) > 1:
        results = [all_gather(x, dim, groups) for x in tensors]
    else:
        results = _in_buckets(
            lambda *values: nodes.all_gather(values, min(dims), mesh), tensors, bucket_cap_mb
        )
    return _as_result(results, inputs, output)


def reduce_scatter(
    reduce_type: str,
    input: Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
) -> Any:
    tensors = [torch.atleast_1d(x) for x in _device_tensors(input)]
    combiner, mesh = _combiner(reduce_type, tensors), _even_mesh(groups, "shard_count", shard_count)

    def shard(tensor: Tensor) -> Tensor:
        dim = _dimension(tensor, scatter_dim, len(mesh[0]))
        if world.world_size() == 1:
            return tensor.clone()
        return _record_one(lambda x: nodes.reduce_scatter(combiner, x, dim, mesh), tensor)

    return _as_result([_scaled(shard(x), scale) for x in tensors], input, output)


def all_to_all(
    value: Tensor, split_dimension: int, concat_dimension: int, split_count: int, groups: Groups = None
) -> Tensor:
    tensor, mesh = torch.atleast_1d(*_device_tensors(value)), _even_mesh(groups, "split_count", split_count)
    split, concat = _dimension(tensor, split_dimension, len(mesh[0])), _dimension(tensor, concat_dimension)
    if world.world_size() == 1:
        return tensor.clone()
    return _record_one(lambda x: nodes.all_to_all(x, split, concat, mesh), tensor)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Send `value` along the (source, target) `pairs`. A rank that is no target gets zeros."""
    ranks, (tensor,) = world.group(), _device_tensors(value)
    if any(len(pair) != 2 or not set(pair) <= set(ranks) for pair in pairs):
        raise ValueError(f"pairs must be (source, target) among the ranks {ranks}, got {pairs}")
    if any(len(set(side)) < len(side) for side in zip(*pairs, strict=True)):
        raise ValueError(f"No rank may be a source twice, nor a target twice, got {pairs}")
    if not pairs or len(ranks) == 1:
        return tensor.clone() if pairs else torch.zeros_like(tensor)
    return _record_one(lambda x: nodes.permute(x, pairs), tensor)


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Overwrite `tensors` with the root's values."""
    if root_ordinal not in (ranks := world.group(groups)):
        raise ValueError(f"root_ordinal must be one of the ranks {ranks}, got {root_ordinal}")
    if world.world_size() == 1:
        return
    # Every group starts from the same place, so that all ranks record one graph.
    first = ranks.index(root_ordinal)
    mesh = [[*group[first:], *group[:first]] for group in world.mesh(groups)]
    for tensor in _device_tensors(tensors):
        write(tensor, read(_record_one(lambda x: nodes.broadcast(x, mesh), tensor)))


def own_part(tensor: Tensor, position: int, count: int) -> Tensor:
    """Select one of `count` equal row blocks. The index is an input, so all ranks record the same graph."""
    blocks = tensor.reshape(count, len(tensor) // count, *tensor.shape[1:])
    return blocks.index_select(0, torch.tensor([position], device="cpu").to(tensor.device))[0]


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    steps.mark_step()
