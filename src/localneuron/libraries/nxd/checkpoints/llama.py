"""Between Hugging Face's Llama weights and the shards of NxD's Llama, which fuses some of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from localneuron.errors import InputError
from localneuron.libraries.nxd.splits import Section, Split

State = dict[str, Tensor]


@dataclass(frozen=True)
class Sharding:
    degree: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    copies: int = 1  # Of the keys and values.
    are_adjacent: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.degree or self.degree % self.copies or self.kv_heads * self.copies % self.degree:
            legal = [str(n) for n in range(1, self.heads + 1) if self.heads % n == 0]
            raise InputError(
                f"{self.heads} heads and {self.copies} x {self.kv_heads} key-value heads do not divide "
                f"among {self.degree} ranks",
                cause="each rank needs whole heads, and each copy of the keys an equal number of ranks",
                fix=f"Use a degree among {', '.join(legal)}. Past {self.kv_heads}, turn qkv_linear on and "
                "copy the keys to match.",
            )

    def split_of(self, key: str) -> Split | None:
        """For a key of Hugging Face's."""
        *_, layer, name = ["", *key.split(".")]
        queries = self.heads * self.head_size
        if layer in ("k_proj", "v_proj"):
            return Split(
                0, self.degree, (Section(self.kv_heads * self.head_size, 0, self.copies, self.are_adjacent),)
            )
        columns = {"q_proj": queries, "gate_proj": self.mlp_width, "up_proj": self.mlp_width}
        columns |= dict.fromkeys(("embed_tokens", "lm_head"), self.vocabulary)
        rows = {"o_proj": queries, "down_proj": self.mlp_width} if name == "weight" else {}
        size = columns.get(layer) or rows.get(layer)
        return Split.even(int(layer in rows), self.degree, size, pad=True) if size else None

    def position(self, key: str, rank: int) -> int:
        """Which part of the whole `rank` holds. Query heads must lie with the key-value heads they read."""
        if self.are_adjacent or not re.search(r"\.[qo]_proj\.", key):
            return rank
        copy, part = divmod(rank, self.degree // self.copies)
        if self.copies > 1 and self.kv_heads * self.copies > self.degree:
            raise InputError(
                f"{self.copies} copies of {self.kv_heads} key-value heads exceed {self.degree} ranks",
                cause="the converter gives each rank one copied head",
            )
        return part * self.copies + copy

    def cut(self, key: str, whole: Tensor, rank: int) -> Tensor:
        if (split := self.split_of(key)) is None:
            return whole
        if whole.dim() <= split.dim or whole.shape[split.dim] != split.whole_size:
            raise _mismatch(key, whole, split.whole_size)
        return split.cut(whole, self.position(key, rank))

    def join(self, key: str, shards: Sequence[Tensor]) -> Tensor:
        if (split := self.split_of(key)) is None:
            return shards[0]
        if shards[0].shape[split.dim] != split.shares[0]:
            raise _mismatch(key, shards[0], split.shares[0])
        return split.join(
            [shards[rank] for rank in sorted(range(self.degree), key=lambda r: self.position(key, r))]
        )

    def unfused(self, shard: Mapping[str, Tensor]) -> State:
        """One rank's tensors under Hugging Face's names."""
        state = {}
        keys = self.kv_heads * self.copies // self.degree * self.head_size
        for key, x in shard.items():
            if match := re.fullmatch(r"(.*)qkv_proj\.(weight|bias)_(qkv|q|k|v)", key):
                path, name, letters = match.groups()
                parts = x.tensor_split([-2 * keys, -keys]) if letters == "qkv" else [x]
                state.update(
                    {f"{path}{letter}_proj.{name}": y for letter, y in zip(letters, parts, strict=True)}
                )
            elif "gate_up_proj" in key:
                state[key.replace("gate_up", "gate")], state[key.replace("gate_up", "up")] = x.chunk(2)
            else:
                state[key] = x
        return state


def _mismatch(key: str, found: Tensor, wanted: int) -> InputError:
    return InputError(
        "The checkpoint does not match the config",
        cause=f"{key} has shape {list(found.shape)}, where the options give a size of {wanted}",
        fix="Check --config and --kv_size_multiplier.",
    )


def fused(shard: Mapping[str, Tensor], has_qkv_linear: bool, fuses_qkv: bool) -> State:
    """One rank's tensors under NxD's names."""
    state = dict(shard)
    for key in shard:
        if ".gate_proj." in key:
            parts = state.pop(key), state.pop(key.replace("gate_proj", "up_proj"))
            state[key.replace("gate_proj", "gate_up_proj")] = torch.cat(parts)
        elif has_qkv_linear and (match := re.fullmatch(r"(.*\.)q_proj\.(\w+)", key)):
            path, name = match.groups()
            pieces = {letter: state.pop(f"{path}{letter}_proj.{name}") for letter in "qkv"}
            pieces = {"qkv": torch.cat(list(pieces.values()))} if fuses_qkv else pieces
            state.update({f"{path}qkv_proj.{name}_{letters}": x for letters, x in pieces.items()})
    return state
