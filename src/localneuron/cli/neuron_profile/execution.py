"""Execute a NEFF for `capture`. The workers of other nodes are computed here too: no host is contacted."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from localneuron import settings
from localneuron.cli.workers import take_cores
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.device import faults
from localneuron.device.artifact import Artifact
from localneuron.device.collectives.threads import ThreadExchange, run_ranks
from localneuron.device.model import Model, Weights
from localneuron.errors import InputError
from localneuron.graph.types import NUMPY_TYPES, is_float
from localneuron.host import xla
from localneuron.host.program import Weight
from localneuron.observe.profiles import timeline
from localneuron.observe.profiles.ntff import DeviceProfile
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status
from localneuron.targets.instances import largest_of


def _read_input(parameter: Parameter, path: str) -> np.ndarray:
    type, dtype = parameter.type, NUMPY_TYPES[parameter.type.dtype]
    try:
        array = np.load(path) if path.endswith(".npy") else np.fromfile(path, np.uint8, type.nbytes + 1)
        # NumPy saves bfloat16 as plain bytes.
        is_typed = path.endswith(".npy") and array.dtype.kind != "V"
        if array.nbytes != type.nbytes or (is_typed and array.dtype != dtype):
            raise ValueError(f"it holds {array.dtype}{list(array.shape)}, and {parameter.name} is a {type}")
        return np.ascontiguousarray(array).reshape(-1).view(dtype).reshape(type.shape)
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise InputError(f"Invalid input file: {path}", cause=str(error)) from None


def _arrays(program: Program, files: Mapping[str, str]) -> dict[int, np.ndarray]:
    given = {i: program.parameters[i] for i in program.indices(Role.INPUT, Role.STATE, Role.SEPARATED)}
    names = [parameter.name for parameter in given.values()]
    for name in files:
        if name not in names:
            raise InputError(f"Unknown input {name!r}", cause=f"the NEFF's are {', '.join(names):.300}")
    return {
        i: _read_input(p, files[p.name])
        if p.name in files
        else np.zeros(p.type.shape, NUMPY_TYPES[p.type.dtype])
        for i, p in given.items()
    }


def open_neff(path: str) -> Artifact:
    try:
        artifact = Artifact.of(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the NEFF {path}", cause=str(error.strerror)) from None
    compiled = artifact.compiled
    # Whatever the user has not set follows the NEFF.
    if not Model(artifact).matches_instance(current_simulation().instance):
        os.environ.setdefault(settings.INSTANCE.name, largest_of(compiled.target).name)
        os.environ.setdefault(settings.LOGICAL_NC_CONFIG.name, str(compiled.lnc_size))
    return artifact


def _check_numbers(model: Model, outputs: list[xla.Buffer]) -> None:
    for index, node in enumerate(model.artifact.compiled.program.graph.outputs):
        if is_float(node.dtype) and np.isnan(xla.to_numpy(outputs[index])).any():
            model.cores[0].meter.failed(Status.EXEC_COMPLETED_WITH_NUM_ERR, was_counted=True)
            fix = "Give real inputs in place of the zeros, or pass --ignore-exec-errors."
            raise faults.failure(
                "numerical", model.cores[0], model.id, cause=f"output{index} holds a NaN", fix=fix
            )


def profile_neff(
    artifact: Artifact, files: Mapping[str, str], ranks: range, count: int, times: int, ignores_errors: bool
) -> list[DeviceProfile]:
    """Execute the NEFF, and return a profile for each of this node's `ranks`, out of `count` in all."""
    program, is_joint = artifact.compiled.program, artifact.ranks > 1
    if is_joint and artifact.ranks != count:
        raise InputError(
            f"The NEFF's collectives join {artifact.ranks} workers, and the command has {count}",
            cause="a NEFF is compiled for one number of ranks",
            fix=f"Pass -r {artifact.ranks}, or that number as --collectives-worker-count.",
        )
    arrays, models = _arrays(program, files), {rank: Model(artifact) for rank in ranks}
    taken = take_cores(len(ranks), count, "--collectives-workers-per-node", is_joint)
    for model, core in zip(models.values(), taken, strict=True):
        model.load(current_simulation(), among=[core], with_tensors=True)
    # A model that was traced from meta tensors has a time, but no values.
    separated = {i: Weight(arrays[i]) for i in program.indices(Role.SEPARATED)}
    weights = (
        Weights(current_simulation().executor, artifact, separated) if artifact.has_weight_data else None
    )
    inputs = [xla.from_numpy(arrays[i]) for i in program.indices(Role.INPUT, Role.STATE)]
    errors: dict[int, str] = {}

    def work(rank: int, exchange: ThreadExchange | None) -> None:
        if rank not in models:
            if weights:
                weights.run(inputs + [xla.from_numpy(np.array(0, np.uint32))] * weights.stochastic, exchange)
            return
        outputs = models[rank].execute(inputs, weights, exchange=exchange)
        if weights:
            _check_numbers(models[rank], outputs)

    def attempt(rank: int, exchange: ThreadExchange | None = None) -> None:
        try:
            work(rank, exchange)
        except NrtError as error:
            # Only these come after the last collective, when no other rank is waiting.
            is_over = not exchange or error.status in (Status.OOB, Status.EXEC_COMPLETED_WITH_NUM_ERR)
            if not (ignores_errors and is_over):
                raise
            errors[rank] = f"NRT_{error.status.name}"

    for _ in range(times):
        if is_joint:
            run_ranks(count, lambda exchange: attempt(exchange.rank, exchange))
        else:
            for rank in ranks:
                attempt(rank)
    profile = timeline.of_neff(artifact.neff, current_simulation().instance.type)
    return [
        replace(profile, device=model.cores[0].device, nc=model.cores[0].nc, error=errors.get(rank, ""))
        for rank, model in models.items()
    ]
