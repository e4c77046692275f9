"""A plan in words and tables, for the terminal and for the page."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from localneuron.analysis import hosts
from localneuron.analysis.prices import per_million
from localneuron.analysis.sizing.rows import Range, Sizing
from localneuron.analysis.units import columns, hourly, in_bytes, rounded, with_range
from localneuron.errors import InputError

if TYPE_CHECKING:
    from localneuron.analysis.sizing.planning import Plan

TEXT_COLUMNS = 2
_MOST_DETAILED = 2  # For up to this many instance types, the table has a row for each degree.
_NUMBER = r"\s*\$?([\d.]+(?:e[-+]?\d+)?)\s*"


class Rival(NamedTuple):
    """Other hardware, with the user's own figures for the same work."""

    name: str
    throughput: float
    usd_per_hour: float

    @classmethod
    def parse(cls, text: str) -> "Rival":
        match = re.fullmatch(rf"(.+):{_NUMBER}:{_NUMBER}", text, re.DOTALL)
        try:
            if match and all(1e-9 < float(number) < 1e12 for number in match.groups()[1:]):
                return cls(match[1].strip(), float(match[2]), float(match[3]))
        except ValueError:
            pass
        cause = f"{text!r:.80} is not NAME:tokens/s:$/hour, with both numbers above 0"
        raise InputError("Invalid --compare", cause=cause, fix="Write it as in H100:2500:6.88.")

    @property
    def cost_per_million(self) -> float:
        return per_million(self.usd_per_hour, self.throughput) or 0


def _billions(count: int) -> str:
    return f"{rounded(count / 1e9)}B" if count >= 1e9 else f"{rounded(count / 1e6)}M"


def _ranged(value: float | None, bounds: Range | None) -> str:
    return with_range(value, bounds) if value and bounds else ""


def title(plan: "Plan", model: str) -> str:
    active = f" ({_billions(plan.active_parameters)} active)" * (plan.active_parameters < plan.parameters)
    return f"{model}: {plan.model_type}, {_billions(plan.parameters)} parameters{active}, {plan.dtype}"


def subtitle(plan: "Plan") -> str:
    return f"Predicted for Neuron {plan.release}: {plan.work}."


def name_of(row: Sizing) -> str:
    count = row.nodes * row.instances_needed
    layout = [f"TP {row.tp_degree}"] * (row.latency_ms is None) + [f"PP {row.pp_degree}"] * (
        row.pp_degree > 1
    )
    batch = f"{'micro-batch' if row.step_ms else 'batch'} {row.batch_size}"
    return f"{f'{count:,} x ' * (count > 1)}{row.instance} at {', '.join([*layout, batch])}"


def _unmet(plan: "Plan") -> Iterator[str]:
    fitting = [row for row in plan.rows if row.fits]
    if not fitting:
        untried = {"--lora-rank": plan.job.lora_rank, "--recompute full": plan.job.recompute == "full"}
        more = (
            [name for name, is_used in untried.items() if not is_used]
            if plan.job.training
            else ["a narrower dtype"]
        )
        *ways, last = "a smaller batch", "a shorter sequence", *more
        yield f"It fits on no instance. Try {', '.join(ways)} or {last}."
        return
    yield "No row meets the targets."
    measures: dict[str, tuple[float | None, Callable[[Sizing], float]]] = {
        "latency" if fitting[0].latency_ms else "TTFT": (
            plan.job.max_ttft,
            lambda row: row.ttft_ms or row.latency_ms or 0,
        ),
        "TPOT at full load": (plan.job.max_tpot, lambda row: row.loaded_tpot_ms or 0),
    }
    for name, (most, of) in measures.items():
        if most:
            best = min(fitting, key=of)
            least = rounded(of(best))
            yield f"The target for {name} is {most:g} ms. The least is {least} ms, on {name_of(best)}."


def _reason(plan: "Plan", best: Sizing) -> str:
    job = plan.job
    among = "fit" + " and meet the targets" * bool(job.max_ttft or job.max_tpot)
    among += ", and need no port" * (plan.rows[0] is not best)
    if not best.usd_per_hour:
        claim = "needs the fewest instances" if job.requests_per_second else "has the most throughput"
        return f"No price is known. Of the rows that {among}, it {claim}."
    rate = f"${hourly(best.total_usd_per_hour)} an hour"
    if job.requests_per_second and best.requests_per_second:
        load = job.requests_per_second / (best.requests_per_second * best.instances_needed)
        served = f"serves {job.requests_per_second:g} requests a second for the least"
        return f"Of the rows that {among}, it {served}: {rate}, at {load:.0%} of its capacity."
    unit = "output tokens" if best.ttft_ms else best.unit
    cost = _ranged(best.cost_per_million, best.cost_range)
    return f"Of the rows that {among}, it costs least: ${cost} per million {unit}, at {rate}."


