"""The Keras model that a trace returns, and how example inputs become a call's arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.frontends.tensorflow import private
from localneuron.frontends.tensorflow.frozen import FrozenGraph
from localneuron.frontends.tensorflow.private import keras, tf

differences.Matched(
    "`tf.keras` is Keras 2, as in TensorFlow 2.10, unless `TF_USE_LEGACY_KERAS=0`.", "inferred"
)


def tensors_in(example_inputs: Any) -> Any:
    def convert(value: Any) -> Any:
        if not isinstance(value, tf.Tensor | tf.Variable | np.ndarray | np.generic):
            raise TypeError(f"example_inputs must hold only tensors, not a {type(value).__name__}")
        return tf.convert_to_tensor(value)

    if not tf.nest.flatten(example_inputs):
        raise ValueError("example_inputs holds no tensor")
    return tf.nest.map_structure(convert, _plain(example_inputs))


def _plain(inputs: Any) -> Any:
    """Convert a mapping, such as a tokenizer's result, to a plain dict."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def concrete_function(func: Callable[..., Any], specs: Any) -> Any:
    """Trace `func` as a function of the flattened inputs. A tuple or a dict is unpacked for `func`."""
    if isinstance(func, type) or not callable(func):
        raise TypeError(f"func must be a Keras model or a function, not {func!r}")
    func = private.without_jit(func)
    is_named = isinstance(specs, dict) and not _takes_dict(func, specs)

    def call(*flat: Any) -> Any:
        inputs = tf.nest.pack_sequence_as(specs, flat)
        if is_named:
            return func(**inputs)
        return func(*inputs) if isinstance(inputs, tuple) else func(inputs)

    return tf.function(call).get_concrete_function(*tf.nest.flatten(specs))


def _takes_dict(func: Any, names: Collection[str]) -> bool:
    """Whether `func` takes a dict whole, as a SavedModel or a Keras model with no such parameters does."""
    if not hasattr(func, "trainable_weights"):
        return hasattr(func, "signatures")
    is_custom = not type(func).__call__.__module__.startswith(("keras.", "tf_keras."))
    return set(names).isdisjoint(inspect.signature(func if is_custom else func.call).parameters)


class Forward:
    """Runs a frozen graph. Keras does not look inside this class, and so saves none of it."""

    def __init__(
        self, frozen: FrozenGraph, inputs: Any, outputs: Any, batch: int | None, kept: object
    ) -> None:
        """`inputs` and `outputs` are nested structures. With `batch`, any size runs in batches of that."""
        self.inputs, self._outputs, self._batch, self._kept = inputs, outputs, batch, kept
        self._graph_def, self._results = frozen.graph_def(), frozen.outputs
        private.define_functions(self._graph_def, self)
        self._fed = [*frozen.inputs, *(f"{name}:0" for name in frozen.weights)]
        self._result_specs = [frozen.specs[x] for x in frozen.outputs]
        with tf.init_scope():
            self.variables = [tf.Variable(x, trainable=False, name="data") for x in frozen.weights.values()]
        specs = tf.nest.flatten(inputs)
        self.specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in specs] if batch else specs
        function = tf.function(self._in_batches if batch else self._once, autograph=False)
        self._function = function.get_concrete_function(*self.specs)

    def _once(self, *tensors: Any) -> list[Any]:
        values = [*tensors, *(variable.value() for variable in self.variables)]
        given = dict(zip(self._fed, values, strict=True))
        return tf.import_graph_def(self._graph_def, given, self._results, "graph")

    def _in_batches(self, *tensors: Any) -> list[Any]:
        """Run in batches of the traced size. The last is padded with copies of the last row."""
        assert self._batch
        size = tf.shape(tensors[0])[0]
        for x in tensors[1:]:
            tf.debugging.assert_equal(tf.shape(x)[0], size, "The inputs' batch sizes differ")
        rows = tf.minimum(tf.range(size + -size % self._batch), size - 1)

        def run(piece: Any) -> list[Any]:
            return self._once(*(tf.gather(x, piece) for x in tensors))

        pieces = tf.map_fn(run, tf.reshape(rows, [-1, self._batch]), fn_output_signature=self._result_specs)
        pairs = zip(pieces, self._result_specs, strict=True)
        return [tf.reshape(x, [tf.size(rows), *spec.shape[1:]])[:size] for x, spec in pairs]

    def __call__(self, inputs: Any) -> Any:
        flat = tf.nest.flatten(inputs)
        is_named = isinstance(inputs, dict) and isinstance(self.inputs, dict)
        if len(flat) != len(self.specs) or (is_named and set(inputs) != set(self.inputs)):
            wanted = sorted(self.inputs) if is_named else f"{len(self.specs)} tensors"
            got = sorted(inputs) if is_named else f"{len(flat)} tensors"
            raise DeviceValueError(f"Invalid inputs: {got}", cause=f"the model was traced with {wanted}")
        results = iter(self._function(*map(_as_traced, flat, self.specs)))
        return tf.nest.map_structure(
            lambda x: x if x is None else next(results), self._outputs, expand_composites=True
        )


def _as_traced(value: Any, spec: Any) -> Any:
    x = tf.convert_to_tensor(value)
    is_same_kind = (
        x.dtype.is_floating == spec.dtype.is_floating and x.dtype.is_integer == spec.dtype.is_integer
    )
    if not spec.shape.is_compatible_with(x.shape) or not is_same_kind:
        raise DeviceValueError(
            f"Invalid input: {x.dtype.name} {x.shape}",
            cause=f"the model was traced with {spec.dtype.name} {spec.shape}",
            fix="Pad the input, or trace again. NEURON_CC_FLAGS=--dynamic-batch-size frees dimension 0.",
        )
    x = x if x.dtype == spec.dtype else tf.cast(x, spec.dtype)
    return x if x.shape.is_fully_defined() else tf.ensure_shape(x, spec.shape, "traced_shape")


class AwsNeuronModel(keras.Model):
    """A traced model. It takes the same arguments as the original, and is for inference only."""

    def __init__(self, forward: Forward, on_neuron_ratio: float) -> None:
        super().__init__(trainable=False, autocast=False)
        self._forward, self._data, self.on_neuron_ratio = forward, forward.variables, on_neuron_ratio
        specs = tf.nest.pack_sequence_as(forward.inputs, forward.specs)
        first, *others = specs if isinstance(specs, tuple) else (specs,)
        private.set_call_signature(self, first, others)

    def get_config(self) -> dict[str, Any]:
        """The model needs no configuration, because it is restored from its graph."""
        return {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args and "inputs" not in kwargs:
            options = {"training": kwargs.pop("training", None)}
            args, kwargs = (kwargs,), options
        return super().__call__(*map(_plain, args), **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, *others: Any, training: Any = None) -> Any:
        return self._forward((inputs, *others) if others else inputs)
