"""What torch-xla has and Neuron does not support: SPMD, `torch.compile`, sends, and loops of any length."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from localneuron import differences
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.targets import releases

_NO_SPMD = differences.Refusal(
    "SPMD, up to release 2.26. AWS calls it unsupported, and does not say how it fails.",
    "manual",
    fix="Shard the model with neuronx_distributed, and start a process for each core.",
    raises=DeviceNotImplementedError,
)
_LATER_SPMD = differences.NotBuilt(
    "SPMD on the `xla` device, from release 2.27",
    "AWS's notes stop calling it unsupported there, and document no use of it. A process drives one core "
    "here. Shard with `neuronx_distributed`, or with DTensor under native PyTorch.",
)
_NO_DYNAMO = differences.Refusal(
    "`torch.compile` on the `xla` device. AWS calls it unsupported, and does not say how it fails. With the "
    "`openxla` backend, a plain run warns and records the graph as usual.",
    "manual",
    fix="Call the model as it is: the xla device compiles every step anyway.",
    raises=DeviceNotImplementedError,
)
_NO_SEND = differences.Refusal(
    "`xm.send` and `xm.recv`, which hang on the device or end in a runtime error.",
    "public log",
    fix="Use xm.collective_permute, or an all-gather in a group of two.",
    raises=DeviceNotImplementedError,
)
_NO_WHILE = differences.Refusal(
    "torch-xla's `fori_loop` and `while_loop`. Their bounds are inputs of the graph, and the compiler takes "
    "only loops of a fixed length.",
    "inferred",
    fix="Use a Python loop, or torch_xla.experimental.scan.",
    raises=DeviceNotImplementedError,
)


def refuse_spmd(name: str) -> NoReturn:
    if (release := releases.selected()).refuses_spmd:
        raise _NO_SPMD.error(f"Neuron {release.name} does not support SPMD", cause=f"{name} needs it")
    raise _LATER_SPMD.error(f"{name} is not built", cause="it needs SPMD, and a process drives one core here")


def _of_spmd(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        refuse_spmd(name)

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


def _class_of_spmd(name: str) -> Any:
    """Make a class whose constructor raises. Scripts can subclass it, and use it in `isinstance`."""
    return type(name, (), {"__init__": _of_spmd(name)})


use_spmd = _of_spmd("use_spmd")
mark_sharding = _of_spmd("mark_sharding")
clear_sharding = _of_spmd("clear_sharding")
get_global_mesh = _of_spmd("get_global_mesh")
set_global_mesh = _of_spmd("set_global_mesh")
get_1d_mesh = _of_spmd("get_1d_mesh")
enable_manual_sharding = _of_spmd("enable_manual_sharding")
disable_manual_sharding = _of_spmd("disable_manual_sharding")
Mesh = _class_of_spmd("Mesh")
HybridMesh = _class_of_spmd("HybridMesh")
ShardingSpec = _class_of_spmd("ShardingSpec")
XLAShardedTensor = _class_of_spmd("XLAShardedTensor")
SpmdFullyShardedDataParallel = _class_of_spmd("SpmdFullyShardedDataParallel")

_DYNAMO_TEXT = "Neuron does not support torch.compile on the xla device"


def extract_compiled_graph(xla_model: Callable[..., Any], xla_args: Any) -> Callable[..., Any]:
    """What PyTorch's `openxla` backend calls with each graph."""
    _NO_DYNAMO.tolerate(_DYNAMO_TEXT, cause="the backend is openxla")
    return xla_model


def refusing_device_graphs(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the default backend of `torch.compile`. Under `check`, the graph is then recorded as usual."""

    @wraps(compile_graph)
    def compile_unless_on_device(self: Any, model_: Any, inputs_: Any, **options: Any) -> Any:
        if not any(map(is_lazy, inputs_)):
            return compile_graph(self, model_, inputs_, **options)
        _NO_DYNAMO.refuse(_DYNAMO_TEXT, cause="Inductor generates no code for it")
        return model_.forward

    return compile_unless_on_device


def send(value: Any, channel_id: int) -> NoReturn:
    raise _NO_SEND.error("Neuron does not support xm.send", cause="only collectives move data between ranks")


def recv(output: Any, channel_id: int) -> NoReturn:
    raise _NO_SEND.error("Neuron does not support xm.recv", cause="only collectives move data between ranks")


def while_loop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _NO_WHILE.error(
        "The compiler does not support loops whose length depends on data",
        cause="this loop's bounds are tensors",
    )


fori_loop = while_loop
