"""`torch.autocast` on the device, with torch-xla's lists. Any other operator keeps its operands' types."""

from collections.abc import Callable
from functools import cache, reduce, wraps
from typing import Any

import torch

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.tensor import is_lazy
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves

differences.Matched(
    "`torch.autocast` follows torch-xla's lists under `xla`, and CUDA's under `cuda`.", "manual"
)
differences.Matched("The members of torch-xla's autocast lists.")
differences.Harmless("`cache_enabled` of autocast has no effect on `xla`: the compiler merges equal casts.")

LOWER_PRECISION = """
_convolution addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d
conv_transpose2d.input conv_transpose3d.input convolution einsum linear matmul max_pool2d mm prelu relu
scaled_dot_product_attention
""".split()
FULL_PRECISION = """
_softmax batch_norm binary_cross_entropy binary_cross_entropy_with_logits cdist cholesky cosine_embedding_loss
cross_entropy_loss ctc_loss.IntList ctc_loss.Tensor grid_sampler hinge_embedding_loss huber_loss inverse
kl_div l1_loss linalg_inv_ex linalg_svd log_softmax.int margin_ranking_loss mse_loss multi_margin_loss
multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss prod prod.dim_int qr reflection_pad1d
reflection_pad2d replication_pad1d replication_pad2d replication_pad3d smooth_l1_loss soft_margin_loss
softmax.int svd trace triangular_solve triplet_margin_loss
""".split()
WIDEST = "cat index_copy stack".split()


def _is_eligible(x: Any) -> bool:
    return is_lazy(x) and x.is_floating_point() and x.dtype != torch.float64


def _widest(arguments: Any) -> torch.dtype:
    dtypes = [x.dtype for x in leaves(arguments) if _is_eligible(x)]
    return reduce(torch.promote_types, dtypes or [torch.float32])


def _kernel(name: str, choose: Callable[[Any], torch.dtype]) -> Callable[..., Any]:
    find = cache(lambda: private.find_op(f"aten::{name}"))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = choose((args, kwargs))
        with private.without_autocast():
            args, kwargs = map_leaves(lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
            return find()(*args, **kwargs)

    return kernel


def _patch_cuda_autocast() -> None:
    """Apply CUDA's autocast to device tensors, because scripts for PyTorch 1.13 use it."""
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    @wraps(enter)
    def enter_and_show(self: Any) -> Any:
        if self.device == "cuda":
            self.was_shown = private.show_to_cuda_autocast(True)
        return enter(self)

    @wraps(leave)
    def leave_and_hide(self: Any, *error: Any) -> Any:
        if self.device == "cuda":
            private.show_to_cuda_autocast(self.was_shown)
        return leave(self, *error)

    torch.autocast.__enter__ = enter_and_show  # type: ignore[method-assign]
    torch.autocast.__exit__ = leave_and_hide  # type: ignore[method-assign]


def with_current_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Bind `function` to the current autocast state. PyTorch's checkpoints restore only the CPU's."""
    for device in ("cuda", "xla"):
        is_enabled = torch.is_autocast_enabled(device)
        if is_enabled or device == "xla":
            function = torch.autocast(device, torch.get_autocast_dtype(device), is_enabled)(function)
    return function


@cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the autocast kernels. The cached result keeps the registrations alive."""
    key = f"Autocast{private.DISPATCH_KEY}"
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, key)
    policies: tuple[tuple[list[str], Callable[[Any], torch.dtype]], ...] = (
        (LOWER_PRECISION, lambda _: torch.get_autocast_dtype("xla")),
        (FULL_PRECISION, lambda _: torch.float32),
        (WIDEST, _widest),
    )
    for names, choose in policies:
        for name in names:
            aten.impl(name, _kernel(name, choose), key)
    _patch_cuda_autocast()
    return aten, everything
