"""DPO and ORPO, which learn from pairs. A batch has each chosen answer, and the rejected one after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional

from localneuron import differences
from localneuron.libraries.decoder.model import IGNORED
from localneuron.libraries.nxd.mappings import untraced
from localneuron.libraries.nxd_training.model import CausalLM
from localneuron.libraries.nxd_training.plan import Plan

_observed = ContextVar[list[Tensor] | None]("observed", default=None)

differences.Matched(
    "DPO's reference is `resume_from_checkpoint`, also in a run that resumes from a later one."
)
differences.Matched("ORPO's likelihood term is the mean over each chosen answer's tokens.")


@contextmanager
def observed() -> Iterator[list[Tensor]]:
    """Collects each microbatch's log-probabilities under DPO. Of a pipeline, only the last stage has them."""
    found: list[Tensor] = []
    token = _observed.set(found)
    try:
        yield found
    finally:
        _observed.reset(token)


def _margins(scores: Tensor) -> Tensor:
    return scores[0::2] - scores[1::2]


class PreferenceLM(CausalLM):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.dpo, self.orpo = plan.dpo, plan.orpo

    def _loss(self, logits: Tensor, labels: Tensor, reference: Tensor) -> Tensor:
        totals = -self.model.token_losses(logits, labels).sum(1)
        if self.dpo:
            if (found := _observed.get()) is not None:
                found.append(totals.detach())
            return -functional.logsigmoid(self.dpo.kl_beta * _margins(totals - reference)).mean()
        means = totals / (labels != IGNORED).sum(1).clamp(min=1)
        log_odds = means - torch.log1p(-means.clamp(max=-1e-6).exp())  # Certainty would have endless odds.
        return -(means[0::2] + self.orpo.beta * functional.logsigmoid(_margins(log_odds))).mean()

    def forward(self, input_ids: Tensor, labels: Tensor, reference: Tensor) -> Tensor:  # type: ignore[override]
        """`reference` has the log-probability of each answer before training."""
        return untraced(self._loss)(self.logits(input_ids), labels, reference)
