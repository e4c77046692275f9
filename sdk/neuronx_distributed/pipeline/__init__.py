from localneuron.libraries.nxd.pipeline.model import NxDPPModel
from neuronx_distributed.pipeline import model, partition, trace

__all__ = ["NxDPPModel", "model", "partition", "trace"]
