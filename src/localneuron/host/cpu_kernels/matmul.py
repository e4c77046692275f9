"""The CPU kernel that multiplies rows by a packed matrix, for matmuls and convolutions.

A task takes a block of rows and a few panels, each of a few strips of the matrix. It keeps a piece of a panel
in the L2 cache, and a tile of sums in registers. The order of each sum depends only on the depth, so the
thread count changes no result.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from localneuron.graph.types import itemsize
from localneuron.host.cpu_kernels import vectors
from localneuron.host.cpu_kernels.base import ceil_div
from localneuron.host.cpu_kernels.formula import EpilogueKernel
from localneuron.host.cpu_kernels.llvm import Function, Index, Value, Variable, vector
from localneuron.host.cpu_kernels.vectors import (
    HIGH_HALF,
    WORD,
)
from localneuron.host.cpu_kernels.views import Axis, PhasedWindows, Strided, Table, Windows, offset_along

_PIECE_WORDS = 512
_MOST_BLOCK_ROWS = 208
_MOST_RUNS = 4096  # In a block's table, which is on the stack.
_TASKS_FOR_EACH_THREAD = 4
_MOST_TILE_ROWS, _MOST_TILE_STRIPS = 8, 4  # Each takes a general register.
_FEWEST_SHARED = 2**13  # Products of vectors. Fewer are done before another core has their inputs.
_SUMS_IN_FLIGHT = 8
_PRODUCTS_FOR_EACH_POINTER = 256  # Of vectors, beside which listing the pointer is cheap.


class Block(NamedTuple):
    batch: Value
    first_row: Value
    rows: Value
    most_rows: int
    first_result: Value


@dataclass(frozen=True, kw_only=True)
class Matmul(EpilogueKernel):
    """Multiplies rows of inputs by a packed matrix, and applies the epilogue."""

    batches: int  # A transposed convolution has one for each phase.
    rows: int
    inputs: Strided | Windows
    input_dtype: str
    run: int  # The words of the packed matrix that one run of inputs meets.
    packed_dtype: str
    packed_batch: Axis  # Counts matrices.
    words_apart: int = 1  # Along a run of inputs.
    groups: int = 1  # Each has a matrix, a run of each tap's channels and columns of its own.
    fold: int = 1  # With few columns, each has this many lanes, and a "word" is as many words side by side.

    @property
    def word_stride(self) -> int:
        """The bytes from one word to the next along a run of inputs."""
        return self.words_apart * self.fold * WORD * itemsize(self.input_dtype) // itemsize(self.packed_dtype)

    @cached_property
    def _strips(self) -> int:
        """Of one group."""
        return ceil_div(self.formula.columns // self.groups, self.processor.lanes)

    @cached_property
    def _tile(self) -> tuple[int, int]:
        """The rows and strips of the register tile that wastes the fewest cycles on edges and loads."""

        def cycles(tile: tuple[int, int]) -> float:
            height, width = tile
            step = max(height * width, _SUMS_IN_FLIGHT) + (height + 2 * width + 2) / 4
            return ceil_div(self.rows, height) * ceil_div(self._strips, width) * step

        tiles = [(h, w) for h in range(1, _MOST_TILE_ROWS + 1) for w in range(1, _MOST_TILE_STRIPS + 1)]
        spare = 1 if self.input_dtype == self.packed_dtype else 2
        return min((t for t in tiles if (t[0] + 1) * t[1] + spare <= self.processor.registers), key=cycles)

    @property
    def panels(self) -> int:
        return ceil_div(self._strips, self._tile[1]) * self.groups

    def write_task(self, code: Function, buffers: Sequence[Value], task: Value, threads: int) -> int:
        height, width = self._tile
        tiles = ceil_div(self.rows, height)
        span = ceil_div(_PRODUCTS_FOR_EACH_POINTER, self.run * width) if self.inputs.pointers > 1 else 1
        products = self.batches * self.rows * self._strips * self.groups * self.inputs.taps * self.run
        span, tasks = (
            (span, _TASKS_FOR_EACH_THREAD * threads) if products >= _FEWEST_SHARED else (self.panels, 1)
        )
        spans = ceil_div(self.panels, span)
        most = min(_MOST_BLOCK_ROWS, _MOST_RUNS // self.inputs.pointers) // height
        wanted = max(ceil_div(tiles, most), ceil_div(tasks, self.batches * spans))
        size = ceil_div(tiles, wanted) * height
        blocks = ceil_div(self.rows, size)
        batch, first = task // (blocks * spans), task // spans % blocks * size
        block = Block(batch, first, (self.rows - first).at_most(size), size, batch * self.rows + first)
        first_panel = task % spans * span
        count = 1 if span == 1 else (self.panels - first_panel).at_most(span)
        self.write_panels(buffers, block, first_panel, count)
        return self.batches * blocks * spans

    def write_panels(self, buffers: Sequence[Value], block: Block, first: Index, count: Index) -> None:
        code, height, in_group = block.rows.code, self._tile[0], self.panels // self.groups
        rows = ceil_div(block.most_rows, height) * height
        table = Table(code, rows, self.inputs.pointers, itemsize(self.input_dtype))
        self.inputs.list_runs(table, buffers[0], block.batch, block.first_row, block.rows)
        for index in code.range(count):
            panel = index + first
            group, panel = divmod(panel, in_group) if self.groups > 1 else (code.constant(0), panel)
            self._write_panel(buffers, block, table, group, panel)

    def _write_panel(
        self, buffers: Sequence[Value], block: Block, table: Table, group: Value, panel: Value
    ) -> None:
        code, (height, width), taps = panel.code, self._tile, self.inputs.taps
        tiles, row_bytes = ceil_div(block.most_rows, height), self.processor.lanes * WORD

        # A piece is some whole runs, or a part of a long one.
        parts, piece_taps = ceil_div(self.run, _PIECE_WORDS), min(taps, max(1, _PIECE_WORDS // self.run))
        part_words, pieces = ceil_div(self.run, parts), ceil_div(taps, piece_taps) * parts
        strip_bytes = taps * self.run * row_bytes
        matrix = buffers[1] + (offset_along(self.packed_batch, block.batch) + group) * (
            self._strips * strip_bytes
        )
        sums = code.allocate(f"[{(tiles if pieces > 1 else 1) * height * width} x {self.processor.floats}]")

        def locate(panel: Value, piece: Value, strip: Value | int) -> Value:
            word = piece // parts * (piece_taps * self.run) + piece % parts * part_words
            return matrix + (panel * width + strip).at_most(self._strips - 1) * strip_bytes + word * row_bytes

        def share_to_fetch(piece: Value, tile: Value) -> tuple[Value, int] | None:
            """Return the start and step of this tile's share of prefetching the next piece."""
            if not (shares := tiles // width) or self.panels * pieces == 1 or self.groups > 1:
                return None
            following = piece.equals(pieces - 1).select((panel + 1) % self.panels, panel)
            start, step = locate(following, (piece + 1) % pieces, tile % width), ceil_div(row_bytes, shares)
            return start + (tile // width).at_most(shares - 1) * (piece_taps * part_words * step), step

        for piece in code.range(pieces):
            first_tap, first_word = piece // parts * piece_taps, piece % parts * part_words
            counts = (taps - first_tap).at_most(piece_taps), (self.run - first_word).at_most(part_words)
            strips = [locate(panel, piece, strip) for strip in range(width)]
            for row in code.range(block.rows, height):
                ahead = share_to_fetch(piece, row // height)
                firsts = first_tap, group * self.run + first_word
                tile = self._sum_tile(table, row, block.batch, firsts, strips, counts, ahead)
                kept = sums + (row * (width * row_bytes) if pieces > 1 else 0)
                self._keep(tile, kept, piece if pieces > 1 else None)
                with code.when(piece.equals(pieces - 1)):
                    self._finish_tile(buffers, kept, block, row, group, panel)

    def _sum_tile(
        self,
        table: Table,
        row: Value,
        batch: Value,
        firsts: tuple[Value, Value],
        strips: Sequence[Value],
        counts: tuple[Value, Value],
        ahead: tuple[Value, int] | None,
    ) -> list[Variable]:
        code, (height, width), (taps, words) = row.code, self._tile, counts
        tile = [Variable(code.constant(0, self.processor.floats)) for _ in range(height * width)]
        row_bytes, (first_tap, first_word) = self.processor.lanes * WORD, firsts
        for tap in code.range(taps):
            meets = self.inputs.meets(batch, first_tap + tap)
            with nullcontext() if meets is None else code.when(meets):
                runs = [self.inputs.find_run(table, row + n, first_tap + tap) for n in range(height)]
                runs = [run + first_word * self.word_stride for run in runs]
                starts = [strip + tap * (self.run * row_bytes) for strip in strips]
                for word in code.range(words):
                    if ahead:
                        vectors.prefetch(ahead[0] + (tap * self.run + word) * ahead[1])
                    inputs = [run + word * self.word_stride for run in runs]
                    self._add_word(tile, inputs, [start + word * row_bytes for start in starts])
        return tile

    def _add_word(self, tile: Sequence[Variable], inputs: Sequence[Value], packed: Sequence[Value]) -> None:
        processor, is_paired = self.processor, self.input_dtype == "bf16"
        add = vectors.multiply_add_pairs if is_paired else vectors.multiply_add
        halves = 1 if self.input_dtype == self.packed_dtype else 2
        # With no register to spare, an input that LLVM loads early spills a sum, and halves the speed.
        is_full = len(tile) + len(packed) + 1 == processor.registers
        for half in range(halves):
            if halves == 1:
                columns = [address.load(processor.floats) for address in packed]
            else:
                words = [address.load(processor.words, again=True) for address in packed]
                columns = [vectors.as_floats(word & HIGH_HALF if half else word << 16) for word in words]
            for row, address in enumerate(inputs):
                x = (address + half * WORD).load(vector(self.fold, "float"), again=is_full)
                x = x.shuffle(x, [lane % self.fold for lane in range(processor.lanes)])
                for total, y in zip(tile[row * len(columns) :], columns, strict=False):
                    added = add(x, y, total.get())
                    total.set(added.in_order() if is_full else added)

    def _keep(self, tile: Sequence[Variable], sums: Value, piece: Value | None) -> None:
        places = [sums + number * self.processor.lanes * WORD for number in range(len(tile))]
        if piece is not None:
            with sums.code.when(piece.compare("icmp ne", 0)):
                for total, place in zip(tile, places, strict=True):
                    total.set(total.get() + place.load(self.processor.floats))
        for total, place in zip(tile, places, strict=True):
            place.store(total.get())

    def _finish_tile(
        self, buffers: Sequence[Value], sums: Value, block: Block, first: Value, group: Value, panel: Value
    ) -> None:
        code, (height, width), lanes = sums.code, self._tile, self.processor.lanes
        columns = self.formula.columns // self.groups
        for index in code.range((block.rows - first).at_most(height)):
            row, exists = block.first_result + first + index, None
            if isinstance(self.inputs, PhasedWindows):
                row, exists = self.inputs.result_row(block.batch, block.first_row + first + index)
            with nullcontext() if exists is None else code.when(exists):
                for strip in code.range((self._strips - panel * width).at_most(width)):
                    column = (panel * width + strip) * lanes
                    where = group * columns + column, columns - column if columns % lanes else None
                    self.place(buffers, row + 2 * height, *where).prefetch()
                    x = (sums + (index * width + strip) * (lanes * WORD)).load(self.processor.floats)
                    self.place(buffers, row, *where).finish(self._unfolded(x))

    def _unfolded(self, x: Value) -> Value:
        """Add up the lanes of each column."""
        for _ in range(self.fold.bit_length() - 1):
            even, odd = (x.shuffle(x, range(first, 2 * x.lanes, 2)) for first in range(2))
            x = even + odd
        return x
