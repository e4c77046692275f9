from localneuron.libraries.nxd.recomputation import apply_activation_checkpointing, checkpoint_wrapper

__all__ = ["apply_activation_checkpointing", "checkpoint_wrapper"]
