from localneuron.frontends.torch.training.distributed.gradients import all_gather, all_reduce

__all__ = ["all_gather", "all_reduce"]
