"""Load a traced module on its cores. It has one model, or one for each bucket, and they share the cores."""

import json
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import NamedTuple

from localneuron.compiler.neff.read import version_error
from localneuron.device import ledger
from localneuron.device.artifact import Artifact
from localneuron.device.ledger import Booking, Category
from localneuron.device.model import AUTOMATIC
from localneuron.device.simulation import Simulation
from localneuron.errors import LocalNeuronError
from localneuron.frontends import embedding
from localneuron.frontends.common import model_for
from localneuron.frontends.garbage import without_collections
from localneuron.host import xla
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status

# Of what a saved module holds beside its NEFF. Raise it with any change, and keep reading the older ones.
FORMAT_VERSION = 1


@dataclass
class Settings:
    """The options that a module keeps when it is saved."""

    dynamic_batching: bool = False
    lazy_load: bool = False
    async_load: bool = False
    shared_state_bytes: int | None = None  # For buckets that share their state: all of it.

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def loads(cls, text: str) -> "Settings":
        fields = json.loads(text)
        if (format := fields.pop("format")) > FORMAT_VERSION:
            raise version_error(f"saved model format {FORMAT_VERSION}", f"format {format}")
        return cls(**fields)


class Place(NamedTuple):
    """The cores to load a model on."""

    start: int = AUTOMATIC
    size: int = AUTOMATIC
    among: tuple[int, ...] = ()  # The cores that `start` counts through, if not all of this process's.


class RuntimeState:
    """What `torch.classes.neuron.Runtime` and the placement contexts have set."""

    def __init__(self, _: Simulation) -> None:
        self.default_place = Place()  # For the modules that are made from now on.
        self.closed = False


def runtime_state() -> RuntimeState:
    return current_simulation().cache(RuntimeState)


def check_open() -> None:
    if runtime_state().closed:
        raise NrtError(
            Status.CLOSED,
            f"NRT_{Status.CLOSED.name}",
            cause="unsafe_close() has given this process's NeuronCores back",
            fix="Call torch.classes.neuron.Runtime().initialize() first.",
        )


class Loader:
    """Loads and unloads the models of one traced module."""

    def __init__(self, artifacts: Sequence[Artifact], settings: Settings) -> None:
        embedding.follow_environment()
        self.models = [model_for(artifact) for artifact in artifacts]
        self.settings = settings
        self.place = runtime_state().default_place
        self.lock = threading.RLock()
        # State is read, computed and written back as one step.
        self.stepping = threading.Lock()
        self._bookings: list[Booking] = []
        weakref.finalize(self, _release, self._bookings).atexit = False

    @property
    def needs_other_ranks(self) -> bool:
        """Whether the model has collectives. It is then loaded and compiled together with the other ranks."""
        return any(model.artifact.ranks > 1 for model in self.models)

    def load_saved(self) -> None:
        """Load for `torch.jit.load`: now, in the background, or not until the first call."""
        if self.settings.lazy_load or self.needs_other_ranks:
            return
        if not self.settings.async_load:
            return self.load()
        with suppress(NrtError):  # The first call tries again, and raises.
            self.load()

    def load(self, place: Place | None = None) -> None:
        """Load the models, or move them to other cores. If a move fails, the next call uses the old ones."""
        # Before the lock: a child that is forked while we hold it must fail, and not wait for it.
        with without_collections():  # The first start imports JAX.
            xla.start()
        embedding.follow_environment()
        embedding.watch_exit()
        check_open()
        with self.lock:
            self._unload()
            try:
                self._occupy(place or self.place)
            except BaseException:
                self._unload()
                raise
            self.place = place or self.place
        # Cores are taken at once even so, which keeps the order of round-robin placement.
        artifacts = [] if self.needs_other_ranks else [model.artifact for model in self.models]
        if self.settings.async_load:
            threading.Thread(target=_build_ignoring_errors, args=(artifacts,), name="neuron-load").start()
        else:
            _build(artifacts)

    def ensure_loaded(self) -> None:
        xla.start()
        with self.lock:
            if not all(model.cores for model in self.models):
                self.load()

    def _occupy(self, place: Place) -> None:
        first, *others = self.models
        shared = self.settings.shared_state_bytes
        among = [current_simulation().acquire_cores()[index] for index in place.among]
        first.load(current_simulation(), place.start, place.size, with_tensors=shared is None, among=among)
        for model in others:
            model.load(
                current_simulation(), 0, len(first.cores), with_tensors=shared is None, among=first.cores
            )
        if shared is not None:
            size = shared + sum(model.artifact.compiled.memory.io for model in self.models)
            for core in first.cores:
                sizes = {Category.TENSORS: size}
                self._bookings.append(ledger.book(core, first.name, sizes, model_id=first.id))

    def _unload(self) -> None:
        for model in self.models:
            model.unload()
        _release(self._bookings)


def _release(bookings: list[Booking]) -> None:
    while bookings:
        bookings.pop().release()


def _build(artifacts: list[Artifact]) -> None:
    for artifact in artifacts:
        if artifact.has_weight_data:
            artifact.host(current_simulation().executor)


def _build_ignoring_errors(artifacts: list[Artifact]) -> None:
    with suppress(LocalNeuronError):  # The first call meets the same error.
        _build(artifacts)
