"""Where the real library computes a model otherwise than its config says, or refuses the config.

The evidence is the library's last public source, which is of Neuron 2.21.
"""

from typing import Any

from localneuron import differences
from localneuron.libraries import options
from localneuron.libraries.decoder.config import DecoderConfig
from localneuron.libraries.decoder.rotary import scaling_kind

_IGNORED = differences.DeviceFault(
    "transformers-neuronx ignores some fields of a config, such as GPT-2's `scale_attn_weights` and BLOOM's "
    "`apply_residual_connection_post_layernorm`, and so gives wrong logits. We follow them.",
    "real library",
    fix="Onboard the model to NxD Inference, or trace it with torch_neuronx.trace.",
)
_REFUSED = differences.PossibleRefusal(
    "transformers-neuronx may refuse a Llama whose rope scaling is not Llama 3's, and a GPT-NeoX without "
    "`use_parallel_residual`.",
    "real library",
    fix="Use NxD Inference.",
)
_OWN_FIELDS = differences.NotBuilt(
    "`rotary_percentage` and `position_interpolation_factor`, which only transformers-neuronx reads "
    "from a config"
)


def _ignored(sizes: DecoderConfig) -> dict[str, bool]:
    is_llama, is_gpt2 = sizes.family.is_gated, sizes.kind == "gpt2"
    return {
        "scale_attn_weights": not sizes.scales_by_head_size,
        "scale_attn_by_inverse_layer_idx": sizes.scales_by_layer,
        "apply_residual_connection_post_layernorm": sizes.adds_to_normed,
        "activation_function": is_gpt2 and not sizes.activation.startswith("gelu"),
        "hidden_act": sizes.kind == "gpt_neox" and not sizes.activation.startswith("gelu"),
        "rope_scaling": sizes.kind != "llama" and scaling_kind(sizes.rope_scaling) != "default",
        "head_dim": is_llama and sizes.head_size * sizes.heads != sizes.width,
    }


def check_family(config: Any, sizes: DecoderConfig) -> None:
    if sizes.family.is_gated:
        own = options.changed(vars(config), {"rotary_percentage": 1, "position_interpolation_factor": 1})
        options.refuse_set(_OWN_FIELDS, "The config", **dict.fromkeys(own, True))
    if names := [name for name, is_set in _ignored(sizes).items() if is_set]:
        _IGNORED.report(
            f"On the device, this {sizes.kind} is computed without its {' and '.join(names)}",
            cause="transformers-neuronx does not read that from the config, so its logits are not "
            "transformers'",
        )
    if sizes.kind == "llama" and (kind := scaling_kind(sizes.rope_scaling)) not in ("default", "llama3"):
        _REFUSED.warn(
            f"Only default and llama3 ropes scaling types are currently supported. Received {kind}",
            cause="the config's rope_scaling is of another type",
        )
    if sizes.kind == "gpt_neox" and not sizes.family.is_parallel:
        _REFUSED.warn("use_parallel_residual=False is not yet implemented", cause="the config sets it")
