"""The memory and time of one way to serve or to train a model. Every figure is predicted."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from localneuron.analysis.sizing.graphs import Graph, Graphs, Step
from localneuron.analysis.sizing.quantization import Precision
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.stages import Collective
from localneuron.compiler.cost.timing import (
    collective_seconds,
    retraced_seconds,
    served_seconds,
    streamed_seconds,
)
from localneuron.compiler.limits import LargeTensor
from localneuron.compiler.memory import MemoryPlan
from localneuron.targets.model_support import Padding

SMALLEST_BUCKET = 128
_GRADIENT_BYTES, _OPTIMIZER_BYTES = (
    4,
    12,
)  # For each trained weight: fp32; an fp32 copy and Adam's two moments.
_RENAMED = {"constants": "weights", "scratchpad": "activations"}


def _memory(plans: Sequence[MemoryPlan], held: dict[str, int], machine: Machine) -> dict[str, int]:
    """Add up what a core holds with these graphs loaded. As in the ledger, they share one scratchpad."""
    chip, categories = machine.instance.chip, Counter(held)
    for name in (
        field.name for field in dataclasses.fields(MemoryPlan) if field.name not in ("resident", "largest")
    ):
        sizes = [round(getattr(plan, name)) for plan in plans]
        categories[_RENAMED.get(name, name)] += max(sizes) if name == "scratchpad" else sum(sizes)
    categories["code"] += chip.bank_bytes - chip.usable_bytes
    return dict(categories)


class Serving(NamedTuple):
    """One copy of a model on a server with continuous batching."""

    degree: int
    precision: Precision
    batch: int
    seq_len: int
    prompt_len: int
    output_len: int
    prefill_batch: int = 1
    buckets: tuple[int, ...] = ()  # The lengths that are compiled. The default follows from `padding`.
    padding: Padding = Padding.TO_BUCKET

    def bucket(self, tokens: int) -> int:
        if self.padding is Padding.TO_SEQ_LEN and not self.buckets:
            return self.seq_len
        lengths = self.buckets or (max(1 << (tokens - 1).bit_length(), SMALLEST_BUCKET),)
        return min(length for length in (*lengths, self.seq_len) if length >= min(tokens, self.seq_len))

    @property
    def prompt_bucket(self) -> int:
        return self.bucket(self.prompt_len + (self.padding is Padding.TO_LONGER_BUCKET))

    def _step(self, machine: Machine, batch: int, tokens: int, length: int) -> Step:
        return Step(self.degree, self.precision.on(machine.instance.chip), batch, tokens, length)

    def prefill(self, graphs: Graphs, machine: Machine) -> Graph:
        tokens = max(self.prompt_bucket, 2)
        return graphs.of(self._step(machine, min(self.prefill_batch, self.batch), tokens, tokens), machine)

    def decode(self, graphs: Graphs, machine: Machine, position: int | None = None) -> Graph:
        return graphs.of(self._step(machine, self.batch, 1, self.bucket(position or self.seq_len)), machine)

    def memory(self, graphs: Graphs, machine: Machine) -> dict[str, int]:
        """The bytes on each core, by use."""
        # A server loads every bucket, whatever the prompts are.
        tokens = max(self.prompt_bucket, max(self.buckets, default=self.seq_len))
        longest = self._replace(prompt_len=tokens, padding=Padding.TO_BUCKET)
        prefill, decode = longest.prefill(graphs, machine), self.decode(graphs, machine)
        held = {"weights": decode.weight_bytes, "kv_cache": decode.cache_bytes}
        return _memory([prefill.plan(machine), decode.plan(machine)], held, machine)

    def large_tensor(self, graphs: Graphs, machine: Machine) -> LargeTensor | None:
        return self.decode(graphs, machine).large_tensor

    def ttft_seconds(self, graphs: Graphs, machine: Machine) -> float:
        """One request's first token on an idle server."""
        prompts, device = (
            min(self.prefill_batch, self.batch),
            self.prefill(graphs, machine).device_seconds(machine),
        )
        sent = 8 * prompts * self.prompt_bucket
        return served_seconds(device, sent, machine, ranks=self.degree, prompts=prompts)

    def tpot_seconds(self, graphs: Graphs, machine: Machine) -> float:
        """One decode step of the whole batch, in the bucket of an answer's middle token."""
        graph = self.decode(graphs, machine, self.prompt_len + -(-self.output_len // 2))
        return served_seconds(
            graph.device_seconds(machine), 12 * self.batch, machine, ranks=self.degree, sequences=self.batch
        )


class Training(NamedTuple):
    """Training with Adam and ZeRO-1, in `copies` data-parallel copies of `stages` pipeline stages."""

    degree: int
    precision: Precision
    batch: int  # The micro-batch.
    seq_len: int
    stages: int = 1
    copies: int = 1
    recompute: str = "selective"
    lora_rank: int = 0

    def graph(self, graphs: Graphs, machine: Machine, stages: int | None = None) -> Graph:
        step = Step(self.degree, self.precision, self.batch, self.seq_len, 0, self.recompute, self.lora_rank)
        return graphs.of(step, machine, stages or self.stages)

    def memory(self, graphs: Graphs, machine: Machine) -> dict[str, int]:
        graph = self.graph(graphs, machine)
        held = {
            "weights": graph.weight_bytes,
            "gradients": graph.trained * _GRADIENT_BYTES,
            "optimizer": graph.trained * _OPTIMIZER_BYTES // self.copies,
        }
        # The first stage has a micro-batch in flight for each stage, so it keeps as much as the whole model.
        plan = graph.plan(machine, self.graph(graphs, machine, stages=1).peak_bytes)
        # Gradients are added up in place, but the update writes its fp32 shard beside the old one.
        return _memory([dataclasses.replace(plan, io=held["gradients"] // self.copies)], held, machine)

    def micro_batch_seconds(self, graphs: Graphs, machine: Machine) -> float:
        """One micro-batch forward and backward through one stage, with adding up its gradients."""
        graph = self.graph(graphs, machine)
        adding = streamed_seconds(graph.trained * 2 * _GRADIENT_BYTES, machine)
        return retraced_seconds(graph.device_seconds(machine) + adding, graph.projections, machine)

    def update_seconds(self, graphs: Graphs, machine: Machine) -> float:
        """Reducing the gradients, Adam's step on this rank's shard, and gathering the new weights."""
        trained = self.graph(graphs, machine).trained
        sent = ("reduce_scatter", _GRADIENT_BYTES), ("all_gather", self.precision.dtype.itemsize)
        exchange = sum(
            collective_seconds(Collective(op, trained * size, self.copies, self.degree), machine)
            for op, size in sent
        )
        return exchange + streamed_seconds(
            trained * (2 * _OPTIMIZER_BYTES + _GRADIENT_BYTES) / self.copies, machine
        )

    def step_seconds(self, graphs: Graphs, machine: Machine, micro_batches: int) -> float:
        """One optimizer step, with `micro_batches` for each copy, and the pipeline's filling and draining."""
        passes = micro_batches + self.stages - 1
        return passes * self.micro_batch_seconds(graphs, machine) + self.update_seconds(graphs, machine)
