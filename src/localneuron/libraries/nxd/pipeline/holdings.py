"""The tensors of a model that one pipeline rank holds. The others move to the meta device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from localneuron.errors import DeviceValueError
from localneuron.libraries.nxd import placement
from localneuron.libraries.nxd.gradients import gradient_of
from localneuron.libraries.nxd.grid import Grid
from localneuron.libraries.nxd.groups import Group
from localneuron.libraries.nxd.pipeline.stages import Stage


def _is_under(key: str, paths: set[str]) -> bool:
    parts = key.split(".")
    return any(".".join(parts[:end]) in paths for end in range(1, len(parts) + 1))


class Holdings:
    def __init__(self, model: nn.Module, stages: Sequence[Stage], grid: Grid) -> None:
        rank, ranks, slots = grid.pipeline.rank(), grid.pipeline.size(), placement.slots_of(model)
        paths = [{path for stage in stages[each::ranks] for path in stage.paths} for each in range(ranks)]
        holders: dict[int, set[int]] = {id(slot.tensor): set() for slot in slots}
        for slot in slots:
            holders[id(slot.tensor)].update(each for each in range(ranks) if _is_under(slot.key, paths[each]))
        # What no stage uses still belongs in a checkpoint.
        holders = {tensor: found or {0} for tensor, found in holders.items()}
        self.slots = [slot for slot in slots if rank in holders[id(slot.tensor)]]
        self._paths = paths[rank] | {slot.key for slot in self.slots}
        self._elsewhere = [slot for slot in slots if rank not in holders[id(slot.tensor)]]
        self._tied: list[tuple[placement.Slot, Group]] = []
        for slot in {id(slot.tensor): slot for slot in slots}.values():
            if len(found := holders[id(slot.tensor)]) > 1 and isinstance(slot.tensor, nn.Parameter):
                group = grid.among_stages(sorted(found))
                if rank in found:
                    vars(slot.tensor)["shared"] = rank != min(found)
                    self._tied.append((slot, group))
        placement.replace(self._elsewhere, lambda x: x.to("meta"))
        self._has_moved = False

    def has(self, key: str) -> bool:
        return _is_under(key, self._paths)

    def check(self, stages: Sequence[Stage]) -> None:
        used = {path for stage in stages for path in stage.paths} - self._paths
        if absent := [slot.key for slot in self._elsewhere if used and _is_under(slot.key, used)]:
            raise DeviceValueError(
                "These inputs take another path through the model than the traced ones",
                cause=f"this stage would need {absent[0]}, which another holds",
                fix="Name the inputs that you pass in input_names.",
            )

    def named(self, prefix: str, is_unique: bool, are_parameters: bool) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for slot in self.slots:
            if isinstance(slot.tensor, nn.Parameter) == are_parameters and id(slot.tensor) not in seen:
                seen.update([id(slot.tensor)] * is_unique)
                yield f"{prefix}.{slot.key}".lstrip("."), slot.tensor

    @torch.no_grad()
    def move(self, device: torch.device) -> None:
        """Copies of a tied weight all start from the first stage's."""
        if self._has_moved:
            return
        placement.move(self.slots, device)
        placement.mark_step()
        for slot, group in self._tied:
            if group.rank():
                slot.tensor.zero_()
            group.sum_in_place([slot.tensor])
            placement.mark_part("tied weight", slot.key)
        self._has_moved = True

    @contextmanager
    def summing_tied_gradients(self) -> Iterator[None]:
        """Only what the block adds is summed, since gradients may accumulate over several."""
        trained = [(slot.tensor, group) for slot, group in self._tied if slot.tensor.requires_grad]
        earlier = [None if (old := gradient_of(weight)) is None else old.clone() for weight, _ in trained]
        yield
        for index, ((weight, group), old) in enumerate(zip(trained, earlier, strict=True)):
            if (gradient := gradient_of(weight)) is None:
                gradient = weight.grad = torch.zeros_like(weight)
            gradient.copy_(
                group.all_reduce(gradient) if old is None else old + group.all_reduce(gradient - old)
            )
            placement.mark_part("tied gradient", index, old is None)
