"""The query, key and value projections of grouped-query attention, as one layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.nxd import grid, mappings
from localneuron.libraries.nxd.layers import Device, Init, ParallelLinear, bias_init, linear_init
from localneuron.libraries.nxd.splits import Section, Split, divide
from localneuron.simulations import current_simulation

differences.Matched(
    "Copied key-value heads lie as 0, 1, 0, 1 on Trn1, and as 0, 0, 1, 1 on Trn2.", "real library"
)


class GQAQKVColumnParallelLinear(ParallelLinear):
    """A column-parallel QKV projection. `output_sizes` are the query's size and the key's or value's.

    There are `kv_size_multiplier` copies of the keys and values, which stay equal because their gradients
    are summed. Ranks hold heads 0, 1, 0, 1 on Trn1, and 0, 0, 1, 1 on Trn2.
    The whole `weight_qkv` has each head once.
    """

    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = True,
        gather_output: bool = True,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        init_method: Init | None = None,
        sequence_parallel_enabled: bool = False,
        keep_master_weight: bool = False,
        kv_size_multiplier: int = 1,
        fuse_qkv: bool = True,
        reduce_dtype: torch.dtype | None = torch.float32,
        sequence_dimension: int | None = None,
    ) -> None:
        super().__init__(None, dtype, device)
        self._configure(sequence_parallel_enabled, sequence_dimension, reduce_dtype, init_method)
        self.input_size, self.output_sizes, self.gather_output = input_size, output_sizes, gather_output
        self.add_bias, self.keep_master_weight = bias, keep_master_weight
        self.kv_size_multiplier, self.fuse_qkv = kv_size_multiplier, fuse_qkv
        degree, (queries, keys) = self.tensor_model_parallel_group.size(), output_sizes[:2]
        if degree % kv_size_multiplier:
            raise grid.Refusal(
                f"The tensor parallel size {degree} is not divisible by kv_size_multiplier",
                cause=f"each of the {kv_size_multiplier} copies takes an equal number of ranks",
            )
        self.q_output_size_per_partition = divide(queries, degree)
        self.kv_output_size_per_partition = divide(keys * kv_size_multiplier, degree)
        are_adjacent = current_simulation().instance.chip.replicates_kv_heads_adjacently
        self._kv_replicas = grid.current().sharing_shards(kv_size_multiplier, are_adjacent)
        q, kv = Section(queries), Section(keys, 0, kv_size_multiplier, are_adjacent)
        self._sections = {"qkv": (q, kv, kv)} if fuse_qkv else {"q": (q,), "k": (kv,), "v": (kv,)}
        for name, sections in self._sections.items():
            split = Split(0, degree, sections)
            self._declare(f"weight_{name}", (split.whole_size, input_size), split)
            self.register_parameter(f"bias_{name}", None)
            if bias:
                self._declare(f"bias_{name}", (split.whole_size,), split)
        self.initialize_weight_and_bias()

    def init_weight_cpu(self) -> None:
        def by_section(sections: Sequence[Section], whole: Tensor) -> None:
            for block in whole.split([section.size for section in sections]):
                (self.arg_init_method or linear_init)(block)

        for name, sections in self._sections.items():
            whole = self._initialize(f"weight_{name}", partial(by_section, sections))
            setattr(self, f"master_weight_{name}", whole if self.keep_master_weight else None)

    def initialize_weight_and_bias(self) -> None:
        self.init_weight_cpu()
        for name in self._sections:
            self._initialize(f"bias_{name}", bias_init(self.input_size))

    def _pieces(self, kind: str) -> list[Tensor]:
        """Split the weights or biases into pieces whose concatenated outputs are the query, key and value."""
        pieces = [getattr(self, f"{kind}_{name}") for name in self._sections]
        if self.kv_size_multiplier == 1 or not torch.is_grad_enabled():
            return pieces
        q, *kv = pieces[0].tensor_split([self.q_output_size_per_partition]) if self.fuse_qkv else pieces
        return [q, *(mappings.copy_to_tensor_model_parallel_region(x, self._kv_replicas) for x in kv)]

    def forward(self, input: Tensor) -> Any:
        ys = self._columns(input, *self._pieces("weight"))
        if self.add_bias:
            ys = [y + bias for y, bias in zip(ys, self._pieces("bias"), strict=True)]
        if len(ys) == 1:
            ys = ys[0].tensor_split([self.q_output_size_per_partition], -1)
        if len(ys) == 2:
            ys = ys[0], *ys[1].chunk(2, -1)
        if self.gather_output:
            group = self.tensor_model_parallel_group
            return tuple(mappings.gather_from_tensor_model_parallel_region(y, group) for y in ys)
        return tuple(ys)
