"""`DistributedOptimizer`: any optimizer, stepping on gradients that are averaged over the ranks."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from localneuron import differences
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.torch import compression as compressions
from localneuron.libraries.byteps.torch.compression import Compression
from localneuron.libraries.byteps.torch.gradients import Gradients, declare_in_order, has_peers, unique_name
from localneuron.libraries.byteps.torch.ops import push_pull
from localneuron.libraries.byteps.torch.pending import PendingTensor, check
from localneuron.libraries.byteps.worker import basics

differences.Harmless("An asynchronous total starts from rank 0's weights.", "real library")


@contextmanager
def exchanging_changes(named: Sequence[tuple[str, Tensor]]) -> Iterator[None]:
    """Make the step in this block asynchronous: push its change, and pull the servers' weights."""
    seeded = basics.engine().seeded
    named = [(f"AsyncParam.{name}", parameter) for name, parameter in named if parameter.requires_grad]
    before = [parameter.detach().clone() for _, parameter in named]
    yield
    started = []
    with torch.no_grad():
        for index, ((name, parameter), old) in enumerate(zip(named, before, strict=True)):
            if name not in seeded:
                check(parameter, Kind.SUM)
                seeded.add(name)
                started.append(PendingTensor(old, old, name, Kind.SEED, priority=-index))
            started.append(PendingTensor(parameter - old, parameter, name, Kind.ADD, priority=-index))
        for pending in started:
            pending.wait()


Closure = Callable[[], Any]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    compression_params: Mapping[str, Any] | None = None,
) -> Any:
    """Return an instance of a subclass of the optimizer's class, which shares its groups and state."""
    return wrap(
        Distributed, optimizer, named_parameters, compression, backward_passes_per_step, compression_params
    )


def wrap(mixin: type["Distributed"], optimizer: Optimizer, *arguments: Any) -> Any:
    if isinstance(optimizer, Distributed) or not isinstance(optimizer, Optimizer):
        raise ValueError(f"Expected a torch optimizer that is not distributed yet, not {type(optimizer)}.")
    wrapped: Any = object.__new__(type(type(optimizer).__name__, (mixin, type(optimizer)), {}))
    # A scheduler may have put its own `step` on the instance, which would hide ours.
    vars(wrapped).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    wrapped._distribute(optimizer, *arguments)
    return wrapped


def _checked_names(named_parameters: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    named = list(named_parameters or ())
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in named):
        raise ValueError(
            "named_parameters should be a sequence of tuples (name, parameter), "
            "usually produced by model.named_parameters()."
        )
    if repeated := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise ValueError(
            f"Parameter names in named_parameters must be unique. Found duplicates: {', '.join(repeated)}"
        )
    return {parameter: name for name, parameter in named}


class Distributed(Optimizer):
    """The mixin that `DistributedOptimizer` puts before the optimizer's own class."""

    def _distribute(
        self,
        original: Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]] | None,
        compression: Any,
        passes: int,
        compression_params: Mapping[str, Any] | None,
    ) -> None:
        self._original, self._given_names = original, _checked_names(named_parameters)
        compression, self._adds_momentum = compressions.from_params(compression_params or {}, compression)
        if self._adds_momentum and not isinstance(self, torch.optim.SGD):
            raise ValueError("momentum='nesterov' takes over the momentum of torch.optim.SGD, and needs it.")
        self._gradients = Gradients(compression)
        self._gradients.before_sending = partial(Distributed._before_sending, weakref.proxy(self))
        self._group_of: dict[Tensor, int] = {}
        self._synchronizes = True
        self.set_backward_passes_per_step(passes)
        job = basics.engine().place.job
        self._is_async = job.is_async
        if self._is_async:
            if job.workers < 2:
                raise AssertionError("Async is only valid for distributed training")
            if compression is not Compression.none or self._adds_momentum:
                warnings.warn("Compression has no effect in asynchronous training.", stacklevel=4)
            print("BytePS: enable asynchronous training")
        declare_in_order(name for name, _ in self._watch())

    def _watch(self) -> list[tuple[str, Tensor]]:
        """Hook the parameters. This runs at each step, as groups can be added and parameters unfrozen."""
        self._group_of = {p: index for index, group in enumerate(self.param_groups) for p in group["params"]}
        in_order = dict.fromkeys([*(p for p in self._given_names if p in self._group_of), *self._group_of])
        names = (self._given_names.get(p, f"push_pull.noname.{i}") for i, p in enumerate(in_order))
        named = [(unique_name(p, name), p) for name, p in zip(names, in_order, strict=True)]
        if not self._is_async:
            self._gradients.watch(named)
        return named

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Accumulate gradients over this many backward passes, and send them after the last."""
        if not isinstance(passes, int) or passes < 1:
            raise ValueError(f"backward_passes_per_step must be 1 or more, not {passes!r}.")
        self.backward_passes_per_step = self._gradients.passes_per_step = passes

    def synchronize(self) -> None:
        """Send whatever has not been sent, wait, and leave the averages in `.grad`."""
        self._watch()
        self._gradients.synchronize()

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Let `step` skip its `synchronize`, for a script that has called it to clip the gradients."""
        if self._is_async:
            raise AssertionError("skip_synchronize cannot be used in async training")
        self._synchronizes = False
        try:
            yield
        finally:
            self._synchronizes = True

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._gradients.discard()
        super().zero_grad(*arguments, **keywords)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # Loading makes new groups, and a scheduler of the original would go on changing the old ones.
        self._original.param_groups, self._original.state = self.param_groups, self.state

    def step(self, closure: Closure | None = None) -> Any:
        vars(self._original)["_opt_called"] = True  # Or a scheduler of the original would warn.
        if self._is_async:
            with exchanging_changes(self._watch()):
                return self._local_step(closure)
        if self._adds_momentum and closure is not None:  # Its backward pass needs the groups' momentum.
            with torch.enable_grad():
                loss = closure()
            Distributed.step(self)
            return loss
        if self._synchronizes and closure is not None:
            closure = partial(self._synchronized, closure)
        elif self._synchronizes:
            self.synchronize()
        with self._without_momentum():
            return self._local_step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # The inner `step` runs the user's step hooks.

    def _local_step(self, closure: Closure | None) -> Any:
        return super().step() if closure is None else super().step(closure)

    def _synchronized(self, closure: Closure) -> Any:
        loss = closure()
        self.synchronize()
        if isinstance(self, torch.optim.LBFGS):  # Its line search must branch alike on every rank.
            return push_pull(torch.as_tensor(loss).detach().double(), name="LBFGS.loss")
        return loss

    def _before_sending(self, parameter: Tensor) -> float:
        group = self.param_groups[self._group_of[parameter]]
        if self._adds_momentum and parameter.grad is not None:
            state, momentum = self.state[parameter], group["momentum"]
            if "local_momentum" not in state:
                state["local_momentum"] = torch.zeros_like(parameter)
            state["local_momentum"].mul_(momentum).add_(parameter.grad)
            parameter.grad = parameter.grad.add(state["local_momentum"], alpha=momentum)
        is_lossy = compressions.lossy_part(self._gradients.compression) is not None
        return float(group.get("lr") or 0) if is_lossy else 0.0

    @contextmanager
    def _without_momentum(self) -> Iterator[None]:
        """Turn the optimizer's momentum off if it was already applied before the compressor."""
        groups = self.param_groups if self._adds_momentum and has_peers() else []
        momenta = [group["momentum"] for group in groups]
        for group in groups:
            group["momentum"] = 0
        try:
            yield
        finally:
            for group, momentum in zip(groups, momenta, strict=True):
                group["momentum"] = momentum
