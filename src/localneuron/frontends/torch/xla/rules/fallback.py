"""CPU fallback: the operators that torch-xla runs on the CPU. Each call is a graph break, and is counted."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, events
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dispatch import fragments
from localneuron.frontends.torch.lazy import recording, sources, step
from localneuron.frontends.torch.lazy.data import upload
from localneuron.frontends.torch.lazy.tensor import is_lazy, read, wrap
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.private import Op
from localneuron.frontends.torch.xla.rules import cpu_operands
from localneuron.simulations import current_events, current_simulation

differences.Matched(
    "The operators that run on the CPU are torch-xla 2.7's, under its counters' names. `item` counts as one.",
    "real library",
)
_FROZEN_IN_TRACE = differences.PossibleRefusal(
    "A trace of an operator that torch-xla runs on the CPU. Unless Neuron has a lowering of its own, the "
    "traced model keeps the example's result.",
    "real library",
    fix="Express it with other operators, or leave it on the CPU with a partitioner_config.",
)

# torch-xla 2.7 has no kernel for these. Each name stands for its in-place form too.
# Beside them, any operator outside ATen runs on the CPU, and any whose shape depends on data.
_ALWAYS = frozenset(
    """
    _fft_c2c _fft_c2r _fft_r2c _linalg_eigvals angle complex linalg_eig polar
    _dirichlet_grad _sample_dirichlet _standard_gamma _standard_gamma_grad binomial cauchy geometric
    log_normal poisson
    _ctc_loss _ctc_loss_backward huber_loss huber_loss_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_backward multilabel_margin_loss_forward
    _embedding_bag _embedding_bag_backward _embedding_bag_per_sample_weights_backward embedding_renorm
    _segment_reduce_backward segment_reduce index_reduce
    _cdist_backward _pdist_backward _weight_norm_interface _weight_norm_interface_backward glu_backward
    logit_backward unfold_backward
    adaptive_max_pool3d adaptive_max_pool3d_backward fractional_max_pool2d fractional_max_pool2d_backward
    fractional_max_pool3d fractional_max_pool3d_backward
    channel_shuffle col2im grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    im2col
    upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d_backward upsample_linear1d
    upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward upsample_nearest3d
    upsample_nearest3d_backward upsample_trilinear3d_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward
    _upsample_nearest_exact1d _upsample_nearest_exact1d_backward _upsample_nearest_exact2d
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d _upsample_nearest_exact3d_backward
    _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors bucketize histc histogram
    isin median mode nanmedian nonzero_static searchsorted tril_indices triu_indices
    _aminmax aminmax cummin logcumsumexp nansum renorm
    copysign exp2 fmax fmin frexp gcd heaviside hypot isposinf lcm
    logaddexp logaddexp2 logspace nextafter signbit sinc
    digamma i0 igamma igammac lgamma mvlgamma polygamma
    _int_mm _linalg_det _linalg_solve_ex addbmm addmv cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex
    linalg_cross linalg_householder_product linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu
    linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_qr linalg_solve_triangular lu_unpack ormqr
    vdot
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    masked_scatter_backward rrelu_with_noise unfold_copy
    _cholesky_solve_helper _cummin_helper _linalg_check_errors _logcumsumexp
    _assert_async _fused_adagrad _fused_adam _fused_adamw _fused_sgd
    """.split()
)

Arguments = dict[str, Any]


def _is_uneven(size: Iterable[int], x: Tensor) -> bool:
    return any(
        not out or whole % out for out, whole in zip(reversed(list(size)), x.shape[::-1], strict=False)
    )


def _pools_unevenly(given: Arguments) -> bool:
    return _is_uneven(given.get("output_size") or given["grad_output"].shape, given["self"])


def _has_unusual_divisor(given: Arguments) -> bool:
    return bool((given["ceil_mode"] and given["count_include_pad"]) or given["divisor_override"])


def _is_dilated(given: Arguments) -> bool:
    return any(gap != 1 for gap in given.get("dilation", ()))


def _has_generator(given: Arguments) -> bool:
    return given.get("generator") is not None


def _has_unsupported_bag_options(given: Arguments) -> bool:
    options = given.get("scale_grad_by_freq"), given.get("sparse"), given.get("padding_idx", -1) != -1
    return given.get("mode") == 1 or any(options)


def _draws_without_replacement(given: Arguments) -> bool:
    return _has_generator(given) or (given["num_samples"] != 1 and not given.get("replacement"))


_SOMETIMES: dict[str, Callable[[Arguments], bool]] = {
    **dict.fromkeys("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d".split(), _pools_unevenly),
    "_adaptive_avg_pool2d_backward": _pools_unevenly,
    "_adaptive_avg_pool3d_backward": _pools_unevenly,
    "adaptive_max_pool2d_backward": _pools_unevenly,
    **dict.fromkeys(("avg_pool2d_backward", "avg_pool3d_backward"), _has_unusual_divisor),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool2d_with_indices_backward"), _is_dilated),
    **dict.fromkeys(("max_pool3d_with_indices", "max_pool3d_with_indices_backward"), _is_dilated),
    **dict.fromkeys(
        "bernoulli exponential normal rand rand_like randint randint_like".split(), _has_generator
    ),
    **dict.fromkeys("randn randn_like random randperm uniform".split(), _has_generator),
    **dict.fromkeys(
        ("bitwise_left_shift", "bitwise_right_shift"),
        lambda _: not current_simulation().release.lowers_bitwise_shifts,
    ),
    "_embedding_bag_forward_only": _has_unsupported_bag_options,
    "_linalg_eigh": lambda given: not given.get("compute_v", True),
    "addmm": lambda given: given.get("alpha", 1) != 1 or given.get("beta", 1) != 1,
    "cumprod": lambda given: not (given.get("dtype") or given["self"].dtype).is_floating_point,
    "linalg_inv_ex": lambda given: bool(given.get("check_errors")),
    "multinomial": _draws_without_replacement,
    "remainder": lambda given: not isinstance(given["self"], Tensor),
    "round": lambda given: "decimals" in given,
    "scatter": lambda given: given.get("reduce", "add") != "add",
    "scatter_reduce": lambda given: given["reduce"] == "mean" or not given.get("include_self", True),
}

# PyTorch passes these on to other operators, and torch-xla counts what those do.
_DECOMPOSED = frozenset(
    """
    _linalg_check_errors cholesky_solve complex cummin frexp huber_loss_backward linalg_lstsq logcumsumexp
    logspace masked_scatter_backward median nanmedian polar rand rand_like randint randint_like randn
    randn_like randperm
    """.split()
)
_COUNTED_AS = {
    "bernoulli_.float": "bernoulli.p",
    "mvlgamma": "lgamma",
    "rrelu_with_noise": "rrelu_with_noise_",
}
_COUNTED_IN_PLACE = frozenset(
    "bernoulli cauchy embedding_renorm exponential geometric log_normal normal random uniform".split()
)


@cache
def _rule(op: Op) -> bool | Callable[[Arguments], bool]:
    name = private.base_name(op) if op.namespace == "aten" else ""
    is_special = name.startswith("special_") and name not in ("special_xlogy", "special_logit")
    return is_special or name in _ALWAYS or _SOMETIMES.get(name, False)


def may_apply(op: Op) -> bool:
    return bool(_rule(op))


def applies(op: Op, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether torch-xla runs this call on the CPU."""
    rule = _rule(op)
    return rule if isinstance(rule, bool) else rule(private.by_name(op, args, kwargs))


