"""Mixtures of experts: routers, tensor-parallel experts and the load-balancing loss."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.libraries import options
from localneuron.libraries.nxd import mappings
from localneuron.libraries.nxd.grid import Refusal, tensor_group
from localneuron.libraries.nxd.layers import Device, Init, ParallelLayer, linear_init
from localneuron.libraries.nxd.splits import Split

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("silu", "swish"), functional.silu),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(functional.gelu, approximate="tanh")
    ),
    "gelu": functional.gelu,
    "relu": functional.relu,
}


differences.Matched("`load_balancing_loss_func` gives 1 for an even load.", "real library")


def check_top_k(top_k: int, num_experts: int) -> None:
    if not 0 < top_k <= num_experts:
        raise DeviceValueError(
            f"Invalid top_k={top_k} for num_experts={num_experts}",
            cause="each token takes from one expert to all of them",
        )


class RouterBase(nn.Module):
    """A replicated router. Under sequence parallelism it scores its own tokens, and gathers the logits."""

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        sequence_parallel_enabled: bool = False,
        sequence_dimension: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        tensor_model_parallel_group: Any = None,
        act_fn: str = "softmax",
    ) -> None:
        super().__init__()
        check_top_k(top_k, num_experts)
        if act_fn not in ("softmax", "sigmoid"):
            raise DeviceValueError(f"Invalid act_fn: {act_fn!r}", cause="it must be softmax or sigmoid")
        self.num_experts, self.top_k, self.hidden_size, self.act_fn = num_experts, top_k, hidden_size, act_fn
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.sequence_dimension, self._group = sequence_dimension or 0, tensor_model_parallel_group
        self.linear_router = nn.Linear(hidden_size, num_experts, False, device, dtype)
        vars(self.linear_router.weight)["sequence_parallel_enabled"] = sequence_parallel_enabled

    def get_router_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.linear_router(hidden_states.to(self.linear_router.weight.dtype))
        if self.sequence_parallel_enabled:
            dim = self.sequence_dimension
            logits = mappings.gather_from_sequence_parallel_region(logits, dim, False, self._group)
        return logits.reshape(-1, self.num_experts)

    def apply_activation_fn(self, logits: Tensor) -> Tensor:
        return logits.float().softmax(-1) if self.act_fn == "softmax" else logits.float().sigmoid()


class RouterTopK(RouterBase):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits and affinities as [tokens, experts], and the choices as [tokens, top_k]."""
        logits = self.get_router_logits(hidden_states)
        affinities = self.apply_activation_fn(logits).to(hidden_states.dtype)
        return logits, affinities, logits.detach().topk(self.top_k).indices


class RouterSinkhorn(RouterBase):
    """A top-1 router that balances the tokens among the experts in training."""

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        *args: Any,
        sinkhorn_iterations: int | None = None,
        sinkhorn_tol: float | None = None,
        **kwargs: Any,
    ) -> None:
        if top_k != 1:
            raise DeviceValueError("RouterSinkhorn only supports Top-1 routing", cause=f"top_k is {top_k}")
        super().__init__(num_experts, top_k, hidden_size, *args, **{"act_fn": "sigmoid", **kwargs})
        self.sinkhorn_iterations = 30 if sinkhorn_iterations is None else sinkhorn_iterations
        self.sinkhorn_tol = sinkhorn_tol

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Run Sinkhorn in log space. The number of iterations is fixed, so a step has no graph break."""
        scores, (tokens, experts) = logits.float(), logits.shape
        scales = earlier = scores.new_zeros(experts)
        for _ in range(self.sinkhorn_iterations):
            of_tokens = -(scores + scales).logsumexp(1, True) - math.log(tokens)
            earlier, scales = scales, -(scores + of_tokens).logsumexp(0) - math.log(experts)
        if self.sinkhorn_tol is not None:
            error = float((scales.exp() - earlier.exp()).abs().mean())
            if not error < self.sinkhorn_tol:
                raise Refusal(
                    f"Sinkhorn error {error} exceeds tolerance {self.sinkhorn_tol}",
                    cause=f"{self.sinkhorn_iterations} iterations did not balance the tokens",
                    fix="Raise sinkhorn_iterations, or leave out sinkhorn_tol.",
                )
        return scores + scales

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.get_router_logits(hidden_states)
        scores = self._sinkhorn(logits.detach()) if self.training else logits.detach()
        return logits, self.apply_activation_fn(logits).to(hidden_states.dtype), scores.argmax(1, True)


def chosen_mask(expert_index: Tensor, num_experts: int) -> Tensor:
    """Return a mask of [tokens, experts] that is true where a token is routed to an expert."""
    return (expert_index[..., None] == torch.arange(num_experts, device=expert_index.device)).any(1)


@mappings.untraced
def load_balancing_loss_func(router_logits: Tensor, num_experts: int, top_k: int) -> Tensor:
    """Switch Transformer's auxiliary loss, on [layers x tokens, experts]. An even load gives 1."""
    shares = functional.softmax(router_logits.float().reshape(-1, num_experts), -1)
    load = chosen_mask(shares.topk(top_k).indices, num_experts).float().mean(0)
    return (load * shares.mean(0)).sum() * (num_experts / top_k)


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
    "Token shuffling in `MoE`; in `ExpertMLPs`, biases, and `early_expert_affinity_modulation` with a "
    "`top_k` "
    "above 1 or a `capacity_factor`",
    "Tokens stay on their rank, and an expert is written only as an MLP without biases, whose input is "
    "scaled for one choice at most.",
)
differences.Matched("An expert at its capacity keeps the first tokens.", "real library")
differences.Matched("The weights of `ExpertMLPs` are stacked as [experts, inputs, outputs].", "real library")


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        cause = f"experts take one of {', '.join(ACTIVATIONS)}"
        raise _UNBUILT.error(f"Experts with the activation {name!r} are not built", cause=cause)
    return ACTIVATIONS[name]


