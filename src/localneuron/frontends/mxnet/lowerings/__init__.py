"""MXNet's operators as StableHLO, at inference. Importing a module here registers its operators."""

from localneuron.frontends.mxnet.lowerings import arithmetic, convolution, layers, shapes
from localneuron.frontends.mxnet.lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS", "arithmetic", "convolution", "layers", "shapes"]
