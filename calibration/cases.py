"""Pair each published figure with what the cost model computes for it."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from calibration import subjects
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.stages import Collective
from localneuron.compiler.cost.timing import collective_seconds, host_seconds, queued_seconds, time_stages
from localneuron.targets.calibration import Calibration
from localneuron.targets.instances import INSTANCE_TYPES

Row = dict[str, str]
Model = Callable[[Machine], float]  # Seconds.

HELD_OUT = ("BERT-like", "ResNet", "Llama", "T5", "CLIP", "Perceiver")
TRAINING, INF1, TRN2, COLLECTIVES = "Training", "Inf1", "Trn2", "Collectives"
_GROUPS = {"resnet": "ResNet", "llama": "Llama", "t5": "T5", "clip": "CLIP", "perceiver": "Perceiver"}
_QUEUED = 1.5  # Calls in flight for each core, above which the published latency includes waiting.
_CLIP_CAPTION = 77
_PARAMETERS = {"bert-large": 335e6, "clip-base": 151e6, "perceiver": 49e6}


class Case(NamedTuple):
    group: str
    label: str
    instance: str
    measured: float  # Seconds.
    model: Model

    def predicted(self, calibration: Calibration) -> float:
        instance = INSTANCE_TYPES[self.instance]
        return self.model(Machine(instance, instance.chip.lnc_sizes[0], calibration))


def _calls(*parts: tuple[float, subjects.Call], are_queued: bool = False) -> Model:
    def seconds(machine: Machine) -> float:
        device = sum(count * time_stages(call.workload, machine).seconds for count, call in parts)
        host = sum(count * host_seconds(call.host_bytes, machine) for count, call in parts)
        return queued_seconds(device, host) if are_queued else device + host

    return seconds


def _traced(row: Row) -> Iterator[tuple[str, float, Model]]:
    family, batch, instance = row["family"], int(row["batch"]), row["instance"]
    flags = "--auto-cast=none" if row["autocast"] == "None" else ""
    call = partial(
        subjects.call, family, batch=batch, length=int(row["seq_len"] or 0), instance=instance, flags=flags
    )
    measured, cores = float(row["latency_p50_ms"]) / 1e3, int(row["cores"] or INSTANCE_TYPES[instance].cores)
    if are_queued := float(row["requests_in_flight"] or 0) > _QUEUED * cores:
        measured = cores * batch / float(row["throughput"])
    if family == "t5":
        # The published figure is a whole generation's time, over its input and output tokens.
        given, made = int(row["input_len"]), int(row["output_len"])
        parts = [(1 / (given + made), call("encoder")), (made / (given + made), call("step"))]
    elif "multimodal" in row["model"]:
        parts = [(1, call("encoder")), (subjects.PERCEIVER_CHUNKS, call("chunk"))]
    else:
        parts = [(1, call(row["model"].rpartition("-")[2] if family == "perceiver" else ""))]
    yield "", measured, _calls(*parts, are_queued=are_queued)


def _served(row: Row) -> Iterator[tuple[str, float, Model]]:
    batch, length, prompt, degree = (int(row[name]) for name in ("batch", "seq_len", "input_len", "cores"))
    job, machine = (
        partial(subjects.decoder_job, row["model"], batch),
        Machine.of(INSTANCE_TYPES[row["instance"]]),
    )
    dtype = row["weight_dtype"] or "bf16"
    first, later = job(prompt, prompt, dtype), job(length, length, dtype)
    prefill_graph, layers = first.prefill_graph(degree, machine), first.config.layers
    yield (
        f" first token of {prompt}",
        float(row["ttft_p50_ms"]) / 1e3,
        lambda machine: prefill_graph.call_seconds(layers, machine) * first.prefill_calls,
    )
    model = partial(later.decode_graph(degree, machine).call_seconds, layers)
    yield f" later token of {length}", float(row["tpot_p50_ms"]) / 1e3, model


def _training_row(row: Row) -> Iterator[tuple[str, float, Model]]:
    """The seconds of one optimizer step."""
    family, batch, cores = row["family"], int(row["batch"]), int(row["cores"])
    degrees = {name: int(size) for name, size in re.findall(r"(TP|PP)=(\d+)", row["mode"])}
    degree, stages = degrees.get("TP", 1), degrees.get("PP", 1)
    copies, length = cores // (degree * stages), int(row["seq_len"] or 0)
    turns = int(row["global_batch"]) // (batch * copies)
    if family.startswith("llama") and length:
        job = subjects.decoder_job(row["model"], batch, length, length, "bf16")
        graph, layers = (
            job.training_graph(degree, Machine.of(INSTANCE_TYPES[row["instance"]])),
            job.config.layers // stages,
        )
        step, gradient_bytes = partial(graph.device_seconds, layers), 2 * graph.footprint(layers).weights
    elif family in _PARAMETERS:
        dtype, variant = "bf16" if "+SR" in row["autocast"] else "fp32", "conv" * (family == "perceiver")
        length = _CLIP_CAPTION if family == "clip-base" else length
        call = subjects.call(family, variant, batch, length, row["instance"], trained_in=dtype)
        step = _calls((1, call._replace(host_bytes=0)))
        gradient_bytes = int(_PARAMETERS[family]) * (2 if dtype == "bf16" else 4)
    else:
        return  # Its sequence length is not published.
    exchange = Collective("all_reduce", gradient_bytes, copies, degree)
    yield (
        f" {row['dtype'] or row['autocast']} on {cores} cores",
        int(row["global_batch"]) / float(row["throughput"]),
        lambda machine: (turns + stages - 1) * step(machine) + collective_seconds(exchange, machine),
    )


def _exchanged(row: Row) -> Iterator[tuple[str, float, Model]]:
    collective = Collective(row["task"], int(row["input_len"]), int(row["cores"]))
    label = f" {collective.op} of {collective.nbytes} bytes on {collective.ranks} ranks"
    yield label, float(row["latency_p50_ms"]) / 1e3, partial(collective_seconds, collective)


def group_of(row: Row) -> str:
    if row["kind"] != "inference":
        return TRAINING if row["kind"] == "training" else COLLECTIVES
    if row["instance"].startswith(("inf1", "trn2")):
        return row["instance"][:4].title()
    return next((group for prefix, group in _GROUPS.items() if row["family"].startswith(prefix)), "BERT-like")


def rows() -> list[Row]:
    """Inf1's pipelines over many cores are not modelled."""
    with open(Path(__file__).with_name("published.csv"), newline="") as file:
        return [
            row
            for row in csv.DictReader(file)
            if "suspect" not in row["notes"] and "pipeline" not in row["mode"]
        ]


def cases_of(row: Row) -> Iterator[Case]:
    figures = {"training": _training_row, "collective": _exchanged}.get(
        row["kind"], _served if row["ttft_p50_ms"] else _traced
    )
    instance = row["instance"] or "trn1.32xlarge"
    for detail, measured, model in figures(row):
        label = f"{row['model']}{f' x{batch}' if (batch := row['batch']) else ''}{detail}"
        yield Case(group_of(row), label, instance, measured, model)
