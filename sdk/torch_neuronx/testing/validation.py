from localneuron.frontends.torch.inference.testing import (
    DEFAULT_DIVERGENCE_DIFFERENCE_TOLERANCE,
    DEFAULT_TOLERANCE_MAP,
    logit_validation,
)

__all__ = ["DEFAULT_DIVERGENCE_DIFFERENCE_TOLERANCE", "DEFAULT_TOLERANCE_MAP", "logit_validation"]
