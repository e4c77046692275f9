"""The cases of `serving.csv` and `training.csv`, through the calculation that `localneuron size` makes."""

import json
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from calibration import saved
from calibration.cases import Case, Kind, Row, rows_of
from localneuron.analysis.sizing.estimates import Serving, Training
from localneuron.analysis.sizing.graphs import Graphs
from localneuron.analysis.sizing.models import read_model
from localneuron.analysis.sizing.quantization import precision_named
from localneuron.compiler.cost import Machine
from localneuron.targets.chips import GiB
from localneuron.targets.instances import INSTANCE_TYPES
from localneuron.targets.model_support import SERVERS

CONFIGS = json.loads(Path(__file__).with_name("decoders.json").read_text())


class Verdict(NamedTuple):
    """Whether a published run fitted in device memory, and the share of that memory that we predict."""

    label: str
    fitted: bool
    share: float


class Figures(NamedTuple):
    cases: list[Case]
    verdicts: list[Verdict]


@cache
def _graphs(model: str) -> Graphs:
    return Graphs(read_model(CONFIGS[model]))


def _bytes(plan: Serving | Training, graphs: Graphs, machine: Machine) -> float:
    return sum(plan.memory(graphs, machine).values())


def _device_ttft(serving: Serving, graphs: Graphs, machine: Machine) -> float:
    return serving.prefill(graphs, machine).device_seconds(machine)


def _device_tpot(serving: Serving, graphs: Graphs, machine: Machine) -> float:
    return serving.decode(graphs, machine).device_seconds(machine)


def _figures(
    row: Row, plan: Serving | Training, label: str, times: list[tuple[Kind, str, partial]]
) -> Figures:
    graphs, machine = _graphs(row["model"]), Machine.of(INSTANCE_TYPES[row["instance"]])
    label = f"{row['model']} tp{row['tp']} x{row['batch']} {label}"
    case = partial(Case, family=row["family"], label=label, instance=row["instance"])
    cases = [
        case(kind, measured=float(row[column]) / 1e3, model=partial(model, graphs))
        for kind, column, model in times
        if row[column]
    ]
    if row["gib_per_core"]:
        kind = Kind.SERVING_MEMORY if isinstance(plan, Serving) else Kind.TRAINING_MEMORY
        cases.append(
            case(kind, measured=float(row["gib_per_core"]) * GiB, model=partial(_bytes, plan, graphs))
        )
    for each in cases:
        each.predicted()  # Records the graphs now, so that they are saved.
    if not row["fits"]:
        return Figures(cases, [])
    share = _bytes(plan, graphs, machine) / machine.instance.chip.bank_bytes
    return Figures(cases, [Verdict(f"{label} on {row['instance']}", row["fits"] == "yes", share)])


def served(row: Row) -> Figures:
    degree, batch, length = (int(row[name]) for name in ("tp", "batch", "seq_len"))
    prompt, output = int(row["prompt_len"] or length), int(row["output_len"] or 0)
    padding = SERVERS[row["stack"].partition(",")[0]]
    precision, together = precision_named(row["weights"]), int(row["prefill_batch"])
    plan = Serving(degree, precision, batch, length, prompt, output, together, padding=padding)
    # A profile times the device alone.
    ttft, tpot = (
        (_device_ttft, _device_tpot)
        if row["timed"] == "device"
        else (Serving.ttft_seconds, Serving.tpot_seconds)
    )
    times = [(Kind.TTFT, "ttft_ms", partial(ttft, plan)), (Kind.TPOT, "tpot_ms", partial(tpot, plan))]
    return _figures(row, plan, f"{prompt}/{length} {row['stack']}", times)


def trained(row: Row) -> Figures:
    degree, stages, batch, length = (int(row[name]) for name in ("tp", "pp", "batch", "seq_len"))
    copies = int(row["nodes"]) * INSTANCE_TYPES[row["instance"]].cores // (degree * stages)
    rank = int(row["lora_rank"] or 0)
    plan = Training(degree, precision_named("bf16"), batch, length, stages, copies, row["recompute"], rank)
    step = partial(plan.step_seconds, micro_batches=int(row["global_batch"]) // (batch * copies))
    label = f"{length} {'LoRA, ' * bool(rank)}recompute {row['recompute']}"
    return _figures(row, plan, label, [(Kind.TRAINING, "step_ms", step)])


def figures() -> Iterator[Figures]:
    rows = [(served, row) for row in rows_of("serving.csv")] + [
        (trained, row) for row in rows_of("training.csv")
    ]
    for model, config in CONFIGS.items():
        own = [partial(read, row) for read, row in rows if row["model"] == model]
        key = config, [each.args for each in own]
        yield from saved.fused(key, lambda own=own: [each() for each in own])
