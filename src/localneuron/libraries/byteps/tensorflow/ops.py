"""`push_pull` and the broadcasts, for eager code, `tf.function` and TensorFlow 1's graphs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from localneuron import differences
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.worker import basics
from localneuron.libraries.byteps.worker.transfer import Transfer

differences.Harmless(
    "`byteps.tensorflow` sends all of a step's gradients in one operator, after the backward pass.",
    "real library",
)

Average, Sum, Adasum = "Average", "Sum", "Adasum"
_TYPES = frozenset("float16 float32 float64 int8 int32 int64 uint8".split())


class NoneCompressor:
    """No compression. Any object with these two methods can be used as a compression."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class FP16Compressor:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx)


class Compression:
    none, fp16 = NoneCompressor, FP16Compressor


def exchange(name: str, kind: Kind, averages: bool, *values: Any) -> list[np.ndarray]:
    """Send arrays together, and wait for their results. Those of one name are matched in order."""
    engine, started = basics.engine(), []
    for position, value in enumerate(values):
        array = np.array(value, order="C")
        flat = array.reshape(-1)
        if kind is not Kind.SUM:  # As bytes, a broadcast takes every type.
            flat = flat.view(np.uint8)
        key = engine.variant(basics.checked(f"{name}.{position}"), (array.size, array.dtype))
        transfer = Transfer(key, kind, flat, flat, divisor=engine.place.size if averages else 1)
        engine.submit(transfer)
        started.append((transfer, array))
    for transfer, _ in started:
        engine.wait(transfer)
    return [array for _, array in started]


def _operator(name: str, kind: Kind, averages: bool, tensors: Sequence[Any]) -> list[Any]:
    """`exchange` as one operator, so that no tensor waits for a thread that another is blocking."""
    if not tensors:
        return []
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # A session runs operators in any order, so each needs a name of its own.
        name = tf.compat.v1.get_default_graph().unique_name(name)
    call = partial(exchange, name, kind, averages)
    if tf.executing_eagerly():
        return [tf.constant(x) for x in call(*tensors)]
    results = tf.nest.flatten(tf.numpy_function(call, tensors, [x.dtype for x in tensors]))
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return results


def _differentiable(forward: Callable[[Any], Any], backward: Callable[[Any], Any], tensor: Any) -> Any:
    def call(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        return forward(x), lambda gradient: backward(gradient)

    return tf.custom_gradient(call)(tensor)


def is_average(op: Any) -> bool:
    if (name := getattr(op, "value", op)) not in (Average, Sum):
        raise ValueError(f"op == {name} is not supported: use Average or Sum.")
    return name == Average


def reduce_all(tensors: Sequence[Any], name: str, averages: bool, compression: Any) -> list[Any]:
    """Sum or average each tensor over the ranks. None stays None, and sparse gradients become dense."""
    present = {
        i: compression.compress(tf.convert_to_tensor(x)) for i, x in enumerate(tensors) if x is not None
    }
    sent = [x for x, _ in present.values()]
    if unknown := {x.dtype.name for x in sent} - _TYPES:
        raise ValueError(f"Tensor type {min(unknown)} is not supported.")
    results = list(tensors)
    for (i, (_, context)), result in zip(
        present.items(), _operator(name, Kind.SUM, averages, sent), strict=True
    ):
        results[i] = compression.decompress(result, context)
    return results


def push_pull(
    tensor: Any,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: Any = None,
    enable_async: bool = False,
) -> Any:
    """Return the average over all ranks, or with `op=Sum` the sum. It is differentiable."""
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    averages = (average in (None, True) if op is None else is_average(op)) and not enable_async
    tensor = tf.convert_to_tensor(tensor)

    def reduce(name: str, x: Any) -> Any:
        return reduce_all([x], f"{scope}{name}", averages and x.dtype.is_floating, compression)[0]

    if not tensor.dtype.is_floating:  # As in BytePS, an average of integers is a float.
        total = reduce("PushPull", tensor)
        return total / basics.size() if averages else total
    return _differentiable(partial(reduce, "PushPull"), partial(reduce, "PushPullGradient"), tensor)


def role_in_broadcast(root_rank: int) -> Kind:
    if not isinstance(root_rank, int) or not 0 <= root_rank < basics.size():
        raise ValueError(f"root_rank must be a rank from 0 to {basics.size() - 1}, not {root_rank!r}.")
    return Kind.OFFER if basics.rank() == root_rank else Kind.TAKE


def broadcast(
    tensor: Any, root_rank: int, scope: str = "", name: str | None = None, is_variable: bool = True
) -> Any:
    """Return the value that `tensor` has on `root_rank`. That rank gets the sum of the gradients."""
    kind, name = role_in_broadcast(root_rank), f"{scope}{name or 'Broadcast'}"

    def forward(x: Any) -> Any:
        return _operator(name, kind, False, [x])[0]

    def backward(gradient: Any) -> Any:
        return push_pull(gradient, f"{name}/", op=Sum) * float(kind is Kind.OFFER)

    tensor = tf.convert_to_tensor(tensor)
    return _differentiable(forward, backward, tensor) if tensor.dtype.is_floating else forward(tensor)


def broadcast_variables(variables: Iterable[Any], root_rank: int, scope: str = "") -> Any:
    """Give every rank's variables the values that they have on `root_rank`."""
    variables = list(variables)
    tensors = [tf.convert_to_tensor(x) for x in variables]
    values = _operator(f"{scope}BroadcastVariables", role_in_broadcast(root_rank), False, tensors)
    assigned = [x.assign(value) for x, value in zip(variables, values, strict=True)]
    # Elsewhere assignments run by themselves, in order.
    return None if tf.compat.v1.executing_eagerly_outside_functions() else tf.group(assigned)


def broadcast_global_variables(root_rank: int) -> Any:
    """The operator that broadcasts all the variables of a TensorFlow 1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "bps.broadcast_global_variables() does not support eager execution. Use bps.broadcast_variables."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts all the variables when a monitored session starts."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank

    def begin(self) -> None:
        self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)
