from localneuron.frontends.torch.xla.builder.computations import (
    computation_from_module_proto,
    get_computation_hlo,
)
from localneuron.frontends.torch.xla.builder.op import (
    Op,
    create_builder,
    create_computation,
    create_placeholder_tensor,
    mkleaf,
    mkop,
    mkparam,
    tensor_shape,
)
from localneuron.frontends.torch.xla.builder.shapes import Shape, Type, mkshape
from localneuron.frontends.torch.xla.unbuilt import call_jax

__all__ = [
    "Op",
    "Shape",
    "Type",
    "call_jax",
    "computation_from_module_proto",
    "create_builder",
    "create_computation",
    "create_placeholder_tensor",
    "get_computation_hlo",
    "mkleaf",
    "mkop",
    "mkparam",
    "mkshape",
    "tensor_shape",
]
