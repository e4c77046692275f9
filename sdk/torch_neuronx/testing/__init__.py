from localneuron.frontends.torch.inference.closeness import assert_close
from torch_neuronx.testing import validation

__all__ = ["assert_close", "validation"]
