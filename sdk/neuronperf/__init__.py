from localneuron.libraries.neuronperf import VERSION as __version__
from localneuron.libraries.neuronperf.benchmarking import benchmark
from localneuron.libraries.neuronperf.compiling import compile
from localneuron.libraries.neuronperf.metrics import (
    BaseEvalMetric,
    list_metrics,
    register_metric,
    register_metric_from_existing,
)
from localneuron.libraries.neuronperf.reporting import (
    CSV_COLS,
    PRINT_COLS,
    get_reports,
    print_reports,
    write_csv,
    write_json,
)
from neuronperf import cpu, model_index, torch

__all__ = [
    "CSV_COLS",
    "PRINT_COLS",
    "BaseEvalMetric",
    "__version__",
    "benchmark",
    "compile",
    "cpu",
    "get_reports",
    "list_metrics",
    "model_index",
    "print_reports",
    "register_metric",
    "register_metric_from_existing",
    "torch",
    "write_csv",
    "write_json",
]
