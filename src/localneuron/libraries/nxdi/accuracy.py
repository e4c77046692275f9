"""Generate from prompts, and compare the tokens or the logits with those of Hugging Face's model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.inference.testing import logit_validation
from localneuron.libraries import dry_run
from localneuron.libraries.nxdi.adapter import HuggingFaceGenerationAdapter, checked_offsets
from localneuron.libraries.nxdi.neuron_config import invalid

TEST_PROMPT = "Hello, I am a language model, and I am here to help"

differences.Harmless(
    "`check_accuracy_logits` is always greedy and synchronous, whatever its `generation_config` and "
    "`execution_mode`. The report of `logit_validation` is plain, whatever `colorize` says."
)


class LogitMatchingValidationError(AssertionError):
    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results


def _encoded(prompts: Sequence[str], tokenizer: Any, side: str) -> tuple[Tensor, Tensor]:
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(list(prompts), padding=True, padding_side=side, return_tensors="pt")
    return encoded.input_ids, encoded.attention_mask


def _shifted(ids: Tensor, mask: Any, offsets: Any, tokenizer: Any) -> tuple[Tensor, Any]:
    """Move each prompt to the right by its offset, with padding before it and after."""
    if not offsets:
        return ids, mask
    starts, mask = checked_offsets(offsets, len(ids)), torch.ones_like(ids) if mask is None else mask
    columns, shape = starts[:, None] + torch.arange(ids.shape[1]), (len(ids), ids.shape[1] + max(offsets))
    ids = ids.new_full(shape, tokenizer.pad_token_id or 0).scatter(1, columns, ids)
    return ids, mask.new_zeros(shape).scatter(1, columns, mask)


def get_generate_outputs_from_token_ids(
    model: Any,
    token_ids: Any,
    tokenizer: Any,
    attention_mask: Tensor | None = None,
    is_hf: bool = False,
    draft_model: Any = None,
    input_start_offsets: Sequence[int] | None = None,
    **generate_kwargs: Any,
) -> tuple[Any, list[str]]:
    """Return what `generate` returns, and its decoded text."""
    generator = model if is_hf else HuggingFaceGenerationAdapter(model, input_start_offsets)
    ids, mask = _shifted(torch.as_tensor(token_ids), attention_mask, input_start_offsets, tokenizer)
    if draft_model is not None:
        generate_kwargs["assistant_model"] = draft_model
    outputs = generator.generate(ids, attention_mask=mask, **generate_kwargs)
    ids = outputs if isinstance(outputs, Tensor) else outputs.sequences
    return outputs, tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def get_generate_outputs(
    model: Any,
    prompts: Sequence[str],
    tokenizer: Any,
    is_hf: bool = False,
    draft_model: Any = None,
    **generate_kwargs: Any,
) -> tuple[Any, list[str]]:
    ids, mask = _encoded(prompts, tokenizer, "left" if is_hf else model.neuron_config.padding_side)
    return get_generate_outputs_from_token_ids(
        model, ids, tokenizer, mask, is_hf, draft_model, **generate_kwargs
    )


def _reference(model: Any) -> Any:
    return model.load_hf_model(model.checkpoint_source(model.model_path, model.config))


def _prompts(model: Any, prompt: str | Sequence[str] | None) -> list[str]:
    prompt = prompt or TEST_PROMPT
    return [prompt] * model.neuron_config.batch_size if isinstance(prompt, str) else list(prompt)


def _is_skipped() -> bool:
    if is_dry := dry_run.is_active():
        print("[localneuron] A dry run computes nothing, so its accuracy is not checked.")
    return is_dry


def check_accuracy(
    neuron_model: Any,
    tokenizer: Any,
    generation_config: Any = None,
    expected_token_ids: Any = None,
    num_tokens_to_check: int | None = None,
    do_sample: bool = False,
    draft_model: Any = None,
    prompt: str | Sequence[str] | None = None,
    input_start_offsets: Sequence[int] | None = None,
) -> None:
    """Assert that the tokens, the prompt's included, are the expected ones."""
    if _is_skipped():
        return
    prompts, longest = _prompts(neuron_model, prompt), neuron_model.neuron_config.max_length
    ids, mask = _shifted(*_encoded(prompts, tokenizer, "left"), input_start_offsets, tokenizer)
    count = min(num_tokens_to_check or longest, longest - ids.shape[1])
    keywords = {"generation_config": generation_config, "do_sample": do_sample, "max_new_tokens": count}
    keywords |= {"attention_mask": mask, "pad_token_id": tokenizer.pad_token_id}
    if expected_token_ids is None:
        with torch.random.fork_rng(devices=[]):
            expected_token_ids = _reference(neuron_model).generate(ids, **keywords)
    adapter = HuggingFaceGenerationAdapter(neuron_model, input_start_offsets)
    actual = adapter.generate(ids, assistant_model=draft_model, **keywords)
    expected = torch.as_tensor(expected_token_ids)[:, : ids.shape[1] + count]
    texts = tokenizer.batch_decode(actual), tokenizer.batch_decode(expected)
    if not torch.equal(actual[:, : expected.shape[1]], expected):
        raise AssertionError(f"The tokens differ.\nActual: {texts[0]}\nExpected: {texts[1]}")
    print("The output from Neuronx NxD is accurate!")


def check_accuracy_logits(
    neuron_model: Any,
    tokenizer: Any = None,
    generation_config: Any = None,
    prompt: str | Sequence[str] | None = None,
    expected_logits: Tensor | None = None,
    divergence_difference_tol: float = 0.001,
    tol_map: Mapping[int | None, tuple[float, float]] | None = None,
    num_tokens_to_check: int | None = None,
    execution_mode: str = "config",
    draft_model: Any = None,
    input_start_offsets: Sequence[int] | None = None,
) -> Any:
    """Assert that the logits of greedy generation are within the tolerances. Returns each token's errors."""
    config = neuron_model.neuron_config
    if (neuron_model.on_device_sampling or config.enable_fused_speculation) and not config.output_logits:
        raise invalid("logits cannot be matched with on-device sampling", "Compile with output_logits=True.")
    if _is_skipped():
        return []
    ids, mask = _encoded(_prompts(neuron_model, prompt), tokenizer, "left")
    ids, mask = _shifted(ids, mask, input_start_offsets, tokenizer)
    room = config.max_length - ids.shape[1]
    count = min(num_tokens_to_check or room, room, room if expected_logits is None else len(expected_logits))

    def logits_of(model: Any, known: Any, **more: Any) -> Tensor:
        known = torch.as_tensor(known)
        wanted = ids.shape[1] + count - known.shape[1]
        outputs = model.generate(
            known,
            attention_mask=torch.nn.functional.pad(mask, (0, count - wanted), value=1),
            max_new_tokens=wanted,
            eos_token_id=neuron_model.vocab_size,  # No token has this id, so generation never stops early.
            pad_token_id=tokenizer.pad_token_id,
            repetition_penalty=1.0,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
            **more,
        )
        return torch.stack(outputs.logits)

    expected = (
        logits_of(_reference(neuron_model), ids) if expected_logits is None else expected_logits[:count]
    )
    adapter = HuggingFaceGenerationAdapter(neuron_model, input_start_offsets)
    passed, results, report = logit_validation(
        ids,
        lambda known: logits_of(adapter, known, assistant_model=draft_model),
        expected,
        tol_map,
        divergence_difference_tol,
    )
    if not passed:
        raise LogitMatchingValidationError(report, results)
    print(f"{report}\nPassed logits validation!")
    return results
