"""NxD's experts for Llama 4, against the layer of transformers."""

import pytest
import torch
from transformers.models.llama4 import modeling_llama4

from neuronx_distributed.modules.moe.expert_mlps_v2 import ExpertMLPsV2
from neuronx_distributed.modules.moe.model import MoE
from neuronx_distributed.modules.moe.moe_configs import RoutedExpertsMLPOpsConfig
from neuronx_distributed.modules.moe.routing import RouterTopK
from neuronx_distributed.modules.moe.shared_experts import SharedExperts
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder


@pytest.mark.parametrize("is_fused", [True, False])
@torch.no_grad()
def test_two_ranks_give_the_layer_of_transformers(is_fused):
    torch.manual_seed(0)
    config = modeling_llama4.Llama4TextConfig(hidden_size=8, intermediate_size=6, num_local_experts=4)
    reference = modeling_llama4.Llama4TextMoe(config).eval()
    for weight in reference.parameters():
        weight.normal_(std=0.5)
    shared = reference.shared_expert.state_dict()
    if is_fused:
        shared["gate_up_proj.weight"] = torch.cat([shared.pop(f"{n}_proj.weight") for n in ("gate", "up")])
    state = {f"shared_experts.{name}": x for name, x in shared.items()}
    state |= {f"expert_mlps.mlp_op.{name}.weight": x for name, x in reference.experts.state_dict().items()}
    state["router.linear_router.weight"] = reference.router.weight

    def layer():
        routed = RoutedExpertsMLPOpsConfig(4, 8, 6, 1, "silu", True, early_expert_affinity_modulation=True)
        always = SharedExperts(8, 6, 1, "silu", fused_gate_up_projection=is_fused)
        return MoE(RouterTopK(4, 1, 8, act_fn="sigmoid"), ExpertMLPsV2(routed), always)

    examples = [(torch.randn(1, tokens, 8),) for tokens in (7, 1)]
    model = ModelBuilder(None, 2, lambda: state).add("moe", BaseModelInstance(layer, {}), examples).trace()
    for (x,) in examples:
        torch.testing.assert_close(model(x)[0], reference(x)[0].view_as(x), rtol=1e-4, atol=1e-4)
