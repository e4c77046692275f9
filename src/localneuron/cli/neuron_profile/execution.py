"""Execute a NEFF for `capture`. The workers of other nodes are computed here too: no host is contacted."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from localneuron import settings
from localneuron.cli.workers import take_cores
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.device import ledger
from localneuron.device.artifact import Artifact
from localneuron.device.collectives.threads import ThreadExchange, run_ranks
from localneuron.device.model import Model, Weights
from localneuron.errors import DeviceError, InputError
from localneuron.graph.types import NUMPY_TYPES
from localneuron.host import xla
from localneuron.host.program import Weight
from localneuron.observe.profiles import timeline
from localneuron.observe.profiles.ntff import DeviceProfile
from localneuron.simulations import current_simulation
from localneuron.status import NrtError, Status
from localneuron.targets import releases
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
        if compiled.target not in releases.selected().targets:
            os.environ.setdefault(settings.RELEASE.name, releases.LATEST.name)
        os.environ.setdefault(settings.INSTANCE.name, largest_of(compiled.target).name)
        os.environ.setdefault(settings.LOGICAL_NC_CONFIG.name, str(compiled.lnc_size))
    return artifact


class Request(NamedTuple):
    """How to execute a NEFF."""

    files: Sequence[Mapping[str, str]]  # The inputs of each of this node's workers, or one set for all.
    ranks: range  # This node's.
    world_size: int
    times: int
    ignores_errors: bool
    checks_determinism: bool
    shared_io_above: int | None  # With `--single-io`, the size above which tensors share one buffer.


class Captured(NamedTuple):
    profile: DeviceProfile
    outputs: list[np.ndarray]  # Of the last execution.


def _io_bytes(program: Program, shared_above: int) -> int:
    sizes = [parameter.type.nbytes for parameter in program.parameters if parameter.role is not Role.WEIGHT]
    sizes += [node.type.nbytes for node in program.graph.outputs]
    shared = max((size for size in sizes if size > shared_above), default=0)
    return shared + sum(size for size in sizes if size <= shared_above)


def profile_neff(artifact: Artifact, request: Request) -> list[Captured]:
    """Execute the NEFF, and return what each of this node's workers gave."""
    ranks, count, simulation = request.ranks, request.world_size, current_simulation()
    program, is_joint = artifact.compiled.program, artifact.ranks > 1
    if is_joint and artifact.ranks != count:
        raise InputError(
            f"The NEFF's collectives join {artifact.ranks} workers, and the command has {count}",
            cause="a NEFF is compiled for one number of ranks",
            fix=f"Pass -r {artifact.ranks}, or that number as --collectives-worker-count.",
        )
    given, models = (
        [_arrays(program, files) for files in request.files],
        {rank: Model(artifact) for rank in ranks},
    )
    taken = take_cores(len(ranks), count, "--collectives-workers-per-node", is_joint)
    for model, core in zip(models.values(), taken, strict=True):
        model.load(simulation, among=[core], with_tensors=request.shared_io_above is None)
        if request.shared_io_above is not None:
            ledger.book(core, "I/O", {ledger.Category.TENSORS: _io_bytes(program, request.shared_io_above)})
        if simulation.release.nan_fails_execution:
            model.fail_on_nan(simulation)

    def prepare(arrays: dict[int, np.ndarray]) -> tuple[list[xla.Buffer], Weights | None]:
        inputs = [xla.from_numpy(arrays[i]) for i in program.indices(Role.INPUT, Role.STATE)]
        separated = {i: Weight(arrays[i]) for i in program.indices(Role.SEPARATED)}
        # A model that was traced from meta tensors has a time, but no values.
        return inputs, Weights(simulation.executor, artifact, separated) if artifact.has_weight_data else None

    prepared = list(map(prepare, given))
    errors: dict[int, str] = {}
    outputs: dict[int, list[np.ndarray]] = {}

    def work(rank: int, exchange: ThreadExchange | None) -> None:
        def keep(results: list[xla.Buffer]) -> None:
            outputs[rank] = list(map(xla.to_numpy, results))

        inputs, weights = prepared[(rank - ranks.start) % len(prepared)]
        if rank in models:
            models[rank].execute(inputs, weights, exchange=exchange, deliver=keep)
        elif weights:
            weights.run(inputs + [xla.from_numpy(np.array(0, np.uint32))] * weights.stochastic, exchange)

    def attempt(rank: int, exchange: ThreadExchange | None = None) -> None:
        try:
            work(rank, exchange)
        except NrtError as error:
            # Only these come after the last collective, when no other rank is waiting.
            is_over = not exchange or error.status in (Status.OOB, Status.EXEC_COMPLETED_WITH_NUM_ERR)
            if not (request.ignores_errors and is_over):
                if error.status is not Status.EXEC_COMPLETED_WITH_NUM_ERR:
                    raise
                fix = "Give real inputs in place of the zeros, or pass --ignore-exec-errors."
                raise NrtError(error.status, error.text, cause=error.cause, fix=fix) from None
            errors[rank] = f"NRT_{error.status.name}"

    first: dict[tuple[int, int], int] = {}
    for number in range(1, request.times + 1):
        if is_joint:
            run_ranks(count, lambda exchange: attempt(exchange.rank, exchange))
        else:
            for rank in ranks:
                attempt(rank)
        if request.checks_determinism:
            _compare(outputs, first, number)
    profile = timeline.of_neff(artifact.neff, simulation.instance.type)
    return [
        Captured(
            replace(profile, device=core.device, nc=core.nc, error=errors.get(rank, "")),
            outputs.get(rank, []),
        )
        for rank, core in zip(ranks, taken, strict=True)
    ]


def _compare(outputs: Mapping[int, list[np.ndarray]], first: dict[tuple[int, int], int], number: int) -> None:
    """Compare the checksums of an execution's outputs with those of the first, which are kept in `first`."""
    for rank, arrays in outputs.items():
        for index, checksum in enumerate(zlib.crc32(array.tobytes()) for array in arrays):
            if first.setdefault((rank, index), checksum) != checksum:
                raise DeviceError(
                    "The outputs are not deterministic",
                    cause=f"output{index} of worker {rank} differs between executions 1 and {number}",
                    fix=f"Set {settings.RT_STOCHASTIC_ROUNDING.name}=0.",
                )
