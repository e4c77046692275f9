"""Mixtures of experts, with tensor and expert parallelism."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.libraries import options
from localneuron.libraries.nxd import mappings, parallel_state
from localneuron.libraries.nxd.grid import Refusal, expert_group, tensor_group
from localneuron.libraries.nxd.layers import Device, Init, ParallelLayer, linear_init
from localneuron.libraries.nxd.routing import (
    RouterBase,
    check_top_k,
    chosen_mask,
    token_shuffle,
    token_unshuffle,
)
from localneuron.libraries.nxd.routing import RouterTopK as RouterTopK
from localneuron.libraries.nxd.splits import Split

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("silu", "swish"), functional.silu),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(functional.gelu, approximate="tanh")
    ),
    "gelu": functional.gelu,
    "relu": functional.relu,
}
_OF_EXPERTS: dict[str, Callable[[Tensor], Tensor]] = {
    **ACTIVATIONS,
    "leaky_relu": functional.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


_TUNING = """
    always_augment_inputs_for_blockwise_matmul block_sharding_strategy blockwise_matmul_config
    blockwise_nki_autograd_cls
    enable_spmd_rank optimized_block_to_token_mapping parallelize_token_to_block_mapping skip_dma_token
    skip_dma_weight use_block_parallel use_torch_block_wise
""".split()
_BLOCKWISE = differences.IgnoredOption(
    "`block_size`, `logical_nc_config` and the other options of the blockwise kernel of `ExpertMLPs`",
    "Without a capacity, every expert computes every token.",
)
_UNBUILT = differences.NotBuilt(
    "In `ExpertMLPs`: `early_expert_affinity_modulation` with a `top_k` above 1 or a `capacity_factor`, and "
    "the biases and GLU types of later releases",
    "They serve inference of Llama 4 and GPT-OSS. NxD's own result for the first depends on the number of "
    "tokens, which chooses its kernel.",
)
_BIAS = differences.Refusal(
    "`ExpertMLPs` refuses `return_bias`.", "real library", raises=DeviceNotImplementedError
)
_ACTIVATION = differences.Refusal(
    "`ExpertMLPs` takes its activation from a fixed list.", "real library", raises=DeviceValueError
)
_NO_CAPACITY = differences.Refusal(
    "Expert parallelism needs a `capacity_factor` above 0 and below `num_experts / top_k`, and so cannot "
    "generate tokens.",
    "real library",
    fix="Give such a capacity_factor, or use an expert-parallel degree of 1.",
    raises=DeviceNotImplementedError,
)
differences.Matched("An expert at its capacity keeps the first tokens.", "real library")
differences.Matched("The weights of `ExpertMLPs` are stacked as [experts, inputs, outputs].", "real library")


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in _OF_EXPERTS:
        raise _ACTIVATION.error(f"Unknown activation: {name}", cause=f"experts take {', '.join(_OF_EXPERTS)}")
    return _OF_EXPERTS[name]


def check_routing(num_experts: int, top_k: int, normalizes: bool) -> None:
    check_top_k(top_k, num_experts)
    if normalizes and top_k == 1:
        raise DeviceValueError(
            "top_k must be greater than 1 for normalizing top-k expert affinities",
            cause="a lone affinity would always be 1, and the router would not learn",
        )


class StackedLinear(ParallelLayer):
    """One linear layer for each of this rank's experts. Its weight is [experts, inputs, outputs]."""

    weight: nn.Parameter

    def __init__(
        self, shape: tuple[int, ...], split: Split, init: Init | None, group: Any, dtype: Any, device: Device
    ) -> None:
        super().__init__(group, dtype, device)
        self.arg_init_method, self.num_experts, holders = init, shape[0], expert_group()
        self._own = parallel_state.get_experts_for_expert_parallel_rank(
            holders.rank(), shape[0], holders.size()
        )
        self._declare("weight", (len(self._own), *shape[1:]), split)
        self._mark()
        self.init_weight_cpu()

    def _mark(self) -> None:
        if len(self._own) < self.num_experts:
            vars(self.weight)["expert_model_parallel"] = True

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """As in NxD, this one mark survives `.to(device)`."""
        super()._apply(*args, **kwargs)
        self._mark()
        return self

    def init_weight_cpu(self) -> None:
        """Initialise each expert as an `nn.Linear`. All are drawn, so that the degree changes none."""

        def draw(own: Tensor) -> None:
            for expert in range(self.num_experts):
                drawn = own.new_empty(own[0].T.shape)
                (self.arg_init_method or linear_init)(drawn)
                if expert in self._own:
                    own[self._own.index(expert)].copy_(drawn.T)

        self._initialize("weight", draw)

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        return x @ (self.weight if experts is None else self.weight[experts])


