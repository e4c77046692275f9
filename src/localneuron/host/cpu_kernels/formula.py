"""Formulas: the operators that are fused into a CPU kernel, such as a matmul's epilogue or a softmax."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels import vectors
from localneuron.host.cpu_kernels.base import CpuKernel
from localneuron.host.cpu_kernels.llvm import Function, Value, vector
from localneuron.host.cpu_kernels.vectors import FUNCTIONS, PREDICATES, Processor
from localneuron.host.cpu_kernels.views import Axis, offset_along


class Term(NamedTuple):
    """An elementwise operator, a `reduce` along rows, the kernel's `sums`, a `constant` or an `input`."""

    op: str
    dtype: str
    operands: tuple[int, ...] = ()  # Earlier terms.
    detail: str = ""  # A comparison's direction, a reduction's combiner, or a constant.
    rows: Axis = ()  # Of an input.
    varies_along_rows: bool = True
    start: int = 0  # Of an input, in elements.


class Result(NamedTuple):
    term: int
    is_whole: bool = True  # Else it has one element for each row.


SUMS = Term("sums", "f32")
_EXACT = frozenset({"abs", "clamp", "maximum", "minimum", "negate", "select"})


@dataclass(frozen=True)
class Formula:
    """A list of terms, some of which are stored. It has a buffer for each input, then one for each result."""

    columns: int
    terms: tuple[Term, ...] = (SUMS,)
    results: tuple[Result, ...] = (Result(0),)

    @property
    def inputs(self) -> list[int]:
        return [number for number, term in enumerate(self.terms) if term.op == "input"]

    def is_flushed(self, number: int) -> bool:
        """Whether a term cannot be a subnormal number. Arithmetic gives zero instead, and a copy does not."""
        copies = set[int]()
        for n, term in enumerate(self.terms[: number + 1]):
            passes_on = (term.op in _EXACT or term.op == "convert") and not copies.isdisjoint(term.operands)
            if term.dtype != "i1" and (passes_on or term.op == "input"):
                copies.add(n)
        return number not in copies


@dataclass(frozen=True, kw_only=True)
class EpilogueKernel(CpuKernel):
    """A kernel that applies a formula to its sums. Its buffers are two operands, then the formula's."""

    formula: Formula

    def place(
        self, buffers: Sequence[Value], row: Value, column: Value, count: Value | None
    ) -> "VectorWriter":
        return VectorWriter(self.formula, buffers[2:], self.processor, row, column, count)


def vectors_of_row(code: Function, columns: int, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Emit a loop over a row's vectors. Yield each first column, and a count if the vector is partial."""
    whole, rest = divmod(columns, lanes)
    if whole:
        yield from ((column, None) for column in code.range(whole * lanes, lanes))
    if rest:
        yield code.constant(whole * lanes), code.constant(rest)


class VectorWriter:
    """Emits a formula's code for one vector of one row. `count` is given if the vector may be partial."""

    def __init__(
        self,
        formula: Formula,
        buffers: Sequence[Value],
        processor: Processor,
        row: Value,
        column: Value,
        count: Value | None,
    ) -> None:
        self._formula, self._row, self._column, self.count = formula, row, column, count
        self._processor, self._lanes = processor, processor.lanes
        self._inputs = dict(zip(formula.inputs, buffers, strict=False))
        self._results = dict(zip(formula.results, buffers[len(self._inputs) :], strict=False))
        self.known: dict[int, Value] = {}
        self.loaders: Mapping[int, Callable[[], Value]] = {}

    def value(self, number: int) -> Value:
        if number not in self.known:
            loader = self.loaders.get(number)
            self.known[number] = loader() if loader else self._computed(number, self._formula.terms[number])
        return self.known[number]

    def _computed(self, number: int, term: Term) -> Value:
        if term.op == "constant":
            return vectors.same(self._row.code.constant(0, vector(self._lanes, "float")), float(term.detail))
        if term.op == "input":
            if term.varies_along_rows:
                return vectors.load(self._address(number), term.dtype, self._lanes, self.count)
            return vectors.load(self._address(number), term.dtype, 1, None).shuffle_first(self._lanes)
        operands = [self.value(operand) for operand in term.operands]
        if term.op == "compare":
            return operands[0].compare(f"fcmp {PREDICATES[term.detail]}", operands[1])
        x = FUNCTIONS[term.op](*operands)
        if term.dtype != "bf16" or term.op in _EXACT:
            return x
        return vectors.rounded_to_bf16(
            x, self._processor.multiplies_bf16 and self._formula.is_flushed(number)
        )

    def _address(self, number: int) -> Value:
        term = self._formula.terms[number]
        offset = offset_along(term.rows, self._row) + (self._column if term.varies_along_rows else 0)
        return self._inputs[number] + (offset + term.start) * itemsize(term.dtype)

    def _destination(self, result: Result) -> Value:
        offset = self._row * self._formula.columns + self._column if result.is_whole else self._row
        return self._results[result] + offset * itemsize(self._formula.terms[result.term].dtype)

    def store(self, result: Result) -> None:
        x, dtype = self.value(result.term), self._formula.terms[result.term].dtype
        if result.is_whole:
            vectors.store(self._destination(result), x, dtype, self.count)
        else:
            vectors.store(self._destination(result), x.shuffle_first(1), dtype, None)

    def store_all(self) -> None:
        for result in self._formula.results:  # Every input is read before any is overwritten.
            self.value(result.term)
        for result in self._formula.results:
            self.store(result)

    def finish(self, sums: Value) -> None:
        self.known[0] = sums
        self.store_all()

    def prefetch_inputs(self) -> None:
        for number in self._inputs:
            term = self._formula.terms[number]
            if term.varies_along_rows and any(stride for _, stride in term.rows):
                vectors.prefetch(self._address(number))

    def prefetch(self) -> None:
        self.prefetch_inputs()
        for result in self._results:
            vectors.prefetch(self._destination(result))
