"""The `nrtpy` package: models and tensors as Python objects, over the runtime's C API."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from localneuron import differences, settings, status
from localneuron.compiler.cost.timing import Machine, host_seconds
from localneuron.device.simulation import Simulation
from localneuron.errors import DeviceError
from localneuron.frontends.nrt import models, session, tensors
from localneuron.frontends.nrt.models import TensorUsage
from localneuron.graph.types import NUMPY_TYPES
from localneuron.observe.profiles import ntff
from localneuron.simulations import current_simulation
from localneuron.status import Status

differences.Harmless(
    "`nrtpy` gives an output its own dtype, where the real one may give a void one of that size. It can be "
    "installed beside `nki`.",
    "manual",
)
differences.Matched("`NrtpyModel.benchmark` gives the predicted time for every iteration, in both modes.")


class NrtpyError(DeviceError):
    """A misuse that `nrtpy` finds itself, such as a tensor that has been freed."""


class NrtError(status.NrtError):
    """A status other than success from the runtime."""


@contextmanager
def _calling_runtime() -> Iterator[None]:
    """Start the runtime if need be, and give its errors the class and text of `nrtpy`."""
    try:
        session.nrt_init()
        yield
    except status.NrtError as error:
        text = f"NRT Error {error.status.c_name}({error.status.value}): {error.text}"
        raise NrtError(error.status, text, cause=error.cause, fix=error.fix, source=error.source) from None


def configure(visible_cores: Iterable[int] | None = None) -> None:
    """Choose the cores that the runtime will take when it starts."""
    if current_simulation().cores.held:
        raise NrtpyError(
            "Cannot configure the runtime while it is active",
            cause="a model or a tensor has started it",
            fix="Call nrtpy.reset() first.",
        )
    if visible_cores is None:
        return
    if not isinstance(visible_cores, Iterable):
        raise TypeError(
            f"visible_cores must be an iterable of core ids, such as [0, 1], not {visible_cores!r}"
        )
    ids = list(visible_cores)
    if not all(isinstance(id, Integral) for id in ids):
        raise TypeError(f"visible_cores must hold only integers, not {ids!r}")
    if any(id < 0 for id in ids):
        raise ValueError(f"A core id cannot be negative: {ids!r}")
    chosen = settings.temporarily(settings.RT_VISIBLE_CORES.name, ",".join(map(str, ids)))
    get_nrtpy_singleton().configured.enter_context(chosen)


def reset() -> None:
    """Close the runtime, and forget what `configure` set. Every model and tensor becomes invalid."""
    if current_simulation().cores.held:
        session.nrt_close()
        get_nrtpy_singleton().configured.close()


class NrtpyTensor:
    """A tensor in device memory, which is freed with the object."""

    def __init__(
        self,
        tensor_ref: tensors.Tensor,
        shape: tuple[int, ...] | int,
        dtype: DTypeLike,
        name: str | None = None,
    ) -> None:
        self.tensor_ref, self.dtype, self.name = tensor_ref, np.dtype(dtype), name or tensor_ref.name
        self.shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        self._claim = session.owned_cores()[0].claim

    @classmethod
    def _allocate(cls, shape: tuple[int, ...], dtype: np.dtype, name: str, core_id: int) -> Self:
        size = int(np.prod(shape)) * dtype.itemsize
        with _calling_runtime():
            return cls(
                tensors.nrt_tensor_allocate(tensors.TensorPlacement.DEVICE, core_id, size, name), shape, dtype
            )

    @classmethod
    def from_numpy(cls, array: np.ndarray, name: str | None = None, core_id: int = 0) -> Self:
        tensor = cls._allocate(array.shape, array.dtype, name or "tensor", core_id)
        tensor.write_from_numpy(array)
        return tensor

    def _live(self) -> tensors.Tensor:
        if not self._claim.active or self.tensor_ref.is_freed:
            cause = "it has been freed" if self._claim.active else "the runtime has been reset"
            raise NrtpyError(f"The tensor {self.name!r} is no longer valid", cause=cause)
        return self.tensor_ref

    def write_from_numpy(self, array: np.ndarray) -> None:
        if array.nbytes != (size := tensors.nrt_tensor_get_size(self._live())):
            raise ValueError(f"The array has {array.nbytes} bytes, and the tensor {self.name!r} has {size}")
        tensors.nrt_tensor_write(self.tensor_ref, array)

    def numpy(self) -> np.ndarray:
        return self._live().data.copy().view(self.dtype).reshape(self.shape)


class Runtime:
    """The one runtime of a process."""

    def __init__(self, _: Simulation) -> None:
        self.configured = ExitStack()  # Closing it undoes `configure`.

    def free_tensor(self, tensor: NrtpyTensor) -> None:
        tensors.nrt_tensor_free(tensor.tensor_ref)


def get_nrtpy_singleton() -> Runtime:
    return current_simulation().cache(Runtime)


@dataclass(frozen=True)
class BenchmarkResult:
    """Predicted times, in milliseconds."""

    mean_ms: float
    min_ms: float
    max_ms: float
    std_dev_ms: float
    iterations: int
    warmup_iterations: int
    durations_ms: list[float]
    figures: str = "predicted"


Tensors = Mapping[str, NrtpyTensor]


class NrtpyModel:
    """A NEFF that is loaded on one core."""

    def __init__(self, handle: models.ModelHandle, neff_path: Path, name: str) -> None:
        self._handle, self._core, self.neff_path, self.name = handle, handle.model.cores[0], neff_path, name
        infos = models.nrt_get_model_tensor_info(handle)
        self.input_tensors_info = {each.name: each for each in infos if each.usage is TensorUsage.INPUT}
        self.output_tensors_info = {each.name: each for each in infos if each.usage is TensorUsage.OUTPUT}

    @classmethod
    def load_from_neff(
        cls,
        neff_path: str | os.PathLike[str],
        name: str | None = None,
        core_id: int = 0,
        cc_enabled: bool = False,
        rank_id: int = 0,
        world_size: int = 1,
    ) -> Self:
        path = Path(neff_path)
        with _calling_runtime():
            try:
                neff = path.read_bytes()
            except OSError as error:
                cause = f"{path}: {error.strerror}"
                raise status.NrtError(Status.FAILURE, "Failed to load model", cause=cause) from None
            place = neff, session.owned_core(core_id).index, 1
            if cc_enabled:
                return cls(models.nrt_load_collectives(*place, rank_id, world_size), path, name or path.stem)
            return cls(models.nrt_load(*place), path, name or path.stem)

    def _new_outputs(self, inputs: Tensors) -> dict[str, NrtpyTensor]:
        """Allocate the outputs. One that must overwrite an input is that input."""
        program = self._handle.model.artifact.compiled.program
        outputs = {}
        for index, (name, node) in enumerate(
            zip(self.output_tensors_info, program.graph.outputs, strict=True)
        ):
            shared = index in program.aliases and inputs.get(program.parameters[program.aliases[index]].name)
            dtype = NUMPY_TYPES[node.dtype]
            outputs[name] = shared or NrtpyTensor._allocate(node.shape, dtype, name, self._core.index)
        return outputs

    def __call__(
        self,
        inputs: Tensors,
        outputs: Tensors | None = None,
        save_trace: bool = False,
        ntff_name: str | os.PathLike[str] | None = None,
    ) -> dict[str, NrtpyTensor] | None:
        """Execute the model. Without `outputs`, allocate and return them."""
        if not self._core.claim.active:
            raise NrtpyError(
                f"The model {self.name!r} is no longer valid", cause="the runtime has been reset"
            )
        written = self._new_outputs(inputs) if outputs is None else dict(outputs)
        sets = [{name: tensor._live() for name, tensor in each.items()} for each in (inputs, written)]
        with _calling_runtime():
            models.nrt_execute(self._handle, *sets)
        if save_trace:
            ntff.write(
                ntff_name or self.neff_path.with_suffix(".ntff"), models.profile_of(self._handle.model)
            )
        return written if outputs is None else None

    def benchmark(
        self,
        inputs: Tensors,
        outputs: Tensors | None = None,
        warmup_iter: int = 5,
        benchmark_iter: int = 5,
        mode: str = "device",
    ) -> BenchmarkResult:
        """Predict the time of an execution. The `host` mode adds the cost of starting it."""
        if mode not in ("device", "host"):
            raise ValueError(f"mode must be 'device' or 'host', not {mode!r}")
        if benchmark_iter < 1:
            raise ValueError(f"benchmark_iter must be at least 1, not {benchmark_iter}")
        self(inputs, outputs)
        model = self._handle.model
        compiled = model.artifact.compiled
        for _ in range(warmup_iter + benchmark_iter - 1):
            if compiled.program.aliases:
                self(inputs, outputs)
            else:  # The values would be the same, so the core only spends its time.
                model.execute([], None)
        launch = host_seconds(0, Machine(self._core.instance.type, compiled.lnc_size))
        ms = (compiled.schedule.seconds + launch * (mode == "host")) * 1e3
        return BenchmarkResult(ms, ms, ms, 0.0, benchmark_iter, warmup_iter, [ms] * benchmark_iter)
