from localneuron.frontends.torch.xla.saving import TensorReference
from localneuron.frontends.torch.xla.saving import load_from_parts as load
from localneuron.frontends.torch.xla.saving import save_in_parts as save
from localneuron.frontends.torch.xla.saving import tensor_file as _get_tensor_file
from localneuron.frontends.torch.xla.saving import tensors_folder as _get_tensors_folder

__all__ = ["TensorReference", "_get_tensor_file", "_get_tensors_folder", "load", "save"]
