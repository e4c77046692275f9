"""The errors of the `neuron` backend."""

from typing import Self

from localneuron import differences
from localneuron.errors import DeviceError, LocalNeuronError

differences.Matched(
    "A graph of `torch.compile` is compiled at its first call, which raises `NEFFCompilationError` itself. "
    "The "
    "device may raise it later, or inside Dynamo's `BackendCompilerFailed`."
)


class _BackendError(DeviceError):
    @classmethod
    def of(cls, error: LocalNeuronError) -> Self:
        """Return the compiler's or the runtime's error as this type."""
        return cls(error.text, cause=error.cause, fix=error.fix, source=error.source)


class NEFFCompilationError(_BackendError):
    """The compiler refuses a graph."""


class NEFFExecutionError(_BackendError):
    """The runtime could not load or execute a graph."""
