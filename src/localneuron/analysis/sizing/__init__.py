"""`localneuron.size`: which instances hold a language model, how fast, and at what cost."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import torch

from localneuron.analysis import limits
from localneuron.analysis.prediction import options_for
from localneuron.analysis.prices import Prices, PriceSource, instance_named, per_million, read_prices
from localneuron.compiler import cost, memory
from localneuron.compiler.cost import INSTRUCTION_BYTES, Machine
from localneuron.compiler.cost.timing import Workload, host_seconds, time_stages
from localneuron.compiler.limits import LargeTensor, large_tensors
from localneuron.compiler.program import Program, Role
from localneuron.errors import InputError
from localneuron.libraries.decoder import graphs
from localneuron.libraries.decoder.config import DecoderConfig, read_config
from localneuron.libraries.decoder.heads import heads_per_core, share
from localneuron.libraries.decoder.layout import Precision
from localneuron.targets.instances import INSTANCE_TYPES, InstanceType

_DEPTHS = 2, 3  # The first layer differs from the others, so both have one of those.
MAX_BATCH, MAX_LENGTH = 2**16, 2**24
_MOST_PROMPT_TOKENS = 2**15  # In one execution. A larger batch of prompts is encoded in turns.
_MOST_NODES = 64
_EFA_GBPS = 800  # The smallest network that joins instances for training.
_OPTIMIZER_BYTES, _GRADIENT_BYTES = 12, 4  # For each weight: an fp32 copy and Adam's two moments; fp32.

_PRECISIONS = {
    name: precision
    for names, precision in {
        "bf16 bfloat16": Precision(torch.bfloat16, torch.bfloat16),
        "fp16 f16 float16 half": Precision(torch.float16, torch.float16),
        "fp32 f32 float32 float": Precision(torch.float32, torch.float32),
        "int8 s8": Precision(torch.bfloat16, torch.int8),
        "fp8 f8e4m3 fp8_e4m3 float8_e4m3fn": Precision(torch.bfloat16, torch.float8_e4m3fn),
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Footprint:
    """A decoder graph's memory in bytes, and its instruction count."""

    weights: int
    cache: int
    io: int
    scratchpad: int  # Before SBUF's part is taken off.
    instructions: int


@dataclass(frozen=True)
class DecoderGraph:
    workloads: tuple[Workload, ...]  # At each of `_DEPTHS`.
    footprints: tuple[Footprint, ...]
    large_tensor: LargeTensor | None  # One that the compiler refuses for its size, at any depth.

    @classmethod
    def of(
        cls, record: Callable[[DecoderConfig], Program], config: DecoderConfig, machine: Machine
    ) -> "DecoderGraph":
        programs = [record(replace(config, layers=depth)) for depth in _DEPTHS]
        workloads, footprints = zip(*(_measure(program, machine) for program in programs), strict=True)
        return cls(workloads, footprints, next(large_tensors(programs[0]), None))

    def device_seconds(self, layers: int, machine: Machine) -> float:
        shallow, deep = (time_stages(workload, machine).seconds for workload in self.workloads)
        return shallow + (deep - shallow) * (layers - _DEPTHS[0])

    def call_seconds(self, layers: int, machine: Machine) -> float:
        return self.device_seconds(layers, machine) + host_seconds(self.footprints[0].io, machine)

    def footprint(self, layers: int) -> Footprint:
        pairs = zip(*map(astuple, self.footprints), strict=True)
        return Footprint(
            *(shallow + max(deep - shallow, 0) * (layers - _DEPTHS[0]) for shallow, deep in pairs)
        )


def _measure(program: Program, machine: Machine) -> tuple[Workload, Footprint]:
    stages = cost.stages_of(program, machine)
    plan = memory.plan(program, memory.buffers(program.graph, memory.weight_nodes(program)), 0, 0)
    cache = sum(program.parameters[i].type.nbytes for i in program.indices(Role.STATE))
    instructions = sum(stage.instructions * stage.runs for stage in stages)
    weights = plan.constants + plan.resident - cache
    return Workload.of(stages), Footprint(weights, cache, plan.io, plan.scratchpad, instructions)


@dataclass(frozen=True)
class Sizing:
    """One way to run a model. Every figure is predicted, and memory is that of one core."""

    instance: str
    tp_degree: int
    fits: bool
    hbm_bytes: int
    hbm_categories: dict[str, int]
    hbm_capacity_bytes: int
    copies: int  # Of the model, side by side.
    tokens_per_second: float  # Of all the copies: generated, or trained on.
    cost_per_million: float | None  # US dollars for a million of those. None without a price.
    ttft_ms: float | None = None  # For inference, as are the next three.
    ttft_range_ms: tuple[float, float] | None = None
    tpot_ms: float | None = None
    tpot_range_ms: tuple[float, float] | None = None
    step_ms: float | None = None  # For training: one micro-batch through one pipeline stage.
    step_range_ms: tuple[float, float] | None = None
    pp_degree: int = 1
    nodes: int = 1
    warnings: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass
