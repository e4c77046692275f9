"""Matmuls whose activations are quantised to fp8 as they run."""

from dataclasses import dataclass

from torch import Tensor

from localneuron.frontends.torch.lazy import sources
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap
from localneuron.graph import ops, rewrite

LARGEST = 240.0  # The device's e4m3 ends here, where PyTorch's goes on to 448.
_SMALLEST_SCALE = 1e-5


@dataclass(frozen=True)
class ActivationQuantizer:
    """Scales each token of [batch, tokens, width] to fp8's range."""

    bound: float | None = None  # Larger magnitudes are clipped first.
    spans_batch: bool = False  # The tokens at one place of all the sequences then share a scale.

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return `x @ weight.T` in fp32, for a `weight` in fp8."""
        x = x.float() if self.bound is None else x.float().clamp(-self.bound, self.bound)
        dims = [dim for dim in range(x.dim()) if dim != 1] if self.spans_batch else [-1]
        scale = (x.abs().amax(dims, keepdim=True) / LARGEST).clamp(min=_SMALLEST_SCALE)
        rounded = (x / scale).clamp(-LARGEST, LARGEST).to(weight.dtype)
        return _matmul(rounded.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1]) * scale


def _matmul(x: Tensor, y: Tensor) -> Tensor:
    """Multiply into fp32. The graph's operands stay in fp8, which some chips multiply faster."""
    if not is_lazy(x):
        return x.float() @ y.float()
    node = ops.matmul(read(x), read(y), "f32")
    rewrite.attribute_to(sources.source_of("aten::mm"), [node])
    return wrap(node)
