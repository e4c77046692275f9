"""The functions of `byteps.keras` and `byteps.tensorflow.keras`, which take and give plain values."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from localneuron.libraries.byteps.tensorflow import ops, optimizers


def _evaluated(value: Any) -> Any:
    return value if tf.executing_eagerly() else tf.compat.v1.keras.backend.get_session().run(value)


def push_pull(value: Any, name: str | None = None, average: bool = True) -> Any:
    return _evaluated(ops.push_pull(value, name or "", average))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return _evaluated(ops.broadcast(value, root_rank, name=name))


def broadcast_global_variables(root_rank: int) -> None:
    _evaluated(ops.broadcast_global_variables(root_rank))


def _load_model(
    package: Any,
    filepath: str,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = ops.Compression.none,
) -> Any:
    """Load a model, and make its optimizer a distributed one with the same state."""
    known = {**{each.__name__: each for each in custom_optimizers or ()}, **(custom_objects or {})}
    model = package.models.load_model(filepath, custom_objects=known)
    if optimizer := getattr(model, "optimizer", None):
        optimizer.__class__ = optimizers.distributed_class(type(optimizer), optimizers.reducer(compression))
    return model


load_keras_model, load_tf_keras_model = partial(_load_model, keras), partial(_load_model, tf.keras)
