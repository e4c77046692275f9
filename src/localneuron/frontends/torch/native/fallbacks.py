"""The operators that the `neuron` device runs on the CPU, from AWS's table of PyTorch's API."""

from typing import Any

import torch

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.private import Op

differences.Matched(
    "The operators that the `neuron` device runs on the CPU are those of AWS's table for 2.33, with their "
    "gradients, and those outside ATen. The table's further cases for strided operands are left out, as are "
    "`stft` and the Gaussian and hinge losses, of which it does not say which part falls back.",
    "manual",
)

# Each name stands for its in-place form too.
_ALWAYS = frozenset(
    """
    sort kthvalue median nanmedian mode _unique _unique2 unique_consecutive unique_dim unique_dim_consecutive
    bincount bucketize histogram _histogramdd_bin_edges _histogramdd_from_bin_cts
    _histogramdd_from_bin_tensors
    var var_mean aminmax _aminmax nansum count_nonzero cumprod _logcumsumexp logcumsumexp norm renorm trace
    scatter_reduce index_reduce take linalg_cross addbmm vdot
    atan2 fmod fmax fmin copysign hypot logaddexp nan_to_num xlogy erfc sinc i0 gcd lcm frexp nextafter
    heaviside digamma igamma igammac lgamma mvlgamma polygamma complex polar logspace range _fft_c2r
    bernoulli exponential multinomial poisson randperm
    _dirichlet_grad _sample_dirichlet _standard_gamma _standard_gamma_grad binomial
    cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper geqrf ormqr lu_unpack triangular_solve
    _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd _linalg_check_errors
    linalg_cholesky_ex linalg_eig linalg_eigvals linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex
    linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv
    linalg_qr linalg_solve_triangular dist
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices
    max_pool3d_with_indices_backward max_unpool2d max_unpool3d adaptive_max_pool2d
    adaptive_max_pool2d_backward
    adaptive_max_pool3d adaptive_max_pool3d_backward fractional_max_pool2d fractional_max_pool2d_backward
    fractional_max_pool3d fractional_max_pool3d_backward avg_pool3d avg_pool3d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward upsample_nearest3d upsample_nearest3d_backward channel_shuffle
    _prelu_kernel _prelu_kernel_backward rrelu_with_noise softshrink softshrink_backward leaky_relu_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward _cdist_backward
    _pdist_backward _embedding_bag _embedding_bag_forward_only _embedding_bag_backward
    _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward
    binary_cross_entropy binary_cross_entropy_backward huber_loss huber_loss_backward smooth_l1_loss
    smooth_l1_loss_backward _ctc_loss _ctc_loss_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward nll_loss2d_forward nll_loss2d_backward
    """.split()
)


def is_named(name: str) -> bool:
    """Whether the table has this operator, which is given without its namespace or overload."""
    return name in _ALWAYS


def applies(op: Op, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the device runs this call on the CPU, whatever `wide_types` says."""
    name = private.base_name(op)
    if op.namespace != "aten" or name in _ALWAYS:
        return True
    if name == "normal":  # Only with numbers for the mean and the deviation is it native.
        return not private.schema(op).name.endswith("_")
    if name == "conj_physical":
        return args[0].is_complex()
    if name == "_to_copy":
        dtypes = {args[0].dtype, kwargs.get("dtype") or args[0].dtype}
        return len(dtypes) == 2 and torch.float64 in dtypes
    if name == "copy":
        dtypes = {x.dtype for x in args[:2] if isinstance(x, torch.Tensor) and not x.is_cpu}
        return len(dtypes) == 2 and torch.float64 in dtypes
    return False
