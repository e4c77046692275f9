"""`HuggingFaceGenerationAdapter`: transformers' `generate` API on a compiled model."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import warn
from localneuron.libraries import extras
from localneuron.libraries.nxdi import decoding
from localneuron.libraries.nxdi import generation_config as generation
from localneuron.libraries.nxdi.causal_lm import DRAFTS_NEED_TOKENS
from localneuron.libraries.nxdi.sampling import prepare_sampling_params

_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
_FOR_THE_MODEL = "sampling_params", "adapter_ids", "seq_ids", "block_table", "computed_context_lens"
_DEFAULT_NEW_TOKENS = 20

_OFFSETS = differences.DeviceFault(
    "With `input_start_offsets`, a prompt attends to the padding before it in its chunk, or without "
    "`attention_chunk_size` to all of it. We hide that padding.",
    "real library",
    fix="Make each offset a multiple of attention_chunk_size.",
)
differences.Harmless("`generate` runs in one process, and so needs no `synced_gpus`.")


def checked_prompts(ids: Any) -> Tensor:
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        found = (
            f"has the shape {list(ids.shape)}" if isinstance(ids, Tensor) else f"is a {type(ids).__name__}"
        )
        raise ValueError(f"input_ids must be a tensor of [batch, tokens], and it {found}")
    return ids


def checked_offsets(offsets: Any, count: int) -> Tensor:
    """Return each of `count` prompts' offset, from one for all or one for each."""
    is_listed = isinstance(offsets, list | tuple) and all(type(x) is int and x >= 0 for x in offsets)
    if not is_listed or len(offsets) not in (1, count):
        raise ValueError(f"input_start_offsets is {offsets!r:.80}, and must list 1 or {count} whole numbers")
    return torch.tensor(offsets).expand(count)


