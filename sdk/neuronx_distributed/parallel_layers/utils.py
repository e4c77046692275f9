from localneuron.libraries.nxd.splits import (
    copy_tensor_model_parallel_attributes,
    divide,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)

__all__ = [
    "copy_tensor_model_parallel_attributes",
    "divide",
    "set_defaults_if_not_set_tensor_model_parallel_attributes",
    "set_tensor_model_parallel_attributes",
]
