"""torch-xla's loops: `scan`, `scan_layers` and `gradient_accumulation`. Each is recorded step by step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.xla.refusals import DeviceAssertionError

differences.Harmless(
    "`scan`, `scan_layers` and `gradient_accumulation` call their function for each step, and so unroll the "
    "loop in the graph. torch-xla traces the function once.",
    "real library",
)
_PARTITION = differences.IgnoredOption(
    "`partition_fn` of `scan` and `scan_layers`", "The backward pass keeps what autograd keeps."
)
_UNTRACEABLE = differences.Refusal(
    "The function of a `scan` may use only the tensors that it is given, may not read their values, and must "
    "keep the shape of its carry.",
    "real library",
    raises=DeviceAssertionError,
)


def _check_traceable(fn: Callable[..., Any], *inputs: Any) -> None:
    """Run `fn` on fake tensors, as torch-xla does to trace it."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

    try:
        with FakeTensorMode():
            fn(
                *pytree.tree_map_only(
                    Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device), inputs
                )
            )
    except DataDependentOutputException as error:
        _UNTRACEABLE.refuse(str(error), cause="the function reads a tensor's value", fix="Use torch.where.")
    except Exception as error:  # Any other is raised again by the steps, unless only fake tensors cause it.
        if (text := "Please convert all Tensors to FakeTensors first") in str(error):
            cause = "the function uses a tensor that is not among its arguments"
            _UNTRACEABLE.refuse(text, cause=cause, fix="Pass that tensor in init or xs.")


def _shapes(tree: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in pytree.tree_leaves(tree)]


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Any = None,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Call `carry, y = fn(carry, x)` along the first dimension of `xs`. Return the carry, and all `y`."""
    if not callable(fn):
        raise DeviceValueError(f"`fn` {fn} must be callable.", cause="it is the body of the loop")
    leaves, structure = pytree.tree_flatten(xs)
    if len(lengths := {len(leaf) for leaf in leaves}) != 1 or lengths == {0}:
        raise DeviceValueError(
            "The leaves of the `xs` input PyTree must have the same leading dimension size",
            cause=f"they have {sorted(lengths)}, and need one size above 0",
        )
    if partition_fn is not None:
        _PARTITION.note("partition_fn")
    steps = [pytree.tree_unflatten(row, structure) for row in zip(*(x.unbind() for x in leaves), strict=True)]
    _check_traceable(fn, init, steps[0])
    carry, outputs = init, []
    for step in steps:
        carry, output = fn(carry, step)
        if _shapes(carry) != _shapes(init):
            raise _UNTRACEABLE.error(
                "`fn` must keep the `carry` shape unchanged.",
                cause=f"{_shapes(init)} became {_shapes(carry)}",
            )
        outputs.append(output)
    return carry, pytree.tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *outputs)


def scan_layers(
    layers: Iterable[nn.Module], input_data: Any, partition_fn: Any = None, is_layer_pure: bool = False
) -> Any:
    """Apply layers in turn. As in torch-xla, the first layer's code runs with each layer's weights."""
    listed = list(layers)
    tensors = [dict(layer.named_parameters()) | dict(layer.named_buffers()) for layer in listed]
    if not listed:
        return input_data
    shapes = [{name: x.shape for name, x in each.items()} for each in tensors]
    for index, own in enumerate(shapes):
        if own != shapes[0]:
            is_named_alike = own.keys() == shapes[0].keys()
            raise DeviceValueError(
                f"Shape mismatch in layer {index}"
                if is_named_alike
                else f"Layer {index} has mismatched keys.",
                cause="it differs from the first layer in "
                f"{sorted({name for name, _ in own.items() ^ shapes[0].items()})}",
            )
    stacked = {name: torch.stack([each[name] for each in tensors]) for name in tensors[0]}

    def apply(carry: Any, weights: dict[str, Tensor]) -> tuple[Any, None]:
        return torch.func.functional_call(listed[0], weights, carry, strict=True), None

    return scan(apply, input_data, stacked, partition_fn)[0]


def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[Tensor],
    model: nn.Module,
    carried_tensors: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Add the gradient of the mean loss over the first dimension. Return that loss, and what is carried."""
    lengths = {len(x) if torch.is_tensor(x) and x.numel() else 0 for x in iterable_tensors}
    if len(lengths) != 1 or lengths == {0}:
        raise DeviceValueError(
            "Invalid iterable_tensors", cause="it needs tensors that are not empty, with one first dimension"
        )
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    carried, losses = tuple(carried_tensors or ()), []
    for batch in zip(*(x.unbind() for x in iterable_tensors), strict=True):
        result = train_step(*batch, *carried)
        loss, *rest = result if carried else (result,)
        loss = loss / len(iterable_tensors[0])
        loss.backward()
        losses.append(loss.detach())
        carried = tuple(x.detach() for x in rest)
    return torch.stack(losses).sum(0), *carried
