"""The limits that the manual documents or users report, and how far a chip's predictions can be trusted."""

from collections.abc import Iterator
from typing import NamedTuple

from localneuron.analysis.units import in_bytes
from localneuron.compiler.cost import Machine
from localneuron.compiler.limits import LARGE_TENSOR, MANY_INSTRUCTIONS, LargeTensor
from localneuron.compiler.limits import MOST_INSTRUCTIONS as MOST_INSTRUCTIONS
from localneuron.targets.chips import GiB

LARGE_TENSOR_TEXT = "The compiler refuses a tensor of 4 GiB or more"
_NEAR = 0.5  # Our count of instructions is no closer to the compiler's than this.
_LARGEST_SAVED_BYTES = 4 * GiB
_FEWEST_MEASUREMENTS = 10


class Concern(NamedTuple):
    text: str
    fix: str

    def __str__(self) -> str:
        return f"{self.text} {self.fix}"


def range_of(value: float, machine: Machine, is_training: bool = False) -> tuple[float, float]:
    spread = machine.calibration.training_spread if is_training else machine.calibration.spread
    return value / spread, value * spread


def caveat(machine: Machine, is_language_model: bool = False) -> str:
    """Return a warning about the chip's predictions, or nothing if they rest on enough measurements."""
    chip, fit = machine.instance.chip, machine.calibration
    if not chip.has_published_rates:
        return "Inf1's engines' rates are assumed, and operators that neuron-cc leaves to the CPU count too."
    if (fit.served_measurements if is_language_model else fit.measurements) >= _FEWEST_MEASUREMENTS:
        return ""
    if not fit.measurements:
        return f"{chip.name} has no published measurements, so it gets the previous generation's constants."
    return (
        f"{chip.name} has only {fit.measurements} published measurements of traced models, and they ran "
        "several times slower than predicted, so the range is wide."
    )


def memory_concern(total: int, estimated: int, machine: Machine) -> Concern | None:
    """Warn of a job that may fit or not. Only the `estimated` bytes can be wrong: tensors are counted."""
    capacity, most = machine.instance.chip.bank_bytes, total * machine.calibration.memory_spread
    if min(most, total + estimated) <= capacity:
        return None
    return Concern(
        f"It needs about {in_bytes(total)} of a core's {in_bytes(capacity)}, which is within the "
        "prediction's error of the limit.",
        "To be sure, use a smaller batch or sequence, or more cores.",
    )


def size_concern(instructions: int) -> Concern | None:
    if instructions < MOST_INSTRUCTIONS * _NEAR:
        return None
    where = "over" if instructions > MOST_INSTRUCTIONS else "near"
    return Concern(
        f"The graph has about {instructions:,} instructions, "
        f"{where} the compiler's limit of {MOST_INSTRUCTIONS:,}.",
        MANY_INSTRUCTIONS.fix,
    )


def large_tensor_concern(tensor: LargeTensor) -> Concern:
    return Concern(f"{LARGE_TENSOR_TEXT}, and {tensor}.", LARGE_TENSOR.fix)


def concerns_of_trace(weight_bytes: int, seconds: float, machine: Machine) -> Iterator[Concern]:
    instance = machine.instance
    if weight_bytes > _LARGEST_SAVED_BYTES:
        yield Concern(
            f"The NEFF would hold {in_bytes(weight_bytes)} of weights, "
            "and earlier releases of the SDK crash when they save one of over 4 GB.",
            "Trace with inline_weights_to_neff=False.",
        )
    if 2 * weight_bytes > instance.host_memory_gib * GiB:
        yield Concern(
            f"Tracing holds the model and its NEFF at once, and {instance.name} has "
            f"{instance.host_memory_gib} GiB of host memory.",
            "Compile on a larger host.",
        )
    if seconds > instance.chip.exec_timeout_seconds:
        yield Concern(
            f"One execution takes longer than the runtime's timeout of {instance.chip.exec_timeout_seconds} "
            "s.",
            "Raise NEURON_RT_EXEC_TIMEOUT, or split the graph.",
        )
