"""Turn a Hugging Face `GenerationConfig` into logits processors, warpers and stopping criteria."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.libraries import extras
from localneuron.libraries.nxdi.features import UnsupportedError

Processor = Callable[[Tensor, Tensor], Tensor]

_FOLLOWED = """
    bad_words_ids begin_suppress_tokens bos_token_id do_sample encoder_no_repeat_ngram_size
    encoder_repetition_penalty eos_token_id epsilon_cutoff eta_cutoff forced_bos_token_id forced_eos_token_id
    max_length max_matching_ngram_size max_new_tokens max_time min_length min_new_tokens min_p
    no_repeat_ngram_size num_beams num_return_sequences output_logits output_scores pad_token_id
    prompt_lookup_num_tokens remove_invalid_values renormalize_logits repetition_penalty
    return_dict_in_generate sequence_bias stop_strings suppress_tokens temperature top_k top_p typical_p
    exponential_decay_length_penalty top_h watermarking_config
""".split()
# They concern beams, encoders, or how transformers itself would run the model.
_INERT = """
    _from_model_config assistant_confidence_threshold assistant_lookbehind cache_config cache_implementation
    compile_config decoder_start_token_id disable_compile diversity_penalty early_stopping is_assistant
    length_penalty low_memory max_cache_len num_assistant_tokens num_assistant_tokens_schedule num_beam_groups
    prefill_chunk_size target_lookbehind transformers_version use_cache output_attentions output_hidden_states
""".split()
_OTHER_LOOPS = "constraints dola_layers force_words_ids guidance_scale penalty_alpha".split()

_UNBUILT = differences.NotBuilt(
    "`token_healing`, and any field of a later transformers' `GenerationConfig` that would change the tokens",
    "`generate` has a decoding loop of its own. Give it the field's effect as a `logits_processor`, or "
    "change the prompt first.",
)
_UNSUPPORTED = differences.Refusal(
    "NxD Inference's `generate` has no contrastive search, DoLa, constrained search or classifier-free "
    "guidance, which need the layers' states or a second KV cache. The wording is ours.",
    "inferred",
    raises=UnsupportedError,
    fix="Leave it out.",
)
DEFAULT_TOP_K = 50


def check_mode(config: Any) -> None:
    if (config.num_beams or 1) > 1:
        raise DeviceValueError(
            "Beam search is not supported",
            cause="the KV cache's rows cannot be reordered",
            fix="Set num_beams=1.",
        )
    for name, default in extras.transformers().GenerationConfig().to_dict().items():
        value, neutral = getattr(config, name, None), 1 if name == "guidance_scale" else default
        if name == "penalty_alpha" and (config.do_sample or config.top_k == 1):  # It is then unused.
            continue
        if name in _OTHER_LOOPS and value and value != neutral:
            raise _UNSUPPORTED.error(f"Generating with {name} is not supported", cause="it is set")
        if name not in _FOLLOWED and name not in _INERT and value and value != neutral:
            raise _UNBUILT.error(f"Generating with {name} is not built", cause="it is set")


def end_tokens(config: Any) -> Tensor:
    return torch.as_tensor(
        [] if config.eos_token_id is None else config.eos_token_id, dtype=torch.long
    ).flatten()


def constraints(config: Any, prompts: Tensor, max_length: int, allowed: Any) -> Iterator[Processor]:
    """Yield the logits processors, in the order in which transformers applies them."""
    hf, ends, prompt_length = extras.transformers(), end_tokens(config), prompts.shape[1]
    if config.sequence_bias:
        yield hf.SequenceBiasLogitsProcessor(config.sequence_bias)
    if config.encoder_repetition_penalty not in (None, 1):
        yield hf.EncoderRepetitionPenaltyLogitsProcessor(float(config.encoder_repetition_penalty), prompts)
    if config.repetition_penalty not in (None, 1):
        yield hf.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty))
    if config.no_repeat_ngram_size:
        yield hf.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size)
    if config.encoder_no_repeat_ngram_size:
        yield hf.EncoderNoRepeatNGramLogitsProcessor(config.encoder_no_repeat_ngram_size, prompts)
    if config.bad_words_ids:
        yield hf.NoBadWordsLogitsProcessor(config.bad_words_ids, ends)
    if len(ends) and (shortest := shortest_length(config, prompt_length)):
        yield hf.MinLengthLogitsProcessor(shortest, ends)
    if allowed is not None:
        yield hf.PrefixConstrainedLogitsProcessor(allowed, 1)
    if config.forced_bos_token_id is not None:
        yield hf.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id)
    if config.forced_eos_token_id is not None:
        yield hf.ForcedEOSTokenLogitsProcessor(max_length, config.forced_eos_token_id)
    if config.remove_invalid_values:
        yield hf.InfNanRemoveLogitsProcessor()
    if config.exponential_decay_length_penalty is not None:
        yield hf.ExponentialDecayLengthPenalty(config.exponential_decay_length_penalty, ends, prompt_length)
    if config.suppress_tokens:
        yield hf.SuppressTokensLogitsProcessor(config.suppress_tokens)
    if config.begin_suppress_tokens:
        yield hf.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, prompt_length)


def shortest_length(config: Any, prompt_length: int) -> int:
    return prompt_length + config.min_new_tokens if config.min_new_tokens else config.min_length or 0


def warpers(config: Any) -> Iterator[Processor]:
    hf = extras.transformers()
    if config.temperature not in (None, 1):
        yield hf.TemperatureLogitsWarper(float(config.temperature))
    if getattr(config, "top_h", None) is not None:
        yield hf.TopHLogitsWarper(config.top_h)
    if config.top_k and config.top_k > 0:
        yield hf.TopKLogitsWarper(config.top_k)
    for value, kind in (
        (config.top_p, hf.TopPLogitsWarper),
        (config.min_p, hf.MinPLogitsWarper),
        (config.typical_p, hf.TypicalLogitsWarper),
        (config.epsilon_cutoff, hf.EpsilonLogitsWarper),
        (config.eta_cutoff, hf.EtaLogitsWarper),
    ):
        if value and value < 1:
            yield kind(value)


def stopping(config: Any, tokenizer: Any) -> Iterator[Callable[..., Any]]:
    hf = extras.transformers()
    if config.max_time is not None:
        yield hf.MaxTimeCriteria(config.max_time)
    if config.stop_strings:
        if tokenizer is None:
            raise ValueError("stop_strings needs the tokenizer: pass tokenizer= to generate")
        yield hf.StopStringCriteria(tokenizer, config.stop_strings)


def choose(
    processors: Sequence[Processor], do_sample: bool, ids: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the next tokens, and the processed scores that they were chosen by."""
    for processor in processors:
        logits = processor(ids, logits)
    return torch.multinomial(logits.softmax(-1), 1)[:, 0] if do_sample else logits.argmax(-1), logits
