"""Recognise loops of fixed length."""

from localneuron.graph import ops
from localneuron.graph.ir import Graph, Node


def trip_count(loop: Node) -> int | None:
    """The iterations of a `while` that counts between constants in constant steps, or else None."""
    condition, body = loop.regions
    (test,) = condition.outputs
    if test.op != "compare" or test.operands[0] not in condition.inputs:
        return None
    slot = condition.inputs.index(test.operands[0])
    if slot >= len(body.outputs):
        return None
    counter, following = body.inputs[slot], body.outputs[slot]
    if following.op not in ("add", "subtract") or following.operands[0] is not counter:
        return None

    def constant(node: Node, region: Graph) -> object:
        """A constant's value, also where it enters through a slot that the body leaves alone."""
        if node in region.inputs:
            position = region.inputs.index(node)
            if position < len(body.outputs) and body.outputs[position] is not body.inputs[position]:
                return None
            node = loop.operands[position]
        return ops.splat_value(node)

    start = ops.splat_value(loop.operands[slot])
    limit, step = constant(test.operands[1], condition), constant(following.operands[1], body)
    if not (isinstance(start, int) and isinstance(limit, int) and isinstance(step, int)):
        return None
    step = step if following.op == "add" else -step
    direction = test.attrs["comparison_direction"]
    if direction not in (("LT", "LE") if step > 0 else ("GT", "GE") if step < 0 else ()):
        return None
    return len(range(start, limit + {"LE": 1, "GE": -1}.get(direction, 0), step))
