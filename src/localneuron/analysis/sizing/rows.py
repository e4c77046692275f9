"""A row of `size`'s answer."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from localneuron.analysis.prices import PriceList, per_million
from localneuron.targets.model_support import NEEDS_A_PORT

Range = tuple[float, float]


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
    tokens_per_second: float  # Of all the copies: generated, with the time of prefill counted, or trained on.
    cost_per_million: float | None = None  # US dollars for a million of `unit`. None without a price.
    ttft_ms: float | None = None  # Of one request on an idle server.
    ttft_range_ms: Range | None = None
    tpot_ms: float | None = None  # One decode step.
    tpot_range_ms: Range | None = None
    step_ms: float | None = None  # An optimizer step of the global batch. Without one, `micro_batch_ms`.
    step_range_ms: Range | None = None
    pp_degree: int = 1
    nodes: int = 1  # The instances that train together.
    warnings: list[str] = field(default_factory=list)
    batch_size: int = 1
    stack: str = ""  # The library that runs the model on this chip, or that it needs a port.
    unit: str = "tokens"  # Or "samples" or "images", for a model that generates no text.
    throughput: float = 0  # Of `unit`, each second.
    throughput_range: Range | None = None
    loaded_tpot_ms: float | None = None  # With a full batch, whose prompts interrupt decoding.
    latency_ms: float | None = None  # Of one call of an encoder or a pipeline.
    latency_range_ms: Range | None = None
    requests_per_second: float | None = None  # That one instance can serve.
    instances_needed: int = 1  # For the requests per second that were asked for.
    micro_batch_ms: float | None = None  # Through one pipeline stage.
    hours: float | None = None  # To train on the tokens that were asked for.
    hours_range: Range | None = None
    usd: float | None = None  # Likewise.
    usd_range: Range | None = None
    usd_per_hour: float | None = None  # Of one instance.
    price_source: str | None = None
    cost_range: Range | None = None
    compile_seconds: float | None = None  # To an order of magnitude.
    missed_targets: list[str] = field(default_factory=list)
    recommended: bool = False
    hbm_range_bytes: Range | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    @property
    def needs_a_port(self) -> bool:
        return self.stack.startswith(NEEDS_A_PORT)

    @property
    def total_usd_per_hour(self) -> float | None:
        return self.usd_per_hour and self.usd_per_hour * self.nodes * self.instances_needed


def priced(row: Sizing, prices: PriceList, requests_per_second: float | None, tokens: float | None) -> Sizing:
    """Add what follows from a row's throughput: its costs, the instances for a load, and a job's hours."""
    rate, (least, most) = prices.get(row.instance), row.throughput_range or (row.throughput,) * 2
    more: dict[str, Any] = {"usd_per_hour": rate, "price_source": prices.sources.get(row.instance)}
    if rate:
        costs = (per_million(rate * row.nodes, each) for each in (row.throughput, most, least))
        cost, *bounds = (float(f"{each:.12g}") for each in costs)  # Sizes of one family then tie exactly.
        more |= {"cost_per_million": cost, "cost_range": tuple(bounds)}
    if requests_per_second and row.requests_per_second:
        more["instances_needed"] = math.ceil(requests_per_second / row.requests_per_second)
    if tokens:
        hours = [tokens / each / 3600 for each in (row.throughput, most, least)]
        more |= {"hours": hours[0], "hours_range": tuple(hours[1:])}
        if rate:
            usd = [each * rate * row.nodes for each in hours]
            more |= {"usd": usd[0], "usd_range": tuple(usd[1:])}
    return replace(row, **more)


def spread(value: float, factor: float) -> Range:
    return value / factor, value * factor
