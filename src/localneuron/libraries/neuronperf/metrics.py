"""The metrics of `evaluate`. Each processes one batch at a time, and then aggregates the results."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from localneuron.errors import InputError


class BaseEvalMetric:
    def process_record(self, output: Any, target: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define process_record")

    def aggregate(self, metrics: Iterable[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define aggregate")


def _array(value: Any) -> np.ndarray:
    """Convert a model's output to an array. Of several outputs, take the logits or the first."""
    if isinstance(value, dict):
        value = value.get("logits", next(iter(value.values())))
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        value = value[0]
    return np.asarray(value.detach().double().cpu() if hasattr(value, "detach") else value, np.float64)


def _mismatch(output: np.ndarray, target: np.ndarray) -> InputError:
    cause = f"the model gave shape {list(output.shape)}, and the target has {list(target.shape)}"
    return InputError("The output and the target do not match", cause=cause)


class _ClassificationMetric(BaseEvalMetric):
    """A metric on class scores, or on one probability or label for each sample."""

    def __init__(self, score: str) -> None:
        self._score = score

    def process_record(self, output: Any, target: Any) -> np.ndarray:
        scores, labels = _array(output), _array(target).reshape(-1)
        if scores.size % labels.size:
            raise _mismatch(scores, labels)
        rows = scores.reshape(labels.size, -1)
        return np.stack([rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].round(), labels])

    def aggregate(self, metrics: Iterable[np.ndarray]) -> float:
        """Score class 1 if there are two classes, and else take the macro average."""
        said, true = np.concatenate(list(metrics), axis=1)
        if self._score == "accuracy":
            return float(np.mean(said == true))
        classes, scores = set(np.union1d(said, true)), []
        for label in classes if classes - {0, 1} else [1]:
            hits, claimed, present = (
                np.sum(x) for x in ((said == label) & (true == label), said == label, true == label)
            )
            whole = {"precision": claimed, "recall": present, "f1": (claimed + present) / 2}[self._score]
            scores.append(hits / whole if whole else 0.0)
        return float(np.mean(scores))


class _TopK(BaseEvalMetric):
    def __init__(self, k: int = 5) -> None:
        self._k = k

    def process_record(self, output: Any, target: Any) -> np.ndarray:
        scores, labels = _array(output), _array(target).reshape(-1, 1)
        if scores.size % labels.size:
            raise _mismatch(scores, labels)
        return (np.argsort(-scores.reshape(labels.size, -1), kind="stable")[:, : self._k] == labels).any(1)

    def aggregate(self, metrics: Iterable[np.ndarray]) -> float:
        return float(np.concatenate(list(metrics)).mean())


class _MeanError(BaseEvalMetric):
    def __init__(self, power: int, root: int = 1) -> None:
        self._power, self._root = power, root

    def process_record(self, output: Any, target: Any) -> tuple[float, int]:
        got, wanted = _array(output), _array(target)
        if got.size != wanted.size:
            raise _mismatch(got, wanted)
        return float(np.sum(np.abs(got.reshape(-1) - wanted.reshape(-1)) ** self._power)), got.size

    def aggregate(self, metrics: Iterable[tuple[float, int]]) -> float:
        total, count = np.sum(list(metrics), axis=0)
        return float((total / count) ** (1 / self._root))


_METRICS: dict[str, Callable[..., Any]] = {
    **{name: partial(_ClassificationMetric, name) for name in ("accuracy", "precision", "recall", "f1")},
    "topk": _TopK,
    "mean_absolute_error": partial(_MeanError, 1),
    "mean_squared_error": partial(_MeanError, 2),
    "root_mean_squared_error": partial(_MeanError, 2, 2),
}


def list_metrics() -> list[str]:
    return list(_METRICS)


def _named(name: str) -> Callable[..., Any]:
    for known, make in _METRICS.items():
        if known.lower().replace("_", "") == str(name).lower().replace("_", ""):
            return make
    raise InputError(f"Unknown metric {name!r}", cause=f"there are {', '.join(_METRICS)}")


def register_metric(metric_name: str, metric_class: Callable[..., Any]) -> None:
    _METRICS[metric_name] = metric_class


def register_metric_from_existing(existing_metric_name: str, new_metric_name: str, **kwargs: Any) -> None:
    _METRICS[new_metric_name] = partial(_named(existing_metric_name), **kwargs)


def instances(names: str | Sequence[str] | None) -> dict[str, Any]:
    return {name: _named(name)() for name in ([names] if isinstance(names, str) else names or ())}
