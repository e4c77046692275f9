"""Trace Whisper's encoder and decoder for Neuron, decode greedily, and compare with the CPU."""

import torch
from transformers import WhisperConfig, WhisperForConditionalGeneration

import torch_neuronx

MAX_TOKENS = 12


class Encoder(torch.nn.Module):
    def __init__(self, whisper):
        super().__init__()
        self.encoder = whisper.get_encoder()

    def forward(self, features):
        return self.encoder(features).last_hidden_state


class Decoder(torch.nn.Module):
    """Gives the logits at one position. The position is a tensor, so one graph serves every step."""

    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.head = whisper.get_decoder(), whisper.get_output_embeddings()

    def forward(self, tokens, audio, position):
        hidden = self.decoder(tokens, encoder_hidden_states=audio, use_cache=False).last_hidden_state
        return self.head(hidden.index_select(1, position)[:, 0])


torch.manual_seed(0)
config = WhisperConfig(
    vocab_size=1000,
    d_model=128,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=512,
    decoder_ffn_dim=512,
    max_source_positions=150,
    max_target_positions=MAX_TOKENS,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    decoder_start_token_id=1,
    tie_word_embeddings=False,  # With random tied weights, the model would only repeat its input.
)
model = WhisperForConditionalGeneration(config).eval()

features = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)  # Three seconds of audio.
tokens = torch.full((1, MAX_TOKENS), config.decoder_start_token_id)

encoder = torch_neuronx.trace(Encoder(model), torch.randn_like(features))
audio = encoder(features)
decoder = torch_neuronx.trace(Decoder(model), (tokens, audio, torch.tensor([0])))

# The tokens keep their full length. Attention is causal, so those not yet decoded change nothing.
steps = []
for position in range(MAX_TOKENS - 1):
    steps.append(decoder(tokens, audio, torch.tensor([position])))
    tokens[:, position + 1] = steps[-1].argmax(-1)

# Compare logits and not tokens: rounding can break a near tie the other way, and all later tokens then
# differ.
with torch.no_grad():
    expected = model(features, decoder_input_ids=tokens[:, :-1]).logits
error = (torch.stack(steps, 1) - expected).norm() / expected.norm()
print("Tokens:", tokens[0].tolist())
print(f"Relative error of the logits: {error:.2%}")
assert error < 0.01
