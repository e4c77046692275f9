"""BytePS's callbacks for `fit`. They work with Keras 2 and with Keras 3."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from localneuron import differences
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.tensorflow import ops
from localneuron.libraries.byteps.worker import basics

_SESSIONS = differences.NotBuilt(
    "BytePS's Keras callbacks with eager execution disabled",
    "They need eager execution, as Keras 3 does.",
)

Logs = dict[str, Any] | None


class _Callback(tf.keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise _SESSIONS.error(
                "BytePS's Keras callbacks are not built for sessions",
                cause="eager execution is disabled",
                fix="Leave it enabled.",
            )


class BroadcastGlobalVariablesCallback(_Callback):
    """Broadcasts the model's and the optimizer's variables after the first batch, when they all exist."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self.broadcast_done:
            state = self.model.optimizer.variables
            ops.broadcast_variables(
                [*self.model.weights, *(state() if callable(state) else state)], self.root_rank
            )
            self.broadcast_done = True


class MetricAverageCallback(_Callback):
    """Averages an epoch's metrics over the ranks, for the callbacks that come after it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs:
            names = sorted(logs)
            values = (np.asarray(logs[name], np.float64) for name in names)
            averages = ops.exchange("Metric", Kind.SUM, True, *values)
            logs.update(zip(names, (x if x.ndim else x.item() for x in averages), strict=True))


class LearningRateScheduleCallback(_Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until `end_epoch`.

    Without `staircase` it does so before every batch, and `epoch` has a fraction.
    """

    def __init__(
        self,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        initial_lr: float | None = None,
    ) -> None:
        super().__init__()
        self.multiplier = multiplier if callable(multiplier) else lambda epoch: multiplier
        self.staircase = staircase or not callable(multiplier)
        self.start_epoch, self.end_epoch, self.current_epoch = start_epoch, end_epoch, 0
        self.momentum_correction, self.initial_lr = momentum_correction, initial_lr
        self.steps_per_epoch = steps_per_epoch or 0

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.initial_lr is None:
            self.initial_lr = self._rate()
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError(
                f"The steps of an epoch are unknown: give {type(self).__name__} steps_per_epoch."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch, optimizer = self.current_epoch, self.model.optimizer
        has_ended = self.end_epoch is not None and epoch >= self.end_epoch
        if epoch < self.start_epoch or has_ended or (self.staircase and batch):
            return
        assert self.initial_lr is not None
        old = self._rate()
        new = self.initial_lr * self.multiplier(
            epoch if self.staircase else epoch + batch / self.steps_per_epoch
        )
        optimizer.learning_rate.assign(new)
        # A velocity holds the old rate. Scaling it corrects the momentum, which is a constant of the graph.
        for velocity in _velocities(optimizer) if self.momentum_correction and old else ():
            velocity.assign(velocity * (new / old))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()


def _velocities(optimizer: Any) -> list[Any]:
    if not hasattr(optimizer, "momentum"):
        return []
    if hasattr(optimizer, "get_slot_names"):  # One of Keras 2's legacy optimizers.
        return [x for x in optimizer.variables() if x.name.endswith("/momentum:0")]
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [x for x in found if x is not None]


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate linearly from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
        initial_lr: float | None = None,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / self.steps_per_epoch) / warmup_epochs
            return done + (1 - done) / basics.size()

        super().__init__(
            multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch, initial_lr
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch:
            print(f"\nEpoch {epoch + 1}: finished gradual learning rate warmup to {self._rate():g}.")
