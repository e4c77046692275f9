"""Training data: tokenised data sets, Megatron's indexed files, SFT records and preference pairs."""

import itertools
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import InputError
from localneuron.libraries import extras
from localneuron.libraries.decoder.model import IGNORED
from localneuron.libraries.nxd_training.config import checked, invalid
from localneuron.libraries.nxd_training.plan import Plan, tokenizer_of
from localneuron.libraries.nxd_training.schema import Key


def bad_data(path: Any, cause: str) -> InputError:
    return InputError(f"Invalid data: {path}", cause=cause)


def _json_records(path: Path) -> Iterator[Any]:
    """Read JSON lines, or one JSON array."""
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with open(path, encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            text = line.strip(" \t\r\n\x1a\ufeff")
            try:
                if number == 1 and text.startswith("["):
                    yield from json.loads(text + file.read())
                elif text:
                    yield json.loads(text)
            except (json.JSONDecodeError, RecursionError) as error:
                raise bad_data(path, f"line {number} is not JSON: {error}") from None


def read_records(name: str) -> Any:
    path = Path(name).expanduser()
    try:
        if path.suffix.lower() in (".json", ".jsonl"):
            return list(_json_records(path))
        path.stat()
        datasets = extras.require("datasets", "training")
        found = datasets.load_from_disk(path) if path.is_dir() else datasets.Dataset.from_file(str(path))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise bad_data(path, str(error)) from None
    return found["train"] if isinstance(found, dict) else found


Sample = tuple[Sequence[int], Sequence[int]]  # Tokens, and the token that should follow each.

_FIELDS = (("input", "output"), ("prompt", "completion"), ("instruction", "response"))
_MEGATRON_HEADER = struct.Struct("<9sQB")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_UNMASKED = differences.DeviceFault(
    "NxD Training's Llama also counts the tokens that are labelled -100 in its loss, and its packing labels "
    "the prompts. We leave both out.",
    "real library",
    fix="Expect another loss on the device. Packing makes the padding's share smaller.",
)
differences.Matched("NxD Training packs whole records.", "real library")
differences.Harmless("NxD Training shuffles in a random order of its own.")


@dataclass(frozen=True)
class Samples:
    count: int
    get: Callable[[int], Sample]  # By row.
    reference: np.ndarray | None = None  # Reference log-probabilities, if samples are pairs of rows.
    end_of_document: int | None = None  # The token after which positions restart, if they do.


def _shifted(tokens: Sequence[int], labels: Sequence[int]) -> Sample:
    return tokens, labels[1:]


def _tokenised(name: str, records: Any, count: int) -> Samples:
    def get(index: int) -> Sample:
        record = records[index]
        tokens = record.get("input_ids") if isinstance(record, Mapping) else None
        if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
            raise bad_data(name, f"record {index + 1} has no list of whole numbers under input_ids")
        return _shifted(tokens, record.get("labels") or tokens)

    return Samples(count, get)


def _prompt_and_answer(tokenizer: Any, prompt: str, answer: str) -> tuple[list[int], list[int]]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False) + end


