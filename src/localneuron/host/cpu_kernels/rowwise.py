"""CPU kernels that reduce along rows: softmax, norms and fused attention. A row stays in cache throughout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from localneuron.graph import ops
from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels import vectors
from localneuron.host.cpu_kernels.base import CpuKernel, ceil_div
from localneuron.host.cpu_kernels.formula import Formula, VectorWriter, vectors_of_row
from localneuron.host.cpu_kernels.launch import scratch
from localneuron.host.cpu_kernels.llvm import Function, Value, Variable
from localneuron.host.cpu_kernels.matmul import Block, Matmul
from localneuron.host.cpu_kernels.vectors import FUNCTIONS, WORD, Processor
from localneuron.host.cpu_kernels.views import Strided

_TASK_ELEMENTS = 2**13


class _Reduction:
    """A running reduction. A maximum or minimum tracks NaNs separately, off its dependency chain."""

    def __init__(self, combiner: str, like: Value) -> None:
        self._combiner, self._identity = combiner, vectors.same(like, ops.identity_of(combiner, "f32"))
        self._total, self._nan = Variable(self._identity), Variable(self._identity)

    def add(self, x: Value, count: Value | None) -> None:
        if count is not None:
            x = vectors.first_lanes(x.code, x.lanes, count).select(x, self._identity)
        total = self._total.get()
        if self._combiner == "add":
            return self._total.set(total + x)
        self._total.set(
            x.compare("fcmp ogt" if self._combiner == "maximum" else "fcmp olt", total).select(x, total)
        )
        self._nan.set(x.compare("fcmp uno", x).select(x, self._nan.get()))

    def result(self) -> Value:
        """Return the reduced value in every lane."""
        combine = FUNCTIONS[self._combiner]
        x = combine(self._total.get(), self._nan.get())
        for power in range(x.lanes.bit_length() - 1):
            x = combine(x, x.shuffle(x, [lane ^ 2**power for lane in range(x.lanes)]))
        return x


class RowWriter:
    """Emits a formula's code for one row, with one pass for each reduction that a term waits for."""

    def __init__(self, formula: Formula, processor: Processor) -> None:
        self._formula, self._processor, self._stages = formula, processor, list[int]()
        for term in formula.terms:
            self._stages.append(
                max((self._stages[n] for n in term.operands), default=0) + (term.op == "reduce")
            )
        terms = formula.terms
        needed_later = {
            operand
            for term, stage in zip(terms, self._stages, strict=True)
            for operand in term.operands
            if self._stages[operand] < stage - (term.op == "reduce")
        }
        self._kept = sorted(
            n
            for n in needed_later
            if terms[n].varies_along_rows and terms[n].operands and terms[n].dtype != "i1"
        )
        self._row_bytes = ceil_div(formula.columns, processor.lanes) * processor.lanes * WORD
        self.scratch_bytes = len(self._kept) * self._row_bytes

    def write(self, buffers: Sequence[Value], row: Value, spare: Value, sums: Value | None = None) -> None:
        """Emit the code for `row`. If `sums` is given, the formula's one result overwrites that row."""
        code, formula, lanes, floats = row.code, self._formula, self._processor.lanes, self._processor.floats
        of_row = VectorWriter(formula, buffers, self._processor, row, code.constant(0), None)
        for stage in range(max(self._stages) + 1):
            terms = {n: term for n, term in enumerate(formula.terms) if self._stages[n] == stage}
            results = [result for result in formula.results if result.term in terms]
            for number in (n for n, term in terms.items() if not term.varies_along_rows):
                of_row.value(number)
            for result in (result for result in results if not result.is_whole):
                of_row.store(result)
            reductions = {
                number: _Reduction(term.detail, code.constant(0, floats))
                for number, term in enumerate(formula.terms)
                if term.op == "reduce" and self._stages[number] == stage + 1
            }
            for column, count in vectors_of_row(code, formula.columns, lanes):
                place = VectorWriter(formula, buffers, self._processor, row, column, count)
                slots = {
                    n: spare + slot * self._row_bytes + column * WORD for slot, n in enumerate(self._kept)
                }
                loaders = {n: partial(slots[n].load, floats) for n in slots if self._stages[n] < stage}
                if sums is not None:
                    loaders[0] = partial(vectors.load, sums + column * WORD, "f32", lanes, count)
                place.known, place.loaders = dict(of_row.known), loaders
                for number in terms.keys() & slots.keys():
                    slots[number].store(place.value(number))
                for number, reduction in reductions.items():
                    reduction.add(place.value(formula.terms[number].operands[0]), count)
                for result in (result for result in results if result.is_whole):
                    if sums is None:
                        place.store(result)
                    else:
                        dtype = formula.terms[result.term].dtype
                        vectors.store(sums + column * itemsize(dtype), place.value(result.term), dtype, count)
            of_row.known |= {number: reduction.result() for number, reduction in reductions.items()}


@dataclass(frozen=True)
class RowReduction(CpuKernel):
    """Computes a formula that reduces along rows."""

    rows: int
    formula: Formula

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        writer = RowWriter(self.formula, self.processor)
        block = ceil_div(_TASK_ELEMENTS, self.formula.columns)
        with scratch(code, writer.scratch_bytes) as spare:
            for row in code.range((self.rows - task * block).at_most(block)):
                writer.write(buffers, task * block + row, spare)
        return ceil_div(self.rows, block)


_BLOCK_SCORES = 2**16
_ROWS = 24  # Blocks are multiples of this, which tiles of most heights divide.
_MOST_ROWS = 96


@dataclass(frozen=True)
class FusedAttention(CpuKernel):
    """A matmul, a formula along its rows and a second matmul, which hold only one block of scores.

    Its buffers are the queries, the packed keys and values, the formula's inputs and the result.
    """

    scoring: Matmul
    formula: Formula
    mixing: Matmul

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        queries, keys, values, *inputs, result = buffers
        total, row_bytes = self.scoring.rows, self.formula.columns * WORD
        most = min(ceil_div(_BLOCK_SCORES, self.formula.columns * _ROWS) * _ROWS, _MOST_ROWS, total)
        blocks, writer = ceil_div(total, most), RowWriter(self.formula, self.processor)
        batch, first, zero = task // blocks, task % blocks * most, code.constant(0)
        rows, first_result = (total - first).at_most(most), batch * total + first
        in_scores = Strided((), ((most, row_bytes // itemsize(self.mixing.input_dtype)),))
        scoring = replace(self.scoring, rows=most)
        mixing = replace(self.mixing, rows=most, inputs=in_scores, words_apart=1)
        with scratch(code, writer.scratch_bytes + most * row_bytes) as spare:
            scores = spare + writer.scratch_bytes
            scoring.write_panels(
                [queries, keys, scores], Block(batch, first, rows, most, zero), 0, scoring.panels
            )
            for row in code.range(rows):
                writer.write(inputs, first_result + row, spare, scores + row * row_bytes)
                if self.formula.columns % 2 and self.mixing.input_dtype == "bf16":
                    (scores + row * row_bytes + self.formula.columns * 2).store(code.constant(0, "i16"))
            mixing.write_panels(
                [scores, values, result], Block(batch, zero, rows, most, first_result), 0, mixing.panels
            )
        return self.scoring.batches * blocks
