from localneuron.frontends.torch.xla.tags import CheckpointTagger

__all__ = ["CheckpointTagger"]
