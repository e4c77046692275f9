from localneuron.frontends.torch.training.process_group import ProcessGroupXla

__all__ = ["ProcessGroupXla"]
