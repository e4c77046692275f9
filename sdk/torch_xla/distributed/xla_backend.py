from localneuron.frontends.torch.training.distributed.process_group import ProcessGroupXla
from localneuron.frontends.torch.training.distributed.subgroups import new_xla_process_group

__all__ = ["ProcessGroupXla", "new_xla_process_group"]
