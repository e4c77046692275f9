from localneuron.frontends.torch.xla.distributed.process_group import ProcessGroupXla
from localneuron.frontends.torch.xla.distributed.subgroups import new_xla_process_group

__all__ = ["ProcessGroupXla", "new_xla_process_group"]
