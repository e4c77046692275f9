"""Autobucketing: one module with a model for each input shape, and a kernel that chooses among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.compiler import flags
from localneuron.compiler.program import Role
from localneuron.errors import DeviceValueError, warn
from localneuron.frontends.torch.tracing import pipeline, script_module
from localneuron.frontends.torch.tracing.binding import bind
from localneuron.frontends.torch.tracing.capture import Capture
from localneuron.frontends.torch.tracing.loader import Settings
from localneuron.frontends.torch.tracing.operators import new_handle
from localneuron.frontends.torch.tracing.pipeline import arguments_of
from localneuron.frontends.torch.tracing.script_module import members, refusal, tensor_list

_SAVE_AND_LOAD = """
def __getstate__(self) -> Tuple[List[Tensor], str, bool]:
    return self.neffs, torch.ops.neuron.model_settings(self.neffs[0]), self.training

def __setstate__(self, state: Tuple[List[Tensor], str, bool]) -> None:
    self.neffs = torch.ops.neuron.load_models(state[0], state[1])
    self.training = state[2]
"""


@dataclass
class BucketModelConfig:
    """How `bucket_model_trace` chooses a bucket, and what state the buckets share.

    Args:
        bucket_kernel: Returns a TorchScript function. That takes the inputs as a list of tensors, and
            returns them padded to a bucket's shapes, with a tensor that holds the bucket's index.
        shared_state_buffer: The first values of the state, in the order of the model's aliases.
        shared_state_buffer_preprocessor: Returns a TorchScript function. That takes the shapes of each
            bucket's state, the shared state and the index tensor, and returns the bucket's views.
        func_kwargs: Keywords for the function that makes the model: one dict, or one for each bucket.
    """

    bucket_kernel: Callable[..., Any]
    _: KW_ONLY
    shared_state_buffer: Sequence[Tensor] | None = None
    shared_state_buffer_preprocessor: Callable[..., Any] | None = None
    func_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None


class Models(nn.Module):
    """Holds the buckets' handles. It is a module of its own so that loading it can load their NEFFs."""

    def __init__(self, handles: list[Tensor]) -> None:
        super().__init__()
        self.neffs = handles


class NeuronBucketModule(nn.Module):
    def __init__(self, models: Any, states: dict[str, Tensor], kernel: Any, preprocessor: Any) -> None:
        super().__init__()
        self.models = models
        self.states = script_module.Tensors(states)
        self.bucket_kernel = kernel
        if preprocessor is not None:
            self.state_preprocessor = preprocessor


def bucket_model_trace(
    func: Callable[..., Any],
    example_inputs: Sequence[Any],
    bucket_config: BucketModelConfig,
    compiler_workdir: pipeline.Folder | None = None,
    compiler_args: str | Sequence[str] | None = None,
) -> torch.jit.ScriptModule:
    """Trace a model once for each of `example_inputs`, and return one module that runs them all on one core.

    Args:
        func: Returns the model and its `input_output_aliases`.
        example_inputs: A list, with an example as for `trace` for each bucket.
        bucket_config: How a bucket is chosen.
        compiler_workdir: Gets a folder for each bucket: `bucket_0`, `bucket_1` and so on.
        compiler_args: As for `trace`.
    """
    if not isinstance(example_inputs, list | tuple) or not example_inputs:
        raise _invalid("example_inputs must be a list with an example for each bucket")
    kernel = _scripted(bucket_config.bucket_kernel, "bucket_kernel")
    shared, factory = bucket_config.shared_state_buffer, bucket_config.shared_state_buffer_preprocessor
    preprocessor = _scripted(factory, "shared_state_buffer_preprocessor") if shared and factory else None
    words, captures, artifacts = flags.split(compiler_args), [], []
    made: tuple[Any, Any] | None = None
    for index, keywords in enumerate(_keywords(bucket_config, len(example_inputs))):
        if made is None or made[0] is not keywords:
            made = keywords, model_and_aliases(func, keywords)
        model, aliases = made[1]
        folder = Path(compiler_workdir, f"bucket_{index}") if compiler_workdir is not None else None
        captured, artifact = pipeline.compiled(
            model, arguments_of(model, example_inputs[index]), aliases, words, folder
        )
        captures.append(captured)
        artifacts.append(artifact)
    _check_alike(captures)
    if shared:
        _check_shared(shared, preprocessor, captures)
    bindings = bind(artifacts, Settings(shared_state_bytes=sum(x.nbytes for x in shared) if shared else None))
    pipeline.load_if_possible(bindings)
    with torch.inference_mode(False):
        models = script_module.scripted(Models([new_handle(binding) for binding in bindings]), _SAVE_AND_LOAD)
        states, state_lines = _state(captures, shared, preprocessor is not None)
        module = NeuronBucketModule(models, states, kernel, preprocessor)
        return script_module.scripted(module, _forward_source(captures, state_lines))


