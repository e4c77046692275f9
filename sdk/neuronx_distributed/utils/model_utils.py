from localneuron.libraries.nxd.pipeline.tracing import is_hugging_face as is_hf_pretrained_model
from localneuron.libraries.nxd.placement import (
    get_model_sequential,
    init_on_device,
    move_model_to_device,
    reinit_model,
)
from localneuron.libraries.nxd.platform import LogicalNCConfig, get_platform_lnc

__all__ = [
    "LogicalNCConfig",
    "get_model_sequential",
    "get_platform_lnc",
    "init_on_device",
    "is_hf_pretrained_model",
    "move_model_to_device",
    "reinit_model",
]
