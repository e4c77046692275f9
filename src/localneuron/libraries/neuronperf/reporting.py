"""Turn timers into reports, and reports into a table, CSV or JSON."""

import csv
import io
import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from localneuron.files import write_text
from localneuron.libraries.neuronperf.runner import PHASES, DeviceWork, Outcome
from localneuron.runtime_log import printable
from localneuron.simulations import current_simulation
from localneuron.targets.prices import ON_DEMAND

Report = dict[str, Any]

_PERCENTILES = (0, 50, 90, 95, 99, 100)
PRINT_COLS = [
    *"throughput_avg latency_ms_p50 latency_ms_p99 n_models pipeline_size workers_per_model".split(),
    *"batch_size model_filename predicted_throughput predicted_latency_ms".split(),
]
CSV_COLS = [
    *"model_name n_models workers_per_model pipeline_size batch_size throughput_avg throughput_peak".split(),
    *(f"latency_ms_p{p}" for p in _PERCENTILES),
    *"cpu_avg_percent cpu_percent_p50 mem_avg_percent mem_percent_p50 e2e_avg_ms infer_avg_ms".split(),
    *"total_infs total_s performance_level model_filename device_type instance_type cost_per_1m_inf".split(),
    *"measured_on host_models predicted_throughput predicted_latency_ms predicted_device_ms".split(),
    "predicted_cost_per_1m_inf",
]


def _cost(usd_per_hour: float | None, throughput: float) -> float | None:
    return usd_per_hour / 3600 / throughput * 1e6 if usd_per_hour and throughput else None


def _measured(outcomes: Sequence[Outcome], config: Report) -> Report:
    def joined(phase: str, what: str = "seconds") -> np.ndarray:
        return np.concatenate([getattr(t[phase], what) for outcome in outcomes for t in outcome.timers])

    latencies, ends, batch = joined("e2e") * 1e3, joined("e2e", "ends"), config["batch_size"]
    start = (joined("worker", "ends") - joined("worker")).min()
    seconds = ends.max() - start
    # Samples in each second. The first and the last are left out, and a shorter run has only its mean.
    windows = np.bincount((ends - start).astype(int))[1:-1] * batch
    mean = windows.mean() if windows.sum() >= 10 * batch else len(ends) * batch / seconds
    report = {
        "throughput_avg": mean,
        "throughput_peak": max(windows.max(initial=0), mean),
        "latency_ms_avg": latencies.mean(),
        **{f"latency_ms_p{p}": np.percentile(latencies, p) for p in _PERCENTILES},
        "total_infs": len(ends) * batch,
        "total_s": seconds,
        "worker_avg_s": joined("worker").mean(),
        "cost_per_1m_inf": _cost(config["cost_per_hour"], mean),
    }
    times = {phase: joined(phase) for phase in PHASES if phase != "worker"}
    return report | {
        f"{phase}_avg_ms": 1e3 * each.mean() if each.size else 0.0 for phase, each in times.items()
    }


def _predicted(work: DeviceWork, config: Report) -> Report:
    """Predict the device's figures. With several workers, transfers overlap with execution."""
    workers, here = config["workers_per_model"], current_simulation().instance.type
    interval = max(work.device, work.host, (work.device + work.host) / workers)
    throughput = config["n_models"] * config["batch_size"] / interval
    return {
        "predicted_throughput": throughput,
        "predicted_latency_ms": 1e3 * workers * interval,
        "predicted_device_ms": 1e3 * work.device,
        "predicted_cost_per_1m_inf": _cost(
            config["cost_per_hour"] or ON_DEMAND.get(here.name, [None])[0], throughput
        ),
    }


def _report(result: Report) -> Report:
    config, outcomes = result["config"], result["outcomes"]
    report = dict.fromkeys(CSV_COLS) | config | {"measured_on": "host", "host_models": result["host_models"]}
    if config["device_type"] == "neuron":
        report["instance_type"] = current_simulation().instance.type.name
    if not any(timers["e2e"].ends for outcome in outcomes for timers in outcome.timers):
        return report | {"status": "error", "error": result["error"] or "There was no input to run."}
    figures = _measured(outcomes, config) | (_predicted(outcomes[0].work, config) if outcomes[0].work else {})
    for name, shares in zip(("cpu", "mem"), np.transpose(result["host"]), strict=True):
        figures |= {f"{name}_avg_percent": shares.mean(), f"{name}_percent_p50": np.median(shares)}
    for key, value in figures.items():
        # A small model's costs and times would round to nothing.
        digits = 6 if "cost" in key or key == "predicted_device_ms" else 3
        report[key] = value if value is None or isinstance(value, int) else round(float(value), digits)
    records = outcomes[0].records
    scores = {name: each.aggregate([r[name] for r in records]) for name, each in result["metrics"].items()}
    return report | scores | {"status": "finished"} | ({"eval_metrics": scores} if scores else {})


def get_reports(results: Iterable[Report]) -> list[Report]:
    """Convert what `benchmark` returns with `return_timers=True`. Reports pass through unchanged."""
    listed = [results] if isinstance(results, dict) else results
    return [_report(each) if "outcomes" in each else each for each in listed]


def _with_scores(columns: Sequence[str], reports: Sequence[Report]) -> list[str]:
    return list(dict.fromkeys([*columns, *(name for r in reports for name in r.get("eval_metrics", ()))]))


def print_reports(
    reports: Iterable[Report],
    cols: Sequence[str] | None = None,
    sort_by: str = "throughput_peak",
    reverse: bool = False,
) -> None:
    listed = get_reports(reports)
    listed.sort(
        key=lambda report: (report.get(sort_by) is not None, report.get(sort_by) or 0), reverse=reverse
    )
    names = list(cols or _with_scores(PRINT_COLS, listed))
    rows = [names, *([printable(str(report.get(name))) for name in names] for report in listed)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(" ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if any(report.get("device_type") == "neuron" for report in listed):
        print(
            "[localneuron] Only the predicted_* columns are the device's. The rest is measured on this host."
        )


def _write(reports: Sequence[Report], filename: str | None, suffix: str, text: str) -> str:
    name = re.sub(r"[^\w.-]", "_", str(reports[0].get("model_name") or "model") if reports else "model")[:100]
    filename = str(filename or f"{name}.results-{time.strftime('%Y%m%d-%H%M%S')}{suffix}")
    write_text(filename, text)
    return filename


def _cell(value: Any) -> Any:
    """Quote text that a spreadsheet would take for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def write_csv(
    reports: Iterable[Report], filename: str | None = None, cols: Sequence[str] | None = None
) -> str:
    listed, stream = get_reports(reports), io.StringIO()
    names = list(cols or _with_scores(CSV_COLS, listed))
    rows: list[Sequence[Any]] = [names, *([report.get(name) for name in names] for report in listed)]
    csv.writer(stream).writerows(map(_cell, row) for row in rows)
    return _write(listed, filename, ".csv", stream.getvalue())


def write_json(reports: Iterable[Report], filename: str | None = None) -> str:
    listed = get_reports(reports)
    text = json.dumps(listed, indent=2, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return _write(listed, filename, ".json", text)
