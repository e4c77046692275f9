"""`initialize_moe_module`: NxD's mixture of experts, as models that users onboard construct it."""

from typing import Any

from localneuron.libraries.nxd.experts import ExpertMLPs, MoE
from localneuron.libraries.nxd.routing import RouterTopK


def initialize_moe_module(
    config: Any,
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    hidden_act: str,
    normalize_top_k_affinities: bool = True,
) -> MoE:
    """The affinities of a token's experts add up to 1 if they are normalised and it has several."""
    settings, sizes = config.neuron_config, (num_experts, top_k, hidden_size)
    experts = ExpertMLPs(
        *sizes,
        intermediate_size,
        hidden_act,
        settings.glu_mlp,
        settings.capacity_factor,
        normalize_top_k_affinities=normalize_top_k_affinities and top_k > 1,
        dtype=settings.torch_dtype,
    )
    return MoE(RouterTopK(*sizes, dtype=settings.torch_dtype), experts, sequence_dimension=1).eval()
