"""The predicted time and memory of eager collectives, which are those of a graph that holds only one."""

from collections.abc import Sequence
from functools import cache, partial

from torch import Tensor

from localneuron.compiler import cost
from localneuron.compiler.program import Program
from localneuron.device.collectives.observed import Awaited, Posted
from localneuron.device.eager import Measured
from localneuron.device.ledger import Booking, Category
from localneuron.device.simulation import Simulation
from localneuron.frontends.torch.native import allocator, operators, runtime
from localneuron.frontends.torch.native.distributed import sampling
from localneuron.frontends.torch.native.runtime import Plan, Work
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.types import TensorType
from localneuron.observe import stack
from localneuron.simulations import current_events

_RING_ATTENTION = "/_context_parallel/_attention.py", "_templated_ring_attention"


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


def post(operator: str, channel: str, ranks: tuple[int, ...], tensors: Sequence[Tensor]) -> Posted | None:
    """Tell the journal, if there is one, of a call that has been launched."""
    if not current_events().journal:
        return None
    shapes, is_float = tuple(tuple(x.shape) for x in tensors), any(x.is_floating_point() for x in tensors)
    is_ring = stack.outermost_call([_RING_ATTENTION]) is not None
    current_events().record(call := Posted(operator, channel, ranks, shapes, is_float, is_ring))
    return call


def wait_for(call: Posted | None) -> None:
    if call:
        current_events().record(Awaited(call))
