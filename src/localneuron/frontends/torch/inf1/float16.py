"""`Optimization.FLOAT32_TO_FLOAT16`: pass a model's inputs and outputs as float16."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.frontends.torch.lazy.trees import map_leaves
from localneuron.frontends.torch.tracing import script_module, structure
from localneuron.frontends.torch.tracing.modules import owners_of

differences.Matched(
    "`FLOAT32_TO_FLOAT16` narrows the model's inputs and outputs, and nothing within it.", "inferred"
)


class Optimization(Enum):
    """The values of the `optimizations` argument of `trace`."""

    FLOAT32_TO_FLOAT16 = 1


def _to_float16(x: Any) -> Any:
    return x.half() if isinstance(x, Tensor) and x.dtype == torch.float32 else x


class Float16Model:
    """Wraps a model to take a flat list of tensors, with float16 for its float32 inputs and outputs."""

    def __init__(self, model: Callable[..., Any], inputs: tuple) -> None:
        vars(self).update(owners_of(model))  # Where the tracer looks for a callable's weights.
        self.__name__ = getattr(model, "__name__", type(model).__name__)
        self._model, self._inputs = model, inputs
        self.examples = tuple(map(_to_float16, structure.tensors_of(inputs)))

    def __call__(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        arguments = structure.map_inputs(lambda example: next(given).to(example.dtype), self._inputs)
        return map_leaves(_to_float16, structure.plain_outputs(self._model(*arguments)))


class NeuronHalfModule(nn.Module):
    def __init__(self, traced: torch.jit.ScriptModule) -> None:
        super().__init__()
        self.traced = traced


def with_input_casts(traced: torch.jit.ScriptModule, inputs: tuple) -> torch.jit.ScriptModule:
    """Wrap a traced `Float16Model` to take arguments structured like `inputs`, in float32 or float16."""
    lines, names = script_module.forward_start(inputs)
    pairs = zip(names, structure.tensors_of(inputs), strict=True)
    passed = (f"{name}.half()" if x.dtype == torch.float32 else name for name, x in pairs)
    source = "\n".join([*lines, f"    return self.traced({', '.join(passed)})\n"])
    return script_module.scripted(NeuronHalfModule(traced), source)
