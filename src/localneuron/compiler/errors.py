"""The errors of a failed compile, with the real compiler's exit statuses."""

from localneuron import differences
from localneuron.errors import DeviceError, Source

differences.Matched("A bad flag exits with 2, and a graph that cannot be compiled with 70.", "public log")

BAD_USAGE = 2
BAD_GRAPH = 70

IMPORT_FAILED = (
    "Import of the HLO graph into the Neuron Compiler has failed. "
    "This may be caused by unsupported operators or an internal compiler error."
)


class CompileError(DeviceError):
    """`neuronx-cc` would exit with `exit_status`, after printing `diagnostic`."""

    def __init__(
        self, status: int, diagnostic: str, *, cause: str, fix: str = "", source: Source | None = None
    ) -> None:
        self.exit_status, self.diagnostic = status, diagnostic
        super().__init__(
            f"neuronx-cc failed with {status}\n{diagnostic}", cause=cause, fix=fix, source=source
        )

    def of_inf1(self) -> "CompileError":
        """Reword this error as one from `neuron-cc`, Inf1's compiler, and return it."""
        self.text = self.text.replace("neuronx-cc failed", "neuron-cc failed", 1)
        self.args = (self.args[0].replace("neuronx-cc failed", "neuron-cc failed", 1),)
        return self

    def __reduce__(self) -> tuple:
        return DeviceError, (str(self),)


class GraphError(CompileError):
    """The compiler refuses the graph."""

    def __init__(self, text: str, *, cause: str, fix: str = "", source: Source | None = None) -> None:
        super().__init__(BAD_GRAPH, text, cause=cause, fix=fix, source=source)
