"""A group's collectives. Each is a reduction, or an exchange of one part with each rank.

The ranks compare their calls before any data moves, and a call has finished when it returns.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron import differences, events
from localneuron.device.collectives import exchange, hangs
from localneuron.device.collectives.calls import Call, line_of, spans
from localneuron.device.collectives.job import Arrival
from localneuron.errors import user_source
from localneuron.frontends.torch.distributed.membership import Member
from localneuron.frontends.torch.native import backend, operators, runtime
from localneuron.frontends.torch.native.distributed import timing
from localneuron.settings import native_torch
from localneuron.simulations import current_events

Parts = Sequence[Tensor | None]  # One for each rank of the group, in its order.

# A dry run moves only what may steer a program: counts, pickled objects and a few numbers.
_MOST_DRY_INTEGERS, _MOST_DRY_FLOATS = backend.LARGEST_PICKLE, 2**10
_BITWISE = "and", "or", "xor"
_OF_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}

_ROUNDED = differences.WrongResult(
    "On the `neuron` backend, sums, products, minima and maxima of int32 and int64 are computed in float32, "
    "as the compiler does for a graph's collectives.",
    fix="Keep the values below 2**24, or all_gather them and combine them on the CPU.",
)
ABSENT_PEER = differences.NotBuilt(
    "In a dry run that leaves ranks out: sends to them, and receives and objects from them",
    "Those ranks have no process. The error names the variable that starts every worker.",
)
START_ALL = f"Start every worker, with {native_torch.DRY_WORKERS.name} set to their number."


class Reduction(NamedTuple):
    name: str  # As in `ReduceOp`.
    combiner: str
    factor: float = 1.0  # Of each rank's values.


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu else backend.host_view(tensor)


def is_moved(dtype: torch.dtype, count: int) -> bool:
    most = _MOST_DRY_FLOATS if dtype.is_floating_point or dtype.is_complex else _MOST_DRY_INTEGERS
    return count <= most or not runtime.process.shapes_only


def flat(tensor: Tensor) -> Tensor:
    values = on_host(tensor).resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,))


def fill(tensor: Tensor, values: Tensor) -> None:
    on_host(tensor).copy_(values.view(tensor.shape))


def _count(part: Tensor | None) -> int:
    return 0 if part is None else part.numel()


class Group:
    def __init__(
        self, name: str, ranks: Sequence[int], rank: int, running: Sequence[int], member: Member | None
    ) -> None:
        """`running` are the job's ranks that have a process. A job of one rank has no `member`."""
        self.name, self.ranks, self.member = name, tuple(ranks), member
        self.size, self.place = len(ranks), self.ranks.index(rank)
        self.present = tuple(sorted(set(ranks).intersection(running)))
        self._places = [self.ranks.index(each) for each in self.present]
        self._spans = spans(ranks)

    @contextmanager
    def _meeting(
        self,
        name: str,
        options: str,
        tensors: Sequence[Tensor],
        agreed: object,
        traffic: tuple[str, int],
        **brought: Any,
    ) -> Iterator[list[Arrival]]:
        """Wait until the ranks have all made this call, with the same options and `agreed`."""
        operands, started = operators.describe(list(tensors)), time.perf_counter()
        if self.size > 1 and not any(x.is_cpu for x in tensors):
            timing.launch(name, operands, *traffic, self.ranks)
            operator = "collective_broadcast" if name == "broadcast" else traffic[0]
            timing.wait_for(timing.post(operator, self.name, self.ranks, tensors))
        if self.member is None or len(self.present) == 1:
            yield [Arrival("", 0, **brought)]
            return
        what = name + f"({options})" * bool(options) + f" of {operands}" * bool(operands)
        call = Call(self._spans, what, f"{name} {options} {agreed}", line_of(user_source()))
        with self.member.job.in_step():
            yield self.member.job.meet(call, self.present, **brought)
        current_events().emit(
            events.Collective(name, traffic[1], self.present, time.perf_counter() - started)
        )

    def barrier(self, token: Tensor) -> None:
        with self._meeting("barrier", "", [], "", ("all_reduce", token.nbytes)):
            pass

    def reduce(
        self, name: str, how: Reduction, inputs: Sequence[Tensor], outputs: Parts, root: int | None = None
    ) -> None:
        """Combine each of `inputs` over the ranks, and write it to the output in its place, if any."""
        dtype, counts = inputs[0].dtype, [x.numel() for x in inputs]
        options = how.name if root is None else f"{how.name}, to rank {self.ranks[root]}"
        pattern = "reduce_scatter" if name.startswith("reduce_scatter") else "all_reduce"
        with self._meeting(
            name, options, inputs, (dtype, sum(counts)), (pattern, sum(counts) * dtype.itemsize)
        ):
            if not (sum(counts) and is_moved(dtype, sum(counts))):
                return
            total, exact = self._combined(torch.cat([flat(x) for x in inputs]), how)
        for output, values in zip(outputs, total.split(counts), strict=True):
            if output is not None:
                fill(output, values)
        if exact is not None and (wrong := (total != exact).nonzero()).numel():
            first = wrong[0, 0]
            _ROUNDED.report(
                f"This {name} of {dtype} gives {total[first].item():,} where the exact result is "
                f"{exact[first].item():,}",
                cause="the device reduces integers in float32, which is exact only up to 2**24",
            )

    def _combined(self, values: Tensor, how: Reduction) -> tuple[Tensor, Tensor | None]:
        """Return the device's result and, where it rounds integers, the exact one."""
        dtype = values.dtype
        if dtype.is_complex:
            pairs = self._combined(torch.view_as_real(values).flatten(), how)[0]
            return torch.view_as_complex(pairs.view(-1, 2)), None
        if self.size == 1 and how.factor == 1:
            return values, None
        if dtype.is_floating_point:
            return self._reduced(values.float(), how).to(dtype), None
        if dtype == torch.bool:
            how = how._replace(combiner=_OF_BOOLS.get(how.combiner, how.combiner))
        exact = self._reduced(values.to(torch.int64, copy=True), how).to(dtype)
        if how.combiner in _BITWISE or dtype.itemsize < 4:
            return exact, None
        return self._reduced(values.float(), how).to(dtype), exact

    def _reduced(self, values: Tensor, how: Reduction) -> Tensor:
        if how.factor != 1:
            values = (values * how.factor).to(values.dtype)
        if how.combiner == "add" and self.place == self._places[-1] and len(self.present) < self.size:
            values *= self.size - len(self.present) + 1  # This rank stands for the absent ones.
        if self.member and len(self.present) > 1:
            exchange.all_reduce(self.member.channel(self.present), how.combiner, [values.numpy()])
        if how.name == "AVG":
            values.div_(self.size, rounding_mode=None if values.is_floating_point() else "trunc")
        return values

    def exchange(
        self, name: str, pattern: str, shown: Tensor, sent: Parts, received: Parts, root: int | None = None
    ) -> None:
        """Send one part to each rank, and receive one from each. Reports name the call by `shown`."""
        dtype, counts = shown.dtype, [*map(_count, sent), *map(_count, received)]
        whole = max(sum(counts[self.size :]), sum(counts[: self.size]) * (pattern == "all_to_all"))
        if root is not None:  # The device has no rooted collectives, and runs the whole `pattern` for them.
            whole = shown.numel() * (1 if pattern == "all_reduce" else self.size)
        options = "" if root is None else f"root {self.ranks[root]}"
        traffic = pattern, whole * dtype.itemsize
        with self._meeting(name, options, [shown], dtype, traffic, counts=counts) as arrivals:
            self._check_counts(arrivals)
            if not is_moved(dtype, max(max(arrival.counts) for arrival in arrivals)):
                return
            parts = self._swapped(dtype, sent, received)
        if root is not None and root not in self._places and dtype == torch.uint8 and not shown.numel():
            cause = f"its root, rank {self.ranks[root]}, does not run in this dry run"
            raise ABSENT_PEER.error(f"This {name} has no object to receive", cause=cause, fix=START_ALL)
        for place, output in enumerate(received):
            values = parts.get(place, parts[self._places[-1]])  # The last stands for the absent ones.
            if output is not None and output.numel() == values.numel():
                fill(output, values)

    def _check_counts(self, arrivals: Sequence[Arrival]) -> None:
        counts = {place: arrival.counts for place, arrival in zip(self._places, arrivals, strict=True)}
        for source, target in itertools.product(counts, repeat=2):
            sent, expected = counts[source][target], counts[target][self.size + source]
            if sent != expected:
                detail = (
                    f"rank {self.ranks[target]} expects {expected:,} elements from rank "
                    f"{self.ranks[source]}, which sends {sent:,}"
                )
                if self.member is None:
                    raise ValueError(f"Invalid tensor sizes: {detail}")
                self.member.job.fail(lambda standings: hangs.of_mismatch(standings, detail))  # noqa: B023

    def _swapped(self, dtype: torch.dtype, sent: Parts, received: Parts) -> dict[int, Tensor]:
        outgoing = [
            torch.empty(0, dtype=dtype) if (x := sent[at]) is None else flat(x) for at in self._places
        ]
        counts, packed = [_count(received[at]) for at in self._places], torch.cat(outgoing)
        if self.member and len(self.present) > 1:
            data, packed = packed.view(torch.uint8).numpy(), torch.empty(sum(counts), dtype=dtype)
            sizes = [count * dtype.itemsize for count in counts], [x.nbytes for x in outgoing]
            self.member.channel(self.present).all_to_all(packed.view(torch.uint8).numpy(), data, *sizes)
        return dict(zip(self._places, packed.split(counts), strict=True))
