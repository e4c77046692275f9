"""`pad_model`: add zero attention heads until their number divides by the tensor-parallel degree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from localneuron import differences
from localneuron.libraries.nxd.groups import RecordedGroup
from localneuron.libraries.nxd.layers import ColumnParallelLinear, RowParallelLinear
from localneuron.libraries.nxd.splits import Section, divide, mark

_PADS_ALL = differences.DeviceFault(
    "`pad_model` also pads a layer that holds no heads, which changes a gathered output. Ours "
    "leaves it alone.",
    "real library",
    fix="Name the attention's class in wrapped_classes.",
)


def get_number_of_extra_heads(num_heads: int, tp_degree: int) -> int:
    return -num_heads % tp_degree


def _pad(layer: ColumnParallelLinear | RowParallelLinear, heads: int, extra: int) -> None:
    group = layer.tensor_model_parallel_group
    is_alone = isinstance(group, RecordedGroup) and group.size() > 1
    for name, old in list(layer.splits.items()):
        sections = tuple(Section(each.size, divide(each.size, heads) * extra) for each in old.sections)
        new, shard = replace(old, sections=sections), getattr(layer, name)
        if shard.is_meta or is_alone:
            shape = [sum(new.shares) if dim == new.dim else size for dim, size in enumerate(shard.shape)]
            shard.data = shard.new_zeros(shape)
        else:
            whole = old.join(group.gather_objects("pad_model", shard.detach().cpu()))
            shard.data = new.cut(whole, group.rank()).to(shard.device, copy=True)
        layer.splits[name] = new
        mark(shard, new)
    if isinstance(layer, ColumnParallelLinear):
        layer.output_size_per_partition = len(layer.weight)
    else:
        layer.input_size_per_partition = layer.weight.shape[1]
    if is_alone:  # No other rank can give its rows.
        layer.initialize_weight_and_bias()


def pad_model(
    model: nn.Module,
    tp_degree: int,
    n_heads: int,
    wrapped_classes: Sequence[type] = (),
    pad_hook_fn: Callable[[Any, float], Any] | None = None,
) -> nn.Module:
    """Pad in place. With no `wrapped_classes`, it pads every parallel layer that holds whole heads."""
    extra = get_number_of_extra_heads(n_heads, tp_degree)

    def visit(module: nn.Module, is_inside: bool) -> None:
        is_chosen = not wrapped_classes or isinstance(module, tuple(wrapped_classes))
        for child in module.children():
            visit(child, is_inside or is_chosen)
        if is_chosen and pad_hook_fn:
            pad_hook_fn(module, (n_heads + extra) / n_heads)
        is_linear = isinstance(module, ColumnParallelLinear | RowParallelLinear)
        if not (extra and is_linear and (is_inside or is_chosen)):
            return
        if _has_heads(module, n_heads):
            _pad(module, n_heads, extra)  # type: ignore[arg-type]
        elif getattr(module, "gather_output", False) or not getattr(module, "input_is_parallel", True):
            _PADS_ALL.report(
                f"On the device, pad_model changes the width of {module}",
                cause="it pads every parallel layer, though this one's size is no multiple of "
                f"{n_heads} heads",
            )

    visit(model, False)
    return model


def _has_heads(layer: Any, heads: int) -> bool:
    return all(section.size % heads == 0 for section in layer.splits["weight"].sections)
