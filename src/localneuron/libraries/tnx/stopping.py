"""The stopping criteria of `sample`, which give one verdict for the whole batch."""

from typing import Any

from torch import Tensor


class StoppingCriteria:
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        raise NotImplementedError("A stopping criterion must define __call__")


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        return any(criterion(input_ids, scores) for criterion in self)