@cache
def _counter(op: Op) -> str:
    """Return the name under which torch-xla's metrics count this fallback."""
    namespace, _, name = op.name().partition("::")
    if namespace == "aten" and private.base_name(op) not in _COUNTED_IN_PLACE:
        name = name.replace("_.", ".").removesuffix("_")
    return f"{namespace}::{_COUNTED_AS.get(name, name)}"


def warn_in_trace(op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    if not applies(op, args, kwargs) or fragments.is_refused(op, args, kwargs) or not sources.program_file():
        return
    if any(is_lazy(x) and recording.is_variable(read(x)) for x in leaves((args, kwargs))):
        name = private.schema(op).name
        _FROZEN_IN_TRACE.warn(
            f"{name} may not be traced on the device",
            cause="torch-xla runs it on the CPU, and a trace keeps what the CPU gave as a constant",
            source=sources.source_of(name),
        )


def break_graph(counter: str, tensors: Iterable[Tensor]) -> None:
    current_events().emit(events.Fallback(counter, sources.source_of(counter)))
    step.compute_for_cpu(list(tensors))


def on_cpu(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Compute the operands, run the operator on the CPU, and upload its results."""
    if private.base_name(op) in _DECOMPOSED and (composite := private.composite_kernel(op)):
        return composite(*args, **kwargs)
    is_scatter = private.base_name(op) == "scatter_reduce"
    if is_scatter and not current_simulation().release.scatter_fallback_takes_cpu_operands:
        cpu_operands.check(op, args, kwargs)
    declared = private.schema(op)
    tensors = {id(x): x for x in leaves((args, kwargs)) if is_lazy(x)}
    break_graph(_counter(op), tensors.values())
    with private.plain_dispatch():
        # ATen only reads an operand that its schema marks neither as written nor as aliased.
        only_reads = op.namespace == "aten" and not any(x.alias_info for x in declared.arguments)
        copies = {key: step.fetch(x) if only_reads else step.fetch(x).clone() for key, x in tensors.items()}

        def to_host(x: Any) -> Any:
            if isinstance(x, torch.device) and x.type == "xla":
                return torch.device("cpu")
            return copies[id(x)] if is_lazy(x) else x

        host_args, host_kwargs = map_leaves(to_host, (args, kwargs))
        results = plain(op(*host_args, **host_kwargs))
        for x in filter(is_lazy, private.written(op, args, kwargs)):
            (x if x.shape == copies[id(x)].shape else x.resize_(copies[id(x)].shape)).copy_(copies[id(x)])
    originals = {id(copy): tensors[key] for key, copy in copies.items()} if declared.is_mutable else {}

    def to_device(x: Any) -> Any:
        return originals[id(x)] if id(x) in originals else wrap(upload(x)) if isinstance(x, Tensor) else x

    return map_leaves(to_device, results)
