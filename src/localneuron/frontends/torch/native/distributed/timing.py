"""The predicted time and memory of eager collectives, which are those of a graph that holds only one."""

from functools import cache, partial

from localneuron.compiler import cost
from localneuron.compiler.program import Program
from localneuron.device.eager import Measured
from localneuron.device.ledger import Booking, Category
from localneuron.device.simulation import Simulation
from localneuron.frontends.torch.native import allocator, operators, runtime
from localneuron.frontends.torch.native.distributed import sampling
from localneuron.frontends.torch.native.runtime import Plan, Work
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType


def _program(pattern: str, nbytes: int, ranks: tuple[int, ...]) -> Program:
    x = ops.parameter(TensorType((nbytes,), "ui8"))
    return Program.of(Graph([x], [Node(pattern, [x], x.type, {"replica_groups": (ranks,)})]))


class _Collectives:
    """One simulation's plans. They share the buffers of the largest."""

    def __init__(self, simulation: Simulation) -> None:
        self._machine = operators.machine_of(simulation.instance)
        self._buffers: list[Booking] = []
        self._booked = 0
        self.has_launched = False
        self.plan = cache(self._plan)

    def _plan(self, name: str, operands: str, pattern: str, nbytes: int, ranks: tuple[int, ...]) -> Plan:
        program, device = _program(pattern, nbytes, ranks), runtime.process.index()
        core = runtime.current().core(device)
        if (more := cost.estimate(program, self._machine)[0].collectives - self._booked) > 0:
            sizes = {Category.COLLECTIVES: more}
            self._buffers.append(allocator.book(device, core, "Eager collectives", sizes, more))
            self._booked += more
        on = partial(operators.cost_on, program)
        return Plan(
            Work("collective", f"c10d::{name}", operands, on(self._machine), 0, on), core, device=device
        )


def launch(name: str, operands: str, pattern: str, nbytes: int, ranks: tuple[int, ...]) -> None:
    """Count a call whose traffic is that of the graph's operator `pattern`, on a whole of `nbytes`."""
    state = runtime.current()
    known = state.simulation.cache(_Collectives)
    state.launch(known.plan(name, operands, pattern, nbytes, ranks))
    if not known.has_launched and sampling.is_active():
        state.simulation.events.record(Measured({"kind": "workers", "workers": state.device_count()}))
    known.has_launched = True
