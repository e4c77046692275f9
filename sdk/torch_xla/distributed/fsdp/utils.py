from localneuron.frontends.torch.xla.distributed.fsdp_utils import (
    XLAPatchedLinear,
    apply_xla_patch_to_nn_linear,
)
from localneuron.frontends.torch.xla.recomputation import checkpoint_module

__all__ = ["XLAPatchedLinear", "apply_xla_patch_to_nn_linear", "checkpoint_module"]
