"""The compiler's `NCC_` error codes. `rules` has those of operators and types, and `mx` those of MX calls."""

from dataclasses import dataclass

from localneuron import differences, handlers
from localneuron.compiler.errors import GraphError
from localneuron.compiler.program import Outcome, Remark
from localneuron.errors import Source, warn
from localneuron.targets import releases
from localneuron.targets.releases import Release

_REFUSED = differences.Refusal(
    "From 2.27, a graph that breaks a rule of the compiler fails with the rule's `NCC_` code.",
    "manual",
    raises=GraphError,
)
_MAY_REFUSE = differences.PossibleRefusal(
    "What only a later release is known to refuse with an `NCC_` code, what only public reports say is "
    "refused, and what an unconfirmed default would refuse.",
    "manual",
)
differences.NotBuilt(
    "The error codes `NCC_EBIR023`, `NCC_EVRF059` and `NCC_EVRF065`, and all that start with `NCC_I`",
    "The graph compiles. They concern the real compiler's own kernels, files and faults.",
)
differences.Harmless("`NCC_EVRF052` is never given, since it concerns chips after Trainium3.", "manual")


@dataclass(frozen=True)
class Code:
    name: str
    text: str  # The device's own, with fields such as `{op}`.
    what: str  # Completes "the compiler refuses ...".
    fix: str
    jax_fix: str = ""  # If it differs from PyTorch's.
    twin: str = ""  # Another code that the manual gives for the same thing.

    def is_in(self, release: Release) -> bool:
        is_later = self.name in releases.LATEST.new_error_codes - release.new_error_codes
        return release.has_error_codes and not is_later

    def fix_at(self, source: Source | None) -> str:
        return self.jax_fix if self.jax_fix and is_from_jax(source) else self.fix

    def message(self, **fields: object) -> str:
        return f"[NCC_{self.name}] {self.text.format(**fields)}"

    def refusal(self, source: Source | None, subject: str, **fields: object) -> Remark:
        cause = f"{subject}: the compiler refuses {self.what}"
        cause += f". It may also report that as NCC_{self.twin}" if self.twin else ""
        return Remark(Outcome.REFUSED, self.message(**fields), cause, self.fix_at(source), source)

    def doubt(self, source: Source | None, reason: str) -> Remark:
        text = f"The compiler may refuse {self.what}"
        return Remark(
            Outcome.MAY_REFUSE, text, reason.format(f"NCC_{self.name}"), self.fix_at(source), source
        )

    def error(self, source: Source | None, subject: str, **fields: object) -> Exception:
        return error_of(self.refusal(source, subject, **fields))


def is_from_torch(source: Source | None) -> bool:
    """Whether a node is part of one of our lowerings, and so need not be what the real compiler gets."""
    return source is not None and source.operator.startswith("aten::")


def is_from_jax(source: Source | None) -> bool:
    return source is not None and bool(source.operator) and "::" not in source.operator


def error_of(remark: Remark) -> Exception:
    return _REFUSED.error(remark.text, cause=remark.cause, fix=remark.fix, source=remark.source)


def carries_on() -> bool:
    """Whether `check` wants the compile to go on past a refusal."""
    return differences.is_checking() and not handlers.would_catch(GraphError)


def report(remark: Remark) -> None:
    """Raise or warn. A NEFF holds a refusal only if `check` compiled it."""
    say = {Outcome.REFUSED: _REFUSED.refuse, Outcome.MAY_REFUSE: _MAY_REFUSE.warn, Outcome.WARNS: warn}
    say[remark.outcome](remark.text, cause=remark.cause, fix=remark.fix, source=remark.source)


# The codes that more than one module gives.

SORT = Code(
    "EVRF029",
    "Operation sort is not supported on {target}. Use supported equivalent operation like TopK or replace it "
    "with an alternate implementation via Neuron Kernel Interface (NKI).",
    "sorting",
    "Use torch.topk, which compiles, or sort on the CPU outside the graph.",
    "Take the few largest values with repeated jnp.argmax, or sort on the CPU outside jit.",
)
OPERATOR = Code(
    "EVRF001",
    "Operator {op} is not supported. Locate the operator in source or libraries and replace it with an "
    "alternate implementation via Neuron Kernel Interface (NKI).",
    "an operator that it does not list",
    "Express it with other operators, or compute it on the CPU.",
    twin="EUOC002",
)
CONTROL_FLOW = Code(
    "EUOC002",
    "An unsupported operator was used: {op}.",
    "branches, and loops whose length depends on data",
    "Compute both branches and select between them, or give the loop a fixed length.",
    "Use jnp.where in place of lax.cond, and lax.scan in place of lax.while_loop.",
)
COMPLEX = Code(
    "EVRF004",
    "Complex data types are not supported but found to be used with operator {op}.",
    "complex numbers",
    "Keep the real and imaginary parts in two real tensors.",
)
DYNAMIC_SHAPE = Code(
    "EMOD025",
    "Dynamic shape is not supported: {op}. The Neuron compiler requires all tensor dimensions to be "
    "statically sized.",
    "shapes that depend on data",
    "Keep the shape fixed and mask the values instead, with torch.where.",
    "Keep the shape fixed and mask the values instead, with jnp.where.",
)
ILLEGAL_HLO = Code(
    "EVRF064",
    "HLO verification failed since the input HLO graph contains an illegal instruction that violates XLA "
    "shape constraints.",
    "HLO that breaks XLA's rules for shapes",
    "Correct the shapes of that instruction.",
)
TYPE = Code(
    "ESPP004",
    "{type} dtype is not supported.",
    "types of under 8 bits",
    "Use a type of 8 bits or more, such as torch.bfloat16.",
    "Use a type of 8 bits or more, such as jnp.bfloat16.",
)
FP8 = Code(
    "ESPP047",
    "Data type {type} is not supported.",
    "an 8-bit float that the chip lacks",
    "Convert the tensor with .to(torch.float16) before it reaches the device.",
    "Convert the array with .astype(jnp.float16) before it reaches the device.",
)
FP8_FNUZ = Code(
    "EVRF005",
    "Found usage of F8E4M3FNUZ, F8E4M3B11FNUZ, or F8E5M2FNUZ data type which is not supported.",
    "the fnuz 8-bit floats",
    FP8.fix,
    FP8.jax_fix,
)


def of_absent_type(dtype: str) -> Code:
    """The code for an element type that no chip computes in."""
    return FP8_FNUZ if dtype.endswith("FNUZ") else FP8 if dtype.startswith("f8") else TYPE
