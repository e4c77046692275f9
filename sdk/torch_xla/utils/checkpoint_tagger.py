from localneuron.frontends.torch.training.tags import CheckpointTagger

__all__ = ["CheckpointTagger"]
