"""The rows of a language model: each tensor-parallel degree and batch size, for serving or for training."""

from collections.abc import Iterator
from typing import Any

from localneuron.analysis import hosts, limits
from localneuron.analysis.sizing.estimates import Serving, Training
from localneuron.analysis.sizing.graphs import Graph, Graphs, Step
from localneuron.analysis.sizing.job import Job
from localneuron.analysis.sizing.quantization import Precision, stored_precision
from localneuron.analysis.sizing.rows import Sizing, spread
from localneuron.analysis.sizing.structure import Attention, LatentAttention, Structure
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import host_seconds
from localneuron.compiler.limits import LargeTensor
from localneuron.libraries.decoder.heads import heads_per_core, share
from localneuron.targets import model_support
from localneuron.targets.model_support import Library, Padding
from localneuron.targets.releases import Release

_MOST_NODES = 64
_FULLEST = 0.95  # A training layout leaves some memory spare, if more stages or instances allow it.
_ESTIMATED = "activations", "code", "io", "dma_rings", "collectives"
_NOTED_PADDING = 1.25
_OF_A_PORT = "NxD Inference"  # In which a model that no library has would be written.


def _padding_note(server: Serving, library: str) -> str:
    """Explain a prompt that is padded to more than a buyer would think."""
    padding = model_support.SERVERS[library]
    own, least = (server._replace(padding=each).prompt_bucket for each in (padding, Padding.TO_BUCKET))
    if own <= _NOTED_PADDING * least:
        return ""
    if padding is Padding.TO_SEQ_LEN:
        return f"{library} pads every prompt to seq_len, so a shorter seq_len has a shorter TTFT."
    advice = "One token fewer is quicker" if server.padding is padding else "TTFT is for one token fewer"
    return f"{library} pads a prompt of exactly {server.prompt_len:,} tokens to {own:,}. {advice}."


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


