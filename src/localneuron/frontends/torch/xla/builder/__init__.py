"""`xla_builder` and `xla_op_registry`: custom operators that are built from XLA's operators."""
