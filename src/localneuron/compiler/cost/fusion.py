"""Fuse a graph into stages, and count each stage's cycles and bytes. No constant here is fitted.

A stage's values pass to the next stage tile by tile. A value that is read later stays in SBUF only if little
other data has passed through in between.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from localneuron.compiler import memory
from localneuron.compiler.cost.stages import Collective, Stage
from localneuron.compiler.cost.tiling import EFFICIENT_TRANSFER_BYTES, TILE_COLUMNS, Layout, ceil_div, tile
from localneuron.compiler.program import Program, Role
from localneuron.errors import Source
from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node
from localneuron.graph.rewrite import trip_count
from localneuron.graph.types import is_narrow_float, itemsize
from localneuron.targets.chips import PARTITIONS, Chip, Engines
from localneuron.targets.scratchpads import DMA_ENGINES

_TILES_IN_A_BLOCK = 16
_SHARED_ROW_BYTES = 32768  # A scattered row of this size is itself divided among the DMA engines.
_INSTRUCTION_CYCLES = 100
_OPERATORS_IN_A_PASS = 3  # A multiply, an add, and a simple function such as a maximum.
_MAX_GENERATING_PASSES = 2  # Masks and random bits have instructions of their own.
_TOP_K_IN_A_PASS = 8
_AFFINE_OPS = frozenset("add divide multiply subtract".split())
_FREE_OPS = frozenset(
    "bitcast_convert convert optimization_barrier reduce_precision reshape result slice".split()
)


@dataclass(eq=False, slots=True)
class _Storage:
    nbytes: int
    stage: int | None = None  # The last that had it in SBUF.
    touched: int = 0  # The clock at that time.
    is_in_hbm: bool = True
    is_intermediate: bool = False
    is_packed: bool = False
    is_separated: bool = False  # A separated weight, or rows of one.


class _Value(NamedTuple):
    """A view of some storage, with the elementwise operators that are still pending on it."""

    storage: _Storage | None  # None for what is generated in place.
    nbytes: int  # That a reader takes from the storage.
    layout: Layout = Layout()
    is_constant: bool = False
    is_immediate: bool = False  # At most one number for each row or column, which costs a pass nothing.
    operators: int = 0
    functions: int = 0  # The transcendental ones among them.
    is_in_psum: bool = False  # A matmul's result, at most scaled and shifted by constants.


_IS_CONSTANT, _OPERATORS, _FUNCTIONS = map(attrgetter, ("is_constant", "operators", "functions"))


class _Fuser:
    def __init__(self, graph: Graph, chip: Chip, sbuf_bytes: int) -> None:
        self.graph, self.chip, self.engines, self.sbuf_bytes = graph, chip, chip.engines, sbuf_bytes
        self.cores = sbuf_bytes // chip.engines.sbuf_bytes  # Physical ones, which share the work.
        self.values: dict[Node, _Value] = {}
        self.stages = [Stage(0)]
        self.clock = 0  # The bytes that have passed through SBUF.

    def run(self) -> None:
        value_of = self.values.__getitem__
        for position, node in enumerate(self.graph.nodes):
            operands = list(map(value_of, node.operands))
            if node.op == "custom_call" and ops.is_kernel(node):
                self.values[node] = self._kernel(node, position)
            elif node.op not in ops.COLLECTIVES and all(map(_IS_CONSTANT, operands)):
                self.values[node] = self._folded(node, operands)
            else:
                self.values[node] = self._computed(node, operands, position)

    def _folded(self, node: Node, operands: list[_Value]) -> _Value:
        """A value that depends only on weights is constant-folded, and then loaded like a weight."""
        nbytes = sum(type.nbytes for type in node.result_types)
        if node.op == "broadcast_in_dim":
            return operands[0]._replace(is_immediate=_is_immediate(node))
        stored = [value for value in operands if value.storage]
        if not stored:
            is_generated = node.op != "constant" or node.size == 1
            storage = None if is_generated else _Storage(nbytes, is_packed=True)
            return _Value(storage, nbytes, is_constant=True, is_immediate=nbytes <= 8)
        nbytes = min(nbytes, sum(value.nbytes for value in stored))
        is_immediate = all(value.is_immediate for value in operands)
        return _Value(_Storage(nbytes, is_packed=True), nbytes, is_constant=True, is_immediate=is_immediate)

    def _computed(self, node: Node, operands: list[_Value], position: int) -> _Value:
        op, first = node.op, operands[0]
        if op in _FREE_OPS:
            return self._free_op(node, first)
        if op in ops.ELEMENTWISE:
            return self._elementwise(node, operands)
        if op == "broadcast_in_dim":
            return self.finish(node.operands[0])._replace(layout=Layout(), is_immediate=_is_immediate(node))
        if op == "transpose":
            return self._transposed(node)
        if op in ops.MATRIX:
            return self._matrix(node, position)
        if op in ops.COLLECTIVES:
            return self._collective(node, position)
        if op == "while":
            return self._loop(node, position)
        if op in ("gather", "dynamic_slice"):
            return self._gathered(node)
        if op in ("scatter", "dynamic_update_slice"):
            return self._updated(node)
        return self._streamed(node)

    # Moving data

    def _move(self, nbytes: float, source: Source | None, is_spill: bool = False) -> None:
        stage = self.stages[-1]
        stage.dma += nbytes
        stage.spilled += nbytes * is_spill
        stage.shares[source] += nbytes / self.engines.hbm_bytes_per_second

    def _read(self, value: _Value, source: Source | None) -> None:
        storage, now = value.storage, len(self.stages)
        if storage is None:
            return
        is_handed_on = storage.stage is not None and now - storage.stage <= (not storage.is_in_hbm)
        is_kept = storage.stage is not None and self.clock - storage.touched + value.nbytes <= self.sbuf_bytes
        if not is_handed_on and not is_kept:
            self.store(value, source, is_spill=True)
            self._move(value.nbytes, source, storage.is_intermediate)
            self.stages[-1].packed += value.nbytes * storage.is_packed
        if storage.stage != now:
            self.clock += value.nbytes
        # Reading a part of a tensor in HBM does not bring in the rest.
        if not storage.is_in_hbm or 2 * value.nbytes >= storage.nbytes:
            storage.stage, storage.touched = now, self.clock

    def store(self, value: _Value, source: Source | None, is_spill: bool = False) -> None:
        if value.storage and not value.storage.is_in_hbm:
            value.storage.is_in_hbm = True
            self._move(value.storage.nbytes, source, is_spill)

    def _new_value(
        self,
        node: Node,
        layout: Layout = Layout(),  # noqa: B008
        operators: int = 0,
        is_separated: bool = False,
    ) -> _Value:
        nbytes = sum(type.nbytes for type in node.result_types)
        users = self.graph.users[node]
        if users and all(user.op == "convert" and is_narrow_float(user.dtype) for user in users):
            nbytes = min(nbytes, users[0].type.nbytes)
        storage = _Storage(
            nbytes,
            len(self.stages),
            self.clock,
            is_in_hbm=False,
            is_intermediate=True,
            is_separated=is_separated,
        )
        return _Value(storage, nbytes, layout, is_immediate=nbytes <= 8, operators=operators)

    def _free_op(self, node: Node, value: _Value) -> _Value:
        """Casts, reshapes and slices are free: the engines cast as they read and write, with any strides."""
        x = node.operands[0]
        if node.op in ("slice", "result"):
            value = self.finish(x)
            return value._replace(nbytes=min(value.nbytes, node.type.nbytes))
        if node.op == "reshape" and node.shape[-1:] != x.shape[-1:] and value.layout.pieces > 1:
            return self.finish(x)._replace(layout=Layout())
        return value

    def _transposed(self, node: Node) -> _Value:
        value = self.finish(node.operands[0])._replace(layout=Layout())
        is_on_chip = value.storage is not None and value.storage.is_intermediate and not _is_separated(value)
        if not is_on_chip or node.attrs["permutation"][-1] == node.rank - 1:
            return value
        # It takes a product with the identity, and a copy out of PSUM.
        self._read(value, node.source)
        self._charge("tensor", node.size / PARTITIONS, ceil_div(node.size, PARTITIONS**2), node.source)
        return self._new_value(node, operators=1)

    def _gathered(self, node: Node) -> _Value:
        self.store(table := self.finish(node.operands[0]), node.source, is_spill=True)
        self._inputs(node, node.operands[1:])
        row = max(math.prod(node.attrs["slice_sizes"]), 1)
        self._move_rows(node.size // row, row * itemsize(node.dtype), node.source)
        return self._new_value(node, is_separated=_is_separated(table))

    def _updated(self, node: Node) -> _Value:
        """A scatter or slice update happens in place, so only the new elements move."""
        target = self.finish(node.operands[0])
        self.store(target, node.source, is_spill=True)
        self._inputs(node, node.operands[1:])
        update = node.operands[-1 if node.op == "scatter" else 1]
        numbers = node.attrs.get("scatter_dimension_numbers")
        row = max(
            math.prod(update.shape[d] for d in numbers.update_window_dims) if numbers else update.size, 1
        )
        self._move_rows(update.size // row, row * itemsize(update.dtype), node.source)
        if row < update.size and row * itemsize(update.dtype) < _SHARED_ROW_BYTES:
            # Two rows may land on one address, so one DMA engine writes them in order.
            stage, scattered = self.stages[-1], update.type.nbytes
            stage.scattered += scattered
            stage.shares[node.source] += scattered * DMA_ENGINES / self.engines.hbm_bytes_per_second
        nbytes = sum(type.nbytes for type in node.result_types)
        if target.storage is None:
            self._move(nbytes, node.source)
        return _Value(_Storage(nbytes), nbytes)

    def _move_rows(self, rows: int, row_bytes: int, source: Source | None) -> None:
        stage = self.stages[-1]
        stage.instructions += ceil_div(rows, PARTITIONS)
        if row_bytes >= EFFICIENT_TRANSFER_BYTES:
            return self._move(rows * row_bytes, source)
        stage.transfers += rows
        stage.shares[source] += rows * EFFICIENT_TRANSFER_BYTES / self.engines.hbm_bytes_per_second

    # Computing

    def _charge(self, engine: str, cycles: float, instructions: int, source: Source | None) -> None:
        stage = self.stages[-1]
        setattr(stage, engine, getattr(stage, engine) + cycles)
        stage.instructions += instructions
        stage.shares[source] += cycles / getattr(self.engines, f"{engine}_hz")

    def _pass(self, engine: str, elements: int, layout: Layout, passes: float, source: Source | None) -> None:
        columns = ceil_div(elements, layout.pieces * layout.lanes)
        instructions = layout.pieces * ceil_div(columns, TILE_COLUMNS)
        width = self.engines.vector_width if engine == "vector" else 1
        cycles = layout.pieces * columns * passes / width + instructions * _INSTRUCTION_CYCLES
        self._charge(engine, cycles, instructions, source)

    def finish(self, node: Node) -> _Value:
        """Charge for the operators that are pending on a value, in as few passes as the engines allow."""
        value = self.values[node]
        if not value.operators:
            return value
        # A cast or a reshape shares the pass of its operand, which others may read too.
        if node.op in _FREE_OPS:
            self.values[node] = self._free_op(node, self.finish(node.operands[0]))
            return self.values[node]
        self._read(value, node.source)
        passes = value.functions or ceil_div(value.operators, _OPERATORS_IN_A_PASS)
        for _ in range(passes if value.storage else min(passes, _MAX_GENERATING_PASSES)):
            # Either engine can do simple arithmetic on one tensor, so the less busy one does.
            stage, engines = self.stages[-1], self.engines
            on_scalar = value.functions or stage.scalar / engines.scalar_hz < stage.vector / engines.vector_hz
            self._pass("scalar" if on_scalar else "vector", node.size, value.layout, 1, node.source)
        self.values[node] = self._new_value(node, value.layout)
        return self.values[node]

    def _inputs(self, node: Node, operands: tuple[Node, ...]) -> list[_Value]:
        values = [self.finish(x) for x in operands]
        for value in values:
            self._read(value, node.source)
        return values

    def _elementwise(self, node: Node, operands: list[_Value]) -> _Value:
        is_function = node.op in ops.TRANSCENDENTAL
        streams = [value for value in operands if not value.is_immediate] or operands
        stored = [value for value in streams if value.storage]
        if len(stored) <= 1 or len({(value.storage, value.nbytes) for value in stored}) == 1:
            # A function of one tensor joins the pass that is pending on it.
            for value in operands:
                if value.is_immediate:
                    self._read(value, node.source)
            stream = (stored or streams)[0]
            is_affine = node.op in _AFFINE_OPS and sum(not value.is_constant for value in operands) == 1
            if stream.is_in_psum and is_affine:  # It is folded into the weights and the bias.
                return stream
            operators, functions = (
                max(map(_OPERATORS, streams)) + 1,
                max(map(_FUNCTIONS, streams)) + is_function,
            )
            return _Value(
                stream.storage, stream.nbytes, stream.layout, False, stream.is_immediate, operators, functions
            )
        # One multiply or add on the way in is free, and so is reading straight from PSUM.
        ready = tuple(x for x, value in zip(node.operands, operands, strict=True) if _needs_a_pass(value))
        self._inputs(node, ready)
        for x in node.operands:
            self._read(self.values[x], node.source)
        layout = max(value.layout for value in operands)
        # The vector engine reads PSUM and SBUF at once, or two 16-bit tensors from SBUF.
        at_once = any(value.is_in_psum for value in stored) or is_narrow_float(node.dtype)
        passes = max(len(stored) - at_once, 1)
        self._pass("scalar" if is_function else "vector", node.size, layout, passes, node.source)
        return self._new_value(node, layout)

    def _streamed(self, node: Node) -> _Value:
        """Charge a reduction, a pooling, or a copy such as a concatenation, to the vector engine."""
        is_function = self.values[node.operands[0]].functions > 0
        layout = self._inputs(node, node.operands)[0].layout
        if node.op == "reduce":
            if not is_function:  # The scalar engine adds up a function's results as it computes them.
                self._pass("vector", node.operands[0].size, layout, 1, node.source)
            return self._new_value(node, layout)
        elements, passes = max(type.size for x in (node, *node.operands) for type in x.result_types), 1.0
        if node.op == "reduce_window":
            elements, passes = node.result_types[0].size, math.prod(node.attrs["window_dimensions"])
        elif node.op == "top_k":
            passes = 2 * ceil_div(node.attrs["k"], _TOP_K_IN_A_PASS)
        self._pass("vector", elements, layout, passes, node.source)
        return self._new_value(node)

    def _begin(self, node: Node, position: int) -> list[_Value]:
        for x in node.operands:
            self.finish(x)
        self.stages.append(Stage(position))
        return [self.values[x] for x in node.operands]

    def _matrix(self, node: Node, position: int) -> _Value:
        values = self._begin(node, position)
        for x, value in zip(node.operands, values, strict=True):
            self._read(value, node.source)
            if _is_callers(value):
                self.stages[-1].rows += x.size / _row_length(x.shape, self.cores)
        dims = node.attrs.get("dot_dimension_numbers")
        is_cache = _is_callers(values[1]) and not _is_separated(values[1])
        if dims and dims.batch(0) and is_cache and _contracts_rows(node):
            # A cache of keys lies token by token, so each of its tiles is transposed on the way in.
            size = node.operands[1].size
            self._charge("tensor", size / PARTITIONS, ceil_div(size, PARTITIONS**2), node.source)
            self._pass("vector", size, Layout(), 1, node.source)
        if dims and not dims.batch(0):
            # SBUF holds one block of the smaller operand at a time, and the larger streams past each.
            smaller, larger = sorted(
                min(value.nbytes, x.type.nbytes) for x, value in zip(node.operands, values, strict=True)
            )
            self._move(larger * max(ceil_div(smaller, self.sbuf_bytes * 3 // 4) - 1, 0), node.source)
        tiling = tile(node, self.engines)
        self._charge("tensor", tiling.cycles, tiling.instructions, node.source)
        self._move_rows(tiling.transfers, 0, node.source)
        self.stages[-1].flops = tiling.flops
        # The pending operator is the copy out of PSUM.
        return self._new_value(node, tiling.layout, operators=1)._replace(is_in_psum=True)

    def _collective(self, node: Node, position: int) -> _Value:
        """Collectives read and write HBM."""
        for x in node.operands:
            self.store(self.finish(x), node.source)
        self._begin(node, position)
        given, got = sum(x.type.nbytes for x in node.operands), sum(t.nbytes for t in node.result_types)
        group = (node.attrs.get("replica_groups") or node.attrs.get("source_target_pairs") or [(0, 1)])[0]
        stride = abs(group[1] - group[0]) if len(group) > 1 else 1
        self.stages[-1].collective = Collective(node.op, max(given, got), len(group), max(stride, 1))
        self.stages[-1].overlaps = self._has_slack(node)
        self.stages[-1].shares[node.source] = 1
        self.stages.append(Stage(position))
        return _Value(_Storage(got), got)

    @cached_property
    def _matmuls_before(self) -> dict[Node, int]:
        counts = itertools.accumulate(node.op in ops.MATRIX for node in self.graph.nodes)
        return dict(zip(self.graph.nodes, counts, strict=True))

    def _has_slack(self, collective: Node) -> bool:
        """Whether a matmul comes between a collective's operands and the first use of its result."""

        def made(node: Node) -> int:
            is_view = node.op in _FREE_OPS or node.op == "transpose"
            return made(node.operands[0]) if is_view and node.operands else self._matmuls_before.get(node, 0)

        def used(node: Node) -> float:
            readers = (
                used(user)
                if user.op in _FREE_OPS or user.op == "transpose"
                else self._matmuls_before[user] - (user.op in ops.MATRIX)
                for user in self.graph.users[node]
            )
            return min(readers, default=self._matmuls_before[self.graph.nodes[-1]])

        return used(collective) > max(map(made, collective.operands))

    def _kernel(self, node: Node, position: int) -> _Value:
        """Kernels read and write HBM too."""
        from localneuron.kernels.node import timeline_of  # Most processes never need the kernels' tables.

        for x in node.operands:
            self.store(self.finish(x), node.source)
        engines, cores = self.engines, self.cores
        timeline = timeline_of(node, self.chip, cores)
        stage = Stage(position, dma=timeline.hbm_bytes, spilled=timeline.spilled_bytes, flops=timeline.flops)
        for engine in ("tensor", "vector", "scalar"):
            setattr(stage, engine, timeline.busy[engine] * getattr(engines, f"{engine}_hz") * cores)
        stage.instructions, stage.seconds = max(timeline.instructions, 1), timeline.seconds
        stage.shares[node.source] = 1
        self.stages += [stage, Stage(position)]
        nbytes = sum(type.nbytes for type in node.result_types)
        return _Value(_Storage(nbytes), nbytes)

    def _loop(self, node: Node, position: int) -> _Value:
        values = self._begin(node, position)
        body = _Fuser(node.regions[1], self.chip, self.sbuf_bytes)
        for parameter, value in zip(body.graph.inputs, values, strict=True):
            stays = value.nbytes <= self.sbuf_bytes // 2
            if stays:
                self._read(value, node.source)
            storage = _Storage(value.nbytes, 1 if stays else None)
            body.values[parameter] = _Value(storage, value.nbytes, is_immediate=value.is_immediate)
        body.run()
        for output in body.graph.outputs:
            body.finish(output)
        count = trip_count(node) or 0
        for stage in body.stages:
            stage.shares[node.source] += stage.shares.pop(None, 0)  # A body may have no lines of its own.
        self.stages += [replace(stage, position=position, runs=stage.runs * count) for stage in body.stages]
        self.stages.append(Stage(position))
        return self._new_value(node)


