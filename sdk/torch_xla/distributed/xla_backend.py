from localneuron.frontends.torch.training.distributed.process_group import ProcessGroupXla

__all__ = ["ProcessGroupXla"]
