from localneuron.frontends.torch.xla.devices import num_available_chips
from localneuron.frontends.torch.xla.devices import num_available_chips as num_available_devices

__all__ = ["num_available_chips", "num_available_devices"]
