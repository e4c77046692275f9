"""Every patch of PyTorch, with its reason, and the code of those that reach into PyTorch's internals.

Use a public hook where there is one. A test compares `PATCHES` with what importing the SDK really changes.

Three changes replace no function. `private.register_device` gives the XLA device type a device guard,
`inference/` adds `torch.classes.neuron.Runtime`, and `private.named_scopes` sets a table of `torch.jit` for
the length of a block.
"""

import functools
import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from localneuron import interfaces
from localneuron.frontends.torch.private import can_share_variable
from localneuron.interfaces import Use

# PyTorch 2.14 keeps the older function, but no longer calls it.
_GENERATOR = "_checkpoint_without_reentrant_generator"
_GENERATOR += "_impl" * hasattr(torch.utils.checkpoint, f"{_GENERATOR}_impl")

# Each loop over the weights, with the function that calls it.
OPTIMIZER_LOOPS = {
    f"torch.optim.{name}._single_tensor_{name}": f"torch.optim.{name}.{name}"
    for name in ("adadelta", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")
}

PATCHES = {
    # The device: dispatch/
    "torch.Tensor.contiguous": "It returns a tensor that looks contiguous without asking any kernel, so we "
    "could not report a view that the CPU would have copied.",
    "torch.autograd._engine_run_backward": "Keep the backward pass on the calling thread. PyTorch's public "
    "switch for that holds for one thread only.",
    "torch._C._is_tracing": "Tell libraries that they are traced, so that they skip shortcuts that depend on "
    "values, such as dropping a mask of all ones.",
    # Traced models: tracing/
    "torch._C.ScriptMethod.__call__": "Raise our own error again, of which TorchScript keeps only the text.",
    "torch._C.ScriptModule.__deepcopy__": "The same, since a copy loads the model on a core.",
    "torch._C.import_ir_module": "The same for `torch.jit.load`, which also checks the file for damage. "
    "Patching its helper works under whatever name a program imported the function.",
    "torch._C.import_ir_module_from_buffer": "The same, for a file object.",
    "torch.jit._serialization.wrap_cpp_module": "Let `torch.jit.load` return a `ModelBuilder`'s model, which "
    "is no TorchScript.",
    "torch._C._freeze_module": "Keep a traced model's methods and weights through `torch.jit.freeze`.",
    # torch-xla's behaviour: xla/
    "torch._TorchCompileInductorWrapper.__call__": "Refuse a graph of device tensors, since Neuron does not "
    "support `torch.compile`.",
    "torch._has_compatible_shallow_copy_type": "`Module.to` must replace each parameter, as with torch-xla. "
    "The public switch in `torch.__future__` would do so for moves within the CPU too.",
    "torch.Tensor.data_ptr": "Refuse the address of a device tensor.",
    "torch.UntypedStorage.data_ptr": "Refuse the address of a device storage.",
    "torch.UntypedStorage.share_memory_": "Refuse to share a device storage with another process.",
    "torch.autocast.__enter__": 'Apply `autocast("cuda")` to device tensors, as scripts for PyTorch 1.13 do.',
    "torch.autocast.__exit__": "Undo that.",
    "torch.optim.Optimizer.add_param_group": "Unfuse the optimizer that transformers fuses only because our "
    "PyTorch is newer. The public step hook runs too late to see who made it.",
    **dict.fromkeys(OPTIMIZER_LOOPS, "Record each weight's update as one node, which is much faster."),
    "torch.serialization._load": 'Refuse `map_location="xla"`, and under `check` go on with device tensors. '
    "A public deserializer can return only a storage, which the device does not have.",
    "torch.serialization._legacy_load": "The same for the unzipped format, whose fault it also reports.",
    "torch.utils.checkpoint.CheckpointFunction.forward": "Recompute with the device's seed and autocast.",
    f"torch.utils.checkpoint.{_GENERATOR}": "The same, for the other form.",
    "torch.utils.checkpoint.detach_variable": "Keep the compiler from merging a recomputation away.",
    "torch.utils.checkpoint._infer_device_type": "Refuse PyTorch's own checkpoint, and allow torch-xla's.",
    "torch.nn.utils.clip_grad_norm_": "torch-xla replaces it too, with a version that has no `foreach`.",
    "torch.distributed.new_group": "torch-xla replaces it too.",
    "torch.nn.parallel.DistributedDataParallel.__init__": "Warn that the device may refuse this wrapper.",
}
REDUCTIONS = [
    f"torch.distributed.ProcessGroup.{method}"
    for method in "allreduce allreduce_coalesced reduce reduce_scatter reduce_scatter_single "
    "reduce_scatter_single_coalesced".split()
]
OBJECT_COLLECTIVES = [
    f"torch.distributed.{name}"
    for name in ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list")
]
# Only under native PyTorch, which also keeps the backward pass on the calling thread. `native/stand_ins.py`
# has those that it needs at `import torch`.
NATIVE_PATCHES = {
    # torch.compile: native/compile/
    "torch._TorchCompileWrapper.__init__": "Adapt Dynamo when a program first uses it, whatever its backend.",
    "torch._TorchCompileInductorWrapper.__init__": "The same, for the default backend.",
    "torch._TorchCompileInductorWrapper.__call__": "Give a graph of device tensors to the `neuron` backend.",
    "torch._dynamo.convert_frame.CatchErrorsWrapper.__call__": "Keep shapes static for that backend alone, "
    "and keep Dynamo out of the device's kernels, which are written in Python.",
    "torch._dynamo.variables.TorchInGraphFunctionVariable.call_function": "Force graph breaks, as AWS does.",
    "torch._dynamo.variables.TensorVariable.call_method": "The same, for a tensor's methods.",
    "torch._dynamo.variables.UserDefinedObjectVariable.call_function": "Put a call of an NKI kernel into the "
    "graph. `allow_in_graph` takes only tensors and numbers as arguments.",
    "torch._dynamo.variables.UserDefinedObjectVariable.mp_subscript_impl": "The same, for `kernel[2]`.",
    "torch._dynamo.variables.SkipFunctionVariable.call_function": "The same, for `wrap_nki`.",
    "torch._dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break": "Tell `check` of each break.",
    "torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons": "Tell it why Dynamo traces again.",
    # The eager device: native/
    **dict.fromkeys(OBJECT_COLLECTIVES, "Break the graph there, as AWS does. Dynamo would fail inside."),
    **dict.fromkeys(REDUCTIONS, "Note the factor of `PREMUL_SUM`, which a kernel in Python cannot read."),
    "torch.nn.parallel.comm.scatter": "Refuse `nn.DataParallel`, which would fail for want of CUDA.",
    "torch._tensor_str._tensor_str": "Format a copy on the CPU. PyTorch would run float64 operators on the "
    "device to choose the number of digits.",
}
JIT_LOADERS = "torch._C.import_ir_module", "torch._C.import_ir_module_from_buffer"

_CHECKPOINT, _DYNAMO = "torch.utils.checkpoint", "torch._dynamo"
# What each patch of a private function relies on. Any other only has to exist.
_USES = {
    "torch.autograd._engine_run_backward": Use(caller="torch.autograd.backward"),
    "torch._C._is_tracing": Use(caller="torch.jit.is_tracing"),
    "torch._C.import_ir_module": Use(caller="torch.jit.load"),
    "torch._C.import_ir_module_from_buffer": Use(caller="torch.jit.load"),
    "torch.jit._serialization.wrap_cpp_module": Use("cpp_module", "torch.jit.load"),
    "torch._C._freeze_module": Use(caller="torch.jit.freeze"),
    "torch._has_compatible_shallow_copy_type": Use(caller="torch.nn.Module._apply"),
    **{loop: Use(caller=caller) for loop, caller in OPTIMIZER_LOOPS.items()},
    "torch.serialization._load": Use("zip_file map_location", "torch.load"),
    "torch.serialization._legacy_load": Use("f map_location", "torch.load"),
    f"{_CHECKPOINT}.CheckpointFunction.forward": Use("ctx run_function"),
    f"{_CHECKPOINT}.{_GENERATOR}": Use("fn", f"{_CHECKPOINT}.checkpoint"),
    f"{_CHECKPOINT}.detach_variable": Use("inputs", f"{_CHECKPOINT}.CheckpointFunction.backward"),
    f"{_CHECKPOINT}._infer_device_type": Use(caller=f"{_CHECKPOINT}.checkpoint"),
    "torch._TorchCompileWrapper.__init__": Use("self backend"),
    "torch._TorchCompileInductorWrapper.__call__": Use("self model_ inputs_"),
    f"{_DYNAMO}.convert_frame.CatchErrorsWrapper.__call__": Use("self frame"),
    f"{_DYNAMO}.variables.TorchInGraphFunctionVariable.call_function": Use("self tx args kwargs"),
    f"{_DYNAMO}.variables.TensorVariable.call_method": Use("self tx name args kwargs"),
    f"{_DYNAMO}.variables.UserDefinedObjectVariable.call_function": Use("self tx args kwargs"),
    f"{_DYNAMO}.variables.UserDefinedObjectVariable.mp_subscript_impl": Use("self tx key"),
    f"{_DYNAMO}.variables.SkipFunctionVariable.call_function": Use("self tx args kwargs"),
    f"{_DYNAMO}.symbolic_convert.InstructionTranslatorBase.log_graph_break": Use(
        "self code_options reason exc"
    ),
    f"{_DYNAMO}.convert_frame.get_and_maybe_log_recompilation_reasons": Use(
        caller=f"{_DYNAMO}.convert_frame._compile"
    ),
    "torch._tensor_str._tensor_str": Use("self indent", "torch._tensor_str._str"),
}
for _name in PATCHES:  # Some are installed without `wrap`.
    interfaces.check(_name, _USES.get(_name, Use()))


def wrap(wrapper: Callable[[Callable[..., Any]], Callable[..., Any]], *names: str) -> None:
    """Replace each named function of PyTorch by `wrapper(function)`."""
    for name in names:
        if name not in PATCHES and name not in NATIVE_PATCHES:
            raise KeyError(f"Add {name} to PATCHES, with its reason")
        if name in NATIVE_PATCHES:
            interfaces.check(name, _USES.get(name, Use()))
        path, _, attribute = name.rpartition(".")
        owner = pkgutil.resolve_name(path)
        setattr(owner, attribute, wrapper(getattr(owner, attribute)))


_kept: ContextVar[list[Tensor] | None] = ContextVar("kept_from_autograd", default=None)


@functools.cache
def keep_backward_on_calling_thread() -> None:
    """Run backward passes on the caller's thread. Another would know neither the trace nor the line."""
    run = torch.autograd._engine_run_backward

    def on_this_thread(*args: Any, **kwargs: Any) -> Any:
        token = _kept.set([])
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        finally:
            _kept.reset(token)

    torch.autograd._engine_run_backward = on_this_thread


def keep_from_autograd(view: Tensor) -> None:
    """Hold a view until the backward pass ends, or autograd would take it for unshared and write into it."""
    if (kept := _kept.get()) is not None:
        kept.append(view)


def watch_module_moves(keeps_parameter: Callable[[Tensor, Tensor], bool]) -> None:
    """Decide for `Module.to` whether each parameter takes its converted data, or is replaced."""
    torch._has_compatible_shallow_copy_type = functools.wraps(can_share_variable)(keeps_parameter)  # type: ignore[assignment]


def wrap_checkpoint_readers(
    wrapper: Callable[[Callable[..., Any]], Callable[..., Any]], legacy_locations: dict[str, str]
) -> None:
    """Wrap what `torch.load` calls for either format. Each takes the file, and then `map_location`.

    In the old format, device tensors go where `legacy_locations` says.
    """
    module: Any = torch.serialization
    read_legacy = module._legacy_load

    def read_legacy_on_host(*args: Any, **kwargs: Any) -> Any:
        module._serialization_tls.map_location = legacy_locations
        try:
            return read_legacy(*args, **kwargs)
        finally:
            module._serialization_tls.map_location = None

    module._load, module._legacy_load = wrapper(module._load), wrapper(read_legacy_on_host)


def wrap_recomputation(
    wrapper: Callable[[Callable[..., Any]], Callable[..., Any]],
    filtered: Callable[[Any], Any],
    device_type: Callable[[str], str],
) -> None:
    """Wrap the recomputation in both forms of `torch.utils.checkpoint`.

    It becomes `wrapper(function)(*filtered(args))`, where `wrapper` is called during the forward pass.
    `device_type` can replace the device type that PyTorch infers.
    """
    module: Any = torch.utils.checkpoint
    detach, prepare = module.detach_variable, getattr(module, _GENERATOR)
    forward, infer = module.CheckpointFunction.forward, module._infer_device_type

    def forward_wrapped(context: Any, function: Callable[..., Any], *args: Any) -> Any:
        again = wrapper(function)
        outputs = forward(context, function, *args)
        context.run_function = again
        return outputs

    def prepare_wrapped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        again = wrapper(function)
        return prepare(lambda *given, **named: again(*filtered(given), **filtered(named)), *args, **kwargs)

    module.detach_variable = lambda args: tuple(
        filtered(x) if torch.is_tensor(x) else x for x in detach(args)
    )
    module._infer_device_type = lambda *args: device_type(infer(*args))
    module.CheckpointFunction.forward = staticmethod(forward_wrapped)
    setattr(module, _GENERATOR, prepare_wrapped)
