from localneuron.libraries.decoder.rotary import RotaryEmbedding, apply_rotary_pos_emb
from localneuron.libraries.nxdi.helpers import manual_softmax, move_heads_front, repeat_kv, rotate_half

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_pos_emb",
    "manual_softmax",
    "move_heads_front",
    "repeat_kv",
    "rotate_half",
]
