"""`sample(cache_ids=...)`: generate from given places in the KV cache, and keep what lies before them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Continuation:
    """Stands in for an application in `generate`, whose own positions would start from 0."""

    def __init__(self, application: Any, step: Callable[[Tensor, Tensor], Any], cache_ids: Tensor) -> None:
        self._application, self._step, self._cache_ids = application, step, cache_ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._application, name)

    def __call__(self, input_ids: Tensor, **unused: Any) -> Any:
        output = self._step(input_ids, self._cache_ids)
        self._cache_ids = self._cache_ids.amax(-1, keepdim=True) + 1
        return output