def _invalid(cause: str, fix: str = "") -> DeviceValueError:
    return DeviceValueError("Invalid bucket model", cause=cause, fix=fix)


def _scripted(factory: Callable[..., Any], name: str) -> Any:
    if isinstance(factory, torch.jit.ScriptFunction | nn.Module):
        raise _invalid(
            f"{name} must be a function that returns the TorchScript function", "Wrap it in a lambda."
        )
    return torch.jit.script(factory())


def _keywords(config: BucketModelConfig, count: int) -> Sequence[Mapping[str, Any]]:
    given = config.func_kwargs
    if given is None or isinstance(given, Mapping):
        return [given or {}] * count
    if len(given) != count:
        raise _invalid(f"func_kwargs has {len(given)} entries for {count} buckets")
    return given


def model_and_aliases(func: Callable[..., Any], keywords: Mapping[str, Any]) -> tuple[Any, Any]:
    made = None if isinstance(func, nn.Module) else func(**keywords)
    if not isinstance(made, tuple | list) or len(made) != 2 or not callable(made[0]):
        raise _invalid(
            "func must be a function that returns a model and its input_output_aliases",
            "For a model without state, pass lambda: (model, {}).",
        )
    return made[0], made[1]


def _states_of(captured: Capture) -> list[Tensor]:
    return [captured.tensors[position] for position in captured.program.indices(Role.STATE)]


def _state_shapes(captures: list[Capture]) -> list[list[list[int]]]:
    return [[list(state.shape) for state in _states_of(captured)] for captured in captures]


def _check_alike(captures: list[Capture]) -> None:
    """Check that the buckets have the same inputs and outputs, because they share one `forward`."""
    forms = [(script_module.forward_start(c.inputs), script_module.forward_end(c.outputs)) for c in captures]
    for index, form in enumerate(forms):
        if form != forms[0]:
            raise _invalid(
                f"buckets 0 and {index} differ in the number or nesting of their inputs or outputs"
            )


def _check_shared(shared: Sequence[Tensor], preprocessor: Any, captures: list[Capture]) -> None:
    buffers = [x.detach().contiguous() for x in shared]
    storages = {x.untyped_storage().data_ptr() for x in buffers}
    for index, captured in enumerate(captures):
        given = (
            preprocessor(_state_shapes(captures), buffers, torch.tensor([index])) if preprocessor else buffers
        )
        received, expected = ([(list(x.shape), x.dtype) for x in xs] for xs in (given, _states_of(captured)))
        if received != expected:
            raise _invalid(
                f"bucket {index} has the state {expected}, and shared_state_buffer gives it {received}",
                "Give a tensor for each alias, and slice it to size in shared_state_buffer_preprocessor.",
            )
        if any(x.untyped_storage().data_ptr() not in storages for x in given):
            warn(
                f"The state that bucket {index} writes will be lost",
                cause="shared_state_buffer_preprocessor returns copies of the shared state",
                fix="Return slices or other views.",
            )


def _state(
    captures: list[Capture], shared: Sequence[Tensor] | None, preprocess: bool
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the state tensors, and the source lines that append the chosen bucket's to `tensors`."""
    if shared:
        states = {str(i): x.detach() for i, x in enumerate(shared)}
        chosen = tensor_list(members("states", states))
        if preprocess:
            shapes = f"torch.jit.annotate(List[List[List[int]]], {_state_shapes(captures)})"
            chosen = f"self.state_preprocessor({shapes}, {chosen}, index)"
    else:
        own = [{f"{b}_{i}": x for i, x in enumerate(_states_of(c))} for b, c in enumerate(captures)]
        states = {name: x for table in own for name, x in table.items()}
        chosen = f"[{', '.join(tensor_list(members('states', table)) for table in own)}][bucket]"
    return states, [f"    tensors = tensors + {chosen}"] if states else []


def _forward_source(captures: list[Capture], state_lines: list[str]) -> str:
    lines, inputs = script_module.forward_start(captures[0].inputs)
    lines += [
        f"    tensors, index = self.bucket_kernel({tensor_list(inputs)})",
        "    bucket = int(index)",
        *refusal(
            f"bucket < 0 or bucket >= {len(captures)}",
            "Invalid bucket index",
            f'"bucket_kernel chose bucket " + str(bucket) + ", and there are {len(captures)}"',
            "Keep the input within the largest bucket.",
        ),
        *refusal(
            f"len(tensors) != {len(inputs)}",
            "Incorrect number of tensors from bucket_kernel",
            f'"it returned " + str(len(tensors)) + ", and the model takes {len(inputs)}"',
            "Return every input, padded or not.",
        ),
        *state_lines,
        "    outputs = torch.ops.neuron.forward_v2(tensors, self.models.neffs[bucket])",
    ]
    return "\n".join([*lines, script_module.forward_end(captures[0].outputs)])
