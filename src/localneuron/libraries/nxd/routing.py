"""The routers of a mixture of experts, their load-balancing loss, and token shuffling."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.libraries.nxd import mappings, random
from localneuron.libraries.nxd.layers import Device
from localneuron.libraries.nxd.parallel_state import token_shuffle_group

differences.Matched("`load_balancing_loss_func` gives 1 for an even load.", "real library")
differences.Matched("`RouterSinkhorn` takes `sinkhorn_tol`, and never checks it.", "real library")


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
        act_fn: str = "sigmoid",
        sequence_parallel_enabled: bool = False,
        sequence_dimension: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        sinkhorn_iterations: int | None = None,
        sinkhorn_tol: float | None = None,
    ) -> None:
        if top_k != 1:
            text = "RouterSinkhorn only supports Top-1 routing"
            raise DeviceNotImplementedError(text, cause=f"top_k is {top_k}")
        sequence = sequence_parallel_enabled, sequence_dimension
        super().__init__(num_experts, top_k, hidden_size, *sequence, dtype, device, act_fn=act_fn)
        self.sinkhorn_iterations = 30 if sinkhorn_iterations is None else sinkhorn_iterations
        self.sinkhorn_tol = sinkhorn_tol

    def _sinkhorn(self, logits: Tensor) -> Tensor:
        """Run Sinkhorn in log space. The number of iterations is fixed, so a step has no graph break."""
        scores, (tokens, experts) = logits.float(), logits.shape
        scales = scores.new_zeros(experts)
        for _ in range(self.sinkhorn_iterations):
            of_tokens = -(scores + scales).logsumexp(1, True) - math.log(tokens)
            scales = -(scores + of_tokens).logsumexp(0) - math.log(experts)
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


def token_shuffle(hidden_states: Tensor, seed: int | None = None) -> tuple[Tensor, Tensor]:
    """Deal this rank's tokens to its group at random. As in NxD, a `seed` also seeds the generators."""
    if seed is not None:
        random.seed_generators(seed)
    tokens = hidden_states.flatten(0, -2)
    permutation = torch.rand(len(tokens), device=tokens.device).topk(len(tokens)).indices
    return mappings.exchanged(tokens[permutation], token_shuffle_group(), 0, 0).view(
        hidden_states.shape
    ), permutation


def token_unshuffle(permuted_states: Tensor, permutation: Tensor) -> Tensor:
    tokens = mappings.exchanged(permuted_states.flatten(0, -2), token_shuffle_group(), 0, 0)
    return torch.zeros_like(tokens).index_add(0, permutation, tokens).view(permuted_states.shape)
