"""The checks that instructions share. Each turns an argument into an operand, or refuses it."""

from collections.abc import Collection
from enum import Enum
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from localneuron import differences
from localneuron.frontends.nki.toplevel import dtypes
from localneuron.frontends.nki.toplevel.isa import enums
from localneuron.frontends.nki.toplevel.tensors import NkiTensor
from localneuron.frontends.nki.toplevel.tracing import Trace, current, fail
from localneuron.kernels import functions
from localneuron.kernels.ir import GPSIMD, HBM, PSUM, SBUF, VECTOR, Access
from localneuron.kernels.semantics import REDUCE

BITWISE = frozenset(functions.BITVEC)
UNARY = frozenset("abs invert logical_not reciprocal relu rsqrt square".split())
NO_INSTRUCTION = frozenset({"divide", "fmod", "mod"})
ARITHMETIC = frozenset(functions.EVERY_ARITHMETIC) - NO_INSTRUCTION - {"prelu"}
_GEN4_OPERATORS = frozenset({"abs_max", "abs_min", "log1p"})
# What a reduction's name stands for, when it is passed as an operator.
_ALIASES = {"max": "maximum", "min": "minimum", "sum": "add", "prod": "multiply", "mean": "average"}
UNDEFINED = differences.PossibleRefusal(
    "An engine's accumulators that are used before a reset, and from NKI 0.8 a `local_gather` without "
    "`num_valid_indices`. The device's results are undefined.",
    "manual",
)
OWN_MODULES = "localneuron.frontends.nki.toplevel"


def described(x: Access) -> str:
    return f"{x.shape} {dtypes.NAMES[x.dtype]} in {x.buffer.space.upper()}"