class _StackedLinear(ParallelLayer):
    """One linear layer for each expert. Its weight is [experts, inputs, outputs]."""

    weight: nn.Parameter

    def __init__(
        self, shape: tuple[int, ...], split: Split, init: Init | None, group: Any, dtype: Any, device: Device
    ) -> None:
        super().__init__(group, dtype, device)
        self.arg_init_method = init
        self._declare("weight", shape, split)
        self.init_weight_cpu()

    def init_weight_cpu(self) -> None:
        """Initialise each expert as an `nn.Linear`."""

        def draw(whole: Tensor) -> None:
            for matrix in whole:
                drawn = matrix.new_empty(matrix.T.shape)
                (self.arg_init_method or linear_init)(drawn)
                matrix.copy_(drawn.T)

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
    """The experts. They return this rank's partial result, which `MoE` sums."""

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
        options.refuse_set(_UNBUILT, "ExpertMLPs", return_bias=return_bias, **others)
        check_top_k(top_k, num_experts)
        if normalize_top_k_affinities and top_k == 1:
            raise DeviceValueError(
                "top_k must be greater than 1 for normalizing top-k expert affinities",
                cause="a lone affinity would always be 1, and the router would not learn",
            )
        if capacity_factor is not None and not capacity_factor > 0:
            raise DeviceValueError(f"Invalid capacity_factor: {capacity_factor}", cause="it must be above 0")
        self.num_experts, self.top_k, self.hidden_size = num_experts, top_k, hidden_size
        self.glu_mlp, self.capacity_factor, self.act_fn = glu_mlp, capacity_factor, activation(hidden_act)
        self.normalize_top_k_affinities = normalize_top_k_affinities
        self.tensor_parallel_group = group = tensor_group(tensor_model_parallel_group)
        parts, place = 2 if glu_mlp else 1, (group, dtype, device)
        up = (num_experts, hidden_size, parts * intermediate_size)
        down = (num_experts, intermediate_size, hidden_size)
        self.mlp_op = nn.ModuleDict()
        self.mlp_op["gate_up_proj" if glu_mlp else "up_proj"] = _StackedLinear(
            up, Split.even(2, group.size(), up[2], parts), init_method, *place
        )
        self.mlp_op["down_proj"] = _StackedLinear(
            down, Split.even(1, group.size(), down[1]), output_layer_init_method, *place
        )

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
        x, gates = (
            mappings.copy_to_tensor_model_parallel_region(each, self.tensor_parallel_group)
            for each in (hidden_states, gates)
        )
        if self.scales_inputs:  # The token's one affinity scales its expert's input, instead of the output.
            x, gates = x * gates.sum(1, True), is_chosen.to(gates.dtype)
        is_generating = not self.training and seq_len == 1
        if is_generating and expert_index.numel() < self.num_experts:  # Load only the chosen experts.
            results = self._run_experts(x.repeat_interleave(self.top_k, 0)[:, None], expert_index.flatten())
            return (results.view(len(x), self.top_k, -1) * gates.gather(1, expert_index)[..., None]).sum(1)
        if self.capacity_factor and not is_generating:
            capacity = math.ceil(expert_index.numel() * self.capacity_factor / self.num_experts)
            if capacity < len(x):
                if self.normalize_top_k_affinities:  # Again, over the experts that have room for the token.
                    gates = functional.normalize(gates * (is_chosen.float().cumsum(0) <= capacity), 1, 1)
                return run_with_capacity(self._run_experts, x, gates.T, is_chosen.T, capacity)
        return (self._run_experts(x.expand(self.num_experts, -1, -1)) * gates.T[..., None]).sum(0)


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
            raise _UNBUILT.error("Token shuffling is not built", cause="token_shuffle_group_size is not 1")
        self.router, self.expert_mlps, self.shared_experts = router, expert_mlps, shared_experts
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.sequence_dimension = sequence_dimension
        self.return_router_logits, self.return_expert_index = return_router_logits, return_expert_index
        self.tensor_parallel_group = tensor_group(tensor_model_parallel_group)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """Return the output, and then the router's logits and choices if they were asked for.

        Unless it is named, the sequence is dimension 0 in training and 1 in inference.
        """
        group, whole = self.tensor_parallel_group, hidden_states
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
            term = term + self.shared_experts(whole)
        if self.sequence_parallel_enabled:
            result = mappings.reduce_scatter_to_sequence_parallel_region(term, dim, group)
        else:
            result = mappings.summed(term, group)
        return result, *[logits][: self.return_router_logits], *[chosen][: self.return_expert_index]
