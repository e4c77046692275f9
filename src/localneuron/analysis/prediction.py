"""`localneuron.predict`: the memory, speed and cost of one traced model, from its shapes alone."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from localneuron import errors, settings
from localneuron.analysis import limits
from localneuron.analysis.prices import PriceList, PriceSource, instance_named, per_million, read_prices
from localneuron.analysis.units import columns, hourly, in_bytes, rounded, with_range
from localneuron.compiler import flags
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.profile import Layer, profile
from localneuron.compiler.cost.timing import host_seconds, queued_seconds
from localneuron.compiler.flags import Options
from localneuron.compiler.limits import large_tensors
from localneuron.compiler.program import Program, Role
from localneuron.device.instance import Instance
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceWarning, InputError
from localneuron.frontends.torch.trace import record
from localneuron.frontends.torch.tracing.pipeline import arguments_of
from localneuron.simulations import current_simulation, using
from localneuron.targets import releases
from localneuron.targets.chips import INF1_STAND_IN
from localneuron.targets.instances import InstanceType, largest_of

_LAYERS_PRINTED = 5


@dataclass(frozen=True)
class Prediction:
    """The predicted memory, speed and cost of a model that runs on one core."""

    instance: str
    latency_ms: float  # Of one call, as the host sees it.
    latency_range_ms: tuple[float, float]
    device_ms: float  # Without the launch and the transfers.
    throughput: float  # Samples a second, with a copy on every core and calls queued for each.
    throughput_range: tuple[float, float]
    cost_per_million: float | None  # US dollars for a million samples. None without a price.
    hbm_bytes: int
    hbm_categories: dict[str, int]
    hbm_capacity_bytes: int
    fits: bool
    bottleneck: str  # "host", "collectives", or the engine that works longest.
    layers: list[Layer]  # The slowest first.
    flops: int
    instructions: int
    warnings: list[str]
    usd_per_hour: float | None = None
    price_source: str | None = None
    release: str = ""

    def __str__(self) -> str:
        categories = ", ".join(f"{name} {in_bytes(n)}" for name, n in self.hbm_categories.items() if n)
        cost = (
            f"${rounded(self.cost_per_million)} per million samples at ${hourly(self.usd_per_hour)} an hour"
            if self.cost_per_million
            else "no price is known"
        )
        slowest = [(x.name, x.bound, f"{rounded(x.ms)} ms") for x in self.layers[:_LAYERS_PRINTED]]
        latency = with_range(self.latency_ms, self.latency_range_ms)
        lines = [
            f"Predicted for {self.instance}: it {'fits' if self.fits else 'does not fit'} on one core",
            f"  latency     {latency} ms, bound by {self.bottleneck}",
            f"  throughput  {with_range(self.throughput, self.throughput_range)} samples/s; {cost}",
            *([f"  price       {self.price_source}"] if self.price_source else []),
            f"  release     Neuron {self.release}",
            f"  memory      {in_bytes(self.hbm_bytes)} of {in_bytes(self.hbm_capacity_bytes)} ({categories})",
            *(f"  {'' if i else 'slowest':<12}{line}" for i, line in enumerate(columns(slowest, left=2))),
            *(f"  warning     {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)


def options_for(instance: InstanceType, words: Sequence[str] = ()) -> Options:
    # Inf1's compiler casts the whole graph by default. Its graph is recorded as for the next generation.
    options, stray = flags.parse_exactly(
        [*settings.CC_FLAGS.get(), *words], **({} if instance.target else {"auto_cast": "all"})
    )
    if stray:
        raise flags.usage_error(f"unrecognized arguments: {' '.join(stray)}")
    return replace(options, target=instance.target or INF1_STAND_IN)


def _chosen(name: str | None, words: Sequence[str]) -> InstanceType:
    instance = current_simulation().instance.type if name is None else instance_named(name)
    asked = flags.parse_exactly(words)[0]
    if not asked.target or instance.chip.runs_neffs_of(asked.chip):
        return instance
    if name is None:
        return largest_of(asked.target)
    cause = f"a model that is compiled with --target {asked.target} cannot run on {name}"
    raise InputError("The instance and the target disagree", cause=cause, fix="Leave --target out.")


def predict(
    model: Callable[..., Any],
    example_inputs: Any,
    instance: str | None = None,
    compiler_args: str | Sequence[str] | None = None,
    *,
    batch_size: int | None = None,
    prices: PriceSource = None,
) -> Prediction:
    """Predict a traced model's speed, memory and cost. No value is computed, so `meta` tensors will do.

    A model that is too large gets `fits=False`. One with a refused operator raises, as `trace` would.

    Args:
        model: A module or a function, as for `torch_neuronx.trace`.
        example_inputs: Likewise.
        instance: An instance type. The default is `LOCALNEURON_INSTANCE`, else trn1.32xlarge.
        compiler_args: Flags for `neuronx-cc`.
        batch_size: The samples in one call. The default is the first dimension of the first input.
        prices: "on-demand" or "reserved"; or US dollars an hour by instance type, or a file of them.
    """
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise InputError("Invalid batch_size", cause=f"{batch_size!r} is not a whole number above 0")
    words, rates = flags.split(compiler_args), read_prices(prices)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeviceWarning)
        chosen = _chosen(instance, words)
    return prediction_of(record_for(chosen, model, example_inputs, words), chosen, batch_size, rates)


class Recorded(NamedTuple):
    """A model's graph, which serves for every instance with the same kind of core."""

    program: Program
    lnc_size: int
    notes: list[str]


