"""`tensorflow.neuron.saved_model`, the interface of TensorFlow 1."""

from typing import Any, NoReturn

from localneuron.errors import NotBuiltError


def compile(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotBuiltError(
        "tensorflow.neuron.saved_model is not built",
        cause="it is the interface of TensorFlow 1",
        fix="Load the model with TensorFlow 2, and pass it to tensorflow.neuron.trace.",
    )


simple_save = profile = compile
