from torch_neuronx.xla_impl import analyze, custom_op, data_parallel, ops, trace

__all__ = ["analyze", "custom_op", "data_parallel", "ops", "trace"]
