"""The arguments that torch-xla refuses or miscomputes, and that PyTorch's meta kernels accept.

To add a refusal, add the operator's name to a `@_rule` that fits, or write a new rule:

    @_rule("multinomial")
    def _has_samples(call):
        return _bad_shape(call, "Check failed: num_samples > 0") if call.num_samples < 1 else None

A rule gets the arguments as attributes of `call`, and returns None or a `Violation`: a function that raises
or reports. It runs once for each fragment, so it may look at shapes, dtypes and options, but not at values.
The same rule applies in a trace, in training and in `check`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import no_such_tensor
from localneuron.frontends.torch.lazy import recording, sources
from localneuron.frontends.torch.lazy.cells import Number
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.lowerings.registry import aten
from localneuron.frontends.torch.private import Op

_DTYPE = differences.Refusal(
    "An operator refuses the dtypes that torch-xla's lowering, or the CPU kernel that it falls back to, "
    "refuses. Unlike PyTorch, that includes `sigmoid` or `isnan` of bools, and indices of mixed dtypes.",
    "real library",
    fix="Convert the operand first, with .float(), .long() or .to(dtype).",
)
_SHAPE = differences.Refusal(
    "An operator refuses the shapes and options that both PyTorch and torch-xla refuse, such as `max` along "
    "an empty axis.",
    "real library",
)
_EDGE_CASE = differences.Refusal(
    "torch-xla refuses some shapes that PyTorch takes: an empty axis in `cumsum`, `cumprod` and "
    "`logsumexp`, a negative reflecting or replicating pad, operands of two ranks in `cdist` and "
    "`clamp_min`, and a few more. A plain run warns and gives PyTorch's result.",
    "real library",
)
_UNBATCHED = differences.PossibleRefusal(
    "torch-xla refuses `softmax` of a 0-d tensor, and `nll_loss` without a batch. Neuron has lowerings of "
    "its own for both.",
    "real library",
    fix="Add a dimension, with unsqueeze(0).",
)
_NEEDS_FUNCTIONALIZATION = differences.PossibleRefusal(
    "Without functionalization, which Neuron turns off, torch-xla refuses `Tensor.view(dtype)`, "
    "`affine_grid`, `bilinear`, `block_diag`, `mvlgamma`, `narrow_copy`, `pinv`, `pixel_unshuffle` and a "
    "large `cdist`.",
    "public log",
    fix="Set XLA_DISABLE_FUNCTIONALIZATION=0, or express the step with other operators.",
)
_OVERFLOW = differences.Refusal(
    "`full`, `fill_`, `where` and `clamp` refuse a number that does not fit the dtype.",
    "real library",
    fix="Take the limit from the tensor's own dtype, as in torch.finfo(x.dtype).min.",
)
_TRUNCATED = differences.WrongResult(
    "A matmul or a convolution of integers by floats gives integers, as do `mul_` and `div_` on integers. "
    "PyTorch refuses these.",
    "real library",
    fix="Convert the integers first, with .float().",
)
_MISCOMPUTED = differences.DeviceFault(
    "torch-xla keeps the first operand's dtype in `cumsum`, `count_nonzero`, `where`, `clamp` and `%`, and "
    "so can truncate their results. Here they have PyTorch's dtypes and values.",
    "real library",
    fix="Convert the first operand to the dtype that the result needs.",
)
_COUNTED_AS_BOOLS = differences.DeviceFault(
    "torch-xla's `cumsum` of bools gives bools. Here it gives counts.",
    "real library",
    fix="Convert the bools first, with .int().",
    is_certain=True,
)
_WRONG_NORM = differences.DeviceFault(
    "torch-xla gives 1 for `torch.norm` and `pdist` of infinite order. Here they are right.",
    "real library",
    fix="Use x.abs().max(), or torch.linalg.vector_norm.",
    is_certain=True,
)
_NOT_REDUCED = differences.DeviceFault(
    "Without `dim`, torch-xla's `amax` and `amin` return their input. Here they reduce it.",
    "real library",
    fix="Use x.max() or x.min(), or name the dimensions.",
    is_certain=True,
)

Violation = Callable[[], None]
Rule = Callable[[Any], Violation | None]

_RULES: dict[str, list[Rule]] = defaultdict(list)


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these operators, and for their in-place and `out=` variants."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            _RULES[name].append(rule)
        return rule

    return register


def find_violation(op: Op, args: tuple, kwargs: dict[str, Any]) -> Violation | None:
    """Return what to raise or report whenever the program calls `op` with such arguments."""
    declared = private.schema(op)
    name = declared.name.removeprefix("aten::")
    rules = _RULES.get(private.base_name(op))
    if not rules:
        return None
    named = {argument.name: argument.default_value for argument in declared.arguments}
    named |= private.by_name(op, args, kwargs)
    named = {key: x.value if isinstance(x, Number) else x for key, x in named.items()}
    tensors = [x for x in leaves(args) if isinstance(x, Tensor)]
    call = SimpleNamespace(**named | {"name": name, "tensors": tensors, "get": named.get})
    if not tensors and name != "arange":  # Such as `normal` of two numbers.
        return None
    found = next(filter(None, (rule(call) for rule in rules)), None)
    return partial(_if_the_program_calls, found) if found else None


def _if_the_program_calls(violation: Violation) -> None:
    if sources.program_file():
        violation()


def _bad_dtype(call: Any, wanted: str, text: str = "") -> Violation:
    given = ", ".join(str(x.dtype) for x in call.tensors)
    text = text or f"Error while lowering: aten::{call.name}: unsupported element type"
    return partial(_DTYPE.refuse, text, cause=f"{call.name} takes {wanted}, and got {given}")


def _shapes(call: Any) -> str:
    return f"{call.name} got tensors of shape {', '.join(str(list(x.shape)) for x in call.tensors)}"


def _bad_shape(call: Any, text: str) -> Violation:
    return partial(_SHAPE.refuse, text, cause=_shapes(call))


def _edge_case(call: Any, text: str, fix: str) -> Violation:
    return partial(_EDGE_CASE.tolerate, text, cause=f"{_shapes(call)}, which only PyTorch takes", fix=fix)


# Dtypes


@_rule(
    """
    abs acos acosh addbmm addmv asinh atan atan2 atanh avg_pool2d avg_pool3d ceil cos cosh erf exp expm1 floor
    fmod gcd hardshrink hardsigmoid hardswish isin isnan lcm lerp pow reciprocal remainder round rsqrt sigmoid
    sin sinh sqrt tan tanh trunc upsample_bilinear2d vdot _adaptive_avg_pool3d bitwise_left_shift
    bitwise_right_shift
    """
)
def _not_all_bool(call: Any) -> Violation | None:
    has_number = any(type(call.get(name)) in (int, float) for name in ("self", "other", "exponent"))
    is_bool = all(x.dtype == torch.bool for x in call.tensors)
    return _bad_dtype(call, "no bool tensors") if is_bool and not has_number else None


@_rule("sub rsub")
def _no_bool_in_subtraction(call: Any) -> Violation | None:
    if not any(type(x) is bool or getattr(x, "dtype", None) == torch.bool for x in (call.self, call.other)):
        return None
    text = "Subtraction, the `-` operator, with a bool tensor is not supported"
    fix = "To invert a mask, use ~mask. Otherwise convert it first, with .float() or .long()."
    return partial(_DTYPE.refuse, text, cause="an operand of the subtraction is a bool", fix=fix)


@_rule(
    """
    _batch_norm_with_update _linalg_eigh _log_softmax _native_batch_norm_legit _safe_softmax _softmax
    binary_cross_entropy celu cholesky cholesky_inverse cholesky_solve erfc erfinv frac gelu glu huber_loss
    linalg_householder_product linalg_lu linalg_lu_factor_ex linalg_solve_triangular log_sigmoid_forward
    logcumsumexp logsumexp mish multinomial native_batch_norm normal ormqr rrelu_with_noise silu
    soft_margin_loss softplus std std_mean triangular_solve var var_mean
    """
)
def _float_input(call: Any) -> Violation | None:
    dtype = call.get("dtype") or call.tensors[0].dtype
    return None if dtype.is_floating_point or dtype.is_complex else _bad_dtype(call, "floats")


@_rule("hypot logaddexp logaddexp2 nextafter round")
def _some_float(call: Any) -> Violation | None:
    is_plain_round = call.name.startswith("round") and call.get("decimals") is None
    is_whole = not any(x.is_floating_point() or x.is_complex() for x in call.tensors)
    return _bad_dtype(call, "floats") if is_whole and not is_plain_round else None


@_rule("bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor gcd lcm")
def _no_float(call: Any) -> Violation | None:
    return _bad_dtype(call, "no floats") if any(x.is_floating_point() for x in call.tensors) else None


@_rule(
    """
    _linalg_det _linalg_solve_ex cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex
    linalg_householder_product linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_pinv
    linalg_qr linalg_solve_triangular ormqr
    """
)
def _no_narrow_float(call: Any) -> Violation | None:
    is_narrow = call.tensors[0].dtype in (torch.bfloat16, torch.float16)
    return _bad_dtype(call, "fp32 or fp64, since it runs on the CPU") if is_narrow else None


@_rule("_index_put_impl addbmm heaviside index_put index_reduce linalg_cross")
def _one_dtype(call: Any) -> Violation | None:
    names = "self", "batch1", "other", "source", "values"
    if len({x.dtype for x in map(call.get, names) if x is not None}) == 1:
        return None
    return _bad_dtype(call, "values of one dtype", "Check failed: the operands have the same scalar type")


@_rule("addmv")
def _matrix_like_vector(call: Any) -> Violation | None:
    return (
        None if call.mat.dtype == call.vec.dtype else _bad_dtype(call, "a matrix and a vector of one dtype")
    )


@_rule("addmm")
def _bias_like_product(call: Any) -> Violation | None:
    """The bias must have the product's dtype, where the device counts fp64 as fp32."""
    product = torch.promote_types(call.mat1.dtype, call.mat2.dtype)
    if (call.beta, call.alpha) != (1, 1):  # It then runs on the CPU.
        is_taken = call.self.dtype == call.mat1.dtype == call.mat2.dtype != torch.bool
    else:
        is_taken = call.self.dtype == product or {call.self.dtype, product} == {torch.float32, torch.float64}
    text = "Seen types of different precisions in add, but mixed precision is disallowed"
    return None if is_taken else _bad_dtype(call, "a bias of the product's dtype", text)


