"""The frameworks whose tensors a kernel can take. Each front end registers itself here."""

from collections.abc import Sequence
from typing import Any, Protocol


class Framework(Protocol):
    mode: str  # As `nki.jit` names it.

    def describe(self, value: Any) -> tuple[tuple[int, ...], Any] | None:
        """The shape and NumPy dtype of one of its tensors, and None for anything else."""

    def call(self, recording: Any, tensors: Sequence[Any]) -> Sequence[Any]:
        """Add `recording.kernel` to the graph, and give a tensor for each of its outputs."""


FRAMEWORKS: dict[str, Framework] = {}


def register(framework: Framework) -> None:
    FRAMEWORKS[framework.mode] = framework
