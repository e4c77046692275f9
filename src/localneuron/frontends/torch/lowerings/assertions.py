"""Checks on values. A NeuronCore has no way to raise an error from a graph, so they record nothing."""

from localneuron.frontends.torch.lowerings.registry import aten, decomposes


@decomposes(aten._assert_async, aten._assert_tensor_metadata)
def skip(*_: object, **__: object) -> None:
    return None
