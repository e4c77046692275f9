"""The experts that NxD added for Llama 4: `ExpertMLPsV2`, its config, and `SharedExperts`."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.libraries.nxd.layers import ColumnParallelLinear, Device, Init, RowParallelLinear
from localneuron.libraries.nxd.moe import ExpertMLPs, activation


@dataclass
class RoutedExpertsMLPOpsConfig:
    num_experts: int
    hidden_size: int
    intermediate_size: int
    top_k: int
    hidden_act: str
    glu_mlp: bool
    normalize_top_k_affinities: bool = False
    early_expert_affinity_modulation: bool = False
    input_layer_init_method: Init | None = None
    output_layer_init_method: Init | None = None
    capacity_factor: float | None = None
    enable_spmd_rank: bool = False


class ExpertMLPsV2(ExpertMLPs):
    """`ExpertMLPs`, with most of its arguments in a config."""

    def __init__(
        self,
        routed_experts_mlp_config: RoutedExpertsMLPOpsConfig,
        blockwise_matmul_config: Any = None,
        return_bias: bool = False,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        tensor_model_parallel_group: Any = None,
        expert_model_parallel_group: Any = None,
    ) -> None:
        settings = asdict(routed_experts_mlp_config)
        super().__init__(
            init_method=settings.pop("input_layer_init_method"),
            return_bias=return_bias,
            dtype=dtype,
            device=device,
            tensor_model_parallel_group=tensor_model_parallel_group,
            expert_model_parallel_group=expert_model_parallel_group,
            blockwise_matmul_config=blockwise_matmul_config,
            **settings,
        )
        self.routed_experts_mlp_config = routed_experts_mlp_config


class SharedExperts(nn.Module):
    """A gated MLP that takes every token. It returns this rank's partial result, which `MoE` sums."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_shared_experts: int,
        hidden_act: str,
        dtype: torch.dtype = torch.float32,
        tensor_model_parallel_group: Any = None,
        reduce_dtype: torch.dtype = torch.float32,
        fused_gate_up_projection: bool = False,
    ) -> None:
        super().__init__()
        self.act_fn, self.fused_gate_up_projection = activation(hidden_act), fused_gate_up_projection
        width = intermediate_size * num_shared_experts
        common: dict[str, Any] = {"bias": False, "dtype": dtype, "pad": True}
        common["tensor_model_parallel_group"] = tensor_model_parallel_group

        def column(parts: int) -> ColumnParallelLinear:
            return ColumnParallelLinear(
                hidden_size, parts * width, stride=parts, gather_output=False, **common
            )

        if fused_gate_up_projection:
            self.gate_up_proj = column(2)
        else:
            self.gate_proj, self.up_proj = column(1), column(1)
        self.down_proj = RowParallelLinear(
            width,
            hidden_size,
            input_is_parallel=True,
            reduce_output=False,
            reduce_dtype=reduce_dtype,
            **common,
        )

    def forward(self, x: Tensor) -> Tensor:
        is_fused = self.fused_gate_up_projection
        gate, value = self.gate_up_proj(x).chunk(2, -1) if is_fused else (self.gate_proj(x), self.up_proj(x))
        return self.down_proj(self.act_fn(gate) * value)