def record_for(
    chosen: InstanceType, model: Callable[..., Any], example_inputs: Any, words: Sequence[str] = ()
) -> Recorded:
    with warnings.catch_warnings(), errors.witnessing() as notices:
        warnings.simplefilter("ignore", DeviceWarning)
        options = options_for(chosen, words)
        with using(Simulation(Instance(chosen, options.lnc_size), releases.selected())):
            program = record(model, arguments_of(model, example_inputs), options)
    notes = [f"{n.text} (at {n.source}). {n.fix}" if n.source else n.text for n in notices if n.error is None]
    return Recorded(program, options.lnc_size, notes)


def prediction_of(
    recorded: Recorded, chosen: InstanceType, batch_size: int | None, rates: PriceList
) -> Prediction:
    program, machine, notes = recorded.program, Machine(chosen, recorded.lnc_size), [*recorded.notes]
    found = profile(program, machine)
    device, host = found.schedule.seconds, host_seconds(found.host_bytes, machine)
    shapes = (program.parameters[i].type.shape for i in program.indices(Role.INPUT))
    samples = batch_size or next((shape[0] for shape in shapes if len(shape) > 1), 1)
    throughput = machine.cores * samples / queued_seconds(device, host)
    fits = found.plan.total <= chosen.chip.usable_bytes

    if not fits:
        needs = (
            f"The model needs {in_bytes(found.hbm_bytes)}, and a core has {in_bytes(chosen.chip.bank_bytes)}."
        )
        notes.append(f"{needs} Use a smaller batch or a narrower type, or split it over several cores.")
    if large := next(large_tensors(program), None):
        fits = False
        notes.append(str(limits.large_tensor_concern(large)))
    near = limits.memory_concern(found.hbm_bytes, found.plan.scratchpad + found.plan.overhead, machine)
    concerns = fits and near, limits.size_concern(found.schedule.instructions), limits.caveat(machine)
    notes += map(
        str, [*filter(None, concerns), *limits.concerns_of_trace(found.plan.constants, device, machine)]
    )
    return Prediction(
        instance=chosen.name,
        latency_ms=(device + host) * 1e3,
        latency_range_ms=limits.range_of((device + host) * 1e3, machine),
        device_ms=device * 1e3,
        throughput=throughput,
        throughput_range=limits.range_of(throughput, machine),
        cost_per_million=per_million(rates.get(chosen.name), throughput),
        hbm_bytes=found.hbm_bytes,
        hbm_categories=found.hbm_categories,
        hbm_capacity_bytes=chosen.chip.bank_bytes,
        fits=fits,
        bottleneck="host" if host > device else found.bound,
        layers=found.layers,
        flops=found.schedule.flops,
        instructions=found.schedule.instructions,
        warnings=list(dict.fromkeys(notes)),
        usd_per_hour=rates.get(chosen.name),
        price_source=rates.sources.get(chosen.name),
        release=releases.selected().full_name,
    )
