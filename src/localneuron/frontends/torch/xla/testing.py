"""`torch_xla.test.test_utils`: progress lines, TensorBoard summaries and `unittest` decorators."""

import multiprocessing
import unittest
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import wraps
from typing import Any

from localneuron.frontends.torch.xla import metrics, world


def now(format: str = "%H:%M:%S") -> str:
    return datetime.now().strftime(format)


def get_summary_writer(logdir: str | None) -> Any:
    """Return a TensorBoard writer, or None without a folder. It needs the `tensorboard` package."""
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(log_dir=logdir)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        scalars |= {f"{name}__Value": metrics.counter_value(name) for name in metrics.counter_names()}
        for name in metrics.metric_names():
            count, total, _ = metrics.metric_data(name) or (0, 0.0, ())
            scalars |= {f"{name}__TotalSamples": count, f"{name}__Accumulator": total}
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def _print_update(kind: str, device: Any, fields: Mapping[str, Any]) -> None:
    shown = [f"{name}={value}" for name, value in fields.items() if value is not None]
    print("|", kind, f"Device={device}/{world.global_ordinal()}", *shown, f"Time={now()}", flush=True)


def print_training_update(
    device: Any,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = {"Loss": f"{loss:.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, {"Epoch": epoch, "Step": step, **figures})
    write_to_summary(summary_writer, None, {"examples/sec": rate, "average_examples/sec": global_rate})


def print_test_update(
    device: Any, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, {"Step": step, "Epoch": epoch, "Accuracy": shown})


def skipIfCUDA(reason: str) -> Callable[[Any], Any]:
    """Skip nothing, because the device is never a GPU."""
    return unittest.skipIf(False, reason)


def mp_test(func: Callable[..., Any]) -> Callable[..., int | None]:
    """Run `func` in a child process, and return its exit status. A test case fails unless that is 0."""

    @wraps(func)
    def in_child(*args: Any, **kwargs: Any) -> int | None:
        child = multiprocessing.Process(target=func, args=args, kwargs=kwargs)
        child.start()
        child.join()
        if args and isinstance(args[0], unittest.TestCase):
            args[0].assertEqual(child.exitcode, 0)
        return child.exitcode

    return in_child
