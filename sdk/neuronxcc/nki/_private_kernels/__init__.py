from neuronxcc.nki._private_kernels import attention

__all__ = ["attention"]
