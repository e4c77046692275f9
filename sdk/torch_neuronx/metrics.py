from localneuron.frontends.torch.native.metrics import (
    clear_all,
    clear_counters,
    clear_metrics,
    get_counter_names,
    get_counter_value,
    get_metric_data,
    get_metric_names,
    get_metrics_dict,
    is_enabled,
    report,
    report_filtered,
    set_enabled,
)

__all__ = [
    "clear_all",
    "clear_counters",
    "clear_metrics",
    "get_counter_names",
    "get_counter_value",
    "get_metric_data",
    "get_metric_names",
    "get_metrics_dict",
    "is_enabled",
    "report",
    "report_filtered",
    "set_enabled",
]
