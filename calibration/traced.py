"""The cases of `published.csv`: traced models, their training, and collectives."""

import re
from collections.abc import Iterator
from functools import partial

from calibration import subjects
from calibration.cases import Case, Kind, Model, Row, rows_of
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.stages import Collective
from localneuron.compiler.cost.timing import (
    collective_seconds,
    host_seconds,
    queued_seconds,
    retraced_seconds,
    streamed_seconds,
    time_stages,
)
from localneuron.targets.instances import INSTANCE_TYPES

_BERTS = "bert", "albert", "distilbert", "electra", "roberta", "xlm"
_QUEUED = 1.5  # Calls in flight for each core, above which the published latency includes waiting.
_CLIP_CAPTION = 77
_ADAM_PASSES = 7  # It reads a weight, its gradient and two moments, and writes all but the gradient.


def _family(row: Row) -> str:
    return "bert" if row["family"].startswith(_BERTS) else re.split(r"[\d-]", row["family"])[0]


def _calls(*parts: tuple[float, subjects.Call], are_queued: bool = False) -> Model:
    def seconds(machine: Machine) -> float:
        device = sum(count * time_stages(call.workload, machine).seconds for count, call in parts)
        host = sum(count * host_seconds(call.host_bytes, machine) for count, call in parts)
        return queued_seconds(device, host) if are_queued else device + host

    return seconds


def _inference(row: Row) -> Case:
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
    elif family == "perceiver":
        parts = [(1, call(row["model"].rpartition("-")[2]))]
    else:
        parts = [(1, call("".join(re.findall(r"AutoModel\w*", row["task"]))))]
    kind, model = Kind.GENERATION if family == "t5" else Kind.CALL, _calls(*parts, are_queued=are_queued)
    return Case(kind, _family(row), f"{row['model']} x{batch}", instance, measured, model)


def _training(row: Row) -> Case:
    """One optimizer step of data-parallel training."""
    family, batch, cores, sequences = (
        row["family"],
        *(int(row[x]) for x in ("batch", "cores", "global_batch")),
    )
    length = _CLIP_CAPTION if family == "clip-base" else int(row["seq_len"] or 0)
    dtype, variant = "bfloat16" if "+SR" in row["autocast"] else "float32", "conv" * (family == "perceiver")
    call = subjects.call(family, variant, batch, length, row["instance"], trained_in=dtype)
    step, exchange = (
        _calls((1, call._replace(host_bytes=0))),
        Collective("all_reduce", call.trained_bytes, cores),
    )

    def seconds(machine: Machine) -> float:
        micro_batch = step(machine) + streamed_seconds(call.trained_bytes, machine)  # To add up gradients.
        micro_batch = retraced_seconds(micro_batch, call.projections, machine)
        update = streamed_seconds(_ADAM_PASSES * call.trained_bytes, machine)
        return sequences // (batch * cores) * micro_batch + collective_seconds(exchange, machine) + update

    label = f"{row['model']} x{batch} {row['dtype'] or row['autocast']} on {cores} cores"
    return Case(
        Kind.TRAINING, _family(row), label, row["instance"], sequences / float(row["throughput"]), seconds
    )


def _collective(row: Row) -> Case:
    collective = Collective(row["task"], int(row["input_len"]), int(row["cores"]))
    is_launched = "older sample" in row["notes"]  # That nccom-test timed whole executions.

    def seconds(machine: Machine) -> float:
        return collective_seconds(collective, machine) + is_launched * machine.calibration.execution_seconds

    label = f"{collective.op} of {collective.nbytes} bytes on {collective.ranks} ranks"
    return Case(Kind.COLLECTIVE, "nccom", label, "trn1.32xlarge", float(row["latency_p50_ms"]) / 1e3, seconds)


def case_of(row: Row) -> Case:
    return {"inference": _inference, "training": _training, "collective": _collective}[row["kind"]](row)


def cases() -> Iterator[Case]:
    return map(case_of, rows_of("published.csv"))
