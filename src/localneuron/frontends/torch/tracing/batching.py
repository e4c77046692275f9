"""Dynamic batching: run a batch of any size in chunks of the size that was compiled."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from localneuron import differences
from localneuron.compiler.program import Program, Role
from localneuron.errors import DeviceValueError, LocalNeuronError
from localneuron.frontends.torch.dtypes import TORCH_DTYPES

WITH_STATE = differences.NotBuilt(
    "`dynamic_batch`, `DataParallel` or CPU partitions in a model with state",
    "Each chunk of a batch would overwrite the state that the next one reads, and a partition holds no "
    "state.",
)
differences.Matched(
    "Dynamic batching needs one size in dimension 0 of every output, and every input that is read.",
    "manual",
)

Shape = tuple[int, ...]


def inconsistent_sizes(shapes: Sequence[Sequence[int]], dim: int = 0) -> DeviceValueError:
    return DeviceValueError(
        "Inconsistent batch sizes found on inputs",
        cause=f"every input must have one size in dimension {dim}, and they are {[list(s) for s in shapes]}",
        fix="Give each input a row for each sample. On Inf1 that includes what the CPU computes for a "
        "sub-graph, so expand position ids to the batch before their embedding.",
    )


class Batching:
    def __init__(self, program: Program) -> None:
        inputs, unused = program.indices(Role.INPUT), program.unused_inputs()
        # By position. Those that the graph never reads are not cut into chunks.
        self.shapes = {i: program.parameters[i].type.shape for i in inputs if i not in unused}
        self._outputs = [output.type for output in program.graph.outputs]
        self._has_state = bool(program.aliases)
        self.size = _common_size(self.shapes.values()) or 0

    def obstacle(self) -> LocalNeuronError | None:
        """Return the error that says why no other batch size can run, or None if any can."""
        if self._has_state:
            return WITH_STATE.error(
                "Dynamic batching of a model with state is not built",
                cause="each chunk would overwrite the state that the next one reads",
                fix="Trace a bucket for each batch size.",
            )
        if not self.size:
            return inconsistent_sizes(list(self.shapes.values()))
        for index, output in enumerate(self._outputs):
            if output.shape[:1] != (self.size,):
                return DeviceValueError(
                    f"Dynamic batching needs the batch in dimension 0 of output #{index}",
                    cause=f"it has shape {list(output.shape)} for a batch of {self.size}, so chunks cannot "
                    "be joined",
                    fix="Return a row for each sample, and combine the rows outside the model.",
                )
        return None

    def run(self, execute: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
        inputs = [tensors[position] for position in self.shapes]
        total = self._checked_size([getattr(tensor, "shape", ()) for tensor in inputs])
        if obstacle := self.obstacle():
            raise obstacle
        if not total:
            return [torch.empty((0, *t.shape[1:]), dtype=TORCH_DTYPES[t.dtype]) for t in self._outputs]
        chunks = [list(chunk) for chunk in zip(*(x.detach().split(self.size) for x in inputs), strict=True)]
        if missing := -total % self.size:
            # A real sample is in range wherever it is used, which zeros need not be.
            chunks[-1] = [torch.cat([x, x[-1:].expand(missing, *x.shape[1:])]) for x in chunks[-1]]
        pieces = (dict(zip(self.shapes, chunk, strict=True)) for chunk in chunks)
        results = [execute([piece.get(i, whole) for i, whole in enumerate(tensors)]) for piece in pieces]
        if missing:
            results[-1] = [output[:-missing] for output in results[-1]]
        return results[0] if len(results) == 1 else [torch.cat(parts) for parts in zip(*results, strict=True)]

    def _checked_size(self, shapes: Sequence[Shape]) -> int:
        for shape, (position, expected) in zip(shapes, self.shapes.items(), strict=True):
            if not shape or shape[1:] != expected[1:]:
                received, wanted = (" ".join(map(str, sizes)) for sizes in (shape, expected))
                raise DeviceValueError(
                    f"Incorrect tensor shape at input #{position}: received {received}, expected {wanted}.",
                    cause="dynamic batching lets only dimension 0 differ from the traced shape",
                    fix="Pad the other dimensions, or see torch_neuronx.bucket_model_trace.",
                )
        if (size := _common_size(shapes)) is None:
            raise inconsistent_sizes(shapes)
        return size


def _common_size(shapes: Iterable[Shape]) -> int | None:
    sizes = {shape[0] if shape else None for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else None
