"""Speculative decoding in transformers-neuronx, with a fused or a separate draft model."""

from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.libraries.nxdi.inference_config import FusedSpecNeuronConfig
from localneuron.libraries.nxdi.models import NeuronDecoderModel
from localneuron.libraries.nxdi.neuron_config import invalid
from localneuron.libraries.tnx.models import NeuronModelBase, unpadded

_UNBUILT = differences.NotBuilt(
    "A proposer or an acceptor of your own in transformers-neuronx",
    "Speculation has one loop, with a draft model and the default acceptor. Use those: any proposer "
    "gives the same distribution of tokens.",
)


class FusedSpeculativeDecoder:
    """Runs the draft and the target model in one graph. The draft proposes `k` tokens at a time."""

    def __init__(self, draft: NeuronModelBase, target: NeuronModelBase, k: int = 2) -> None:
        self.draft, self.target, self.k = draft, target, k
        drafting = draft.make_application()
        fused = FusedSpecNeuronConfig(NeuronDecoderModel, drafting.config, drafting.model_path)
        if (is_eagle := draft.neuron_config.is_eagle_draft) != target.neuron_config.is_eagle_target:
            raise invalid("EAGLE needs both is_eagle_draft in the draft and is_eagle_target in the target")
        drafting.config.fc_bias = getattr(draft.config, "bias", True)
        self._application = target.make_application(
            fused,
            enable_fused_speculation=True,
            speculation_length=k + 1,
            enable_eagle_speculation=is_eagle,
            enable_eagle_draft_input_norm=is_eagle and draft.neuron_config.has_pre_attention_norm,
        )

    def to_neuron(self) -> None:
        traced = self._application.get_builder().trace(initialize_model_weights=False)
        self.draft.release()
        self.target.release()
        self._application.attach(traced, self._application.model_path)
        self._application.load_weights(self._application.model_path)

    def sample(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        sequence_length: int | None = None,
        eos_token_id: int | None = None,
        streamer: Any = None,
    ) -> Tensor:
        if not self._application.is_loaded_to_neuron:
            raise DeviceError("The model is not on the device", cause="to_neuron() has not been called")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return self.target.continue_generation(
            self._application, input_ids, mask, sequence_length, eos_token_id, streamer, stops_at_end=True
        )


class DraftModelForSpeculation:
    def __init__(self, model: NeuronModelBase) -> None:
        self.model = model


class DefaultTokenAcceptor:
    """Accepts draft tokens so that the output keeps the target model's distribution."""


class SpeculativeGenerator:
    """Samples from the target model's whole distribution, verifying `k` tokens at a time."""

    def __init__(
        self,
        draft: NeuronModelBase | DraftModelForSpeculation,
        target: NeuronModelBase,
        k: int = 4,
        acceptor: Any = None,
    ) -> None:
        self.draft = draft.model if isinstance(draft, DraftModelForSpeculation) else draft
        self.target, self.k = target, k
        if not isinstance(self.draft, NeuronModelBase) or type(acceptor) not in (
            type(None),
            DefaultTokenAcceptor,
        ):
            raise _UNBUILT.error(
                "A proposer or an acceptor of your own is not built", cause="only a draft model is"
            )

    def sample(
        self,
        input_ids: Tensor,
        sequence_length: int,
        start_ids: Tensor | None = None,
        pad_token_id: int | None = None,
        eos_token_id: int | None = None,
        streamer: Any = None,
    ) -> Tensor:
        """Generate from one prompt, which needs no `pad_token_id`."""
        application = self.target.application
        if application.neuron_config.speculation_length != self.k:
            raise DeviceValueError(
                f"The target has no graph for {self.k} tokens",
                cause="it was compiled for another speculation length, or for none",
                fix=f"Call target.enable_speculative_decoder({self.k}) before to_neuron().",
            )
        return self.target.continue_generation(
            application,
            input_ids,
            unpadded(input_ids, start_ids),
            sequence_length,
            eos_token_id,
            streamer,
            stops_at_end=True,
            assistant_model=self.draft.application,
            do_sample=True,
            top_k=0,
        )
