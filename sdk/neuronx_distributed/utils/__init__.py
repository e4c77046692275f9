from localneuron.libraries.nxd.placement import cpu_mode, get_device, mark_step, master_print
from neuronx_distributed.utils import (
    activation_checkpoint,
    adamw_fp32_optim_params,
    batch_utils,
    logger,
    model_utils,
    utils,
)

__all__ = [
    "activation_checkpoint",
    "adamw_fp32_optim_params",
    "batch_utils",
    "cpu_mode",
    "get_device",
    "logger",
    "mark_step",
    "master_print",
    "model_utils",
    "utils",
]
