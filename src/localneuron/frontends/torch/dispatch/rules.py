"""The seam between the core and a stack: what the stack refuses, converts or runs on the CPU as it records.

The core by itself follows PyTorch, which is what the native stack wants. `xla/rules/` has torch-xla's rules.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.private import Op


class Rules:
    """PyTorch's own rules, which add nothing. The CPU is used only by a stack that has a lazy step."""

    def check_placement(self, device: Any = None) -> None:
        """Refuse a program's own tensor on the device, which without torch-xla serves only to record."""
        raise RuntimeError("PyTorch is not linked with support for xla devices")

    def watches(self, op: Op) -> bool:
        """Whether `check_call` or `falls_back` may act on a step's call of this operator."""
        return False

    def check_call(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
        """Refuse or warn of a call, by what its signature does not show."""

    def find_violation(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Callable[[], None] | None:
        """Return what to raise or report at each call with this signature."""
        return None

    def check_cpu_operands(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
        """Refuse CPU tensors beside device ones."""

    def check_masks(self, tensor: Tensor, indices: Sequence[Tensor | None]) -> None:
        """Refuse the masks among an operator's indices."""

    def check_view(self, op: Op, *args: Any) -> None:
        """Refuse or warn of a slice, a split, a resize, an `unfold` or a view as another type."""

    def check_view_in_inference_mode(self) -> None:
        """Refuse a view of a tensor that was made outside that mode."""

    def check_output(self, out: Tensor, sizes: tuple[int, ...]) -> None:
        """Refuse to give an `out=` argument another shape."""

    def coerced(self, op: Op, args: tuple, run: Callable[[tuple], Any]) -> Any:
        """Call `run` with the arguments as PyTorch's kernel takes them."""
        return run(args)

    def falls_back(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> bool:
        return False

    def on_cpu(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise AssertionError(f"{op.name()} has no CPU fallback without a lazy step")

    def break_graph(self, counter: str, tensors: Iterable[Tensor]) -> None:
        """Compute tensors whose values the CPU needs."""


class Stack:
    rules = Rules()
