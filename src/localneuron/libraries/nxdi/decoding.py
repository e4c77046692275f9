"""Decode loops: one token for each step, or several by speculative decoding.

Each loop is a generator. It yields a `TokenOutput` for each new position, and is sent the tokens that were
chosen there. A draft token is accepted only if it is the chosen one, so speculation never changes the output.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.libraries.nxdi.medusa_tree import Tree

differences.Harmless(
    "Speculative decoding accepts a draft token only if the target model samples it too. The tokens have the "
    "same distribution as on the device, which accepts more of them.",
    "real library",
)


class TokenOutput(NamedTuple):
    tokens: Tensor | None  # [batch], if the device has chosen them.
    logits: Tensor | None  # [batch, vocabulary]


TokenOutputs = Generator[TokenOutput, Tensor, None]
Drafter = Callable[[list[int], int], list[int]]  # Proposes a number of tokens to follow the given ones.


def _token_output(output: Any, index: int = 0) -> TokenOutput:
    tokens = None if output.tokens is None else output.tokens.view(len(output.tokens), -1)[:, index].long()
    return TokenOutput(tokens, None if output.logits is None else output.logits[:, index])


def _prefill(model: Any, ids: Tensor, mask: Tensor, keywords: dict[str, Any]) -> tuple[Any, Tensor]:
    """Run prefill on ids or embeddings. Return its output, and the position that follows each prompt."""
    positions = (mask.long().cumsum(1) - 1).clamp(min=0)
    prompts = {"inputs_embeds" if ids.is_floating_point() else "input_ids": ids}
    output = model(**prompts, attention_mask=mask, position_ids=positions, **keywords)
    return output, mask.long().sum(1, keepdim=True).clamp(max=model.neuron_config.max_context_length)


def autoregressive(model: Any, ids: Tensor, mask: Tensor, keywords: dict[str, Any]) -> TokenOutputs:
    output, positions = _prefill(model, ids, mask, keywords)
    while True:
        tokens = yield _token_output(output)
        output = model(input_ids=tokens[:, None], position_ids=positions, **keywords)
        positions = positions + 1


def fused_speculative(model: Any, ids: Tensor, mask: Tensor, keywords: dict[str, Any]) -> TokenOutputs:
    """Decode with a fused draft model. Sequences that accept more tokens queue them for the slowest."""
    output, positions = _prefill(model, ids, mask, keywords)
    waiting: list[list[tuple[int, Any]]] = [[] for _ in ids]
    before, last = positions - 1, model.neuron_config.max_length - 1
    while True:
        kept, tokens, _, positions = output.fused_outputs
        for row, count in enumerate((positions - before)[:, 0].tolist()):
            logits = [None] * count if output.logits is None else output.logits[row]
            waiting[row] += zip(kept[row, :count].tolist(), logits, strict=False)
        while all(waiting):
            chosen, scores = zip(*(own.pop(0) for own in waiting), strict=True)
            yield TokenOutput(torch.tensor(chosen), None if output.logits is None else torch.stack(scores))
        before = positions.clamp(max=last)
        output = model(input_ids=tokens, position_ids=before, **keywords)


def speculative(
    model: Any, ids: Tensor, mask: Tensor, keywords: dict[str, Any], drafter: Drafter
) -> TokenOutputs:
    """Decode with a separate drafter, whose tokens the target model verifies in one step."""
    length = model.neuron_config.speculation_length
    if len(ids) != 1 or not length:
        cause = f"the batch has {len(ids)} prompts, and the target's speculation_length is {length}"
        fix = "Use one prompt, and compile the target with a speculation_length."
        raise DeviceValueError("Speculation with a draft is not possible", cause=cause, fix=fix)
    output, position = _prefill(model, ids, mask, keywords)
    known, draft_tokens = ids[mask.bool()].tolist()[: int(position)], list[int]()
    while True:
        for index, draft_token in enumerate([*draft_tokens, None]):
            known.append(int((yield _token_output(output, index))))
            if known[-1] != draft_token:
                break
        draft_tokens = (drafter(known, length - 1) + [0] * length)[: length - 1]
        positions = torch.arange(length)[None] + len(known) - 1
        output = model(
            input_ids=torch.tensor([[known[-1], *draft_tokens]]), position_ids=positions, **keywords
        )


def medusa(model: Any, ids: Tensor, mask: Tensor, keywords: dict[str, Any]) -> TokenOutputs:
    """Decode with Medusa's heads. Each step follows the tree while it holds the chosen token."""
    settings = model.medusa_speculation_model.neuron_config
    tree, room = Tree(settings.medusa_tree), max(settings.buckets)
    output, position = _prefill(model, ids, mask, keywords)
    start, tokens = int(position) - 1, list[int]()  # The root's position, and each node's token.
    while True:
        path = [0]
        while True:
            chosen = int((yield _token_output(output, path[-1])))
            # A node that fell beyond the KV cache was not computed.
            computed = (node for node in tree.children(path[-1]) if node < min(len(tokens), room - start))
            if (accepted := next((node for node in computed if tokens[node] == chosen), None)) is None:
                break
            path.append(accepted)
        padding = [0] * (settings.num_medusa_heads + 1 - len(path))  # It moves the root onto itself.
        moves = [start + torch.tensor([[*nodes, *padding]]) for nodes in (path, range(len(path)))]
        start, tokens = start + len(path), tree.tokens(chosen, output.medusa_candidates[0, path[-1]])
        output = model(
            input_ids=torch.tensor([tokens]),
            position_ids=start + torch.arange(len(tokens))[None],
            medusa_args=(*moves, tree.ancestors[None]),
            **keywords,
        )


class ModelDrafter:
    """Proposes tokens greedily with a draft model."""

    def __init__(self, model: Any) -> None:
        self._model, self._cached = model, list[int]()

    def __call__(self, known: list[int], count: int) -> list[int]:
        if not self._cached:
            self._cached = known[:-1]
            self._model(input_ids=torch.tensor([self._cached]))
        pairs = enumerate(zip(self._cached, known[:-1], strict=False))
        del self._cached[next((i for i, (ours, theirs) in pairs if ours != theirs), len(known) - 1) :]
        tokens = list(known)
        while (
            len(tokens) < len(known) + count
            and (position := len(self._cached)) < self._model.neuron_config.max_length
        ):
            self._cached.append(tokens[position])
            step = _token_output(
                self._model(
                    input_ids=torch.tensor([self._cached[-1:]]), position_ids=torch.tensor([[position]])
                )
            )
            if position == len(tokens) - 1:
                tokens.append(int(step.logits.argmax() if step.tokens is None else step.tokens))  # type: ignore[union-attr]
        return tokens[len(known) :]


def prompt_lookup(known: list[int], count: int, longest: int = 2) -> list[int]:
    """Propose the tokens that followed an earlier occurrence of the last n-gram."""
    for size in range(longest, 0, -1):
        for start in range(len(known) - size):
            if known[start : start + size] == known[-size:]:
                return known[start + size :][:count]
    return []
