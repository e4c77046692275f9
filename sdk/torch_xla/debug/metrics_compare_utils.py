from localneuron.frontends.torch.xla.metrics import (
    compare_metrics,
    get_data_points_from_metrics_reports,
    parse_metrics_report,
)

__all__ = ["compare_metrics", "get_data_points_from_metrics_reports", "parse_metrics_report"]