class Call:
    """One call of an instruction, whose name its errors give."""

    __slots__ = ("api", "trace")

    def __init__(self, api: str) -> None:
        self.api = api
        self.trace: Trace = current()

    def fail(self, rule: str, fix: str, **operands: Any) -> NoReturn:
        shown = (
            f"{name} is {described(x) if type(x) is Access else repr(x)}" for name, x in operands.items()
        )
        fail(f"{self.api}: {rule}", ", and ".join(shown) or "the instruction has no such form", fix)

    def tensor(self, name: str, x: Any, **options: Any) -> Access:
        if type(x) is not NkiTensor:
            fix = "Take .data of a grid. Pass arrays as the kernel's arguments, or to nl.shared_constant."
            self.fail(f"{name} must be a tensor", fix, **{name: type(x)})
        return x.access(**options)

    def tile(self, name: str, x: Any, space: str | None = None, group: int = 16) -> Access:
        """Return an operand of a compute engine, which lies in `space` or else anywhere on chip."""
        found = x.access(False, group) if type(x) is NkiTensor else self.tensor(name, x)
        if found.buffer.space != space and (space or found.buffer.space == HBM):
            fix = "Use nisa.dma_copy between HBM and SBUF, and nisa.tensor_copy between SBUF and PSUM."
            self.fail(f"{name} must be in {(space or 'sbuf or psum').upper()}", fix, **{name: found})
        if found.dtype == "i64":
            self.fail("the compute engines do not support int64", "Use int32.", **{name: found})
        return found

    def like(self, name: str, x: Any, dst: Access, space: str | None = None) -> Access:
        """Return a tile with as many partitions as `dst`, and as many elements in each."""
        found = self.tile(name, x, space)
        if found.shape != dst.shape and (found.shape[0], found.columns) != (dst.shape[0], dst.columns):
            self.fail(
                f"{name} and the result must have the same partitions, and the same elements per partition",
                "Slice them alike. To broadcast a (P, 1) tile, use nisa.tensor_scalar or .broadcast().",
                **{name: found, "dst": dst},
            )
        return found

    def sized(self, name: str, x: Any, partitions: int, columns: int, space: str | None = None) -> Access:
        found = self.tile(name, x, space)
        if found.shape[0] != partitions or found.columns != columns:
            rule = f"{name} must have {partitions} partitions of {columns} elements"
            self.fail(rule, "Allocate or slice it so.", **{name: found})
        return found

    def number(self, name: str, x: Any) -> int | float:
        if type(x) is float or type(x) is int:
            return x
        if not isinstance(x, Real | np.generic):
            self.fail(f"{name} must be a constant number", "Pass an int or a float.", **{name: x})
        return int(x) if isinstance(x, int | np.integer | np.bool_) else float(x)

    def vector(self, name: str, x: Any, dst: Access, types: Collection[str] | None = ("f32",)) -> Any:
        """Return a constant, or a tile with one element in each of `dst`'s partitions."""
        if type(x) is not NkiTensor:
            return self.number(name, x)
        found = self.sized(name, x, dst.shape[0], 1)
        return self.typed(name, found, types) if types else found

    def typed(self, name: str, x: Access, types: Collection[str]) -> Access:
        if x.dtype not in types:
            names = " or ".join(sorted(dtypes.NAMES[each] for each in types))
            self.fail(
                f"{name} must be {names}", "Convert it with nisa.tensor_copy, or use .view().", **{name: x}
            )
        return x

    def same_type(self, name: str, x: Access, dst: Access) -> None:
        if x.dtype != dst.dtype:
            fix = "Convert in a separate nisa.tensor_copy."
            self.fail(f"{name} and dst must have the same dtype", fix, **{name: x, "dst": dst})

    def not_both_in_psum(self, **pair: Any) -> None:
        if all(type(x) is Access and x.buffer.space == PSUM for x in pair.values()):
            self.fail(
                f"{' and '.join(pair)} cannot both be in PSUM", "Copy one of them to SBUF first.", **pair
            )

    def operator(self, name: str, op: Any, legal: Collection[str]) -> str:
        found = getattr(op, "__name__", "")
        found = _ALIASES.get(found, found)
        if found not in legal or not op.__module__.startswith(OWN_MODULES):
            fix = f"Pass one of these from nki.language: {', '.join(sorted(legal))}."
            if found in NO_INSTRUCTION:
                fix = "No engine divides. Multiply by the result of nisa.reciprocal."
            shown = f"{getattr(op, '__module__', '')}.{found}" if found in legal else found or op
            self.fail(f"unsupported operator for {name}", fix, **{name: shown})
        if found in _GEN4_OPERATORS:
            self.trace.require(found)
            self.trace.require_gen4(f"nl.{found}")
        return found

    def member(self, name: str, value: Any, kind: type[Enum], legal: Collection[str] = ()) -> str:
        if type(value) in (int, str) and value in [member.value for member in kind]:
            # AWS's kernel library still passes these two by their values.
            is_loose = kind in (enums.dge_mode, enums.matmul_perf_mode)
            value = kind(value) if is_loose or not self.trace.version.needs_enum_members else value
        if type(value) is not kind or (legal and value.name not in legal):
            members = ", ".join(legal or [member.name for member in kind])
            self.fail(
                f"unsupported {name}", f"Pass a member of nisa.{kind.__name__}: {members}.", **{name: value}
            )
        return value.name

    def engine(self, chosen: Any, default: str, legal: Collection[str], *operands: Any) -> str:
        """Return the engine that runs the instruction."""
        if chosen is not enums.unknown_engine:
            default = self.member("engine", chosen, enums.engine, legal)
        if default == GPSIMD and any(type(x) is Access and x.buffer.space != SBUF for x in operands):
            self.fail("the GpSimd engine cannot access PSUM", "Copy the operands to SBUF.", engine=default)
        return default

    def priority(self, priority: int | None) -> None:
        if priority is not None:
            self.trace.require_gen4("A DMA priority")
            self.trace.note_scheduling("priority")
            if priority not in range(4):
                self.fail("priority must be from 0 to 3", "Pass 0 for the highest.", priority=priority)

    def _check_started(self, command: Any) -> None:
        started = "accumulators", self.api in ("activation", "activate2")  # Those are the scalar engine's.
        if command not in (enums.reduce_cmd.reduce, enums.reduce_cmd.idle):
            self.trace.counts[started] = 1
        elif not self.trace.counts[started]:
            self.trace.once(
                UNDEFINED.warn,
                f"{self.api} uses accumulators that no instruction has reset",
                cause="they hold what an earlier kernel left in them",
                fix="Pass reduce_cmd=nisa.reduce_cmd.reset_reduce to the first instruction of a reduction.",
            )

    def reduction(
        self, dst: Access, op: Any, legal: Collection[str], result: Any, command: Any, start: Any = None
    ) -> tuple[Access | None, str | None, int]:
        """Return where an engine's accumulators go, their operator and their command, after loading them."""
        if result is None and command is enums.reduce_cmd.idle:
            return None, None, 0
        command = enums.reduce_cmd[self.member("reduce_cmd", command, enums.reduce_cmd)]
        name = "add" if op is None else self.operator("reduce_op", op, legal)
        result = None if result is None else self.sized("reduce_res", result, dst.shape[0], 1)
        self._check_started(command)
        if command is not enums.reduce_cmd.load_reduce:
            return result, name, command.value
        if start is None:
            fix = "Pass the starting value, where the instruction has one, or use reset_reduce."
            self.fail("load_reduce needs a starting value", fix, reduce_cmd=command)
        self.trace.emit("load_accumulators", VECTOR, (), (self.vector("reduce_init", start, dst),))
        return result, name, REDUCE
