"""Optimizers and gradient tapes that average their gradients over the ranks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from localneuron import differences
from localneuron.libraries.byteps.tensorflow.ops import Average, Compression, is_average, reduce_all
from localneuron.libraries.byteps.worker import basics
from localneuron.settings import byteps

_ASYNC = differences.NotBuilt(
    "Asynchronous training in `byteps.tensorflow`",
    "BytePS has it for TensorFlow 1's optimizers only, through calls that are gone.",
)

Reducer = Callable[[Sequence[Any]], list[Any]]


def reducer(compression: Any, op: Any = Average) -> Reducer:
    """Make the function that combines a list of gradients over the ranks."""
    if byteps.BYTEPS_ASYNC.get():
        raise _ASYNC.error(
            "Asynchronous training is not built for TensorFlow",
            cause=f"{byteps.BYTEPS_ASYNC.name} is set",
            fix="Unset it, or use byteps.torch.",
        )
    reduce = partial(reduce_all, name="Gradient", averages=is_average(op), compression=compression)
    return lambda gradients: reduce(gradients) if basics.size() > 1 else list(gradients)


def _reduced_pairs(reduce: Reducer, pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    pairs = list(pairs)
    return list(zip(reduce([x for x, _ in pairs]), (variable for _, variable in pairs), strict=True))


class _GraphOptimizer(tf.compat.v1.train.Optimizer):
    """Wraps an optimizer of TensorFlow 1."""

    def __init__(self, optimizer: Any, name: str | None, use_locking: bool, reduce: Reducer) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer, self._reduce = optimizer, reduce
        for method in ("apply_gradients", "get_slot", "get_slot_names", "variables"):
            setattr(self, method, getattr(optimizer, method))

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        return _reduced_pairs(self._reduce, self._optimizer.compute_gradients(*args, **kwargs))


def distributed_class(base: Any, reduce: Reducer) -> Any:
    """Subclass a Keras optimizer. It keeps its name, so that a saved model loads without BytePS."""

    def apply(self: Any, grads: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return base.apply(self, reduce(grads), *args, **kwargs)

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        return base.apply_gradients(self, _reduced_pairs(reduce, grads_and_vars), *args, **kwargs)

    # Every update goes through `apply` in Keras 3, and through `apply_gradients` in Keras 2.
    method = apply if hasattr(base, "apply") else apply_gradients
    members = {
        method.__name__: tf.autograph.experimental.do_not_convert(method),
        "__module__": base.__module__,
    }
    return type(base.__name__, (base,), members)


def keras_optimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
) -> Any:
    """Return a new optimizer of the same configuration, which averages gradients before it applies them."""
    return DistributedOptimizer(optimizer, name, compression=compression)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: Any = Average,
) -> Any:
    """Wrap an optimizer of TensorFlow 1 or of Keras, so that it uses the gradients of all the ranks."""
    if backward_passes_per_step > 1:
        raise ValueError("backward_passes_per_step > 1 is not supported yet with TensorFlow or Keras")
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return _GraphOptimizer(optimizer, name, use_locking, reducer(compression, op))
    if not (hasattr(optimizer, "apply_gradients") and hasattr(optimizer, "get_config")):
        raise ValueError(f"Expected an optimizer of TensorFlow 1 or of Keras, not {optimizer!r}.")
    return distributed_class(type(optimizer), reducer(compression, op)).from_config(optimizer.get_config())


def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: Any = Average,
) -> Any:
    """Wrap a `tf.GradientTape`, so that `gradient` gives the average over the ranks."""
    tape: Any = _Tape.__new__(_Tape)
    vars(tape).update(vars(gradtape), _reduce=reducer(compression, op))
    return tape


class _Tape(tf.GradientTape):
    _reduce: Reducer

    def gradient(self, *args: Any, **kwargs: Any) -> Any:
        gradients = super().gradient(*args, **kwargs)
        return tf.nest.pack_sequence_as(gradients, self._reduce(tf.nest.flatten(gradients)))
