"""The model's name, and one record of metrics for each graph that `torch.compile` has compiled."""

import atexit
import csv
import io
import os
from dataclasses import astuple, dataclass, fields
from functools import cache

import torch

from localneuron import differences
from localneuron.files import atomic_write, make_folder
from localneuron.frontends.torch.native import devices
from localneuron.settings import torch_compile

differences.Harmless(
    "The times of `get_dynamo_metrics` are those of localneuron's compiler, which takes seconds where AWS's "
    "takes minutes."
)


@dataclass
class NeuronCompilationMetrics:
    graph_id: str
    graph_name: str
    model_name: str
    has_collectives: bool
    graph_node_count: int
    timestamp: str
    torch_neuronx_fx_passes_us: int
    torch_neuronx_lower_us: int
    torch_neuronx_compile_us: int


class _Process:
    model_name = "model_default"


_records: list[NeuronCompilationMetrics] = []


def set_model_name(name: str) -> None:
    """Name the graphs that are compiled from now on."""
    _Process.model_name = name


def get_model_name() -> str:
    return _Process.model_name


def get_rank() -> int:
    """Return the process's rank, or outside a process group the current device."""
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else devices.current_device()


def get_dynamo_metrics() -> list[NeuronCompilationMetrics]:
    return list(_records)


def reset_dynamo_metrics() -> None:
    _records.clear()


def add(record: NeuronCompilationMetrics) -> None:
    _records.append(record)
    if "graph_stats" in torch_compile.METRIC_TABLES.get():
        _table(os.getpid()).append(record)


@cache
def _table(pid: int) -> list[NeuronCompilationMetrics]:
    """Return the rows of `graph_stats`, which are written when the process exits."""
    rows: list[NeuronCompilationMetrics] = []
    path = make_folder(torch_compile.METRICS_DIR.get()).absolute() / f"neuron_metric_graph_stats_{pid}.csv"

    def as_text(value: object) -> object:
        """Keep a spreadsheet from taking a model's name for a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    def write() -> None:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(field.name for field in fields(NeuronCompilationMetrics))
        writer.writerows(map(as_text, astuple(row)) for row in rows)
        with atomic_write(path) as file:
            file.write(text.getvalue().encode())

    atexit.register(write)
    return rows
