"""Imports TensorFlow, and wraps the private API that this front end calls.

It also checks what the patches in `_localneuron_tensorflow` rely on.
"""

import gc
import weakref
from typing import Any

import numpy as np

from _localneuron_tensorflow import TOKEN
from localneuron import interfaces
from localneuron.errors import InputError
from localneuron.interfaces import Use


class MissingExtraError(InputError, ModuleNotFoundError):
    """TensorFlow is not installed. It is an import error to scripts, and an input error to commands."""


try:
    import tensorflow as tf
    import tf_keras as keras
    from google.protobuf.message import DecodeError
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
except ModuleNotFoundError as error:
    raise MissingExtraError(
        str(error), cause="TensorFlow models need an extra", fix="pip install 'localneuron[tensorflow]'"
    ) from None

__all__ = ["TOKEN", "DecodeError", "GraphDef", "NodeDef", "SavedModel", "eager_mode", "keras", "tf"]

_USES = {
    "eager.context.Context.add_function_def": Use("self fdef"),
    "eager.context.Context.remove_function": Use("self name"),
    "framework.convert_to_constants._FunctionConverterDataInEager.__init__": Use(
        "self func lower_control_flow aggressive_inlining"
    ),
    "framework.convert_to_constants._replace_variables_by_constants": Use("converter_data"),
    "framework.op_def_registry.get": Use("name"),
    "framework.ops._EagerTensorBase._numpy": Use("self"),
    "ops.script_ops.EagerFunc.__init__": Use("self func Tout is_grad_func"),
    "ops.script_ops.EagerFunc.__call__": Use("self device token args"),
    "ops.script_ops._py_funcs._funcs": Use(caller="tensorflow.python.ops.script_ops.FuncRegistry.get"),
}
interfaces.check_all("tensorflow.python", _USES)
interfaces.check("tf_keras.Model._set_save_spec", Use("self inputs args kwargs"))

context = interfaces.find("tensorflow.python.eager.context.context")
eager_mode = interfaces.find("tensorflow.python.eager.context.eager_mode")
convert_to_constants = interfaces.find("tensorflow.python.framework.convert_to_constants")
op_def_registry = interfaces.find("tensorflow.python.framework.op_def_registry")
# A trace's variables, and a loaded model's.
_VARIABLE_TYPES = [
    interfaces.find(f"tensorflow.python.ops.resource_variable_ops.{name}")
    for name in ("ResourceVariable", "UninitializedVariable")
]


def without_jit(func: Any) -> Any:
    """Remove `jit_compile=True`, because such a function is never inlined and so cannot be partitioned."""
    return (
        func.python_function
        if getattr(func, "_jit_compile", None) and hasattr(func, "python_function")
        else func
    )


def inlined(function: Any) -> Any:
    """A concrete function's `graph_def` without its calls, and the values of its variables."""
    return convert_to_constants._FunctionConverterDataInEager(function, False, True)


def with_constants(inlined: Any) -> GraphDef:
    """The graph with its variables as constants. The public API copies the weights, and stops at 2 GiB."""
    return convert_to_constants._replace_variables_by_constants(inlined)[0]


def define_functions(graph_def: GraphDef, owner: object) -> None:
    """Make a graph's functions callable while `owner` lives. Importing the graph does not do that."""
    for function in graph_def.library.function:
        context().add_function_def(function)
        weakref.finalize(owner, context().remove_function, function.signature.name).atexit = False


def is_stateful(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is None or definition.is_stateful


def view_of(tensor: Any) -> np.ndarray:
    return np.asarray(tensor._numpy())


def variable_holding(data: np.ndarray) -> Any:
    """Find the variable whose memory is `data`, or None.

    This searches the heap, because TensorFlow gives an operator only a variable's value, never its object.
    """
    # Not gc.get_objects: a hold on a tuple that another thread is building makes that thread fail.
    variables = [x for x in gc.get_referrers(*_VARIABLE_TYPES) if type(x) in _VARIABLE_TYPES]
    for variable in variables:
        is_alike = getattr(variable, "_dtype", None) is tf.uint8 and variable.shape == data.shape
        is_alike = is_alike and isinstance(variable.handle, tf.__internal__.EagerTensor)
        if is_alike and view_of(variable.value()).ctypes.data == data.ctypes.data:
            return variable
    return None


def set_call_signature(model: Any, first: Any, others: list[Any]) -> None:
    """Tell Keras what it would learn from a first call, which a machine that only compiles cannot make."""
    model._set_save_spec(first, others, {})
    model.built = True