def recommendation(plan: "Plan", rivals: Sequence[Rival]) -> Iterator[str]:
    """Yield the headline, and then the sentences that support it."""
    if not (best := plan.recommended):
        yield from _unmet(plan)
        return
    yield f"Recommended: {name_of(best)}" + (
        f". The model {best.stack}." if best.needs_a_port else f", with {best.stack}."
    )
    yield _reason(plan, best)
    if best.ttft_ms:
        ttft, tpot, loaded = map(rounded, (best.ttft_ms, best.tpot_ms, best.loaded_tpot_ms))
        yield f"TTFT is {ttft} ms. TPOT is {tpot} ms, and {loaded} ms at full load."
    if best.latency_ms:
        yield f"One call takes {rounded(best.latency_ms)} ms."
    if best.hours:
        cost = f" and costs ${_ranged(best.usd, best.usd_range)}" if best.usd else ""
        hours = _ranged(best.hours, best.hours_range)
        yield f"Training on {plan.job.tokens:,.0f} tokens takes {hours} hours{cost}."
    yield f"The first compile takes {hosts.roughly(best.compile_seconds or 0)}, to an order of magnitude."
    for rival in rivals if best.cost_range else ():
        least, most = best.cost_range or (0, 0)
        verdict = "less" if rival.cost_per_million < (best.cost_per_million or 0) else "more"
        verdict += ", though within the prediction's range" * (least <= rival.cost_per_million <= most)
        cost, rate = rounded(rival.cost_per_million), hourly(rival.usd_per_hour)
        yield f"By your figures {rival.name} costs {verdict}: ${cost} per million, at ${rate} an hour."


def firsts(rows: Iterable[Sizing], key: Callable[[Sizing], Hashable]) -> list[Sizing]:
    found: dict[Hashable, Sizing] = {}
    for row in rows:
        found.setdefault(key(row), row)
    return list(found.values())


def twins(plan: "Plan") -> dict[str, str]:
    """Map each unpriced instance type whose rows only repeat another type's to that other type."""
    figures: dict[str, set[tuple]] = {}
    for row in sorted(plan.rows, key=lambda row: row.usd_per_hour is None):
        figures.setdefault(row.instance, set()).add(
            (row.tp_degree, row.batch_size, row.hbm_bytes, row.throughput)
        )
    unpriced = dict.fromkeys(row.instance for row in plan.rows if row.usd_per_hour is None)
    found = {name: next(other for other in figures if figures[other] == figures[name]) for name in unpriced}
    return {name: other for name, other in found.items() if name != other}


def shown(plan: "Plan", everything: bool = False) -> list[Sizing]:
    """Choose the table's rows: the best of each instance type, or of each degree if the types are few."""
    repeated = twins(plan)
    rows = [row for row in plan.rows if row.fits and (row.instance not in repeated or row.recommended)]
    rows.sort(key=lambda row: not row.recommended)
    if everything:
        return rows
    is_few = len({row.instance for row in rows}) <= _MOST_DETAILED
    is_listed = is_few and not plan.job.is_sweep
    return firsts(rows, lambda row: (row.instance, row.tp_degree * is_few, row.batch_size * is_listed))


def _speed_column(unit: str, plan: "Plan") -> str:
    return f"{unit}/s" + " each" * bool(plan.job.requests_per_second)


def _cells(row: Sizing, plan: "Plan") -> dict[str, str]:
    job = plan.job
    return {
        "instance": row.instance + " *" * row.recommended,
        "stack": row.stack,
        "nodes": str(row.nodes) * job.training,
        "instances": f"{row.instances_needed:,}" * bool(job.requests_per_second),
        "TP": str(row.tp_degree) * (row.latency_ms is None),
        "PP": str(row.pp_degree) * job.training,
        "batch": str(row.batch_size),
        "memory per core": in_bytes(row.hbm_bytes),
        "TTFT ms": _ranged(row.ttft_ms, row.ttft_range_ms),
        "TPOT ms": _ranged(row.tpot_ms, row.tpot_range_ms),
        "at full load": rounded(row.loaded_tpot_ms) if row.loaded_tpot_ms else "",
        "latency ms": _ranged(row.latency_ms, row.latency_range_ms),
        "step ms" if job.global_batch else "micro-batch ms": _ranged(row.step_ms, row.step_range_ms),
        _speed_column(row.unit, plan): rounded(row.throughput),
        "$/hour": hourly(row.total_usd_per_hour),
        f"$ per million {row.unit}": _ranged(row.cost_per_million, row.cost_range) or "-",
        "hours": rounded(row.hours) if row.hours else "",
        "$ in all": (_ranged(row.usd, row.usd_range) or "-") * bool(row.hours),
        "misses": " and ".join(name.removeprefix("max_").upper() for name in row.missed_targets),
    }


