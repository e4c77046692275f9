from neuronx_distributed_inference.modules.flashdecode import utils

__all__ = ["utils"]
