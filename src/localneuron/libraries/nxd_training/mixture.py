"""NxD Training's mixtures of experts: the settings under `model.moe`, and the layer that they describe."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.layout import Layout
from localneuron.libraries.nxd import moe, parallel_state, routing
from localneuron.libraries.nxd_training.config import Config, checked, invalid
from localneuron.libraries.nxd_training.schema import Key

_DENSE_BY_NAME = differences.DeviceFault(
    "NxD Training's script builds a Mixtral only if the YAML file's `name` contains `mixtral`, and else a "
    "dense Llama. We follow `model.moe`.",
    "real library",
    fix="Put mixtral in the name.",
    is_certain=True,
)
_SETTINGS = differences.Refusal(
    "NxD Training's experts need a `capacity_factor` above 0, unless they are `dropless`. Dropless experts, "
    "and a Megatron model's, must be gated by SiLU. A Megatron model with experts has no biases.",
    "real library",
    raises=DeviceValueError,
)


@dataclass(frozen=True)
class Mixture:
    settings: Config
    is_megatron: bool
    shuffle_size: int

    def is_in_layer(self, index: int) -> bool:
        """Megatron counts its layers from 1."""
        return (index + self.is_megatron) % self.settings.frequency == 0

    @property
    def balancing_weight(self) -> float:
        """The weight of the load-balancing loss. By default only Hugging Face's Mixtral has that loss."""
        is_on, weight = self.settings.output_router_logits, self.settings.router_aux_loss_coef
        if not (not self.is_megatron if is_on is None else is_on):
            return 0
        return weight if weight is not None else 0 if self.is_megatron else 0.02

    @property
    def normalizes(self) -> bool:
        given = self.settings.normalize_top_k_affinities
        return given if given is not None else self.settings.top_k > 1 or not self.is_megatron

    @property
    def capacity_factor(self) -> float | None:
        return None if self.settings.dropless else self.settings.capacity_factor

    def router(self, width: int, dtype: Any) -> routing.RouterBase:
        given = self.settings
        sizes = given.num_experts, given.top_k, width
        if not (self.is_megatron and given.routing_algorithm == "sinkhorn"):
            return routing.RouterTopK(*sizes, dtype=dtype)
        tolerance = None if given.sinkhorn_tol == "None" else given.sinkhorn_tol  # As AWS's files spell it.
        return routing.RouterSinkhorn(
            *sizes,
            dtype=dtype,
            act_fn=given.router_activation,
            sinkhorn_iterations=given.sinkhorn_iterations,
            sinkhorn_tol=checked(tolerance, Key(float, None, 0), "model.moe.sinkhorn_tol"),
        )


def _check_experts(mixture: Mixture, decoder: DecoderConfig) -> None:
    given, is_swiglu = mixture.settings, decoder.family.is_gated and decoder.activation == "silu"
    if not given.dropless and given.capacity_factor <= 0:
        raise _SETTINGS.error(
            "Dropping requires a capacity factor greater than 0.0",
            cause=f"model.moe.capacity_factor is {given.capacity_factor}",
            fix="Raise it, or set model.moe.dropless to True.",
        )
    if given.dropless and not (is_swiglu and given.glu_mlp):
        raise _SETTINGS.error(
            "Dropless mode is only supported with SiLU or SwiGLU activation functions",
            cause=f"the activation is {decoder.activation}, and model.moe.glu_mlp is {given.glu_mlp}",
        )
    if mixture.is_megatron and (not is_swiglu or decoder.has_mlp_biases):
        raise _SETTINGS.error(
            "A Megatron model's experts need SwiGLU without biases",
            cause="NxD Training asserts both",
            fix="Set model.activation to swiglu, and model.has_bias to False.",
        )
    if mixture.is_megatron and given.frequency > decoder.layers:
        raise invalid(
            "model.moe.frequency", f"it is {given.frequency}, and there are {decoder.layers} layers"
        )
    moe.check_routing(given.num_experts, given.top_k, mixture.normalizes)
    mixture.router(1, None)


def mixture_of(config: Config, decoder: DecoderConfig, replicas: int) -> Mixture | None:
    """Return the model's mixture of experts, if it has one, once its settings are checked."""
    given, strategy, is_megatron = (
        config.model.moe,
        config.distributed_strategy,
        config.model_source == "megatron",
    )
    degree, sharers = strategy.expert_model_parallel_size, replicas * strategy.context_parallel_size
    parallel_state.check_expert_degree(degree, sharers, strategy.tensor_model_parallel_size)
    if decoder.experts and not given:
        raise invalid("model.moe", f"a {decoder.kind} takes its experts from there, and it is missing")
    if not given or (given.num_experts == 1 and not decoder.experts):
        return None
    if not is_megatron and "mixtral" not in config.name:
        _DENSE_BY_NAME.report(
            "On the device, this file trains a model without experts", cause=f"its name is {config.name}"
        )
    mixture = Mixture(given, is_megatron, strategy.token_shuffle_group_size if is_megatron else 1)
    _check_experts(mixture, decoder)
    parallel_state.get_experts_for_expert_parallel_rank(0, given.num_experts, degree)
    parallel_state.check_token_shuffle_size(mixture.shuffle_size, replicas)
    return mixture


class MixtureLayer(moe.MoE):
    """An `MoE` on [batch, tokens, width], which returns the router's logits too."""

    def __init__(self, mixture: Mixture, decoder: DecoderConfig, layout: Layout) -> None:
        given = mixture.settings
        experts = moe.ExpertMLPs(
            given.num_experts,
            given.top_k,
            decoder.width,
            decoder.mlp_width,
            decoder.activation,
            True,
            mixture.capacity_factor,
            block_size=512
            if given.dropless
            else None,  # So that `check` notes the kernel that it leaves out.
            normalize_top_k_affinities=mixture.normalizes,
            dtype=layout.dtype,
        )
        # NxD Training's order of the tokens decides which ones a full expert drops.
        self._is_sequence_first = mixture.is_megatron or layout.sequence_parallel
        super().__init__(
            mixture.router(decoder.width, layout.dtype),
            experts,
            sequence_parallel_enabled=layout.sequence_parallel,
            sequence_dimension=0 if self._is_sequence_first else 1,
            return_router_logits=True,
            token_shuffle_group_size=mixture.shuffle_size,
        )

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        if not self._is_sequence_first:
            return super().forward(hidden_states)
        result, logits = super().forward(hidden_states.transpose(0, 1).contiguous())
        return result.transpose(0, 1), logits
