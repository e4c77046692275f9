from torch_xla.core import xla_builder, xla_env_vars, xla_model, xla_op_registry

__all__ = ["xla_builder", "xla_env_vars", "xla_model", "xla_op_registry"]