class Decoders:
    """Makes the rows of one model and one job. Instances with the same kind of core share their graphs."""

    def __init__(self, model: Structure, job: Job, precision: Precision, release: Release) -> None:
        self.model, self.job, self.precision, self.release = model, job, precision, release
        self.graphs, self.lengths = Graphs(model), job.fill_lengths(model.positions)
        self.images = job.images or int(bool(job.image_size))
        self.vision = Graphs(model.vision.layers) if model.vision and self.images else None
        self.attentions = [x for x in model.shapes if isinstance(x, Attention)]

    def rows(self, machine: Machine) -> Iterator[Sizing]:
        instance = machine.instance
        degrees = (
            filter(self._divides, instance.chip.training_degrees)
            if self.job.training
            else instance.chip.serving_degrees
        )
        for degree in (degree for degree in degrees if degree <= machine.cores):
            for batch in self.job.batches:
                row = (self._training if self.job.training else self._serving)(machine, degree, batch)
                if row.fits or not self.job.is_sweep or batch == self.job.batches[0]:
                    yield row
                if self.job.is_sweep and not row.fits:
                    break

    def _library(self, machine: Machine) -> Library:
        model, table = self.model, model_support.TRAINING if self.job.training else model_support.SERVING
        ports = [x for x in table if self.job.stack in (None, x.library)]
        kinds = {model.model_type, f"{model.model_type}/{model.text_model_type}"}
        stored = model.quantization if self.precision.is_quantized else ""
        return model_support.library_for(ports, kinds, stored, self.release, machine.instance.target)

    def _common(
        self,
        machine: Machine,
        degree: int,
        memory: dict[str, int],
        large: LargeTensor | None,
        nodes: int = 1,
        note: str = "",
    ) -> dict[str, Any]:
        model, instance, total = self.model, machine.instance, sum(memory.values())
        capacity, precision = instance.chip.bank_bytes, self.precision.on(instance.chip)
        notes = [large and limits.large_tensor_concern(large), limits.caveat(machine, is_language_model=True)]
        if total <= capacity:
            notes.append(limits.memory_concern(total, sum(memory[name] for name in _ESTIMATED), machine))
        notes.append(hosts.memory_concern(round(model.parameters * precision.bits / 8 / nodes), instance))
        if precision != self.precision:
            notes.append(f"{instance.chip.name} has no MX formats, so the weights are expanded to bf16.")
        for heads, kv_heads, *_ in self.attentions[:1]:
            own, own_kv = heads_per_core(heads, kv_heads, degree)
            if own * degree != heads:
                notes.append(f"Its {heads} attention heads are padded to {own * degree}.")
            elif own_kv * degree != kv_heads:
                notes.append(
                    f"Its {kv_heads} KV heads are repeated to {own_kv * degree}, which takes more memory."
                )
        return {
            "instance": instance.name,
            "tp_degree": degree,
            "fits": total <= capacity and not large,
            "hbm_bytes": total,
            "hbm_range_bytes": tuple(map(round, spread(total, machine.calibration.memory_spread))),
            "hbm_categories": memory,
            "hbm_capacity_bytes": capacity,
            "stack": self._library(machine).advice,
            "warnings": [str(each) for each in (*notes, note) if each],
        }

    def _serving(self, machine: Machine, degree: int, batch: int) -> Sizing:
        job, fit, asked = self.job, machine.calibration, (self.graphs, machine)
        together, output = min(job.prefill_batch or 1, batch), self.lengths[2]
        library = job.stack or self._library(machine).name or _OF_A_PORT
        padding = model_support.SERVERS[library]
        if padding is Padding.TO_LONGER_BUCKET and not job.stack:
            padding = Padding.TO_BUCKET  # A round length describes prompts of up to that many tokens.
        server = Serving(degree, self.precision, batch, *self.lengths, together, job.buckets or (), padding)
        ttft, tpot, copies = server.ttft_seconds(*asked), server.tpot_seconds(*asked), machine.cores // degree

        memory = server.memory(*asked)
        if encoder := self._vision_graph(machine, degree, together):
            ttft += encoder.device_seconds(machine) + host_seconds(0, machine)
            memory["activations"] = max(memory["activations"], encoder.plan(machine).scratchpad)

        def requests_per_second(ttft: float, tpot: float) -> float:
            """Decoding waits while a prompt is encoded. Prefill gives each answer's first token."""
            return copies * batch / (batch / together * ttft + (output - 1) * tpot)

        rate = requests_per_second(ttft, tpot)
        fastest, slowest = map(
            requests_per_second, spread(ttft, fit.ttft_spread), spread(tpot, fit.tpot_spread)
        )
        loaded = tpot + (batch / together - 1) * ttft / (output - 1) if output > 1 else tpot
        targets = {"max_ttft": (job.max_ttft, ttft), "max_tpot": (job.max_tpot, loaded)}
        buckets = {
            server.bucket(tokens)
            for tokens in (*_powers_of_two(server.seq_len), *server.buckets, server.seq_len)
        }
        longest, prefill, decode = (
            server.prompt_bucket,
            server.prefill(*asked),
            server.decode(*asked),
        )
        sizes = [prefill.instructions * x / longest for x in buckets if x <= longest] + [
            decode.instructions
        ] * len(buckets)
        return Sizing(
            **self._common(
                machine, degree, memory, server.large_tensor(*asked), note=_padding_note(server, library)
            ),
            batch_size=batch,
            copies=copies,
            tokens_per_second=rate * output,
            throughput=rate * output,
            throughput_range=(slowest * output, fastest * output),
            requests_per_second=rate,
            ttft_ms=ttft * 1e3,
            ttft_range_ms=spread(ttft * 1e3, fit.ttft_spread),
            tpot_ms=tpot * 1e3,
            tpot_range_ms=spread(tpot * 1e3, fit.tpot_spread),
            loaded_tpot_ms=loaded * 1e3,
            compile_seconds=hosts.compile_seconds(sizes),
            missed_targets=[
                name for name, (most, seconds) in targets.items() if most and seconds * 1e3 > most
            ],
        )

    def _vision_graph(self, machine: Machine, degree: int, prompts: int) -> Graph | None:
        if not (self.vision and (vision := self.model.vision)):
            return None
        patches = max(share(self.job.image_size or vision.image_size, vision.patch_size) ** 2, 2)
        return self.vision.of(
            Step(degree, stored_precision(""), prompts * self.images, patches, patches), machine
        )

    def _divides(self, degree: int) -> bool:
        """Whether the model can train at this degree. Only inference pads heads."""
        heads = [x.heads for x in self.model.shapes if isinstance(x, Attention | LatentAttention)]
        is_even = all(0 in (x.kv_heads % degree, degree % x.kv_heads) for x in self.attentions)
        return is_even and not any(count % degree for count in heads)

    def _training(self, machine: Machine, degree: int, batch: int) -> Sizing:
        """Return the layout with the fewest instances and pipeline stages that fits, or else the nearest."""
        job, tried = self.job, []
        for nodes in (
            [job.nodes]
            if job.nodes
            else _powers_of_two(_MOST_NODES if machine.instance.joins_other_instances else 1)
        ):
            for stages in _powers_of_two(min(nodes * machine.cores // degree, self.model.depth)):
                tried.append(self._layout(machine, degree, batch, stages, nodes))
                if tried[-1].fits and tried[-1].hbm_bytes <= _FULLEST * tried[-1].hbm_capacity_bytes:
                    return tried[-1]
        return min(tried, key=lambda row: (not row.fits, row.nodes * row.fits, row.hbm_bytes))

    def _layout(self, machine: Machine, degree: int, batch: int, stages: int, nodes: int) -> Sizing:
        job, asked, length = self.job, (self.graphs, machine), self.lengths[0]
        copies = nodes * machine.cores // (degree * stages)
        copies = min(copies, job.global_batch // batch) if job.global_batch else copies
        trainer = Training(
            degree,
            self.precision,
            batch,
            length,
            stages,
            copies,
            job.recompute or "selective",
            job.lora_rank or 0,
        )
        step = micro_batch = trainer.micro_batch_seconds(*asked)
        if job.global_batch:
            step = trainer.step_seconds(*asked, share(job.global_batch, batch * copies))
        graph, factor = trainer.graph(*asked), machine.calibration.training_spread
        rate = (job.global_batch or copies * batch) * length / step
        return Sizing(
            **self._common(machine, degree, trainer.memory(*asked), graph.large_tensor, nodes),
            batch_size=batch,
            copies=copies,
            pp_degree=stages,
            nodes=nodes,
            tokens_per_second=rate,
            throughput=rate,
            throughput_range=spread(rate, factor),
            step_ms=step * 1e3,
            step_range_ms=spread(step * 1e3, factor),
            micro_batch_ms=micro_batch * 1e3,
            compile_seconds=hosts.compile_seconds([graph.instructions]),
        )