def run_with_capacity(
    experts: Callable[[Tensor], Tensor], x: Tensor, gates: Tensor, is_chosen: Tensor, capacity: int
) -> Tensor:
    """Run each expert on the first tokens routed to it. `gates` and `is_chosen` are [experts, tokens]."""
    rows = (is_chosen * torch.arange(len(x), 0, -1, device=x.device).float()).topk(capacity).indices
    results = experts(x[rows]) * gates.gather(1, rows)[..., None]
    return results.new_zeros(x.shape).index_add(0, rows.flatten(), results.flatten(0, 1))


class ExpertMLPs(nn.Module):
    """The experts. Without expert parallelism they return this rank's partial result, which `MoE` sums."""

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        hidden_act: str,
        glu_mlp: bool,
        capacity_factor: float | None,
        block_size: int | None = None,
        normalize_top_k_affinities: bool = False,
        return_bias: bool = False,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        tensor_model_parallel_group: Any = None,
        expert_model_parallel_group: Any = None,  # As in NxD, tokens go by the parallel state's group.
        *,
        logical_nc_config: int | None = None,
        early_expert_affinity_modulation: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        tuning = {name: others.pop(name) for name in _TUNING if name in others}
        options.note_set(_BLOCKWISE, block_size=block_size, logical_nc_config=logical_nc_config, **tuning)
        self.scales_inputs = early_expert_affinity_modulation
        others["early_expert_affinity_modulation"] = self.scales_inputs and (top_k > 1 or capacity_factor)
        options.refuse_set(_UNBUILT, "ExpertMLPs", **others)
        if return_bias:
            raise _BIAS.error("bias is currently unsupported for MoE", cause="return_bias is set")
        check_routing(num_experts, top_k, normalize_top_k_affinities)
        if capacity_factor is not None and not 0 < capacity_factor < num_experts / top_k:
            capacity_factor = None  # No token is dropped. NxD's dropless training asks for that with 0.
        self.is_expert_parallel = expert_group().size() > 1
        self.num_experts, self.top_k, self.hidden_size = num_experts, top_k, hidden_size
        self.glu_mlp, self.capacity_factor, self.act_fn = glu_mlp, capacity_factor, activation(hidden_act)
        self.normalize_top_k_affinities = normalize_top_k_affinities
        self.tensor_parallel_group = group = tensor_group(tensor_model_parallel_group)
        parts, place = 2 if glu_mlp else 1, (group, dtype, device)
        up = (num_experts, hidden_size, parts * intermediate_size)
        down = (num_experts, intermediate_size, hidden_size)
        self.mlp_op = nn.ModuleDict()
        self.mlp_op["gate_up_proj" if glu_mlp else "up_proj"] = StackedLinear(
            up, Split.even(2, group.size(), up[2], parts), init_method, *place
        )
        self.mlp_op["down_proj"] = StackedLinear(
            down, Split.even(1, group.size(), down[1]), output_layer_init_method, *place
        )

    def _run_everywhere(self, x: Tensor) -> Tensor:
        """Run [experts, tokens, width] on the ranks that hold those experts."""
        if not self.is_expert_parallel:
            return self._run_experts(x)
        arrived = mappings.enter_expert_parallel_region(x, False)
        results = mappings.summed(self._run_experts(arrived.flatten(1, 2)), self.tensor_parallel_group)
        return mappings.exit_expert_parallel_region(results.view(arrived.shape), False)

    def _run_experts(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        up, down = self.mlp_op.values()
        if not self.glu_mlp:
            return down(self.act_fn(up(x, experts)), experts)
        gate, value = up(x, experts).chunk(2, -1)
        return down(self.act_fn(gate) * value, experts)

    def forward(
        self, hidden_states: Tensor, expert_affinities: Tensor, expert_index: Tensor, seq_len: int
    ) -> Tensor:
        """Run on [tokens, hidden_size]. A decode step never drops a token."""
        is_chosen = chosen_mask(expert_index, self.num_experts)
        gates = expert_affinities * is_chosen
        if self.normalize_top_k_affinities:
            gates = functional.normalize(gates, 1, 1)
        to_ranks = partial(
            mappings.copy_to_tensor_model_parallel_region, process_group=self.tensor_parallel_group
        )
        x, gates = to_ranks(hidden_states), gates if self.is_expert_parallel else to_ranks(gates)
        if self.scales_inputs:  # The token's one affinity scales its expert's input, instead of the output.
            x, gates = x * gates.sum(1, True), is_chosen.to(gates.dtype)
        is_generating = not self.training and seq_len == 1
        if self.is_expert_parallel and is_generating:
            text = "Expert parallelism is not supported in token generation."
            _NO_CAPACITY.refuse(text, cause="the layer is in eval mode, and its sequence has one token")
        elif self.is_expert_parallel and not self.capacity_factor:
            text = "Expert parallelism is not supported without capacity factor."
            _NO_CAPACITY.refuse(text, cause="the ranks exchange a fixed number of tokens for each expert")
        elif is_generating and expert_index.numel() < self.num_experts:  # Load only the chosen experts.
            results = self._run_experts(x.repeat_interleave(self.top_k, 0)[:, None], expert_index.flatten())
            return (results.view(len(x), self.top_k, -1) * gates.gather(1, expert_index)[..., None]).sum(1)
        if self.capacity_factor and not is_generating:
            capacity = math.ceil(expert_index.numel() * self.capacity_factor / self.num_experts)
            if capacity < len(x):
                if self.normalize_top_k_affinities:  # Again, over the experts that have room for the token.
                    gates = functional.normalize(gates * (is_chosen.float().cumsum(0) <= capacity), 1, 1)
                return run_with_capacity(self._run_everywhere, x, gates.T, is_chosen.T, capacity)
        return (self._run_everywhere(x.expand(self.num_experts, -1, -1)) * gates.T[..., None]).sum(0)


class MoE(nn.Module):
    def __init__(
        self,
        router: RouterBase,
        expert_mlps: ExpertMLPs,
        shared_experts: nn.Module | None = None,
        sequence_parallel_enabled: bool = False,
        sequence_dimension: int | None = None,
        return_router_logits: bool = False,
        return_expert_index: bool = False,
        token_shuffle_group_size: int = 1,
        token_shuffle_seed: int | None = None,
        tensor_model_parallel_group: Any = None,
    ) -> None:
        super().__init__()
        for name in ("num_experts", "top_k", "hidden_size"):
            if len(values := {getattr(router, name), getattr(expert_mlps, name)}) > 1:
                raise DeviceValueError(
                    f"Inconsistent {name} across the router and expert_mlps", cause=f"they have {values}"
                )
        if router.sequence_parallel_enabled and not sequence_parallel_enabled:
            raise DeviceValueError(
                "Inconsistent sequence_parallel_enabled across the router and the MoE layer",
                cause="the router would gather a sequence that is whole already",
            )
        if token_shuffle_group_size != 1:
            parallel_state.initialize_token_shuffle_group(token_shuffle_group_size)
        self.token_shuffle_group_size, self.token_shuffle_seed = token_shuffle_group_size, token_shuffle_seed
        self.shuffle_permutation: Tensor | None = None
        self.router, self.expert_mlps, self.shared_experts = router, expert_mlps, shared_experts
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.sequence_dimension = sequence_dimension
        self.return_router_logits, self.return_expert_index = return_router_logits, return_expert_index
        self.tensor_parallel_group = tensor_group(tensor_model_parallel_group)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """Return the output, and then the router's logits and choices if they were asked for.

        Unless it is named, the sequence is dimension 0 in training and 1 in inference.
        """
        permutation = None
        if self.token_shuffle_group_size > 1:
            hidden_states, permutation = token_shuffle(hidden_states, self.token_shuffle_seed)
            self.shuffle_permutation = None if self.token_shuffle_seed is None else permutation
        group, whole = self.tensor_parallel_group, hidden_states
        is_summed = getattr(self.expert_mlps, "is_expert_parallel", False)
        dim = self.sequence_dimension
        if dim is None:
            dim = 0 if self.training or self.sequence_parallel_enabled else 1
        if self.sequence_parallel_enabled:
            whole = mappings.gather_from_sequence_parallel_region(hidden_states, dim, False, group)
        routed = hidden_states if self.router.sequence_parallel_enabled else whole
        logits, affinities, chosen = self.router(routed)
        term = self.expert_mlps(whole.flatten(0, -2), affinities, chosen, whole.shape[dim]).view(whole.shape)
        if self.shared_experts:
            if self.training:
                raise Refusal(
                    "Shared + Routed experts are not yet supported in MoE module for training",
                    cause="NxD has shared experts only for inference",
                    fix="Call eval() on the model.",
                )
            shared = self.shared_experts(whole)
            term = term + (mappings.summed(shared, group) if is_summed else shared)
        if not self.sequence_parallel_enabled:
            result = term if is_summed else mappings.summed(term, group)
        elif is_summed:
            result = mappings.scatter_to_sequence_parallel_region(term, dim, group)
        else:
            result = mappings.reduce_scatter_to_sequence_parallel_region(term, dim, group)
        if permutation is not None:
            result = token_unshuffle(result, permutation)
        return result, *[logits][: self.return_router_logits], *[chosen][: self.return_expert_index]