@_rule("index_add index_copy index_fill index_reduce index_select scatter_reduce")
def _index_dtype(call: Any) -> Violation | None:
    runs_on_cpu = call.name.startswith("scatter") and (call.reduce == "mean" or not call.include_self)
    if runs_on_cpu or call.name.startswith(("index_copy", "index_fill")):
        taken: tuple[torch.dtype, ...] = (torch.int64,)
    else:
        taken = torch.int64, torch.int32, *([torch.uint8] if call.name == "index_select" else [])
    if call.index.dtype in taken or not call.index.numel():
        return None
    return _bad_dtype(call, "an int64 index", "Check failed: index->dtype() == at::ScalarType::Long")


@_rule("_index_put_impl index index_put")
def _indices_of_one_dtype(call: Any) -> Violation | None:
    if {torch.int32, torch.int64} <= {x.dtype for x in call.indices if x is not None}:
        return _bad_dtype(
            call, "indices of one dtype", "Cannot concatenate arrays with different element types"
        )
    return None


# Shapes and options


def _dims(call: Any) -> list[int]:
    """Return the call's dimensions that are in range. The lowering refuses the others."""
    dims, rank = call.get("dim"), call.tensors[0].dim()
    return [d for d in ([dims] if isinstance(dims, int) else dims or range(rank)) if -rank <= d < rank]


