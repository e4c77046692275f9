"""Generate a TorchScript `forward` that splits a batch as `DataParallel` does, so that it can be saved."""

import linecache
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from localneuron.errors import NotBuiltError
from localneuron.frontends.torch.tracing import script_module

_WITHOUT_TENSORS = "BoolType", "FloatType", "IntType", "NoneType", "StringType"


def _scriptable(module: torch.jit.ScriptModule, lines: list[str]) -> nn.Module:
    """Wrap `module` in a Python module with this `forward`, whose source `torch.jit.script` can read."""
    source = "".join(f"{line}\n" for line in lines)
    file = f"<localneuron data parallel {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names: dict[str, Any] = dict(script_module.SOURCE_NAMES)
    exec(compile(source, file, "exec"), names)
    wrapper = type("NeuronDataParallel", (nn.Module,), {"forward": names["forward"]})()
    wrapper.module = module
    return wrapper.eval()


def _mapped(kind: Any, value: str, leaf: Callable[[str], str], path: str = "") -> str:
    """Return source that rebuilds `value`, with each tensor replaced by `leaf` of its subscripts."""
    here, key = value + path, f"key_{path.count('[')}"
    if isinstance(kind, torch.TensorType):
        return leaf(path)
    if isinstance(kind, torch.TupleType):
        items = (_mapped(item, value, leaf, f"{path}[{i}]") for i, item in enumerate(kind.elements()))
        return f"({''.join(f'{item}, ' for item in items)})"
    if isinstance(kind, torch.ListType):
        item = _mapped(kind.getElementType(), value, leaf, f"{path}[{key}]")
        return f"[{item} for {key} in range(len({here}))]"
    if isinstance(kind, torch.DictType):
        item = _mapped(kind.getValueType(), value, leaf, f"{path}[{key}]")
        return f"{{{key}: {item} for {key} in {here}.keys()}}"
    if kind.kind() not in _WITHOUT_TENSORS:
        raise NotBuiltError(
            f"Scripting a DataParallel whose model takes or returns {kind} is not built",
            cause="TorchScript does not know where the tensors are in such a value",
            fix="Save the model itself, and wrap it again after loading.",
        )
    return here


def scriptable_scatter(
    module: torch.jit.ScriptModule, dim: int, replicas: int, split_size: int | None, *, whole: bool
) -> nn.Module:
    """Return a scriptable module that splits a batch. With `whole`, it passes the batch on unsplit."""
    schema = module.forward.schema  # type: ignore[attr-defined]
    arguments = {argument.name: argument.type for argument in schema.arguments[1:]}

    def each_argument(leaf: Callable[[str], str]) -> str:
        return ", ".join(
            _mapped(kind, name, lambda path, name=name: leaf(name + path))  # type: ignore[misc]
            for name, kind in arguments.items()
        )

    def join(path: str) -> str:
        parts = f"[part{path} for part in parts]"
        return f"(torch.cat({parts}, {dim}) if parts[0]{path}.dim() > 0 else torch.stack({parts}))"

    chunk = each_argument(
        lambda x: f"(torch.ops.aten.slice({x}, {dim}, start, start + size) if {x}.dim() > 0 else {x})"
    )
    signature = "".join(f", {name}: {kind.annotation_str}" for name, kind in arguments.items())
    if whole:
        return _scriptable(
            module, [f"def forward(self{signature}):", f"    return self.module({', '.join(arguments)})"]
        )
    lines = [
        f"def forward(self{signature}):",
        "    tensors = torch.jit.annotate(List[Tensor], [])",
        f"    listed = {each_argument(lambda x: f'tensors.append({x})')}",
        "    sizes = torch.jit.annotate(List[int], [])",
        "    for tensor in tensors:",
        "        if tensor.dim() > 0:",
        f"            sizes.append(tensor.size({dim}))",
        *script_module.refusal(
            "min(sizes) != max(sizes)",
            "Inconsistent batch sizes found on inputs",
            f'"their sizes in dimension {dim} are " + str(sizes)',
            "Give each input a row for each sample.",
        ),
        f"    size = {split_size or f'max(1, sizes[0] // {replicas})'}",
        f"    parts = [self.module({chunk}) for start in range(0, max(1, sizes[0]), size)]",
        f"    return {_mapped(schema.returns[0].type, 'parts[0]', join)}",
    ]
    return _scriptable(module, lines)
