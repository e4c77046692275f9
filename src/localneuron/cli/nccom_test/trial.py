"""One operation at one size: load it on the cores, move its data, and predict its time.

The ranks of every node are threads of this process, so no host is contacted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from localneuron.cli.nccom_test.variable import Plan
from localneuron.compiler.cost.stages import Collective
from localneuron.compiler.cost.timing import Machine, collective_seconds
from localneuron.compiler.pipeline import compile_program
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.device.collectives.threads import ThreadExchange, run_ranks
from localneuron.device.cores import Core
from localneuron.device.model import Model
from localneuron.errors import HostError
from localneuron.frontends.common import default_options
from localneuron.graph import collectives, ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import NUMPY_TYPES, TensorType, itemsize
from localneuron.simulations import current_simulation

MOST_BYTES = 256 * 2**20  # Of all ranks together. Working copies take about three times as much.
MOST_RANKS = 512
_PERIOD = 251  # Of the data. It is prime, so that a part in the wrong place differs from the right one.


class Trial(NamedTuple):
    op: str
    elements: int  # Of the whole tensor.
    dtype: str
    ranks: int

    @classmethod
    def of(cls, op: str, nbytes: int, dtype: str, ranks: int) -> "Trial":
        """Make a trial, with its size rounded to whole elements and to equal shares for the ranks."""
        unit = 1 if op in ("all_reduce", "collective_permute") else ranks
        return cls(op, max(nbytes // itemsize(dtype) // unit, 1) * unit, dtype, ranks)

    @property
    def nbytes(self) -> int:
        return self.elements * itemsize(self.dtype)

    @property
    def bus_factor(self) -> float:
        rounds = 2 if self.op == "all_reduce" else 1
        return 1.0 if self.op == "collective_permute" else rounds * (self.ranks - 1) / self.ranks

    @property
    def can_move(self) -> bool:
        return self.nbytes * self.ranks <= MOST_BYTES and self.ranks <= MOST_RANKS

    def node(self) -> Node:
        given = self.elements // self.ranks if self.op == "all_gather" else self.elements
        x, groups = ops.parameter(TensorType((given,), self.dtype)), [range(self.ranks)]
        match self.op:
            case "all_reduce":
                return collectives.all_reduce("add", [x], groups)
            case "all_gather":
                return collectives.all_gather([x], 0, groups)
            case "reduce_scatter":
                return collectives.reduce_scatter("add", x, 0, groups)
            case "all_to_all":
                return collectives.all_to_all(x, 0, 0, groups)
        return collectives.permute(x, [(rank, (rank + 1) % self.ranks) for rank in range(self.ranks)])

    def moved_bytes(self, plan: Plan | None) -> int:
        return plan.busiest * itemsize(self.dtype) if plan else self.nbytes

    def seconds(self, nodes: int, plan: Plan | None) -> float:
        machine = Machine(current_simulation().instance.type, current_simulation().instance.lnc_size)
        stride = max(machine.cores * nodes // self.ranks, 1) if nodes > 1 else 1
        nbytes = self.moved_bytes(plan)
        return collective_seconds(Collective(self.op, nbytes, self.ranks, stride), machine)

    def execute(self, cores: Sequence[Core], times: int) -> None:
        """Execute on the cores, so that memory limits apply and the monitors and profiler see the work."""
        node, here = self.node(), current_simulation().instance.type
        options = default_options(["-lnc", str(len(cores[0].physical))] * (len(here.chip.lnc_sizes) > 1))
        compiled = compile_program(Program.of(Graph(node.operands, [node])), options)
        model = Model(Artifact.from_compiled(compiled, f"nccom_{self.op}_{self.nbytes}.neff"))
        model.load(current_simulation(), 0, len(cores), with_tensors=True, among=cores)
        for _ in range(times * len(cores)):
            model.execute([], None)
        model.unload()

    def _repeated(self, pattern: np.ndarray, count: int) -> np.ndarray:
        return np.tile(pattern.astype(NUMPY_TYPES[self.dtype]), count // _PERIOD + 1)[:count]

    def _given(self, rank: int, count: int) -> np.ndarray:
        """Make a rank's input. In a sum only one rank is non-zero at each element, so any dtype is exact."""
        places = np.arange(_PERIOD)
        pattern = (places + 7 * rank) % 100 + 1
        if self.op in ("all_reduce", "reduce_scatter"):
            pattern *= places % self.ranks == rank
        return self._repeated(pattern, count)

    def _expected(self, rank: int) -> np.ndarray:
        share, every = self.elements // self.ranks, range(self.ranks)
        own = slice(rank * share, (rank + 1) * share)
        if self.op == "collective_permute":
            return self._given((rank - 1) % self.ranks, self.elements)
        if self.op == "all_gather":
            return np.concatenate([self._given(each, share) for each in every])
        if self.op == "all_to_all":
            places = np.arange(own.start, own.stop) % _PERIOD
            return np.concatenate([self._given(each, _PERIOD)[places] for each in every])
        places = np.arange(_PERIOD)
        total = (places + 7 * (places % self.ranks)) % 100 + 1
        return self._repeated(total, self.elements)[own if self.op == "reduce_scatter" else slice(None)]

    def move(self, checks: bool, plan: Plan | None) -> None:
        node = self.node()

        def work(exchange: ThreadExchange) -> bool:
            (got,) = exchange.perform(node, [self._given(exchange.rank, node.operands[0].size)])
            return not checks or np.array_equal(got, self._expected(exchange.rank))

        if not all(results := plan.move(self.dtype) if plan else run_ranks(self.ranks, work)):
            cause = f"rank {results.index(False)} got wrong data from localneuron's own {self.op}"
            raise HostError("The correctness check failed", cause=cause)
