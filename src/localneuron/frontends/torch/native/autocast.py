"""The operators that `torch.autocast("neuron")` casts."""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves
from localneuron.frontends.torch.native import backend

differences.Matched(
    '`torch.autocast("neuron")` lowers matmuls and convolutions, and keeps reductions, softmax and losses in '
    "float32. AWS does not list the operators, so they are those of PyTorch's own accelerators.",
    "manual",
)

_KEY = torch.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
Policy = Callable[[tuple, dict[str, Any]], tuple[tuple, dict[str, Any]]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}  # With their casts.


_thread = _Thread()


def _is_cast(x: Any) -> bool:
    return backend.is_on_device(x) and x.is_floating_point() and x.dtype != torch.float64


def _cast(dtype: torch.dtype, x: Any) -> Any:
    if not _is_cast(x) or x.dtype == dtype:
        return x
    is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf and x._base is None
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return x.to(dtype)
    if (id(x), dtype) not in _thread.weights:
        with torch.enable_grad():  # A later use in the block may need the gradient.
            _thread.weights[id(x), dtype] = x, x.to(dtype)
    return _thread.weights[id(x), dtype][1]


def _to_lower(*given: Any) -> Any:
    return map_leaves(partial(_cast, torch.get_autocast_dtype(backend.NAME)), given)


def _to_float32(*given: Any) -> Any:
    return map_leaves(partial(_cast, torch.float32), given)


def _to_widest(*given: Any) -> Any:
    dtypes = {x.dtype for x in leaves(given) if _is_cast(x)}
    return _to_float32(*given) if len(dtypes) > 1 else given


def _to_float32_result(args: tuple, kwargs: dict[str, Any]) -> Any:
    is_named = kwargs.get("dtype") or isinstance(args[-1], torch.dtype)
    return args, kwargs | {"dtype": torch.float32} if _is_cast(args[0]) and not is_named else kwargs


_OPERATORS: dict[Policy, str] = {
    _to_lower: """
        _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
        addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell lstm_cell gru_cell
        rnn_tanh_cell
        rnn_relu_cell scaled_dot_product_attention
    """,
    _to_float32: """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
        frobenius_norm.dim nuclear_norm nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim cosine_similarity
        poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
        smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
        triplet_margin_loss multi_margin_loss binary_cross_entropy binary_cross_entropy_with_logits dist pdist
        cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
        _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
        upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa
    """,
    _to_float32_result: """
        prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
        linalg_matrix_norm.str_ord sum sum.dim_IntList
    """,
    _to_widest: """
        addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    """,
}


def _kernel(name: str, policy: Policy) -> Callable[..., Any]:
    base, _, overload = name.partition(".")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_KEY)):
            args, kwargs = policy(args, kwargs)
            return getattr(getattr(torch.ops.aten, base), overload or "default")(*args, **kwargs)

    return kernel


def forget_weights() -> None:
    """End the casts' cache, as the outermost `autocast` block does."""
    _thread.weights.clear()
    torch._C.clear_autocast_cache()


@cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the kernels. The cached result keeps the registrations alive."""
    own, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for policy, names in _OPERATORS.items():
        for name in names.split():
            own.impl(name, _kernel(name, policy), _KEY.name)
    return own, everything
