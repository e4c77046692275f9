"""Trace a model with `torch.fx`, as NxD does. Its transformer layers are leaves."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import product
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from localneuron.errors import DeviceError, LocalNeuronError, NotBuiltError
from localneuron.libraries.nxd import placement
from localneuron.libraries.nxd.layers import ParallelLayer
from localneuron.libraries.nxd.lora import LoraLayer
from localneuron.libraries.nxd.mappings import untraced

# Hugging Face's mask builders and losses branch on values, and hold no weights.
_UNTRACED_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_UNTRACED_METHODS = (  # Where transformers 4 has them.
    "_update_causal_mask",
    "_prepare_decoder_attention_mask",
    "get_extended_attention_mask",
)
_EXAMPLE_SHAPE = 2, 128


@dataclass(frozen=True)
class Options:
    leaves: Sequence[type | str]
    leaf_paths: Sequence[str]
    functions: Sequence[Callable[..., Any]]
    modules: Sequence[ModuleType]
    chooser: fx.Tracer | None = None  # The script's own tracer, which may name more leaves.


def is_hugging_face(model: nn.Module) -> bool:
    return any(kind.__name__ in ("PreTrainedModel", "PeftModel") for kind in type(model).__mro__)


def evaluate(node: fx.Node, read: Callable[[Any], Any], call_module: Callable[..., Any]) -> Any:
    """Run one node of the graph. `read` returns the value of each argument."""
    args: Any = fx.node.map_aggregate(node.args, read)
    kwargs: Any = fx.node.map_aggregate(node.kwargs, read)
    args, kwargs = _mutable(args), _mutable(kwargs)
    if node.op == "call_module":
        return call_module(node.target, *args, **kwargs)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _mutable(value: Any) -> Any:
    """Convert FX's immutable lists and dicts to plain ones."""
    if isinstance(value, fx.immutable_collections.immutable_list):
        return list(map(_mutable, value))
    if isinstance(value, fx.immutable_collections.immutable_dict):
        return {key: _mutable(item) for key, item in value.items()}
    return tuple(map(_mutable, value)) if type(value) is tuple else value


def attribute(model: nn.Module, path: Any) -> Any:
    return reduce(getattr, path.split("."), model)


