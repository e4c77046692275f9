"""Tensor-parallel inference in one process: `neuronx_distributed.trace`, and what LLM libraries run on."""