class HuggingFaceGenerationAdapter(nn.Module):
    def __init__(self, model: Any, input_start_offsets: Any = None) -> None:
        super().__init__()
        self.input_start_offsets = input_start_offsets
        self.neuron_model, self.config, self.neuron_config = model, model.config, model.neuron_config
        named = {name: getattr(model.config, name, None) for name in _TOKEN_IDS}
        valid = {name: value for name, value in named.items() if not isinstance(value, int) or value >= 0}
        self.generation_config = extras.transformers().GenerationConfig(**valid)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def can_generate(self) -> bool:
        return True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.neuron_model(*args, **kwargs)

    def _resolve_config(self, given: Any, keywords: dict[str, Any]) -> Any:
        """Merge the model's generation config, `given` and `keywords`, removing the keywords that it uses."""
        config = copy.deepcopy(given or self.generation_config)
        for name in _TOKEN_IDS:
            if getattr(config, name) is None:
                setattr(config, name, getattr(self.generation_config, name))
        if config.max_length == type(config)().max_length:  # The default counts only new tokens.
            config.max_length = None
        if config.top_k is None:
            config.top_k = generation.DEFAULT_TOP_K
        for name in [name for name in keywords if hasattr(config, name)]:
            setattr(config, name, keywords.pop(name))
        taken = *_FOR_THE_MODEL, *getattr(self.neuron_model, "extra_keywords", ())
        if unused := [name for name, value in keywords.items() if name not in taken and value is not None]:
            raise ValueError(f"The following `model_kwargs` are not used by the model: {unused}")
        generation.check_mode(config)
        return config

    def _with_skipped_chunks(self, mask: Tensor) -> Tensor:
        """Unmask the whole chunks before each shifted prompt, so that it keeps its place in the KV cache."""
        offsets = checked_offsets(self.input_start_offsets, len(mask))
        chunk = getattr(self.config, "attention_chunk_size", None)
        skipped = offsets - offsets % chunk if chunk else torch.zeros_like(offsets)
        if (offsets > skipped).any() and (chunk or self.neuron_config.padding_side == "right"):
            _OFFSETS.report(
                "On the device, a shifted prompt attends to its padding",
                cause=f"input_start_offsets is {self.input_start_offsets}, and attention_chunk_size {chunk}",
            )
        return mask.bool() | (torch.arange(mask.shape[1]) < skipped[:, None])

    def _token_outputs(
        self, config: Any, ids: Tensor, mask: Tensor, keywords: dict[str, Any], assistant: Any
    ) -> decoding.TokenOutputs:
        model, on_device = self.neuron_model, self.neuron_config.on_device_sampling_config
        if on_device and on_device.dynamic and keywords.get("sampling_params") is None:
            wanted = (
                (config.top_k or -1, config.top_p or 1, config.temperature or 1) if config.do_sample else ()
            )
            keywords["sampling_params"] = prepare_sampling_params(len(ids), *wanted)
        if self.neuron_config.enable_fused_speculation:
            return decoding.fused_speculative(model, ids, mask, keywords)
        if assistant is not None and self.neuron_config.is_medusa:
            return decoding.medusa(model, ids, mask, keywords)
        if assistant is not None:
            draft = getattr(assistant, "neuron_model", assistant)
            return decoding.speculative(model, ids, mask, keywords, decoding.ModelDrafter(draft))
        if config.prompt_lookup_num_tokens:
            drafter = partial(decoding.prompt_lookup, longest=config.max_matching_ngram_size or 2)
            return decoding.speculative(model, ids, mask, keywords, drafter)
        return decoding.autoregressive(model, ids, mask, keywords)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Sequence[generation.Processor] | None = None,
        stopping_criteria: Sequence[Any] | None = None,
        *,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        assistant_model: Any = None,
        streamer: Any = None,
        prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None = None,
        synced_gpus: bool | None = None,
        tokenizer: Any = None,
        **keywords: Any,
    ) -> Any:
        """Return the prompts as they were given, each followed by its new tokens. Embeddings are left out."""
        keywords.pop("token_type_ids", None)
        config = self._resolve_config(generation_config, keywords)
        given, ends = input_ids if inputs is None else inputs, generation.end_tokens(config)
        if inputs_embeds is not None:
            if assistant_model is not None or config.prompt_lookup_num_tokens:
                cause = "a draft model and prompt lookup both need the prompt's tokens"
                raise DRAFTS_NEED_TOKENS.error("Speculation takes no inputs_embeds", cause=cause)
            if given is None:
                given = torch.zeros(len(inputs_embeds), 0, dtype=torch.long)
            if attention_mask is None:
                attention_mask = torch.ones(inputs_embeds.shape[:2], dtype=torch.long)
        ids = checked_prompts(given)
        if attention_mask is None:
            is_padded = config.pad_token_id is not None and config.pad_token_id not in ends
            attention_mask = ids != config.pad_token_id if is_padded else torch.ones_like(ids)
        if self.input_start_offsets:
            attention_mask = self._with_skipped_chunks(attention_mask)
        ids, prompts, mask = (
            x.repeat_interleave(config.num_return_sequences or 1, 0)
            for x in (ids, ids if inputs_embeds is None else inputs_embeds, attention_mask)
        )
        left_out = prompts.shape[1] - ids.shape[1]
        longest = _longest(config, prompts.shape[1], self.neuron_config.max_length) - left_out
        processors = list(generation.constraints(config, ids, longest, prefix_allowed_tokens_fn))
        processors += logits_processor or ()
        criteria = [*generation.stopping(config, tokenizer), *(stopping_criteria or ())]
        self.neuron_model.reset()
        steps = self._token_outputs(
            config, prompts, mask, {k: v for k, v in keywords.items() if v is not None}, assistant_model
        )
        step, shortest = next(steps), generation.shortest_length(config, ids.shape[1])
        if step.tokens is not None and len(processors) > bool(shortest):
            warn("Logits processors have no effect", cause="with on-device sampling, the host sees no logits")
        processors += generation.warpers(config) if config.do_sample and step.tokens is None else ()
        if config.watermarking_config is not None:
            processors.append(
                config.watermarking_config.construct_processor(self.neuron_model.vocab_size, "cpu")
            )
        processors += [extras.transformers().LogitNormalization()] * bool(config.renormalize_logits)
        padding = (
            config.pad_token_id if config.pad_token_id is not None else int(ends[0]) if len(ends) else None
        )
        is_done, scores, logits = torch.zeros(len(ids), dtype=torch.bool), [], []
        if streamer is not None:
            streamer.put(ids)
        while True:
            tokens, scored = step
            if tokens is None:
                tokens, scored = generation.choose(processors, config.do_sample, ids, step.logits)  # type: ignore[arg-type]
            scores += [scored] if config.output_scores else []
            logits += [step.logits] if config.output_logits else []
            tokens = tokens if padding is None else tokens.masked_fill(is_done, padding)
            ids = torch.cat([ids, tokens[:, None]], 1)
            if streamer is not None:
                streamer.put(tokens)
            is_done |= torch.isin(tokens, ends) & (ids.shape[1] > shortest)
            for criterion in criteria:
                is_done |= criterion(ids, scored)
            if ids.shape[1] >= longest or is_done.all():
                break
            step = steps.send(tokens.clamp(0, self.neuron_model.vocab_size - 1))
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        output = extras.transformers().generation.GenerateDecoderOnlyOutput
        return output(sequences=ids, scores=tuple(scores) or None, logits=tuple(logits) or None)


def _longest(config: Any, prompt_length: int, compiled_length: int) -> int:
    if config.max_new_tokens is not None:
        longest = prompt_length + config.max_new_tokens
    else:
        longest = config.max_length or max(
            min(prompt_length + _DEFAULT_NEW_TOKENS, compiled_length), prompt_length + 1
        )
    if longest <= prompt_length:
        raise ValueError(
            f"Input length of input_ids is {prompt_length}, but `max_length` is set to {longest}. "
            "Raise `max_length`, or set `max_new_tokens`."
        )
    return longest
