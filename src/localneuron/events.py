"""What happens on the simulated device, as typed events, and the bus that carries them to observers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from localneuron.errors import Source


class Compile(NamedTuple):
    """A graph that is new to the process was compiled, fetched from the persistent cache, or extracted."""

    name: str
    host_seconds: float
    reason: str  # How it differs from an earlier graph, if it resembles one.


class Reuse(NamedTuple):
    """A graph that the process had compiled already came up again."""

    name: str


class CacheLookup(NamedTuple):
    """The persistent cache was asked for a NEFF. After a miss, the compiler runs."""

    key: str
    is_hit: bool
    reason: str  # Of a miss.


class Execute(NamedTuple):
    name: str
    operators: int
    host_seconds: float
    predicted_seconds: float


class Transfer(NamedTuple):
    to_device: bool
    nbytes: int
    host_seconds: float
    shape: tuple[int, ...] = ()


class Collective(NamedTuple):
    operator: str
    nbytes: int  # That this rank brought, as the host holds them.
    ranks: tuple[int, ...]
    host_seconds: float  # With the wait for the other ranks.


SCALAR_READ = "aten::_local_scalar_dense"  # torch-xla counts `item` as a fallback. `Sync` is its finding.


class Fallback(NamedTuple):
    """The framework ran an operator on the CPU, which caused a graph break."""

    operator: str
    source: Source | None


class Step(NamedTuple):
    """The program marked a step, whether or not anything was pending."""


Event = Compile | Reuse | CacheLookup | Execute | Transfer | Collective | Fallback | Step

# The details. They cost something to make, so they are made only while a journal is kept.


class Built(NamedTuple):
    """A framework has the NEFF of a graph that it recorded."""

    name: str
    artifact: Any
    program: Any  # As it was recorded.
    positions: Mapping[Source, int] | None = None  # Of the lines in a cached NEFF.
    example: Callable[[], list[Any]] | None = None  # A trace's: the value of each parameter, if all have one.
    roles: Mapping[int, str] | None = None  # As a `Launch` has them.


class Launch(NamedTuple):
    """A model is about to execute."""

    artifact: Any
    inputs: list[Any]
    separated: Mapping[int, Any]
    # By an input's position: "weight", "gradient", "optimizer state" or "batch".
    roles: Mapping[int, str] | None = None


class Recorded(NamedTuple):
    """An operator is being recorded at this line."""

    source: Source


class Sync(NamedTuple):
    """Python reads a value that is still pending, which executes a graph."""

    source: Source | None


class Refused(NamedTuple):
    operator: str
    lacks: str  # What the device does not have.
    fix: str
    source: Source | None


class Recompile(NamedTuple):
    graph: str
    earlier: str  # The graph that it resembles.
    change: str  # shape, constant, branch or growth.
    cause: str
    fix: str
    source: Source | None
    may_be_warm_up: bool  # It is no news if `earlier` was a first step, which ran once.


class GraphBreak(NamedTuple):
    """Dynamo has left a line out of its graphs. The amounts add to those of earlier events."""

    source: Source | None
    effect: str  # The graph is "split", or the function is "skipped", or has reached the recompile "limit".
    reason: str
    fix: str
    calls: int = 0  # Of the compiled function.
    seconds: float = 0.0  # Predicted, of further launches and of eager operators.
    operators: int = 0


class Usage(NamedTuple):
    """Memory has been allocated on a core."""

    core: int
    nbytes: int  # In all.


class Demand(NamedTuple):
    """A core was asked for more memory than it has, or will be asked for this much by a compiled model."""

    nbytes: int  # In all.


# The life of a simulation. Only those who subscribe to these types get them.


class Starting(NamedTuple):
    """The runtime is about to take cores."""

    instance: Any


class CoresTaken(NamedTuple):
    cores: Sequence[Any]


class CoresReleased(NamedTuple):
    """The cores are about to be given back, and are still owned."""

    cores: Sequence[Any]


class Loaded(NamedTuple):
    """A model is on its cores, for as long as `placement` lives."""

    model: Any
    placement: Any
    began_ns: int


class Finished(NamedTuple):
    """An execution on a core has ended. It is made only if somebody has subscribed."""

    model: Any
    core: Any
    began_ns: int
    status: Any


class JournalMoved(NamedTuple):
    """The process has started, moved or ended its journal."""


class Forked(NamedTuple):
    """This process is a newly forked child, and has none of its parent's threads or cores."""


_Observer = TypeVar("_Observer")


class EventBus:
    """Carries events to listeners and to the journal. Listeners run on the thread of the event."""

    def __init__(self) -> None:
        self.journal: Callable[[Any], None] | None = None  # Gets the details too.
        self._listeners: dict[type, tuple[Callable[[Any], None], ...]] = {}
        self._observers: dict[Any, Any] = {}

    def subscribe(self, listener: Callable[[Any], None], *kinds: type) -> None:
        """Call `listener` for events of these `kinds`, or for every `Event` if none is given."""
        for kind in kinds or get_args(Event):
            self._listeners[kind] = (*self._listeners.get(kind, ()), listener)

    def unsubscribe(self, listener: Callable[[Any], None]) -> None:
        for kind, listeners in self._listeners.items():
            self._listeners[kind] = tuple(each for each in listeners if each != listener)

    def observer(self, kind: Callable[["EventBus"], _Observer]) -> _Observer:
        """Return the one observer of this class, and make it on first use."""
        if kind not in self._observers:
            self._observers[kind] = kind(self)
        return self._observers[kind]

    def has_listeners(self, kind: type) -> bool:
        return bool(self._listeners.get(kind))

    def announce(self, event: object) -> None:
        """Send an event to the listeners."""
        for listener in self._listeners.get(type(event), ()):
            listener(event)

    def record(self, event: object) -> None:
        """Send an event to the journal."""
        if self.journal:
            self.journal(event)

    def emit(self, event: Event) -> None:
        """Send an event to both the listeners and the journal."""
        self.announce(event)
        self.record(event)
