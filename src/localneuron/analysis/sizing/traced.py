"""The rows of a model that is traced for one core: an encoder, or the parts of a diffusion pipeline."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from localneuron.analysis import hosts
from localneuron.analysis.prediction import Prediction, Recorded, prediction_of, record_for
from localneuron.analysis.prices import PriceList
from localneuron.analysis.sizing import configs
from localneuron.analysis.sizing.job import Job
from localneuron.analysis.sizing.rows import Sizing, spread
from localneuron.compiler.cost import Machine
from localneuron.errors import NotBuiltError
from localneuron.targets import model_support
from localneuron.targets.releases import Release


class Part(NamedTuple):
    """A model that is traced by itself."""

    name: str
    model: nn.Module
    inputs: Callable[[int], dict[str, Any]]  # Its keyword arguments for a batch size, on the meta device.
    calls: int = 1  # For each request.
    method: str = "forward"


class Traced(NamedTuple):
    """A model that generates no text."""

    model_type: str
    parts: Sequence[Part]
    work: str  # What one request is, in words.
    unit: str = "samples"
    tokens: int = 0  # Of one sample.
    sweep: tuple[int, ...] = (1,)
    notes: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        return sum(x.numel() for part in self.parts for x in part.model.parameters())


class _Call(nn.Module):
    """Calls a model with keyword arguments, which a trace cannot pass, and keeps only its results."""

    def __init__(self, part: Part, batch: int) -> None:
        super().__init__()
        self.model, self.method = part.model, part.method
        leaves, self.tree = pytree.tree_flatten(part.inputs(batch))
        self.examples = tuple(x for x in leaves if isinstance(x, Tensor))
        self.leaves = [... if isinstance(x, Tensor) else x for x in leaves]

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        arguments = pytree.tree_unflatten([next(given) if x is ... else x for x in self.leaves], self.tree)
        result = getattr(self.model, self.method)(**arguments)
        return result if isinstance(result, Tensor) else result[0]


class Traces:
    """Makes the rows of one model and one job, with a copy of the model on every core."""

    def __init__(self, model: Traced, job: Job, release: Release) -> None:
        self.model, self.job, self.release = model, job, release
        self._recorded: dict[tuple, Recorded] = {}

    def _predict(self, part: Part, batch: int, machine: Machine) -> Prediction:
        # Only the first compiler changes a graph in a way of its own.
        if (key := (part.name, batch, machine.instance.chip.uses_neuron_cc)) not in self._recorded:
            with configs.asking_transformers(
                f"Cannot size {part.name}",
                "it does not run on the inputs that its config implies",
                NotBuiltError,
            ):
                call = _Call(part, batch)
                self._recorded[key] = record_for(machine.instance, call, call.examples)
        recorded = self._recorded[key]._replace(lnc_size=machine.lnc_size)
        return prediction_of(recorded, machine.instance, batch, PriceList({}))

    def rows(self, machine: Machine) -> Iterator[Sizing]:
        for batch in self.model.sweep if self.job.is_sweep else self.job.batches:
            yield self._row(machine, batch)

    def _row(self, machine: Machine, batch: int) -> Sizing:
        model, instance, fit = self.model, machine.instance, machine.calibration
        found = [(part.calls, self._predict(part, batch, machine)) for part in model.parts]
        cores = _placed([each for _, each in found], instance.chip.bank_bytes - instance.chip.usable_bytes)
        memory, copies = max(cores, key=Counter.total), machine.cores // len(cores)
        latency = sum(calls * each.latency_ms for calls, each in found)
        rate = max(copies, 1) / machine.cores / sum(calls / each.throughput for calls, each in found)
        notes = [note for _, each in found for note in each.warnings]
        if len(cores) > 1:
            notes.append(f"Its parts do not fit on one core together, so each copy takes {len(cores)}.")
        return Sizing(
            instance.name,
            1,
            fits=copies > 0 and all(each.fits for _, each in found),
            hbm_bytes=memory.total(),
            hbm_range_bytes=spread(memory.total(), fit.memory_spread),
            hbm_categories=dict(memory),
            hbm_capacity_bytes=instance.chip.bank_bytes,
            copies=copies,
            tokens_per_second=rate * model.tokens,
            warnings=list(dict.fromkeys(notes)),
            batch_size=batch,
            stack=model_support.library_for(
                model_support.TRACING, set(), "", self.release, instance.target
            ).advice,
            unit=model.unit,
            throughput=rate,
            throughput_range=spread(rate, fit.spread),
            requests_per_second=rate,
            latency_ms=latency,
            latency_range_ms=spread(latency, fit.spread),
            compile_seconds=hosts.compile_seconds(each.instructions for _, each in found),
            missed_targets=["max_ttft"] if self.job.max_ttft and latency > self.job.max_ttft else [],
        )


def _placed(parts: Sequence[Prediction], fixed: int) -> list[Counter[str]]:
    """Put each part, the largest first, on the first core with room. A core's parts share its scratchpad."""
    cores: list[Counter[str]] = []
    for part in sorted(parts, key=lambda part: -part.hbm_bytes):
        own = Counter(part.hbm_categories)
        for core in cores:
            shared = Counter(
                scratchpad=min(core["scratchpad"], own["scratchpad"]), code=min(fixed, own["code"])
            )
            if (core + own - shared).total() <= part.hbm_capacity_bytes:
                core.update(own - shared)
                break
        else:
            cores.append(own)
    return cores