def _is_callers(value: _Value) -> bool:
    """Whether a value lies in HBM as the program laid it out, and not as the compiler would."""
    return value.storage is not None and not (value.storage.is_packed or value.storage.is_intermediate)


def _is_separated(value: _Value) -> bool:
    """Whether a value is a weight, which its library lays out for the matmul that reads it."""
    return value.storage is not None and value.storage.is_separated


def _contracts_rows(dot: Node) -> bool:
    """Whether a matmul contracts the axis along which its second operand lies in memory."""
    y, axes = dot.operands[1], dot.attrs["dot_dimension_numbers"].contracting(1)
    while y.op in ("broadcast_in_dim", "reshape", "convert"):
        axes, y = [axis - y.rank + y.operands[0].rank for axis in axes], y.operands[0]
    if y.op == "transpose":
        axes = [y.attrs["permutation"][axis] for axis in axes]
    return y.rank - 1 in axes


def _row_length(shape: tuple[int, ...], cores: int) -> int:
    """The elements of a matrix that one transfer loads.

    The compiler cuts a whole number of tiles into equal blocks, so 43 tiles are loaded one by one.
    """
    counts = [size // (PARTITIONS * cores) for size in shape[-2:] if size % (PARTITIONS * cores) == 0]
    blocks = (
        max(n for n in range(1, _TILES_IN_A_BLOCK + 1) if count % n == 0)
        for count in counts
        if count > _TILES_IN_A_BLOCK
    )
    return PARTITIONS * min(blocks, default=_TILES_IN_A_BLOCK)


def _needs_a_pass(value: _Value) -> bool:
    return value.operators > 1 or value.functions > 0


def _is_immediate(broadcast: Node) -> bool:
    x, dims = broadcast.operands[0], broadcast.attrs["broadcast_dimensions"]
    varying = {dim for dim, size in zip(dims, x.shape, strict=True) if size > 1}
    return not varying.issuperset([dim for dim, size in enumerate(broadcast.shape) if size > 1][-2:])


def _prefetch(stages: list[Stage], engines: Engines, room: int) -> None:
    """Move the loading of constants to earlier stages whose DMA is idle, as far as SBUF has `room`."""
    waiting, earliest = 0.0, stages[0]
    for stage in reversed(stages):
        if stage.runs != 1 or stage.seconds or stage.collective:
            continue
        busy = max(stage.tensor / engines.tensor_hz, stage.vector / engines.vector_hz)
        idle = busy * engines.hbm_bytes_per_second - stage.dma
        moved = min(idle, waiting) if idle > 0 else -min(-idle, stage.packed, room - waiting)
        stage.dma, stage.packed, waiting = stage.dma + moved, stage.packed + moved, waiting - moved
        earliest = stage if moved else earliest
    earliest.dma += waiting  # Nothing comes before these loads, to hide them behind.
    earliest.packed += waiting


def fuse(program: Program, chip: Chip, lnc_size: int) -> list[Stage]:
    graph, weights = program.graph, memory.weight_nodes(program)
    fuser = _Fuser(graph, chip, chip.engines.sbuf_bytes * lnc_size)
    separated = {graph.inputs[i] for i in program.indices(Role.SEPARATED)}
    for node in graph.inputs:
        nbytes = (memory.stored_type(node, graph) if node in weights else node.type).nbytes
        storage = _Storage(nbytes, is_packed=node in weights, is_separated=node in separated)
        fuser.values[node] = _Value(storage, nbytes, is_constant=node in weights, is_immediate=node.size <= 1)
    fuser.run()
    for node in graph.outputs:
        fuser.store(fuser.finish(node), node.source)
    _prefetch(fuser.stages, chip.engines, fuser.sbuf_bytes // 2)
    return [stage for stage in fuser.stages if stage.instructions or stage.dma or stage.collective]