@_rule("cumprod cumsum logsumexp max min")
def _axis_is_not_empty(call: Any) -> Violation | None:
    if call.get("other") is not None or all(call.self.shape[d] for d in _dims(call)):
        return None
    text = f"{call.name}(): Expected reduction dim to have non-zero size"
    if call.name.startswith(("cum", "logsumexp")):
        return _edge_case(call, text, "Skip the call when the tensor is empty.")
    return _bad_shape(call, text)


@_rule("_log_softmax _softmax flip sort")
def _has_the_axes(call: Any) -> Violation | None:
    """The dimensions must exist. PyTorch raises an IndexError here, or nothing."""
    rank = call.self.dim() or 1
    for dim in call.dims if call.name == "flip" else [call.dim]:
        if not -rank <= dim < rank:
            text = f"Value out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
            return _bad_shape(call, text)
    return None


@_rule("_log_softmax _softmax nll_loss_forward")
def _is_batched(call: Any) -> Violation | None:
    if call.self.dim() > call.name.startswith("nll"):
        return None
    return partial(_UNBATCHED.warn, f"The device may refuse this {call.name}", cause=_shapes(call))


@_rule("arange")
def _range_is_finite(call: Any) -> Violation | None:
    start, end = call.get("start") or 0, call.end
    if math.isfinite(start) and math.isfinite(end):
        return None
    return partial(_SHAPE.refuse, f"unsupported range: {start} -> {end}", cause="a bound is not finite")


