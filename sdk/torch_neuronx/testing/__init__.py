from localneuron.frontends.torch.inference.testing import assert_close
from torch_neuronx.testing import validation

__all__ = ["assert_close", "validation"]
