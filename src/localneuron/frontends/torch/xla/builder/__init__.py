"""`xla_builder` and `xla_op_registry`: operators that a script writes in XLA's own terms."""
