"""A compiled tensor-parallel model: its graphs, its weights, and state such as the KV cache."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from localneuron import settings
from localneuron.compiler.cache.options import separate
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import host_seconds
from localneuron.compiler.program import Parameter, Role
from localneuron.device import ledger, span
from localneuron.device.artifact import Artifact
from localneuron.device.ledger import Booking, Category
from localneuron.device.model import Model
from localneuron.errors import DeviceError, InputError
from localneuron.frontends.torch.dtypes import TORCH_DTYPES, from_buffer, to_buffer, to_numpy
from localneuron.frontends.torch.tracing.binding import check_argument
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla
from localneuron.host.executables import ExecutableCache
from localneuron.host.program import Spill, Weight
from localneuron.libraries import dry_run
from localneuron.libraries.sharded.nodes import Nodes
from localneuron.simulations import current_simulation
from localneuron.targets.chips import FIXED_CODE_BYTES
from localneuron.targets.instances import largest_of

Shard = MutableMapping[str, Tensor]  # One rank's weights.


@dataclass(frozen=True, eq=False)
class Bucket:
    """One compiled graph. `results` is the structure that a call returns, with indices for tensors."""

    key: str
    artifact: Artifact
    results: Any

    def parameters(self, role: Role) -> dict[int, Parameter]:
        return {i: p for i, p in enumerate(self.artifact.compiled.program.parameters) if p.role is role}

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(parameter.type.shape for parameter in self.parameters(Role.INPUT).values())

    @property
    def predicted_seconds(self) -> float:
        """The predicted time of one call, including its transfers."""
        compiled = self.artifact.compiled
        machine = Machine(largest_of(compiled.target), compiled.lnc_size)
        return compiled.schedule.seconds + host_seconds(compiled.memory.io, machine)


def _fill_structure(structure: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(structure, dict):
        return {name: _fill_structure(part, tensors) for name, part in structure.items()}
    if isinstance(structure, list):
        return [_fill_structure(part, tensors) for part in structure]
    return None if structure is None else tensors[structure]


def _release(bookings: list[Booking]) -> None:
    while bookings:
        bookings.pop().release()


class ShardedModel(nn.Module):
    """Runs on every rank the graph whose input shapes match the arguments."""

    def __init__(self, degree: int, buckets: Sequence[Bucket]) -> None:
        super().__init__()
        self.degree, self.buckets = degree, list(buckets)
        self.weight_types, self.state_types = (self._types(role) for role in (Role.SEPARATED, Role.STATE))
        self.listeners: list[Callable[[Bucket], None]] = []  # They are called after every execution.
        self.nodes: Nodes | None = None  # Set it before loading, if other processes hold some of the ranks.
        self._by_shapes = {(key, b.shapes): b for b in reversed(buckets) for key in (b.key, None)}
        self._inputs = {bucket: bucket.parameters(Role.INPUT) for bucket in buckets}
        self._labels = {b: [p.label for p in b.parameters(Role.STATE).values()] for b in buckets}
        self._models: dict[Bucket, list[Model]] = {}
        self._weights: list[dict[str, Weight]] | None = None
        self._state: list[dict[str, xla.Buffer]] = []
        self._stored_state: dict[str, TensorType] = {}  # Empty until there are weights with values.
        self._spans: dict[Bucket, span.Span] = {}
        self._lock = threading.RLock()
        self._bookings: list[Booking] = []
        weakref.finalize(self, _release, self._bookings).atexit = False

    def _types(self, role: Role) -> dict[str, TensorType]:
        return {p.label: p.type for bucket in self.buckets for p in bucket.parameters(role).values()}

    @property
    def nxd_model(self) -> "ShardedModel":
        return self

    def predicted_bytes(self) -> dict[str, int]:
        """Return the predicted memory use of each core, by category."""
        plans = [bucket.artifact.compiled.memory for bucket in self.buckets]
        fixed = FIXED_CODE_BYTES * self.buckets[0].artifact.compiled.lnc_size
        return {
            "weights": sum(type.nbytes for type in self.weight_types.values()),
            "state": sum(type.nbytes for type in self.state_types.values()),
            "io": sum(plan.io for plan in plans),
            "code and constants": fixed + sum(plan.overhead + plan.constants for plan in plans),
            "scratchpad": max(plan.scratchpad for plan in plans),
        }

    def reserve(self) -> None:
        """Take the cores and book their memory, which needs no weights."""
        with self._lock:
            if self._models and next(iter(self._models.values()))[0].cores:
                return
            self.unload()
            models = {bucket: [Model(bucket.artifact) for _ in range(self.degree)] for bucket in self.buckets}
            first = models[self.buckets[0]][0]
            first.check_instance(current_simulation().instance)
            sizes = self.predicted_bytes()
            tensors = {Category.TENSORS: sizes["weights"] + sizes["state"] + sizes["io"]}
            try:
                local_degree = self.degree // (self.nodes.count if self.nodes else 1)
                for rank, core in enumerate(span.cores_for(current_simulation(), local_degree)):
                    self._bookings.append(ledger.book(core, "Weights and state", tensors))
                    for ranks in models.values():
                        ranks[rank].load(current_simulation(), among=[core])
                if self.nodes:
                    self.nodes.join(first.cores[0])
            except BaseException:
                for model in (model for ranks in models.values() for model in ranks):
                    model.unload()
                _release(self._bookings)
                raise
            self._models = models

    def unload(self) -> None:
        with self._lock:
            self._models, self._spans, self._state, self._weights = {}, {}, [], None
            _release(self._bookings)

    def initialize(self, shards: Sequence[Shard], start_rank_tensor: Any = None) -> None:
        """Load each rank's weights, and zero the state. A dry run needs no weights."""
        if dry_run.may_check_weights() and any(shards):
            self.check_weights(shards)
        self.load_weights(lambda: [dict(shard) for shard in shards], copy=True)

    def load_weights(self, read: Callable[[], Sequence[Shard]], copy: bool = False) -> None:
        """Book the memory, then load what `read` returns. It is emptied, so that no weight is held twice."""
        with self._lock:
            self.reserve()
            weights = dry_run.load(lambda: self._host_weights(read(), copy), None)
            self._weights, self._spans = weights or [{} for _ in range(self.degree)], {}
            self._stored_state = {n: span.stored_type(t) for n, t in self.state_types.items() if weights}
            self.reset_state()

    def _host_weights(self, shards: Sequence[Shard], copy: bool) -> list[dict[str, Weight]]:
        self.check_weights(shards)
        weights: list[dict[str, Weight]] = [{} for _ in shards]
        with Spill(self.degree * self.predicted_bytes()["weights"]) as spill:
            for label in self.weight_types:
                for own, weight in zip(weights, self._pop_weights(shards, label, copy, spill), strict=True):
                    own[label] = weight
        return weights

    def check_weights(self, shards: Sequence[Shard]) -> None:
        subject, fix = "The weights do not fit the compiled model", "Shard or compile it again."
        if len(shards) != self.degree:
            raise InputError(subject, cause=f"they are for {len(shards)} ranks, not {self.degree}", fix=fix)
        for shard in shards:
            for label, type in self.weight_types.items():
                if label not in shard or shard[label].shape != type.shape:
                    found = f"has the shape {list(shard[label].shape)}" if label in shard else "is missing"
                    cause = f"{label} {found}, and the model takes {list(type.shape)}"
                    raise InputError(subject, cause=cause, fix=fix)

    def _pop_weights(self, shards: Sequence[Shard], label: str, copy: bool, spill: Spill) -> Iterator[Weight]:
        """Pop one weight from every shard. Ranks whose tensors share memory get the same `Weight`."""
        dtype, made = TORCH_DTYPES[self.weight_types[label].dtype], dict[Hashable, Weight]()
        for tensor in [shard.pop(label).detach() for shard in shards]:
            key = tensor.data_ptr(), tensor.stride()
            if key not in made:
                own = tensor.to(dtype, copy=copy or tensor.data_ptr() % 64 != 0).contiguous()
                made[key] = spill.weight(to_numpy(own))
            yield made[key]

    def reset_state(self) -> None:
        with self._lock:
            types = self._stored_state
            self._state = []  # So that the host never holds it twice.
            self._state = [
                {label: xla.owned_copy(np.zeros(t.shape, NUMPY_TYPES[t.dtype])) for label, t in types.items()}
                for _ in range(self.degree)
            ]

    def state_of(self, rank: int) -> dict[str, Tensor]:
        """Return views of a rank's state, which the next call overwrites."""
        own = self._state[rank].items()
        raw = {label: xla.memory_of(x, self.state_types[label]).view(np.uint8) for label, x in own}
        return {n: torch.from_numpy(x).view(TORCH_DTYPES[self.state_types[n].dtype]) for n, x in raw.items()}

    def forward(self, *inputs: Tensor, key: str | None = None) -> Any:
        shapes = tuple(tuple(x.shape) for x in inputs)
        if (bucket := self._by_shapes.get((key, shapes))) is None:
            known = "; ".join(str(list(b.shapes)) for b in self.buckets if key in (None, b.key))
            raise DeviceError(
                f"Input shape not found in input_shape_map: {list(shapes)}",
                cause=f"the model was compiled for {known}",
                fix="Pad the inputs to one of those.",
            )
        for position, parameter in self._inputs[bucket].items():
            check_argument(parameter, position, inputs[position])
        with self._lock:
            running = self._spans.get(bucket) or self._build(bucket)
            if self.nodes:
                self.nodes.check_call(bucket.key, inputs)
            labels = self._labels[bucket] if self._state[0] else []
            state = [[own[label] for label in labels] for own in self._state]
            try:
                outputs = running.execute(list(map(to_buffer, inputs)), state)
            finally:
                for own, new in zip(self._state, state, strict=True):
                    own.update(zip(labels, new, strict=True))
                # An interrupt may fall between the execution and our taking its results.
                if labels and state[0][0].is_deleted():
                    self.reset_state()
        for listener in self.listeners:
            listener(bucket)
        return _fill_structure(bucket.results, list(map(from_buffer, outputs)))

    def _build(self, bucket: Bucket) -> span.Span:
        """Build a graph's host executable. This happens at its first call, so unused buckets cost nothing."""
        if self._weights is None:
            raise DeviceError(
                "This model is not initialized",
                cause="it has no weights on the device",
                fix="Call nxd_model.initialize(sharded_checkpoint) first.",
            )
        wanted = bucket.parameters(Role.SEPARATED)
        separated = [{i: own[p.label] for i, p in wanted.items() if own} for own in self._weights]
        options, _ = separate(settings.CC_FLAGS.get())
        with xla.using_cache(None if options.no_cache else ExecutableCache.of(options.location)):
            self._spans[bucket] = span.Span(
                current_simulation().executor, self._models[bucket], separated, in_place=True
            )
        return self._spans[bucket]
