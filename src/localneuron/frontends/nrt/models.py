"""Loading and executing NEFFs."""

import os
from contextlib import nullcontext
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences
from localneuron.compiler.program import Program, Role
from localneuron.device.artifact import Artifact
from localneuron.device.counters import COMPLETED
from localneuron.device.model import AUTOMATIC, Model, Weights
from localneuron.errors import DeviceValueError
from localneuron.files import atomic_write
from localneuron.frontends.common import model_for
from localneuron.frontends.nrt.ranks import Rank, Ranks
from localneuron.frontends.nrt.session import current_session, owned_cores
from localneuron.frontends.nrt.tensors import TensorSet, invalid
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla
from localneuron.host.program import Weight
from localneuron.observe.profiles import ntff, timeline
from localneuron.runtime_log import log
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status

differences.NotBuilt(
    "The explicit asynchronous calls (`nrta_*`), and variable-size collectives outside `nccom-test`",
    "Absent. An execution has finished when its call returns, and a graph's collectives have fixed sizes.",
)


class TensorUsage(IntEnum):
    INPUT = 0
    OUTPUT = 1


class DType(IntEnum):
    UNKNOWN = 0
    FLOAT32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    INT8 = 4
    UINT8 = 5
    INT16 = 6
    UINT16 = 7
    INT32 = 8
    UINT32 = 9
    INT64 = 10
    UINT64 = 11


class TensorInfo(NamedTuple):
    name: str
    usage: TensorUsage
    size: int
    dtype: DType
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class ModelHandle:
    def __init__(self, model: Model) -> None:
        self._model: Model | None = model
        self.rank: Rank | None = None  # If it has collectives.

    @property
    def model(self) -> Model:
        owned_cores()
        if self._model is None or not self._model.cores:
            raise NrtError(Status.INVALID_HANDLE, "NRT_INVALID_HANDLE", cause="the model has been unloaded")
        return self._model


def nrt_load(neff_bytes: Any, start_nc: int = AUTOMATIC, nc_count: int = AUTOMATIC) -> ModelHandle:
    """Load a NEFF. With an `nc_count` above 1 it is replicated, and executions use the replicas in turn."""
    owned_cores()
    return _load(model_for(Artifact.of(neff_bytes)), start_nc, nc_count)


def nrt_load_collectives(
    neff_bytes: Any, start_nc: int, nc_count: int, g_device_id: int, g_device_count: int
) -> ModelHandle:
    """Load a NEFF as rank `g_device_id` of `g_device_count`. All the ranks must then execute it together."""
    owned_cores()
    model, ranks = model_for(Artifact.of(neff_bytes)), current_simulation().cache(Ranks)
    with ranks.lock:
        if start_nc == AUTOMATIC and (core := ranks.core_of(g_device_id)):
            start_nc = core.index
        handle = _load(model, start_nc, nc_count)
        try:
            rank = ranks.add(model, g_device_id, g_device_count) if model.artifact.collectives else None
        except BaseException:
            model.unload()
            raise
    handle.rank = rank
    return handle


def _load(model: Model, start_nc: int, nc_count: int) -> ModelHandle:
    try:
        model.load(current_simulation(), start_nc, nc_count)
    except DeviceValueError as error:
        status = (
            Status.LOAD_NOT_ENOUGH_NC if min(start_nc, nc_count) >= AUTOMATIC and nc_count else Status.INVALID
        )
        text = f"Failed to load NN: {model.name}, err: {status}"
        log("ERROR", "NMGR", "kmgr_load_nn_post_metrics", text)
        raise NrtError(status, text, cause=error.cause, fix=error.fix) from None
    if current_simulation().release.nan_fails_execution:
        model.fail_on_nan(current_simulation())
    return ModelHandle(model)


def nrt_unload(model: ModelHandle) -> None:
    model.model.unload()
    model._model = None


def nrt_get_model_nc_count(model: ModelHandle) -> int:
    return len(model.model.cores)


def nrt_get_model_instance_count(model: ModelHandle) -> int:
    return len(model.model.cores) // model.model.artifact.neff.header.num_tpb


def _inputs(program: Program) -> dict[str, TensorType]:
    return {p.name: p.type for p in program.parameters if p.role is not Role.WEIGHT}


def _outputs(program: Program) -> dict[str, TensorType]:
    return {f"output{index}": node.type for index, node in enumerate(program.graph.outputs)}