class _Call(nn.Module):
    """Calls the model with one placeholder for each name, whatever its signature is."""

    def __init__(self, model: nn.Module, names: Sequence[str], constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.names, self.constants = model, names, constants

    def forward(self, tracer: fx.Proxy) -> Any:
        inputs = {name: tracer.tracer.create_proxy("placeholder", name, (), {}) for name in self.names}
        return self.model(**inputs, **self.constants)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, model: nn.Module, options: Options) -> None:
        modules: Any = math, *options.modules
        super().__init__(modules, tuple(options.functions))
        self._model, self._options = model, options
        self._examples: dict[fx.Node, Any] = {}
        self._is_paused = False

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        kinds, leaves = type(m).__mro__, (*self._options.leaves, ParallelLayer, LoraLayer)
        if any(kind in leaves or kind.__name__ in leaves for kind in kinds):
            return True
        path, chooser = module_qualified_name.removeprefix("model."), self._options.chooser
        if path in self._options.leaf_paths:
            return True
        if chooser and m is not self._model and chooser.is_leaf_module(m, path):
            return True
        if is_hugging_face(self._model) and m is not self._model and not any(m.children()):
            return True
        is_torchs = type(m).forward.__module__.startswith("torch.nn")
        return (
            is_torchs
            and not isinstance(m, nn.Sequential)
            and not self._holds_layers(m, module_qualified_name)
        )

    def _holds_layers(self, module: nn.Module, path: str) -> bool:
        return any(f"model.{leaf}".startswith(f"{path}.") for leaf in self._options.leaf_paths)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record a module's call. One that `forward` creates, as a loss often is, belongs to no stage."""
        if self._is_paused:
            return forward(*args, **kwargs)
        if m not in (self.submodule_paths or {}):
            return self.create_proxy("call_function", _call, (m, *args), kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self._is_paused else super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_arg(self, a: Any) -> Any:
        """Allow any object as a constant, since the graph is interpreted and never turned into code."""
        if isinstance(a, Mapping):
            return {key: self.create_arg(value) for key, value in a.items()}
        is_structure = isinstance(a, fx.Proxy | nn.Parameter | tuple | list | slice | range)
        return super().create_arg(a) if is_structure and not isinstance(a, torch.Size) else a

    def to_bool(self, obj: fx.Proxy) -> bool:
        return bool(self._example(obj)) if is_hugging_face(self._model) else super().to_bool(obj)

    def iter(self, obj: Any) -> Iterator[Any]:
        if not is_hugging_face(self._model):
            return super().iter(obj)
        return (obj[index] for index in range(len(self._example(obj))))

    def _example(self, proxy: fx.Proxy) -> Any:
        """Evaluate a proxy on dummy tokens, so that a Hugging Face model can branch on shapes."""

        def read(value: Any) -> Any:
            if not isinstance(value, fx.Node):
                return value.to("meta") if isinstance(value, Tensor) else value
            if value not in self._examples:
                if value.op == "placeholder":
                    result = torch.empty(_EXAMPLE_SHAPE, dtype=torch.long, device="meta")
                elif value.op == "get_attr":
                    result = attribute(self.root, value.target).to("meta")
                else:
                    result = evaluate(value, read, call_on_meta)
                self._examples[value] = result
            return self._examples[value]

        def call_on_meta(path: str, /, *args: Any, **kwargs: Any) -> Any:
            module = self.root.get_submodule(path)
            tensors = {slot.key: slot.tensor.to("meta") for slot in placement.slots_of(module)}
            return torch.func.functional_call(module, tensors, args, kwargs, tie_weights=False)

        self._is_paused = True
        try:
            with torch.no_grad():
                return read(proxy.node)
        finally:
            self._is_paused = False


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


@contextmanager
def _hugging_face_helpers_untraced(model: nn.Module) -> Iterator[None]:
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    with ExitStack() as stack:
        for home in filter(None, map(sys.modules.get, homes)):
            for name, value in list(vars(home).items()):
                if inspect.isfunction(value) and value.__module__ in _UNTRACED_MODULES:
                    stack.enter_context(mock.patch.object(home, name, untraced(value)))
        for module, name in product(filter(is_hugging_face, model.modules()), _UNTRACED_METHODS):
            if method := getattr(module, name, None):
                stack.enter_context(mock.patch.object(module, name, untraced(method)))
        yield


def trace(model: nn.Module, names: Sequence[str], constants: Mapping[str, Any], options: Options) -> fx.Graph:
    """Trace `model` with a tensor for each of `names`. The nodes' targets are paths within `model`."""
    if is_hugging_face(model) and "use_cache" in inspect.signature(model.forward).parameters:
        constants = {"use_cache": False, **constants}
    try:
        with _hugging_face_helpers_untraced(model):
            graph = _Tracer(model, options).trace(_Call(model, names, constants))
    except LocalNeuronError:
        raise
    except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
        # Hugging Face's own tracer knows more of its models than ours does.
        raise (NotBuiltError if is_hugging_face(model) else DeviceError)(
            f"{type(model).__name__} cannot be traced for the pipeline: {error}",
            cause=f"outside its layers, a model is traced with symbols for {', '.join(names)}",
            fix="Check input_names, and put code that needs values in leaf_module_cls or autowrap_functions.",
        ) from error
    graph.erase_node(next(iter(graph.nodes)))
    for node in reversed(graph.nodes):  # Drop unused attribute probes, which a proxy always answers.
        is_probe = node.target is getattr or (node.op == "call_method" and not node.target.endswith("_"))
        if is_probe and not node.users:
            graph.erase_node(node)
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = node.target.removeprefix("model.")
    return graph