def _rival_cells(rival: Rival, unit: str, plan: "Plan") -> dict[str, str]:
    job, hours = plan.job, (plan.job.tokens or 0) / rival.throughput / 3600
    count = math.ceil((job.requests_per_second or 0) * (job.output_len or 1) / rival.throughput) or 1
    return {
        "instance": rival.name,
        "stack": "your figures",
        "instances": f"{count:,}" * bool(job.requests_per_second),
        _speed_column(unit, plan): rounded(rival.throughput),
        "$/hour": hourly(rival.usd_per_hour * count),
        f"$ per million {unit}": rounded(rival.cost_per_million),
        **({"hours": rounded(hours), "$ in all": rounded(hours * rival.usd_per_hour)} if hours else {}),
    }


def table(plan: "Plan", rows: Sequence[Sizing], rivals: Sequence[Rival]) -> list[list[str]]:
    """Return the header and the cells, without the columns that no row fills."""
    unit = plan.rows[0].unit if plan.rows else "tokens"
    cells = [*(_cells(row, plan) for row in rows), *(_rival_cells(rival, unit, plan) for rival in rivals)]
    names = [name for name in (cells[0] if cells else ()) if any(row.get(name) for row in cells)]
    return [names, *([row.get(name, "") for name in names] for row in cells)] if cells else []


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Join the names that have the same text."""
    names: dict[str, dict[str, None]] = {}
    for name, text in pairs:
        names.setdefault(text, {})[name] = None
    return {text: ", ".join(own) for text, own in names.items()}


def notes(plan: "Plan", rows: Sequence[Sizing]) -> Iterator[str]:
    """Yield the notes on the model, on the rows shown, and on the instance types that have none."""
    yield from plan.notes
    named = []
    for row in rows:
        for note in (note for note in row.warnings if note not in plan.notes):
            if all(note in other.warnings for other in plan.rows if other.instance == row.instance):
                named.append((row.instance, note))
            elif row.recommended:  # The notes on other single rows are in the JSON.
                named.append((name_of(row), note))
    everywhere = ", ".join(dict.fromkeys(row.instance for row in rows))
    for note, names in _grouped(named).items():
        yield note if names == everywhere and "," in names else f"{names}: {note}"
    repeated, fitting = twins(plan), {(row.instance, row.tp_degree) for row in plan.rows if row.fits}
    is_few = len({row.instance for row in plan.rows}) <= _MOST_DETAILED
    served = {instance for instance, _ in fitting}
    failed = [
        row
        for row in plan.rows
        if (row.instance, row.tp_degree) not in fitting and row.instance not in repeated
    ]
    failed = [row for row in failed if is_few or row.instance not in served]
    too_large = [row for row in failed if row.hbm_bytes > row.hbm_capacity_bytes]
    nearest = firsts(
        sorted(too_large, key=lambda row: row.hbm_bytes / row.hbm_capacity_bytes), lambda row: row.instance
    )
    for least in nearest[:_MOST_DETAILED]:
        degrees = sorted({row.tp_degree for row in too_large if row.instance == least.instance})
        needs = f"{in_bytes(least.hbm_bytes)} per core at best, of {in_bytes(least.hbm_capacity_bytes)}"
        yield f"Too large for {least.instance} at TP {', '.join(map(str, degrees))}: {needs}."
    if others := nearest[_MOST_DETAILED:]:
        yield f"Also too large for {', '.join(row.instance for row in others)}."
    for row in firsts(
        (row for row in failed if row.hbm_bytes <= row.hbm_capacity_bytes), lambda row: row.instance
    ):
        yield f"Refused on {row.instance} at TP {row.tp_degree}: {row.warnings[0]}"
    yield from (
        f"{names}: the figures of {other}, and no public price."
        for other, names in _grouped(repeated.items()).items()
    )


def price_notes(rows: Sequence[Sizing]) -> Iterator[str]:
    sources = (
        (row.instance, row.price_source or "none is public, so give one with --prices") for row in rows
    )
    yield from (f"Price of {names}: {source}." for source, names in _grouped(sources).items())


def lines(plan: "Plan", model: str, rivals: Sequence[Rival], everything: bool) -> Iterator[str]:
    rows, (headline, *reasons) = shown(plan, everything), recommendation(plan, rivals)
    yield from (title(plan, model), subtitle(plan), "", headline, *(f"  {reason}" for reason in reasons), "")
    if cells := table(plan, rows, rivals):
        yield from (*columns(cells, TEXT_COLUMNS), "")
    yield from (*notes(plan, rows), *price_notes(rows))
