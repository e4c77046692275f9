"""`NeuronBaseForCausalLM`: route each call to the prefill, decode or speculation model."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceValueError, warn
from localneuron.libraries import dry_run, extras, options
from localneuron.libraries.decoder.heads import share
from localneuron.libraries.nxdi import chunked_prefill, lora, sampling, wrapper
from localneuron.libraries.nxdi.application import NeuronApplicationBase
from localneuron.libraries.nxdi.features import UnsupportedError
from localneuron.libraries.nxdi.fused_speculation import NeuronEagleModel, NeuronFusedSpecModel
from localneuron.libraries.nxdi.medusa import NeuronMedusaModel
from localneuron.libraries.nxdi.neuron_config import RULES, invalid, log
from localneuron.libraries.nxdi.wrapper import ModelWrapper, Requests, generate_buckets, invalid_inputs

_SMALLEST_BUCKET, _SMALLEST_AFTER_PREFIX = 128, 512
# The arguments of `forward` that follow from the positions and the block table, or that choose no value.
_IMPLIED = """
    labels output_attentions output_hidden_states past_key_values return_dict slot_mapping use_cache
""".split()

_UNBUILT = differences.NotBuilt(
    "`prev_hidden`, `llava_args`, `input_capture_hook` and later releases' arguments of NxD Inference's "
    "`forward`",
    "They feed or watch the real library's own graph inputs. Call `forward` with tokens or embeddings, and "
    "watch it with PyTorch's forward hooks.",
)
DRAFTS_NEED_TOKENS = differences.Refusal(
    "NxD Inference cannot speculate from `inputs_embeds`, since its graphs take only `input_ids`. The "
    "wording is ours.",
    "real library",
    raises=UnsupportedError,
    fix="Pass input_ids.",
)
differences.Matched(
    "NxD Inference's `forward` takes `labels`, `output_attentions` and `output_hidden_states`, and returns "
    "no loss, attentions or layers' states.",
    "real library",
)
_EMBEDDINGS_IGNORED = differences.DeviceFault(
    "NxD Inference's `forward` accepts `inputs_embeds`, and passes only `input_ids` to its graphs. We "
    "compile "
    "graphs that take the embeddings, at their first use.",
    "real library",
    fix="Pass input_ids, or onboard a model whose graphs take embeddings.",
)
_ROWS_IGNORED = differences.DeviceFault(
    "Without `is_continuous_batching`, a prompt's keys and values go in the first rows of the KV cache, "
    "whatever its `seq_ids`. We write the rows that it names.",
    "real library",
    fix="Set is_continuous_batching=True.",
)
_REJECTIONS = differences.IgnoredOption(
    "Draft tokens that the target rejects, in a dry run",
    "With zeros for results, every draft token is accepted. So the predicted TPOT is the best case.",
)
differences.Harmless("`slot_mapping` of `forward` follows from the positions and `block_table`.")


def _check_divisible(settings: Any) -> None:
    """Refuse a prefill bucket that sequence or context parallelism cannot split."""
    for size in settings.buckets:
        if settings.sequence_parallel_enabled and size % settings.tp_degree:
            RULES.refuse(
                f"When sequence parallel is enabled, context length ({size}) must be divisible by TP group "
                f"size ({settings.tp_degree})",
                cause="each core takes an equal part of a prefill bucket",
                fix="Change max_context_length or context_encoding_buckets.",
            )
        if size % settings.cp_degree:
            raise RULES.error(
                f"{size} is not divisible by {settings.cp_degree}",
                cause="each of cp_degree groups of cores takes an equal part of a prefill bucket",
                fix="Change max_context_length or context_encoding_buckets.",
            )


class NeuronBaseForCausalLM(NeuronApplicationBase):
    """A causal language model. A subclass names its `NeuronBaseModel` as `_model_cls`."""

    extra_keywords: tuple[str, ...] = ("medusa_args",)  # The arguments of `forward` for `_extras`.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = self.neuron_config
        self.text_config, self.padding_side = self.config.get_text_config(), settings.padding_side
        self.vocab_size, self.kv_cache_populated = self.text_config.vocab_size, False
        if settings.lora_config:
            lora.complete(settings.lora_config)
        if settings.enable_fused_speculation and not (settings.speculation_length and self.fused_spec_config):
            raise invalid("enable_fused_speculation needs a speculation_length, and a fused_spec_config")
        if settings.is_eagle_draft or (
            settings.enable_eagle_speculation and not settings.enable_fused_speculation
        ):
            raise invalid("an EAGLE draft runs only fused with its target", "Pass it in a fused_spec_config.")
        self.enable_context_encoding()
        if settings.enable_fused_speculation:
            self.fused_spec_model = self._add_model(
                wrapper.FUSED_SPECULATION_MODEL_TAG, settings.spec_batch_size, 1
            )
            return
        if (settings.trace_tokengen_model or settings.is_chunked_prefill) and not settings.is_medusa:
            self.enable_token_generation()
        if settings.speculation_length:
            self.enable_speculation()
        if settings.is_medusa:
            nodes = settings.medusa_speculation_length
            self.medusa_speculation_model = self._add_model(wrapper.MEDUSA_MODEL_TAG, 1, nodes)

    def get_model_wrapper_cls(self) -> type[ModelWrapper]:
        return ModelWrapper

    def enable_context_encoding(self, **model_init_kwargs: Any) -> None:
        batch = 1 if self.neuron_config.is_chunked_prefill else self.neuron_config.ctx_batch_size
        self.context_encoding_model = self._add_model(
            wrapper.CONTEXT_ENCODING_MODEL_TAG, batch, None, model_init_kwargs
        )

    def enable_token_generation(self, **model_init_kwargs: Any) -> None:
        chunked = self.neuron_config.chunked_prefill_config
        batch = chunked.max_num_seqs if chunked else self.neuron_config.tkg_batch_size
        self.token_generation_model = self._add_model(
            wrapper.TOKEN_GENERATION_MODEL_TAG, batch, 1, model_init_kwargs
        )

    def enable_speculation(self) -> None:
        batch, tokens = self.neuron_config.spec_batch_size, self.neuron_config.speculation_length
        self.speculation_model = self._add_model(wrapper.SPECULATION_MODEL_TAG, batch, tokens)

    def _add_model(
        self, tag: str, batch: int, tokens: int | None, keywords: dict[str, Any] | None = None
    ) -> ModelWrapper:
        """Add the model that decodes `tokens` at a time, or with None the prefill model."""
        config = copy.deepcopy(self.config)
        settings, is_prefill = config.neuron_config, tokens is None
        longest = min(settings.max_context_length, settings.max_length) if is_prefill else settings.max_length
        chosen = settings.prefill_buckets() if is_prefill else settings.token_generation_buckets
        smallest = _SMALLEST_AFTER_PREFIX if is_prefill and settings.is_prefix_caching else _SMALLEST_BUCKET
        settings.buckets = [longest]
        if settings.is_chunked_prefill:  # A chunk may follow a prefix of any length.
            between = (
                generate_buckets(_SMALLEST_AFTER_PREFIX, settings.max_length) * settings.enable_bucketing
            )
            settings.prefix_buckets = [*(settings.prefix_buckets or between), settings.max_length]
        if settings.enable_bucketing:
            settings.buckets = sorted(set(chosen or generate_buckets(smallest, longest)))
            settings.prefix_buckets = settings.prefix_buckets or generate_buckets(smallest, longest)
        if is_prefill:
            _check_divisible(settings)
        settings.batch_size = batch
        settings.n_active_tokens = tokens or longest
        settings.is_prefill_stage = is_prefill
        if batch > settings.kv_cache_batch_size and not settings.is_chunked_prefill:
            raise invalid(
                f"{tag} has a batch of {batch}, and the KV cache holds {settings.kv_cache_batch_size}"
            )
        fused = NeuronEagleModel if settings.enable_eagle_speculation else NeuronFusedSpecModel
        model_cls = fused if settings.enable_fused_speculation else self._model_cls
        added = self.get_model_wrapper_cls()(
            config=config,
            model_cls=partial(NeuronMedusaModel, model_cls) if settings.is_medusa else model_cls,
            tag=tag,
            compiler_args=self.get_compiler_args(),
            model_init_kwargs=keywords,
        )
        self.models.append(added)
        return added

    def forward(
        self,
        input_ids: Any = None,
        seq_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        sampling_params: Tensor | None = None,
        adapter_ids: Tensor | Sequence[str] | None = None,
        block_table: Tensor | None = None,
        computed_context_lens: Tensor | None = None,
        full_context_lens: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """Run prefill if the lowest position is 0, and else decode. `seq_ids` are rows of the KV cache."""
        given = {name: others.pop(name, None) for name in self.extra_keywords}
        others["llava_args"] = others.get("llava_args") or None
        options.refuse_set(
            _UNBUILT, "forward", **{name: x for name, x in others.items() if name not in _IMPLIED}
        )
        if inputs_embeds is not None:
            input_ids = self._embeddings(inputs_embeds)
        elif (
            not isinstance(input_ids, Tensor)
            or input_ids.dim() != 2
            or not input_ids.numel()
            or input_ids.is_floating_point()
        ):
            raise invalid_inputs("input_ids must be a tensor of integers, [batch, tokens], and not empty")
        if position_ids is not None and position_ids.shape != input_ids.shape[:2]:
            raise invalid_inputs(
                f"position_ids is {list(position_ids.shape)}, and input_ids {list(input_ids.shape)}"
            )
        if self.neuron_config.is_chunked_prefill:
            most = self.neuron_config.max_context_length
            chunks = chunked_prefill.unpack(
                input_ids, position_ids, computed_context_lens, full_context_lens, most
            )
            return self._forward_chunks(*chunks, sampling_params, adapter_ids, block_table)
        count, lowest = len(input_ids), 0 if position_ids is None else int(position_ids.min())
        if lowest < 0:
            raise invalid_inputs(f"position_ids holds {lowest}")
        if position_ids is None or lowest == 0:
            model = self.context_encoding_model
            input_ids, ends = self._prompts(input_ids, attention_mask, position_ids)
            starts = torch.zeros_like(ends)
            if self.neuron_config.is_prefix_caching and computed_context_lens is not None:
                starts = torch.minimum(computed_context_lens.reshape(count), ends - 1)
        else:
            model, starts = self._model_for(input_ids.shape[1]), position_ids[:, 0]
            ends = starts + (
                self.neuron_config.speculation_length if model.tag.startswith("fused") else input_ids.shape[1]
            )
        rows = self._rows(seq_ids, count)
        if lowest == 0:
            self._check_prompt_rows(rows.tolist())
        adapters = lora.indices_of(adapter_ids, count, self.neuron_config.lora_config)
        params, blocks = self._sampling(sampling_params, count), self._blocks(block_table, rows, ends)
        more = self._extras(model, rows, attention_mask, given)
        batch = Requests(input_ids, starts, ends, rows, params, adapters, blocks, more)
        log.debug("%s: input_ids=%s, starts=%s, seq_ids=%s", model.tag, input_ids, starts, rows)
        outputs = wrapper.run(model, batch)
        if "speculation" in model.tag and dry_run.is_active():
            _REJECTIONS.note("rejected draft tokens")
        self.kv_cache_populated = True
        return self._output(outputs, ends - 1 if lowest == 0 else starts)

    def example_extras(self) -> dict[str, Any]:
        """Return the `extra_keywords` that a full batch of prompts needs, with blank values."""
        return {}

    def _extras(
        self, model: ModelWrapper, rows: Tensor, mask: Tensor | None, given: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        """Return the inputs that only `model` has, from the values of `extra_keywords`."""
        if model.tag != wrapper.MEDUSA_MODEL_TAG:
            return ()
        tree, shapes = tuple(given["medusa_args"] or ())[:3], [list(x.shape) for x in model.blank_extras()]
        if [list(getattr(x, "shape", ())) for x in tree] != shapes:
            raise invalid_inputs(
                f"medusa_args must begin with accepted_indices, current_length and medusa_mask, of {shapes}",
                "Call generate(..., assistant_model=model), which makes them.",
            )
        return tree

    def _forward_chunks(
        self,
        ids: Tensor,
        starts: Tensor,
        ends: Tensor,
        params: Tensor | None,
        adapter_ids: Any,
        table: Tensor | None,
    ) -> Any:
        """Run a call of chunked prefill. Its logits are [1, sequences, vocabulary]."""
        settings, count = self.neuron_config, len(ids)
        most = settings.chunked_prefill_config.max_num_seqs
        if count > most or ends.max() > settings.max_length:
            raise invalid_inputs(
                f"the sequences have the lengths {ends.tolist()}, with max_num_seqs={most} and "
                f"max_length={settings.max_length}"
            )
        rows, adapters = torch.arange(count), lora.indices_of(adapter_ids, count, settings.lora_config)
        params = self._sampling(None if params is None else params[:count], count)
        batch = Requests(ids, starts, ends, rows, params, adapters, self._blocks(table, rows, ends))
        outputs = chunked_prefill.run(self.context_encoding_model, self.token_generation_model, batch)
        self.kv_cache_populated = True
        output = self._output(outputs, ends - 1)
        if output.logits is not None:
            output.logits = output.logits.transpose(0, 1)
        return output

    def _embeddings(self, given: Any) -> Tensor:
        """Check `inputs_embeds`, and make sure that there are graphs which take them."""
        width = self.config.hidden_size
        is_float = isinstance(given, Tensor) and given.is_floating_point()
        if not (is_float and given.dim() == 3 and given.numel() and given.shape[2] == width):
            raise invalid_inputs(f"inputs_embeds must be a tensor of floats, [batch, tokens, {width}]")
        if self.neuron_config.enable_fused_speculation:
            cause = "the draft model has embeddings of its own"
            raise DRAFTS_NEED_TOKENS.error("Fused speculation takes no inputs_embeds", cause=cause)
        if self.is_loaded_to_neuron and not self.neuron_config.on_cpu and not self.models[0].takes_embeddings:
            _EMBEDDINGS_IGNORED.report(
                "On the device, inputs_embeds does not reach the model",
                cause="the real library's graphs take only input_ids",
            )
            self.add_embedding_graphs()
        return given.detach()

    def _prompts(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the prompts with their padding moved to the right, and their lengths."""
        if mask is not None:
            if (
                mask.dim() != 2
                or len(mask) != len(ids)
                or mask.shape[1] < ids.shape[1]
                or not mask.any(1).all()
            ):
                raise invalid_inputs(f"attention_mask must be {list(ids.shape)}, with a token in each row")
            is_padding = mask[:, : ids.shape[1]] == 0
            ids, order = ids.clone(), is_padding.int().argsort(dim=1, stable=True)
            ids[is_padding] = 0
            ids = ids[torch.arange(len(ids))[:, None], order]
            lengths = (~is_padding).sum(1)
        else:
            lengths = torch.full((len(ids),), ids.shape[1]) if positions is None else positions.amax(1) + 1
        most = self.neuron_config.max_context_length
        if ids.shape[1] > most and not (self.neuron_config.is_prefix_caching and lengths.max() <= most):
            text = f"Inputs supplied ({ids.shape[1]}) are longer than max_context_length ({most})"
            if not self.neuron_config.allow_input_truncation:
                fix = "Shorten the prompt, compile for a longer one, or set allow_input_truncation."
                raise DeviceValueError(text, cause="no graph takes a longer prompt", fix=fix)
            warn(text, cause="allow_input_truncation is set, so the prompt's end is dropped")
        return ids, lengths.clamp(max=most)

    def _model_for(self, tokens: int) -> ModelWrapper:
        found = [model for model in self.models[1:] if model.neuron_config.n_active_tokens == tokens]
        if not found:
            compiled = [model.neuron_config.n_active_tokens for model in self.models[1:]]
            cause = f"they continue each sequence by {tokens} tokens, and it was compiled for {compiled}"
            fix = "A prompt starts at position 0. See trace_tokengen_model and speculation_length."
            if self.neuron_config.is_medusa:
                fix = "Medusa has no graph for single tokens. Call generate(..., assistant_model=model)."
            raise invalid_inputs(cause, fix)
        return found[0]

    def _rows(self, seq_ids: Tensor | None, count: int) -> Tensor:
        rows = torch.arange(count) if seq_ids is None else seq_ids.flatten().long()
        given, most = rows.tolist(), self.neuron_config.kv_cache_batch_size
        is_by_row = not self.neuron_config.is_block_kv_layout
        if len(given) != count or (
            is_by_row and (len(set(given)) < count or not 0 <= min(given) <= max(given) < most)
        ):
            cause = f"each of {count} sequences needs its own row below {most}, and they have {given}"
            raise invalid_inputs(cause, "Compile with a larger batch_size, or correct seq_ids.")
        return rows

    def _check_prompt_rows(self, rows: list[int]) -> None:
        settings = self.neuron_config
        if rows != list(range(len(rows))) and not (
            settings.is_continuous_batching or settings.is_block_kv_layout
        ):
            _ROWS_IGNORED.report(
                f"On the device, these prompts do not reach rows {rows} of the KV cache",
                cause="the model was compiled without is_continuous_batching",
            )

    def _blocks(self, table: Tensor | None, rows: Tensor, ends: Tensor) -> Tensor | None:
        """Check the block table. Without one, each sequence gets its own range of blocks."""
        settings = self.neuron_config
        if not settings.is_block_kv_layout:
            return None
        each = share(settings.max_length, settings.pa_block_size)
        table = rows[:, None] * each + torch.arange(each) if table is None or not table.numel() else table
        needed = share(min(int(ends.max()), settings.max_length), settings.pa_block_size)
        if (
            table.dim() != 2
            or len(table) != len(rows)
            or table.shape[1] < needed
            or table.max() >= settings.pa_num_blocks
        ):
            cause = f"each row of block_table needs {needed} blocks, all below {settings.pa_num_blocks}"
            fix = "Compile with a larger pa_num_blocks. With vLLM, set --num-gpu-blocks-override."
            raise invalid_inputs(cause, fix)
        return table

    def _sampling(self, given: Tensor | None, count: int) -> Tensor:
        config = self.neuron_config.on_device_sampling_config
        if config is None:
            return torch.ones(count, sampling.PARAMETERS)
        if given is None or not config.dynamic:
            given = sampling.prepare_sampling_params(count, config.top_k, config.top_p, config.temperature)
        sampling.validate_sampling_params(given, config)
        if len(given) not in (1, count):
            raise invalid_inputs(f"sampling_params has {len(given)} rows for {count} sequences")
        return given.expand(count, -1)

    def _output(self, outputs: list[Tensor], positions: Tensor) -> Any:
        """Build the output object. `positions` are those of the tokens that the first results follow."""
        settings = self.neuron_config
        is_sampled = self.on_device_sampling or settings.enable_fused_speculation
        candidates = outputs.pop() if settings.is_medusa else None
        logits = outputs[-1] if settings.output_logits or not is_sampled else None
        result = outputs[0][:, 0] if is_sampled and outputs[0].shape[1] == 1 else outputs[0]
        output = extras.transformers().modeling_outputs.CausalLMOutputWithPast(
            logits=logits, hidden_states=result
        )
        output.tokens = result if is_sampled else None
        if settings.is_medusa:
            output.medusa_candidates = candidates  # [batch, tokens, heads, ranks]
        if settings.enable_fused_speculation:
            tokens, counts = outputs[:2]
            if dry_run.is_active():  # A count of zero would never end a generation.
                counts = torch.full_like(counts, tokens.shape[1])
            kept = tokens.masked_fill(torch.arange(tokens.shape[1]) >= counts, self.config.pad_token_id or 0)
            after = positions[:, None] + counts
            mask = (torch.arange(settings.max_length) < after).int()
            output.fused_outputs = [kept, tokens.gather(1, counts.long() - 1), mask, after]
            output.hidden_states = output.fused_outputs
        return output

    def reset(self) -> None:
        """Start a new generation. Prefill overwrites its rows of the KV cache, so nothing is cleared."""
        self.kv_cache_populated = False

    def reset_kv_cache(self) -> None:
        if self.traced_model is not None:
            self.traced_model.reset_state()
        self.kv_cache_populated = False
