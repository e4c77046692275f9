"""A product, a formula along its rows, and a second product. Only a block of the scores ever exists."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels.formula import Formula
from localneuron.host.cpu_kernels.launch import scratch
from localneuron.host.cpu_kernels.llvm import Function, Value
from localneuron.host.cpu_kernels.product import Block, Product
from localneuron.host.cpu_kernels.routine import Routine, count_of
from localneuron.host.cpu_kernels.rows import Strided
from localneuron.host.cpu_kernels.rowwise import RowWriter
from localneuron.host.cpu_kernels.vectors import WORD

_BLOCK_SCORES = 2**16
_ROWS = 24  # Blocks are multiples of this, which tiles of most heights divide.
_MOST_ROWS = 96


@dataclass(frozen=True)
class Attention(Routine):
    """Its buffers are the queries, the packed keys and values, the formula's inputs and the result."""

    scoring: Product
    formula: Formula
    mixing: Product

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        queries, keys, values, *inputs, result = buffers
        total, row_bytes = self.scoring.rows, self.formula.columns * WORD
        most = min(count_of(_BLOCK_SCORES, self.formula.columns * _ROWS) * _ROWS, _MOST_ROWS, total)
        blocks, writer = count_of(total, most), RowWriter(self.formula, self.processor)
        batch, first, zero = task // blocks, task % blocks * most, code.constant(0)
        rows, first_result = (total - first).at_most(most), batch * total + first
        in_scores = Strided((), ((most, row_bytes // itemsize(self.mixing.input_dtype)),))
        scoring = replace(self.scoring, rows=most)
        mixing = replace(self.mixing, rows=most, inputs=in_scores, words_apart=1)
        with scratch(code, writer.scratch_bytes + most * row_bytes) as spare:
            scores = spare + writer.scratch_bytes
            for panel in code.range(scoring.panels):
                scoring.write_block([queries, keys, scores], Block(batch, first, rows, most, zero), panel)
            for row in code.range(rows):
                writer.write(inputs, first_result + row, spare, scores + row * row_bytes)
            for panel in code.range(mixing.panels):
                mixing.write_block(
                    [scores, values, result], Block(batch, zero, rows, most, first_result), panel
                )
        return self.scoring.batches * blocks
