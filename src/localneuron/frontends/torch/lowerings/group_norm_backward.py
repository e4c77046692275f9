"""The gradients of a group norm."""

from collections.abc import Sequence

from localneuron.frontends.torch.lowerings.registry import aten, lowers, upcast
from localneuron.graph import ops
from localneuron.graph.ir import Node
from localneuron.graph.types import TensorType


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    out: Sequence[TensorType | None],
    grad: Node,
    x: Node,
    mean: Node,
    inverse_deviation: Node,
    weight: Node | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    wanted: Sequence[bool],
) -> list[Node | None]:
    """Sums over space before it forms the groups. PyTorch's reshapes of `x` would fix its layout."""
    x, grouped = upcast(x), (batch, groups, channels // groups)
    grad = ops.reshape(ops.convert(grad, x.dtype), x.shape)

    def per_channel(statistic: Node) -> Node:
        values = ops.reshape(ops.convert(statistic, x.dtype), grouped[:2])
        return ops.reshape(ops.broadcast_in_dim(values, grouped, [0, 1]), (batch, channels))

    def everywhere(values: Node) -> Node:
        return ops.broadcast_in_dim(values, x.shape, [0, 1])

    def group_mean(sums: Node) -> Node:
        return per_channel(ops.reduce("add", ops.reshape(sums, grouped), [2]) / (positions * grouped[2]))

    centred, scale = x - everywhere(per_channel(mean)), per_channel(inverse_deviation)
    along, total = (ops.reduce("add", y, range(2, x.rank)) for y in (grad * centred, grad))
    along, gain = along * scale, scale if weight is None else scale * ops.convert(weight, x.dtype)
    back = grad * everywhere(gain) - centred * everywhere(group_mean(along * gain) * scale)
    results = (
        back - everywhere(group_mean(total * gain)),
        *(ops.reduce("add", y, [0]) for y in (along, total)),
    )
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]