def nrt_get_model_tensor_info(model: ModelHandle) -> list[TensorInfo]:
    def dtype(type: TensorType) -> DType:
        return DType.__members__.get(
            NUMPY_TYPES[type.dtype].name.upper().replace("BOOL", "UINT8"), DType.UNKNOWN
        )

    program = model.model.artifact.compiled.program
    return [
        TensorInfo(name, usage, type.nbytes, dtype(type), type.shape)
        for usage, tensors in ((TensorUsage.INPUT, _inputs(program)), (TensorUsage.OUTPUT, _outputs(program)))
        for name, type in tensors.items()
    ]


def nrt_free_model_tensor_info(tensor_info: list[TensorInfo]) -> None:
    tensor_info.clear()


def _arrays(tensors: TensorSet, expected: dict[str, TensorType], what: str) -> list[np.ndarray]:
    if set(tensors) != set(expected):
        raise invalid(f"the model's {what} are {sorted(expected)}, and the set has {sorted(tensors)}")
    for name, type in expected.items():
        if len(tensors[name].data) != type.nbytes:
            raise invalid(f"{name} is a {type} of {type.nbytes} bytes, and not {len(tensors[name].data)}")
    return [tensors[name].data.view(NUMPY_TYPES[t.dtype]).reshape(t.shape) for name, t in expected.items()]


def nrt_execute(model: ModelHandle, input_set: TensorSet, output_set: TensorSet) -> None:
    """Run the model once. The outputs are written even if a NaN makes the call fail with status 1003."""
    loaded = model.model
    program = loaded.artifact.compiled.program
    try:
        if loaded.artifact.collectives and not model.rank:
            raise invalid("the model has collectives, and no rank", "Load it with nrt_load_collectives.")
        inputs = _arrays(input_set, _inputs(program), "inputs")
        outputs = _arrays(output_set, _outputs(program), "outputs")
    except NrtError as error:
        loaded.cores[0].meter.failed(error.status)
        raise
    arrays = dict(zip(program.indices(Role.INPUT, Role.STATE, Role.SEPARATED), inputs, strict=True))
    weights = Weights(
        current_simulation().executor,
        loaded.artifact,
        {i: Weight(arrays[i]) for i in program.indices(Role.SEPARATED)},
    )

    def deliver(results: list[xla.Buffer]) -> None:
        for output, result in zip(outputs, results, strict=True):
            output[...] = xla.to_numpy(result)

    given = [xla.from_numpy(arrays[i]) for i in program.indices(Role.INPUT, Role.STATE)]
    with model.rank.exchange(loaded) if model.rank else nullcontext() as exchange:
        loaded.execute(given, weights, exchange=exchange, deliver=deliver)


def nrt_execute_repeat(
    model: ModelHandle, input_set: TensorSet, output_set: TensorSet, repeat_count: int
) -> None:
    """Run the model several times. Each run reads the previous outputs as its inputs, in order."""
    program = model.model.artifact.compiled.program
    inputs, outputs = _inputs(program), _outputs(program)
    if repeat_count < 1 or (repeat_count > 1 and list(inputs.values()) != list(outputs.values())):
        raise invalid("repeating needs a count above 0, and a model whose outputs have its inputs' types")
    nrt_execute(model, input_set, output_set)
    for _ in range(repeat_count - 1):
        nrt_execute(model, {i: output_set[o] for i, o in zip(inputs, outputs, strict=True)}, output_set)


def _executions(model: Model) -> float:
    return sum(core.meter.totals()[COMPLETED] for core in model.cores)


def profile_of(model: Model) -> ntff.DeviceProfile:
    core = model.cores[0]
    return replace(timeline.of_neff(model.artifact.neff, core.instance.type), device=core.device, nc=core.nc)


def nrt_profile_start(model: ModelHandle, filename: str) -> None:
    with atomic_write(filename):
        current_session().profiled[os.path.abspath(filename)] = model.model, _executions(model.model)


def nrt_profile_stop(filename: str) -> None:
    """Write the predicted profile of one execution. It is empty if the model has not run."""
    owned_cores()
    model, before = current_session().profiled.pop(os.path.abspath(filename), (None, 0))
    if model is None or not model.cores:
        raise invalid(f"no loaded model is being profiled to {filename}")
    profile = profile_of(model)
    has_run = _executions(model) > before
    ntff.write(filename, profile if has_run else replace(profile, instructions=[], total_ns=0))