class Job:
    """A model with its batch size and lengths. It records each graph once per chip generation and degree."""

    config: DecoderConfig
    batch: int
    length: int
    prompt: int
    precision: Precision
    _graphs: dict[tuple, DecoderGraph] = field(default_factory=dict)
    _programs: dict[tuple, Any] = field(default_factory=dict)

    @property
    def prefill_calls(self) -> int:
        return share(self.batch, max(_MOST_PROMPT_TOKENS // self.prompt, 1))

    def prefill_graph(self, degree: int, machine: Machine) -> DecoderGraph:
        shape = share(self.batch, self.prefill_calls), self.prompt, self.length
        return self._graph(graphs.serving_step, shape, degree, machine)

    def decode_graph(self, degree: int, machine: Machine) -> DecoderGraph:
        return self._graph(graphs.serving_step, (self.batch, 1, self.length), degree, machine)

    def training_graph(self, degree: int, machine: Machine) -> DecoderGraph:
        return self._graph(graphs.training_step, (self.batch, self.length), degree, machine)

    def _graph(self, step: Any, shape: tuple[int, ...], degree: int, machine: Machine) -> DecoderGraph:
        def record(config: DecoderConfig) -> Any:
            # No pass that these graphs meet depends on the target.
            key = step, shape, degree, config.layers
            if key not in self._programs:
                self._programs[key] = step(
                    config, degree, self.precision, options_for(machine.instance), shape
                )
            return self._programs[key]

        key = step, shape, degree, machine.instance.chip.core_version
        if key not in self._graphs:
            self._graphs[key] = DecoderGraph.of(record, self.config, machine)
        return self._graphs[key]


def _notes(job: Job, degree: int, used: Sequence[DecoderGraph], machine: Machine) -> list[str]:
    config = job.config
    heads, kv_heads = heads_per_core(config.heads, config.kv_heads, degree)
    # The libraries have a deep model compiled a few layers at a time.
    notes = [limits.caveat(machine), limits.size_concern(used[0].footprint(1).instructions)]
    notes += [limits.large_tensor_concern(graph.large_tensor) for graph in used if graph.large_tensor][:1]
    if heads * degree != config.heads:
        notes.append(
            f"{config.heads} attention heads do not divide by {degree}, and are padded to {heads * degree}."
        )
    if kv_heads * degree != config.kv_heads:
        notes.append(
            f"{config.kv_heads} key-value heads become {kv_heads * degree}, which takes more memory."
        )
    if config.positions and job.length > config.positions:
        notes.append(f"The model's config allows only {config.positions:,} positions.")
    if config.quantization:
        notes.append(
            f"The config's {config.quantization} quantisation is not read: dtype sets the weights' size."
        )
    return [str(note) for note in notes if note]


def _memory(
    categories: dict[str, int], used: Sequence[DecoderGraph], layers: int, machine: Machine
) -> dict[str, Any]:
    chip = machine.instance.chip
    categories["activations"] = max(categories["activations"] - chip.engines.sbuf_bytes * machine.lnc_size, 0)
    fixed = chip.bank_bytes - chip.usable_bytes
    categories["code"] = fixed + INSTRUCTION_BYTES * sum(
        min(graph.footprint(layers).instructions, limits.MOST_INSTRUCTIONS) for graph in used
    )
    total = sum(categories.values())
    return {
        "fits": total <= chip.bank_bytes and not any(graph.large_tensor for graph in used),
        "hbm_bytes": total,
        "hbm_categories": categories,
        "hbm_capacity_bytes": chip.bank_bytes,
    }


def _serving(job: Job, machine: Machine, prices: Prices) -> Iterator[Sizing]:
    layers, instance = job.config.layers, machine.instance
    for degree in instance.tensor_parallel_degrees:
        prefill, decode = job.prefill_graph(degree, machine), job.decode_graph(degree, machine)
        in_prefill, in_decode = prefill.footprint(layers), decode.footprint(layers)
        categories = {
            "weights": in_decode.weights,
            "kv_cache": in_decode.cache,
            "activations": max(in_prefill.scratchpad, in_decode.scratchpad),
            "io": in_prefill.io + in_decode.io,
        }
        ttft_ms = prefill.call_seconds(layers, machine) * job.prefill_calls * 1e3
        tpot_ms = decode.call_seconds(layers, machine) * 1e3
        copies = machine.cores // degree
        tokens_per_second = copies * job.batch / tpot_ms * 1e3
        yield Sizing(
            instance.name,
            degree,
            **_memory(categories, (prefill, decode), layers, machine),
            copies=copies,
            tokens_per_second=tokens_per_second,
            cost_per_million=per_million(prices.get(instance.name), tokens_per_second),
            ttft_ms=ttft_ms,
            ttft_range_ms=limits.range_of(ttft_ms, machine),
            tpot_ms=tpot_ms,
            tpot_range_ms=limits.range_of(tpot_ms, machine),
            warnings=_notes(job, degree, (prefill, decode), machine),
        )


def _training_row(job: Job, machine: Machine, prices: Prices, degree: int, stages: int, nodes: int) -> Sizing:
    graph, layers = job.training_graph(degree, machine), share(job.config.layers, stages)
    stage, copies = graph.footprint(layers), nodes * machine.cores // (degree * stages)
    count = stage.weights // job.precision.dtype.itemsize
    categories = {
        "weights": stage.weights,
        "gradients": count * _GRADIENT_BYTES,
        "optimizer": count * _OPTIMIZER_BYTES // copies,
        # The first stage has a micro-batch in flight for each stage.
        "activations": graph.footprint(layers * stages).scratchpad,
    }
    step_ms = graph.device_seconds(layers, machine) * 1e3
    tokens_per_second = copies * job.batch * job.length / step_ms * 1e3
    return Sizing(
        machine.instance.name,
        degree,
        **_memory(categories, [graph], layers, machine),
        copies=copies,
        tokens_per_second=tokens_per_second,
        cost_per_million=per_million(prices.get(machine.instance.name), tokens_per_second / nodes),
        step_ms=step_ms,
        step_range_ms=limits.range_of(step_ms, machine, is_training=True),
        pp_degree=stages,
        nodes=nodes,
        warnings=_notes(job, degree, [graph], machine),
    )


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]


def _training(job: Job, machine: Machine, prices: Prices) -> Iterator[Sizing]:
    """Yield, for each tensor-parallel degree, the layout with the fewest instances and stages that fits."""
    instance = machine.instance
    most_nodes = _MOST_NODES if (instance.network_gbps or 0) >= _EFA_GBPS else 1
    for degree in instance.tensor_parallel_degrees:
        divides = job.config.heads % degree == 0 and 0 in (
            job.config.kv_heads % degree,
            degree % job.config.kv_heads,
        )
        if not divides or degree not in instance.chip.training_degrees:
            continue
        layout = partial(_training_row, job, machine, prices, degree)
        candidates = (
            layout(stages, nodes)
            for nodes in _powers_of_two(most_nodes)
            for stages in _powers_of_two(min(nodes * machine.cores // degree, job.config.layers))
        )
        yield next((row for row in candidates if row.fits), None) or layout(1, 1)


def _whole(name: str, value: Any, most: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= most:
        raise InputError(f"Invalid {name}", cause=f"{value!r} is not a whole number from 1 to {most:,}")
    return value


def precision_named(dtype: str | torch.dtype) -> Precision:
    name = str(dtype).lower().removeprefix("torch.")
    if name not in _PRECISIONS:
        raise InputError("Invalid dtype", cause=f"{dtype!r} is none of bf16, fp16, fp32, int8 and fp8")
    return _PRECISIONS[name]


def _instances(names: str | Iterable[str] | None, training: bool) -> list[InstanceType]:
    def can_run(instance: InstanceType) -> bool:
        return bool(instance.chip.training_degrees if training else instance.chip.serving_degrees)

    if names is None:
        return list(filter(can_run, INSTANCE_TYPES.values()))
    chosen = [instance_named(name) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
    for instance in chosen:
        if not can_run(instance):
            cause = f"Neuron's libraries do not {'train' if training else 'serve'} language models on it"
            raise InputError(f"Cannot size for {instance.name}", cause=cause)
    return chosen


def size(
    config: Any,
    batch_size: int = 1,
    seq_len: int = 2048,
    dtype: str | torch.dtype = "bf16",
    *,
    prompt_len: int | None = None,
    training: bool = False,
    instances: str | Iterable[str] | None = None,
    prices: PriceSource = None,
) -> list[Sizing]:
    """Size a language model on each instance type and tensor-parallel degree, the cheapest that fits first.

    Args:
        config: A Hugging Face config: a folder, a file, a name on the hub, a dict or a config object.
        batch_size: Sequences at once on one copy of the model. In training, the micro-batch.
        seq_len: The longest sequence, prompt included, and so the length of the KV cache.
        dtype: bf16, fp16 or fp32; or int8 or fp8 for weights that are stored so and computed in bf16.
        prompt_len: The length of the prompt for which TTFT is given. The default is `seq_len`.
        training: Size for training with Adam and ZeRO-1, not for inference.
        instances: The instance types to consider. The default is all that can run the job.
        prices: US dollars an hour by instance type, or a CSV or JSON file of them.
    """
    length, precision = _whole("seq_len", seq_len, MAX_LENGTH), precision_named(dtype)
    prompt = length if prompt_len is None else _whole("prompt_len", prompt_len, length)
    if training and precision.weights != precision.dtype:
        raise InputError("Invalid dtype", cause=f"weights of {dtype} cannot be trained", fix="Use bf16.")
    batch, chosen, rates = (
        _whole("batch_size", batch_size, MAX_BATCH),
        _instances(instances, training),
        read_prices(prices),
    )
    job = Job(read_config(config), batch, length, prompt, precision)
    rows = [
        row for each in chosen for row in (_training if training else _serving)(job, Machine.of(each), rates)
    ]
    return sorted(
        rows,
        key=lambda row: (not row.fits, row.cost_per_million or math.inf, -row.tokens_per_second / row.nodes),
    )
