"""Give each matmul, convolution and large reduction to the faster of our CPU kernels and XLA's."""

from collections.abc import Mapping, Sequence

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node, reachable
from localneuron.graph.rewrite import rewrite, simplify
from localneuron.host import cpu, hoist
from localneuron.host.attention_tiling import tile_attention
from localneuron.host.convolution import (
    combined_taps,
    is_depthwise,
    is_small_pooling,
    matmul_for_each_tap,
    shifted_sum,
    sums_images_for_few_taps,
)
from localneuron.host.cpu_kernels.column_sums import fuse_column_sums, is_column_sum
from localneuron.host.cpu_kernels.concatenate import rounded_before_joining, select_concatenations
from localneuron.host.cpu_kernels.elementwise import fuse_elementwise, with_explicit_copies
from localneuron.host.cpu_kernels.fusion import fuse_attention, fuse_formulas, is_large_reduction
from localneuron.host.cpu_kernels.selection import (
    KernelSelector,
    is_candidate,
    is_large_pooling,
    is_loop_with_candidate,
)
from localneuron.host.cpu_kernels.transpose import is_slow_transpose, select_transposes
from localneuron.host.cpu_kernels.updates import fuse_updates
from localneuron.host.cpu_kernels.vectors import Processor
from localneuron.host.matmul_sums import merge_summed_matmuls
from localneuron.host.precision import is_narrow_matmul


def _is_single_bf16_row(node: Node) -> bool:
    if not is_narrow_matmul(node):
        return False
    x = node.operands[0]
    return [x.shape[d] for d in node.attrs["dot_dimension_numbers"].free(0, x.rank)] == [1]


def _with_two_rows(dot: Node) -> Node:
    """Pad a matmul of one row to two, since XLA's bf16 kernel does not take a single row."""
    (x, y), dims = dot.operands, dot.attrs["dot_dimension_numbers"]
    padded = ops.pad(x, 0, [0] * x.rank, [int(d in dims.free(0, x.rank)) for d in range(x.rank)])
    return ops.slice_dim(ops.dot_general(padded, y, dims, dot.dtype), len(dims.batch(0)), 0, 1)


# What XLA runs slowly, with an equivalent form that it runs fast.
_XLA_REWRITES = (
    (is_depthwise, shifted_sum),
    (sums_images_for_few_taps, matmul_for_each_tap),
    (is_small_pooling, combined_taps),
    (_is_single_bf16_row, _with_two_rows),
)


def _rewritten_for_xla(node: Node) -> Node | None:
    return next((faster(node) for is_slow, faster in _XLA_REWRITES if is_slow(node)), None)


def _may_get_cpu_kernel(node: Node) -> bool:
    kinds = (
        is_candidate,
        is_loop_with_candidate,
        is_large_pooling,
        is_large_reduction,
        is_column_sum,
        is_slow_transpose,
    )
    return any(is_kind(node) for is_kind in kinds)


def _fused(
    graph: Graph,
    fixed: Sequence[int],
    processor: Processor,
    aliases: Mapping[int, int],
    is_in_loop: bool = False,
) -> Graph:
    """Fuse elementwise operators and reductions into CPU kernels, in loop bodies too."""

    def in_loop(node: Node) -> Node | None:
        if node.op != "while":
            return None
        return node.clone(
            node.operands, regions=tuple(_fused(x, (), processor, {}, True) for x in node.regions)
        )

    def left_to_xla(graph: Graph) -> set[Node]:
        """Return what runs only at load, and what XLA computes in place."""
        written = reachable((graph.outputs[n] for n in aliases), lambda x: x.op != "reshape")
        return {*(hoist.fixed_values(graph, fixed) if fixed else ()), *written}

    if any(node.op == "while" for node in graph.nodes):
        graph = rewrite(graph, in_loop, deep=False)
    graph = fuse_column_sums(fuse_formulas(simplify(graph), processor), processor)
    graph = select_transposes(graph, processor, hoist.fixed_values(graph, fixed) if fixed else ())
    graph = fuse_updates(graph, processor, aliases) if aliases else graph
    graph = with_explicit_copies(graph)
    graph = fuse_elementwise(graph, processor, left_to_xla(graph), is_in_loop)
    return select_concatenations(graph, processor, left_to_xla(graph))


def assign_cpu_kernels(
    graph: Graph, fixed: Sequence[int], may_loop: bool, aliases: Mapping[int, int] | None = None
) -> Graph:
    """Replace operators with CPU kernels, and rewrite the rest into forms that XLA runs fast.

    With `may_loop`, an attention that no kernel takes is computed in a loop over blocks of rows. `aliases`
    maps each output that overwrites an input to that input.
    """
    processor = cpu.processor()
    if processor and any(map(_may_get_cpu_kernel, graph.walk())):
        if any(rounded_before_joining(node) is not None for node in graph.nodes):
            graph = rewrite(graph, rounded_before_joining)
        graph = fuse_attention(merge_summed_matmuls(graph), processor)
        graph = KernelSelector(processor, tile_attention(graph) if may_loop else graph, fixed).selected()
        graph = _fused(graph, fixed, processor, aliases or {})
    else:
        graph = tile_attention(graph) if may_loop else graph
        graph = fuse_updates(graph, processor, aliases) if processor and aliases else graph
    has_slow = any(is_slow(node) for node in graph.walk() for is_slow, _ in _XLA_REWRITES)
    return rewrite(graph, _rewritten_for_xla) if has_slow else graph