@_rule("convolution")
def _convolution_options(call: Any) -> Violation | None:
    faults = {
        "non-positive stride is not supported": min(call.stride) < 1,
        "negative padding is not supported": min(call.padding) < 0,
        "negative output_padding is not supported": min(call.output_padding, default=0) < 0,
        "dilation should be greater than zero": min(call.dilation) < 1,
        "non-positive groups is not supported": call.groups < 1,
        "Only zero batch or zero channel inputs are supported": (
            not call.input.numel() and all(call.input.shape[:2])
        ),
    }
    return next((_bad_shape(call, text) for text, is_so in faults.items() if is_so), None)


@_rule("addmm")
def _bias_is_no_larger(call: Any) -> Violation | None:
    text = "Check failed: input_sizes.size() <= output_sizes.size()"
    return _bad_shape(call, text) if call.self.dim() > 2 else None


@_rule("index_select")
def _index_is_a_vector(call: Any) -> Violation | None:
    return (
        _bad_shape(call, "index_select(): Index is supposed to be a vector") if call.index.dim() > 1 else None
    )


@_rule("embedding gather index_reduce index_select scatter scatter_add scatter_reduce")
def _indexed_axis_is_not_empty(call: Any) -> Violation | None:
    indexed, index = call.tensors[:2]
    dims = [0] if call.name == "embedding" else _dims(call)
    if not index.numel() or not indexed.dim() or all(indexed.shape[d] for d in dims):
        return None
    return _bad_shape(call, "index is out of bounds for a dimension with size 0")


@_rule("_index_put_impl index index_put")
def _indexed_axes_are_not_empty(call: Any) -> Violation | None:
    pairs = zip(call.self.shape, call.indices, strict=False)
    is_selecting = all(index is None or index.numel() for index in call.indices)
    if is_selecting and any(not size and index is not None for size, index in pairs):
        return _bad_shape(call, "index is out of bounds for a dimension with size 0")
    return None


@_rule("_to_sparse _to_sparse_csr quantize_per_channel quantize_per_tensor quantize_per_tensor_dynamic")
def _stays_dense(call: Any) -> Violation | None:
    def refuse() -> None:
        raise no_such_tensor("Sparse" if "sparse" in call.name else "Quantized")

    return refuse


@_rule("multinomial")
def _has_samples(call: Any) -> Violation | None:
    return _bad_shape(call, "Check failed: num_samples > 0") if call.num_samples < 1 else None


