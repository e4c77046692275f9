"""`tensorflow.neuron.saved_model`, the interface of TensorFlow 1."""

from typing import Any, NoReturn

from localneuron import differences

TENSORFLOW_1 = differences.NotBuilt("TensorFlow 1, with `tensorflow.neuron.saved_model`")


def compile(*args: Any, **kwargs: Any) -> NoReturn:
    raise TENSORFLOW_1.error(
        "tensorflow.neuron.saved_model is not built",
        cause="it is the interface of TensorFlow 1",
        fix="Load the model with TensorFlow 2, and pass it to tensorflow.neuron.trace.",
    )


simple_save = profile = compile
