from localneuron.frontends.torch.xla.utilities import CheckpointTagger

__all__ = ["CheckpointTagger"]