@_rule(" ".join(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def _pad_is_not_negative(call: Any) -> Violation | None:
    fix = "Slice the tensor, and then pad it."
    return _edge_case(call, "Check failed: padding >= 0", fix) if min(call.padding, default=0) < 0 else None


@_rule("_cdist_forward clamp_max clamp_min")
def _operands_of_one_rank(call: Any) -> Violation | None:
    if len({x.dim() for x in call.tensors} - {0}) < 2:
        return None
    fix = "Give both the same number of dimensions, with unsqueeze."
    return _edge_case(call, "Check failed: the operands have the same rank", fix)


@_rule("pixel_shuffle")
def _is_a_batch_of_images(call: Any) -> Violation | None:
    text = "Number of channels must be divisible by the square of the upscale factor"
    return None if call.self.dim() == 4 else _edge_case(call, text, "Reshape it to (batch, C, H, W).")


@_rule("masked_scatter")
def _fits_in_the_tensor(call: Any) -> Violation | None:
    if call.source.numel() <= call.self.numel() and call.mask.dim() <= call.self.dim():
        return None
    fix = (
        "Slice the source, and expand the tensor, so that neither the source nor the mask is larger than it."
    )
    return _edge_case(call, "Error while lowering: aten::masked_scatter", fix)


@_rule("repeat")
def _repeats_at_least_once(call: Any) -> Violation | None:
    text = "Concatenate expects at least one argument"
    return _edge_case(call, text, "Make the empty tensor with new_empty.") if 0 in call.repeats else None


@_rule("_euclidean_dist _trilinear affine_grid_generator block_diag linalg_pinv")
@_rule("mvlgamma narrow_copy pixel_unshuffle")
def _lowers_through_functionalization(call: Any) -> Violation | None:
    return partial(warn_without_functionalization, call.name)


def warn_without_functionalization(name: str) -> None:
    """Warn of an operator that needs functionalization. The evidence is a training log.

    A trace is therefore warned of only under `check`.
    """
    is_told = differences.is_checking() or not recording.current()
    if is_told and settings.DISABLE_FUNCTIONALIZATION.get() and sources.program_file():
        cause = "torch-xla lowers it only through functionalization, which is off by default on Neuron"
        _NEEDS_FUNCTIONALIZATION.warn(f"The device may refuse {name}", cause=cause)


# Results

_ELU_GRADIENT = differences.DeviceFault(
    "torch-xla gives `elu`, `selu` and `celu` a wrong gradient for negative inputs, unless they work in "
    "place.",
    "real library",
    fix="Pass inplace=True.",
)


def check_elu_gradient(is_result: bool) -> None:
    if not is_result:
        _ELU_GRADIENT.report(
            "The gradient of this activation may be wrong on the device",
            cause="torch-xla applies the formula for ELU's result to its input",
        )


@_rule("addmm bmm convolution div dot mm mul mv")
def _truncates_floats(call: Any) -> Violation | None:
    first, *others = call.tensors[1:] if call.name.startswith("addmm") else call.tensors
    if call.name in ("mul", "div") or first.is_floating_point() or first.is_complex():
        return None
    divides = call.name == "div_" and call.get("rounding_mode") is None
    if not (divides or type(call.get("other")) is float or any(x.is_floating_point() for x in others)):
        return None
    cause = f"torch-xla gives the result its first operand's dtype, {first.dtype}. PyTorch refuses this call"
    return partial(_TRUNCATED.report, f"The result of {call.name} loses its fraction", cause=cause)


def _in_check(fault: differences.DeviceFault, text: str, cause: str) -> Violation:
    """Report a fault only under `check`, and only in the user's code. Such calls are common."""

    def report() -> None:
        if differences.is_checking() and "-packages" not in sources.program_file():
            fault.report(text, cause=cause)

    return report


@_rule("clamp count_nonzero cumsum remainder where")
def _keeps_a_narrow_dtype(call: Any) -> Violation | None:
    first = call.self
    if not isinstance(first, Tensor) or call.get("dtype") or call.name.endswith("_"):
        return None
    if call.name in ("count_nonzero", "cumsum"):
        is_narrow = first.itemsize <= 2 and (call.name == "count_nonzero" or not first.is_floating_point())
    else:
        others = [call.get(name) for name in ("other", "min", "max")]
        has_float = any(type(x) is float or (torch.is_tensor(x) and x.is_floating_point()) for x in others)
        is_narrow = has_float and not first.is_floating_point()
    text = f"On the device, the result of {call.name} is {first.dtype}, and may be truncated"
    fault = _COUNTED_AS_BOOLS if (call.name, first.dtype) == ("cumsum", torch.bool) else _MISCOMPUTED
    return _in_check(fault, text, "torch-xla does not promote the dtype here") if is_narrow else None


@_rule("_pdist_forward norm")
def _order_is_finite(call: Any) -> Violation | None:
    if not math.isinf(call.get("p") or 0):
        return None
    return _in_check(_WRONG_NORM, "On the device, this norm is 1", "torch-xla takes a root of infinite order")


@_rule("amax amin")
def _names_dimensions(call: Any) -> Violation | None:
    if call.dim or not call.self.dim():
        return None
    text = f"On the device, {call.name} without dim returns its input"
    return _in_check(_NOT_REDUCED, text, "torch-xla reduces over the dimensions named, and none are")


# Checks of what a fragment's cache key leaves out. These run in every call.

OVERFLOW_CHECKED = frozenset(
    getattr(getattr(aten, name), overload or "default")
    for name, _, overload in (
        entry.partition(".")
        for entry in "clamp clamp_ fill_.Scalar full full_like new_full scalar_tensor".split()
    )
)


def check_numbers(args: tuple, kwargs: dict[str, Any]) -> None:
    """Refuse a scalar that overflows the tensor's dtype."""
    for x in args:
        if type(x) in (int, float) and not 0 <= x <= 127:
            like = args[0].dtype if isinstance(args[0], Tensor) else None
            _check_fits(x, kwargs.get("dtype") or like)


def _check_fits(number: float, dtype: torch.dtype | None) -> None:
    try:
        # torch-xla rounds to bf16 from a float, without a check of its own.
        torch.full((2,), number, dtype=torch.float32 if dtype == torch.bfloat16 else dtype, device="cpu")
    except RuntimeError as error:
        if "without overflow" in str(error) and sources.program_file():
            _OVERFLOW.refuse(str(error), cause=f"{number} is outside the range of {dtype}")


def check_masks(tensor: Tensor, indices: Sequence[Tensor | None]) -> None:
    """Check the shapes of masks used as indices, before they are turned into positions."""
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and is_mask and index.shape != tensor.shape[dim : dim + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(tensor.shape)} at index {dim}"
            )
        dim += index.dim() if index is not None and is_mask else 1
