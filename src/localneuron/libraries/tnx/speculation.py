"""`FusedSpeculativeDecoder`."""

from typing import Any

import torch
from torch import Tensor

from localneuron.errors import DeviceError
from localneuron.libraries.nxdi.inference_config import FusedSpecNeuronConfig
from localneuron.libraries.nxdi.models import NeuronDecoderModel
from localneuron.libraries.tnx.models import NeuronModelBase


class FusedSpeculativeDecoder:
    """The draft guesses `k` tokens at a time."""

    def __init__(self, draft: NeuronModelBase, target: NeuronModelBase, k: int = 2) -> None:
        self.draft, self.target, self.k = draft, target, k
        drafting = draft.make_application()
        fused = FusedSpecNeuronConfig(NeuronDecoderModel, drafting.config, drafting.model_path)
        self._application = target.make_application(
            fused, enable_fused_speculation=True, speculation_length=k + 1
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
        return self.target.continued(
            self._application, input_ids, mask, sequence_length, eos_token_id, streamer
        )
