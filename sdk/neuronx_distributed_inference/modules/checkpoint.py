from localneuron.libraries.sharded.checkpoints import (
    load_state_dict,
    prune_state_dict,
    save_state_dict_safetensors,
)

__all__ = ["load_state_dict", "prune_state_dict", "save_state_dict_safetensors"]
