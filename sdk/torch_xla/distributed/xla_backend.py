from localneuron.frontends.torch.xla.distributed.process_group import ProcessGroupXla, new_xla_process_group

__all__ = ["ProcessGroupXla", "new_xla_process_group"]
