from localneuron.libraries.nxd.checkpoints.saving import (
    finalize_checkpoint,
    g_iostate,
    has_checkpoint,
    load_checkpoint,
    save_checkpoint,
)

__all__ = ["finalize_checkpoint", "g_iostate", "has_checkpoint", "load_checkpoint", "save_checkpoint"]
