"""Print the pending graph of some tensors as StableHLO, HLO or DOT, without executing it."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from torch import Tensor

from localneuron import differences, settings
from localneuron.frontends.torch.dtypes import type_of
from localneuron.frontends.torch.lazy import live
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.materialize import graph_of
from localneuron.frontends.torch.lazy.tensor import Leaf, cell, read
from localneuron.frontends.torch.xla import devices
from localneuron.frontends.torch.xla.builder.shapes import text_of
from localneuron.graph import hlo, mlir, printer
from localneuron.graph.ir import Graph, Node, reachable

differences.Harmless(
    "The texts of pending graphs show our lowerings. `_XLAC._get_xla_tensors_text` gives StableHLO, and not "
    "torch-xla's own IR.",
    "real library",
)

_saved = Counter[str]()


def _pending() -> list[Node]:
    """Return the values that a step would compute now."""
    for each in (cells := live.take()):
        live.touch(each)
    return [each.value for each in cells if not isinstance(each.value, Leaf)]


def _graph(tensors: Sequence[Tensor] | None) -> Graph:
    """Return the pending graph of `tensors`, or without them, the graph that a step would execute now."""
    return graph_of([read(tensor) for tensor in tensors] if tensors else _pending())[0]


def pending_signature() -> Hashable:
    """Identify the next step's operators and shapes, whatever their operands are and whichever are kept."""
    nodes = (node for node in reachable(_pending()) if node.op != "parameter")
    return frozenset(Counter(node.regions or (node.op, node.type) for node in nodes).items())


def tensors_text(tensors: Sequence[Tensor]) -> str:
    return printer.to_text(_graph(tensors))


def tensors_hlo(tensors: Sequence[Tensor]) -> str:
    return mlir.hlo_text(
        mlir.to_hlo(printer.to_text(_graph(tensors), sources=False)), with_operand_types=True
    )


def tensors_dot(tensors: Sequence[Tensor]) -> str:
    return mlir.hlo_dot(hlo.write(_graph(tensors)))


def get_stablehlo(tensors: Sequence[Tensor] | None = None) -> str:
    return str(mlir.parse(printer.to_text(_graph(tensors))))


def get_stablehlo_bytecode(tensors: Sequence[Tensor] | None = None) -> bytes:
    return mlir.to_portable(printer.to_text(_graph(tensors)))


def save_tensors_graph(save_dir: str, name: str, tensors: Sequence[Tensor]) -> None:
    """Write `<name>-<thread>-<count>.<format>`, in the format that `SAVE_GRAPH_FMT` names."""
    form, stem = settings.SAVE_GRAPH_FORMAT.get(), f"{name}-{threading.get_ident()}"
    text = {"text": tensors_text, "hlo": tensors_hlo, "dot": tensors_dot}[form](tensors)
    Path(save_dir, f"{stem}-{_saved[stem]}.{form}").write_text(text)
    _saved[stem] += 1


def tensor_debug_info(tensor: Tensor) -> str:
    """Describe whether the tensor is pending or in device memory, in torch-xla's layout."""
    if not devices.is_xla_tensor(tensor):
        return "Not a XLATensor\n"
    storage, device = cell(tensor).base, devices.real_devices()[0]
    value, pending, data = storage.value, "None", "None"
    if isinstance(value, DeviceData):
        shape, handle = text_of(value.buffer.type), id(value.buffer)
        data = f"\n  Data Device: {device}\n  Data Shape: {shape}\n  Data Handle: {handle}"
    else:
        operator = value.source.operator if value.source else value.op
        pending = f"[] {operator}, xla_shape={text_of(value.type)}"
    rows = {
        "TensorID": id(tensor),
        "AliasID": id(storage),
        "Device": device,
        "XLA Shape": text_of(type_of(tensor)),
        "ShardingSpec": None,
        "IR": pending,
        "XLAData": data,
        "Tensor on host": None,
    }
    return "XLATensor {\n" + "".join(f"{label}: {text}\n" for label, text in rows.items()) + "}\n"