def _preference_samples(name: str, records: Any, count: int, plan: Plan) -> Samples:
    """Tokenise preference pairs. If either answer does not fit, the prompt is truncated first."""
    tokenizer, options, rows = tokenizer_of(plan.config), plan.dpo or plan.orpo, list[Sample]()
    most = options.max_prompt_length or max(plan.tokens // 2, 1)
    for index in range(count):
        record = records[index] if isinstance(records[index], Mapping) else {}
        if not all(isinstance(record.get(key), str) for key in ("prompt", "chosen", "rejected")):
            raise bad_data(name, f"record {index + 1} needs text under prompt, chosen and rejected")
        (prompt, chosen), (_, rejected) = (
            _prompt_and_answer(tokenizer, record["prompt"], record[key]) for key in ("chosen", "rejected")
        )
        if len(prompt) + max(len(chosen), len(rejected)) > plan.tokens:
            prompt = prompt[:most] if options.truncation_mode == "keep_start" else prompt[-most:]
        for answer in (each[: plan.tokens - len(prompt)] for each in (chosen, rejected)):
            rows.append(_shifted(prompt + answer, [IGNORED] * len(prompt) + answer))
    return Samples(count, rows.__getitem__, np.zeros((count, 2), np.float32))


def _sft_samples(name: str, records: Any, count: int, plan: Plan) -> Samples:
    """Tokenise prompts and answers for SFT. Only the answers have a loss."""
    tokenizer, rows = tokenizer_of(plan.config), list[tuple[list[int], list[int]]]()
    for index in range(count):
        record = records[index] if isinstance(records[index], Mapping) else {}
        fields = next(
            (pair for pair in _FIELDS if all(isinstance(record.get(key), str) for key in pair)), None
        )
        if fields is None:
            raise bad_data(name, f"record {index + 1} needs text under {' or '.join(map('/'.join, _FIELDS))}")
        prompt, answer = _prompt_and_answer(tokenizer, record[fields[0]], record[fields[1]])
        tokens, labels = prompt + answer, [IGNORED] * len(prompt) + answer
        if plan.sft.packing and rows and len(rows[-1][0]) + len(tokens) <= plan.tokens:
            rows[-1] = rows[-1][0] + tokens, rows[-1][1] + labels
        else:
            rows.append((tokens, labels))
    return Samples(len(rows), lambda index: _shifted(*rows[index]))


def _indexed(name: Any, plan: Plan, end: int | None) -> Samples:
    """Read Megatron's `.bin` and `.idx` files. Samples run across the boundaries of documents."""
    prefix, data, length = Path(str(name)).expanduser(), plan.config.data, plan.tokens
    try:
        with open(f"{prefix}.idx", "rb") as file:
            magic, _, code = _MEGATRON_HEADER.unpack(file.read(_MEGATRON_HEADER.size))
        if magic != b"MMIDIDX\0\0" or code not in _MEGATRON_TYPES:
            raise ValueError("its .idx is not a memory-mapped index of tokens")
        tokens = np.memmap(f"{prefix}.bin", _MEGATRON_TYPES[code], "r")
    except (OSError, ValueError, struct.error) as error:
        raise bad_data(prefix, str(error)) from None
    extra = 0 if data.no_seqlen_plus_one_input_tokens else 1  # Without it, the last token has no label.

    def get(index: int) -> Sample:
        run = tokens[index * length :][: length + extra].tolist()
        pairs = itertools.pairwise(run)
        return run[:length], [IGNORED if data.eod_mask_loss and x == end else label for x, label in pairs]

    return Samples((len(tokens) - extra) // length, get)


def _weighted(prefixes: Any, read: Callable[[Any], Samples]) -> list[tuple[float, Samples]]:
    """Read one prefix, or a list in which each prefix follows its weight."""
    listed = prefixes if isinstance(prefixes, list) else [prefixes]
    listed = [1, *listed] if len(listed) == 1 else listed
    if not listed or len(listed) % 2:
        raise invalid("data.data_prefix", "it must be one prefix, or a weight before each: [0.3, a, 0.7, b]")
    weights = [checked(each, Key(float, 0, 0), "data.data_prefix: a weight") for each in listed[::2]]
    if not sum(weights):
        raise invalid("data.data_prefix", "all its weights are 0")
    return [(weight, read(name)) for weight, name in zip(weights, listed[1::2], strict=True) if weight]


def _blended(sets: list[tuple[float, Samples]], seed: int, count: int = 0) -> Samples:
    """Mix `count` samples in the shares of the weights. A set repeats only once all of it is used."""
    sets = [(weight, samples) for weight, samples in sets if samples.count] or sets[:1]
    if len(sets) == 1:
        return sets[0][1]
    count, random = count or sum(samples.count for _, samples in sets), np.random.default_rng(seed)
    shares = np.cumsum([0, *(weight for weight, _ in sets)])
    starts, order = np.rint(shares / shares[-1] * count).astype(int), random.permutation(count)
    orders = [random.permutation(samples.count) for _, samples in sets]

    def get(index: int) -> Sample:
        which = int(np.searchsorted(starts, order[index], "right")) - 1
        return sets[which][1].get(int(orders[which][(order[index] - starts[which]) % len(orders[which])]))

    return Samples(count, get)


def _split(samples: Samples, splits_string: Any) -> tuple[Samples, Samples]:
    try:
        shares = [float(share) for share in str(splits_string or "1").split(",")] + [0]
        count, validation = (int(samples.count * share / sum(shares)) for share in shares[:2])
    except (ValueError, ZeroDivisionError):
        raise invalid("data.splits_string", "it must be three shares, such as 980,10,10") from None
    return Samples(count, samples.get), Samples(validation, lambda index: samples.get(count + index))


def _megatron_samples(plan: Plan) -> tuple[Samples, Samples]:
    config, data, end = plan.config, plan.config.data, None
    if (data.eod_mask_loss or plan.resets_positions) and (end := tokenizer_of(config).eos_token_id) is None:
        raise invalid("data.tokenizer.type", "it has no EOS token, which marks the end of a document")
    read = partial(_indexed, plan=plan, end=end)
    if isinstance(data.data_prefix, dict):
        if not all(map(data.data_prefix.get, ("train", "validation", "test"))):
            raise invalid("data.data_prefix", "as a section, it needs train, validation and test")
        train, validation = (_weighted(data.data_prefix[name], read) for name in ("train", "validation"))
    else:
        parts = [
            (weight, _split(each, data.splits_string)) for weight, each in _weighted(data.data_prefix, read)
        ]
        train, validation = ([(weight, pair[side]) for weight, pair in parts] for side in (0, 1))
    if empty := [number for number, (_, samples) in enumerate(train, 1) if not samples.count]:
        raise bad_data(
            f"set {empty[0]} of data.data_prefix", f"it has no training sample of {plan.tokens} tokens"
        )
    needed = max(config.trainer.max_steps, 0) * data.global_batch_size
    mixed = _blended(train, config.seed, needed), _blended(validation, config.seed)
    first, second = (replace(each, end_of_document=end) for each in mixed)
    return first, second


def _of_file(name: str, plan: Plan) -> Samples:
    records = read_records(name)
    count = min(len(records), plan.config.data.dev_choose_samples or len(records))
    if plan.dpo or plan.orpo:
        return _preference_samples(name, records, count, plan)
    return _sft_samples(name, records, count, plan) if plan.sft else _tokenised(name, records, count)


def load(plan: Plan) -> tuple[Samples, Samples | None]:
    """Load the training and validation samples."""
    data = plan.config.data
    if not data.train_dir and not data.data_prefix:
        raise invalid("data.train_dir", "neither it nor data.data_prefix names the data")
    if data.train_dir:
        train = _of_file(data.train_dir, plan)
        validation = _of_file(data.val_dir, plan) if data.val_dir else None
    else:
        train, validation = _megatron_samples(plan)
    if train.count < data.global_batch_size:
        raise invalid(
            "data.global_batch_size",
            f"it is {data.global_batch_size}, and the data has {train.count} samples",
        )
    labels = batch(train, range(1), plan)["labels"]
    if (
        plan.config.model_source == "hf"
        and train.reference is None
        and data.train_dir
        and (labels[:, :-1] == IGNORED).any()
    ):
        _UNMASKED.report(
            "On the device, the loss also counts prompts and padding",
            cause=f"NxD Training's Llama takes the mean over all tokens, those labelled {IGNORED} too",
        )
    return train, validation


def dummy_samples(plan: Plan) -> Samples:
    """Make one global batch of placeholders, for a dry run."""
    count = plan.config.data.global_batch_size
    reference = np.zeros((count, 2), np.float32) if plan.dpo or plan.orpo else None
    return Samples(count, lambda _: ([0], [0]), reference)


@lru_cache(1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def batch(samples: Samples, indices: Any, plan: Plan) -> dict[str, Tensor]:
    """Make a batch, truncated or padded on the right to the sequence length."""
    more, rows = {}, list(indices)
    if samples.reference is not None:
        more = {"reference": torch.from_numpy(samples.reference[rows].flatten())}
        rows = [2 * index + side for index in rows for side in (0, 1)]
    shape = len(rows), plan.tokens
    ids, labels = torch.zeros(shape, dtype=torch.int32), torch.full(shape, IGNORED, dtype=torch.int32)
    for row, index in enumerate(rows):
        for table, values in zip((ids, labels), samples.get(int(index)), strict=True):
            kept = values[: plan.tokens]
            if wrong := [
                x for x in kept if not 0 <= x < plan.decoder.vocabulary and (x != IGNORED or table is ids)
            ]:
                raise bad_data(
                    f"sample {index // (2 if more else 1) + 1}",
                    f"it has the token {wrong[0]}, and the vocabulary {plan.decoder.vocabulary}",
                )
            table[row, : len(kept)] = torch.tensor(kept, dtype=torch.int32)
    if plan.resets_positions:
        places = torch.arange(plan.tokens, dtype=torch.int32)
        starts = torch.where(
            (ids == (-1 if samples.end_of_document is None else samples.end_of_document)).roll(1, 1),
            places,
            0,
        )
        more["position_ids"] = places - starts.cummax(1).values
    return {"input_ids": ids, "labels": labels} | more
