"""`torch_neuronx.DataParallel`: split a batch, run its chunks on several cores, and join the results."""

import copy
import math
import operator
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import settings, system
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.inference import placement
from localneuron.frontends.torch.inference.scripted_data_parallel import scriptable_scatter
from localneuron.frontends.torch.tracing.batching import WITH_STATE, inconsistent_sizes
from localneuron.frontends.torch.tracing.loader import Place
from localneuron.frontends.torch.tracing.operators import bindings_in
from localneuron.frontends.torch.tracing.script_module import NeuronModule
from localneuron.frontends.torch.tracing.structure import tensors_of
from localneuron.host import xla
from localneuron.simulations import current_simulation

# A shorter execution is mostly Python overhead, which threads only make worse.
_SECONDS_WORTH_A_THREAD = 1e-3


class DataParallel(nn.Module):
    """Replicate a traced model on several cores, and split each batch among them.

    The model itself is moved to those cores. Its replicas share one copy of its weights on the host.

    Args:
        model: A traced module, or a module that holds some.
        device_ids: Cores of this process, each as an int or as "nc:N". By default, all of them.
        dim: The dimension on which inputs are split and outputs are joined.
        set_dynamic_batching: Take batches of any size, if `dim` is 0 and the model allows it.

    Attributes:
        num_workers: The most threads that one call uses. The host's CPUs limit them too.
        split_size: The size of a chunk. None divides the batch by the number of cores.
    """

    def __init__(
        self,
        model: nn.Module,
        device_ids: Sequence[int | str] | None = None,
        dim: int = 0,
        set_dynamic_batching: bool = True,
    ) -> None:
        super().__init__()
        loaders, bindings = placement.loaders_in(model), bindings_in(model)
        if not bindings:
            raise DeviceValueError(
                "DataParallel needs a model that was compiled for Neuron",
                cause=f"this {type(model).__name__} holds no traced model",
                fix="Pass the result of torch_neuronx.trace.",
            )
        if any(binding.has_state for binding in bindings):
            raise WITH_STATE.error(
                "DataParallel over a model with state is not built",
                cause="its replicas would overwrite one another's state",
                fix="Load the model once for each core, and give each copy its own requests.",
            )
        self.module = model
        self.device_ids = _core_indices(device_ids)
        self.dim = operator.index(dim)
        self.num_workers = 2 * len(self.device_ids)
        self.split_size: int | None = None
        placement.move(model, Place(0, len(self.device_ids), tuple(self.device_ids)))
        self._settings = [loader.settings for loader in loaders]
        sizes = {binding.batching.size for binding in bindings}
        self._traced_size = sizes.pop() if len(sizes) == 1 else 1
        self._is_one_graph = getattr(model, "original_name", "") == NeuronModule.__name__
        self._host_threads = host_threads()
        # The seconds of an execution in the last call. In a list, because a module's `setattr` is slow.
        self._last_seconds = [_SECONDS_WORTH_A_THREAD]
        if not set_dynamic_batching:
            self.disable_dynamic_batching()
        elif self.dim == 0 and not any(binding.batching.obstacle() for binding in bindings):
            for each in self._settings:
                each.dynamic_batching = True

    def disable_dynamic_batching(self) -> None:
        """From now on, each chunk must have the traced size."""
        for each in self._settings:
            each.dynamic_batching = False

    def _takes_any_size(self) -> bool:
        """Whether the model's own dynamic batching can split the batch, with the same result."""
        return self.split_size is None and self.dim == 0 and all(s.dynamic_batching for s in self._settings)

    def _chunk_size(self, total: int) -> int:
        if self.split_size is None:
            size = max(1, total // len(self.device_ids))
            # Padding each core's share would cost the device nothing, but would multiply the host's work.
            return size + -size % self._traced_size if self._takes_any_size() else size
        if operator.index(self.split_size) < 1:
            raise DeviceValueError(f"Invalid split_size: {self.split_size}", cause="it must be at least 1")
        return self.split_size

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        xla.check_process()
        if self.num_workers < 1:
            raise DeviceValueError(f"Invalid num_workers: {self.num_workers}", cause="it must be at least 1")
        tracing = torch.jit.is_tracing()
        if tracing and self._takes_any_size():
            return self.module(*inputs, **keywords)
        total = batch_size((inputs, keywords), self.dim)
        size = self._chunk_size(total)
        count = max(1, math.ceil(total / size))
        threads = min(self.num_workers, len(self.device_ids), self._host_threads, count)
        if tracing or self._last_seconds[0] < _SECONDS_WORTH_A_THREAD:
            threads = 1
        began = time.perf_counter()
        if threads == 1 and self._is_one_graph and self._takes_any_size():
            outputs = self.module.forward(*inputs, **keywords)
        else:
            chunks = split_chunks((inputs, keywords), self.dim, size, count)
            outputs = join_chunks(run_all(self._run, chunks, threads), self.dim)
        executions = max(count, total // self._traced_size) if self._takes_any_size() else count
        self._last_seconds[0] = (time.perf_counter() - began) / executions
        return outputs

    def _run(self, chunk: tuple[tuple, dict[str, Any]]) -> Any:
        return self.module(*chunk[0], **chunk[1])

    def __prepare_scriptable__(self) -> nn.Module:
        module, whole = torch.jit.script(self.module), self._is_one_graph and self._takes_any_size()
        return scriptable_scatter(module, self.dim, len(self.device_ids), self.split_size, whole=whole)

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Save as TorchScript. The saved model splits batches the same way, but keeps no placement."""
        torch.jit.script(self).save(*args, **kwargs)

    def save_to_buffer(self, *args: Any, **kwargs: Any) -> bytes:
        return torch.jit.script(self).save_to_buffer(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DataParallel":
        dynamic = all(each.dynamic_batching for each in self._settings)
        twin = type(self)(copy.deepcopy(self.module, memo), self.device_ids, self.dim, dynamic)
        twin.num_workers, twin.split_size = self.num_workers, self.split_size
        return twin


def _core_indices(device_ids: Sequence[int | str] | None) -> list[int]:
    count = placement.core_count()
    if device_ids is None:
        return list(range(count))
    if isinstance(device_ids, int | str) or not len(device_ids):
        raise placement.no_such_cores(f"Invalid device_ids: {device_ids!r} is not a list of NeuronCores")
    indices = []
    for given in device_ids:
        named = re.fullmatch(r"nc: ?(\d+)", given) if isinstance(given, str) else None
        index = int(named[1]) if named else operator.index(given) if hasattr(given, "__index__") else -1
        if not 0 <= index < count:
            raise placement.no_such_cores(f"Invalid device id {given!r}: expected an int or 'nc:N'")
        indices.append(index)
    return indices


def batch_size(arguments: Any, dim: int) -> int:
    shapes = [x.shape for x in tensors_of(arguments) if x.dim()]
    if not shapes or not all(-len(shape) <= dim < len(shape) for shape in shapes):
        raise DeviceValueError(
            f"DataParallel cannot split the inputs on dim {dim}",
            cause=f"their shapes are {[list(shape) for shape in shapes]}",
            fix="Pass tensors that all have that dimension.",
        )
    if any(shape[dim] != shapes[0][dim] for shape in shapes):
        raise inconsistent_sizes(shapes, dim)
    return int(shapes[0][dim])


def _like(container: Any, items: list) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def split_chunks(value: Any, dim: int, size: int, count: int) -> list:
    """Split the tensors in `value` into `count` chunks. Scalars and other values go to every chunk."""
    if isinstance(value, Tensor) and value.dim():
        return list(value.split(size, dim))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        columns = [split_chunks(item, dim, size, count) for item in items]
        return [_like(value, [column[i] for column in columns]) for i in range(count)]
    return [value] * count


def join_chunks(parts: Sequence[Any], dim: int) -> Any:
    """Concatenate the chunks' results. Scalars are stacked into a vector."""
    first = parts[0]
    if isinstance(first, Tensor):
        if first.dim() and not -first.dim() <= dim < first.dim():
            raise DeviceValueError(
                f"DataParallel cannot join the outputs on dim {dim}",
                cause=f"one has shape {list(first.shape)}",
                fix="Keep the batch in the same dimension in the inputs and the outputs.",
            )
        return torch.cat(list(parts), dim) if first.dim() else torch.stack(list(parts))
    if isinstance(first, list | tuple | dict):
        keys = first if isinstance(first, dict) else range(len(first))
        return _like(first, [join_chunks([part[key] for part in parts], dim) for key in keys])
    return first


_Task = tuple[int, Callable[[], Any]]


def host_threads() -> int:
    return settings.THREADS.get() or len(system.cpus())


def _thread_pool(_: Simulation) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, host_threads() - 1), thread_name_prefix="neuron-data-parallel")


def run_all(call: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list:
    """Map `call` over `items` on this thread and the pool's, and return the results in order.

    After a failure no further call starts. An error on this thread is raised in preference to others.
    """
    results: list = [None] * len(items)
    # Helpers reach `call` through this queue alone, so an idle one keeps no dropped model loaded.
    waiting = deque((index, partial(call, item)) for index, item in enumerate(items))
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def take() -> _Task | None:
        with suppress(IndexError):
            return waiting.popleft()
        return None

    def work(task: _Task | None) -> None:
        try:
            while task is not None:
                results[task[0]] = task[1]()
                task = take()
        finally:
            waiting.clear()

    def assist() -> None:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            work(take())

    first = take()
    helpers = range(min(threads, len(items)) - 1)
    futures = [current_simulation().cache(_thread_pool).submit(assist) for _ in helpers]
    try:
        work(first)
    finally:
        # Helpers that are busy with other callers are not waited for.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error
    return results
