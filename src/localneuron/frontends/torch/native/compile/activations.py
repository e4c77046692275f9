"""The tensors that a forward graph saves for its backward graph. Nothing else reads them, so they are ours.

They take the memory that AOTAutograd gives them. One that the lowered backward graph never reads, such as a
pooling's indices, is not computed. Images are kept channels-last, which is how the host convolves them.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd import descriptors

from localneuron.frontends.torch.native.compile.layouts import Layout, Result, base_of, example_of, is_view

_SAVED = descriptors.SavedForBackwardsAOTOutput, descriptors.SavedForBackwardsNoVcCheckAOTOutput


class Activations(NamedTuple):
    """Each is named by its node, which has that name in both graphs."""

    private: frozenset[str] = frozenset()  # Those that share no memory with another input or output.
    images: frozenset[str] = frozenset()


def _images(graph: fx.Graph) -> set[fx.Node]:
    """Find the results of convolutions, and of the operators that follow without a change of view."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        follows = not is_view(node) and not found.isdisjoint(node.all_input_nodes)
        if follows or node.target is torch.ops.aten.convolution.default:
            found.add(node)
    return found


def of(forward: fx.Graph) -> Activations:
    output = forward.output_node()
    returned = [
        (node, description)
        for node, description in zip(output.args[0], output.meta.get("desc", ()), strict=False)  # type: ignore[arg-type]
        if isinstance(node, fx.Node) and isinstance(example_of(node), Tensor)
    ]
    bases = [base_of(node) for node, _ in returned]
    shared = {base for base, count in Counter(bases).items() if count > 1 or base.op == "placeholder"}
    private = {node for node, description in returned if isinstance(description, _SAVED)}
    private = (private & set(bases)) - shared
    images = (node for node in private & _images(forward) if example_of(node).dim() == 4)
    return Activations(frozenset(node.name for node in private), frozenset(node.name for node in images))


def among_outputs(graph: fx.Graph, layout: Layout) -> list[int]:
    """List the positions, among those that a NEFF computes, of the outputs that are only saved."""
    described = zip(layout.results, graph.output_node().meta.get("desc", ()), strict=False)
    given = ((x, about) for x, about in described if type(x) is Result and not x.is_input)
    results = {x.position for x, about in given if not isinstance(about, _SAVED)}
    computed = (position for position, output in enumerate(layout.outputs) if output.is_computed)
    return [index for index, position in enumerate(computed) if position not in results]
