"""The calls at which the `neuron` backend breaks a graph, so that they run in eager mode."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import private

differences.Matched(
    "`torch.compile` breaks the graph at `sort` and `argsort` of more than 16,384 elements, at `topk` with k "
    "of 16,384 or more, and at `grouped_mm`.",
    "manual",
)
differences.Matched(
    "It also breaks at operators with no lowering. AWS has no fixed list, so ours holds matrix "
    "factorizations, Fourier transforms, order statistics, histograms, some special functions and "
    "distributions, and custom operators other than those of `nki_op`."
)

SORT_LIMIT = 16_384
NO_LOWERING = "Neuron has no lowering for this op."

_UNLOWERED = frozenset(
    """
    kthvalue median nanmedian mode quantile nanquantile unique unique_consecutive bincount histogram
    histogramdd igamma igammac lgamma digamma polygamma mvlgamma i0 poisson binomial stft istft
    special_gammainc special_gammaincc special_gammaln special_digamma special_psi special_polygamma
    special_i0
    cholesky cholesky_inverse cholesky_solve geqrf ormqr orgqr qr svd pinverse inverse det logdet slogdet
    matrix_exp triangular_solve lu_solve lu_unpack linalg_cholesky linalg_cholesky_ex linalg_det linalg_eig
    linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex
    linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor
    linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_matrix_rank linalg_pinv linalg_qr
    linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals
    """.split()
)
_NOT_TRANSFORMS = "fft_fftshift", "fft_ifftshift", "fft_fftfreq", "fft_rfftfreq"
_PYTORCHS_NAMESPACES = "aten prims profiler c10d _c10d_functional _c10d_functional_autograd _dtensor".split()

nki_operators: set[str] = set()  # The names that `nki_op` has defined. They are compiled with their graph.


def _long_sort(input: Any = None, dim: Any = -1, *_: Any, **__: Any) -> str:
    is_known = isinstance(input, Tensor) and isinstance(dim, int) and -input.dim() <= dim < input.dim()
    is_long = is_known and isinstance(size := input.shape[dim], int) and size > SORT_LIMIT
    return f"The sorted dimension has more than {SORT_LIMIT} elements." if is_long else ""


def _large_k(input: Any = None, k: Any = None, *_: Any, **__: Any) -> str:
    return f"k is {SORT_LIMIT} or more." if isinstance(k, int) and k >= SORT_LIMIT else ""


_CONDITIONS: dict[str, Callable[..., str]] = {
    "sort": _long_sort,
    "argsort": _long_sort,
    "msort": lambda input=None, **_: _long_sort(input, 0),
    "topk": _large_k,
    "grouped_mm": lambda *_, **__: "grouped_mm runs only in eager mode.",
    "_grouped_mm": lambda *_, **__: "grouped_mm runs only in eager mode.",
}


def _is_custom(op: Any) -> bool:
    name = private.schema(op).name
    is_foreign = op.namespace not in _PYTORCHS_NAMESPACES and name not in nki_operators
    return is_foreign and not private.has_kernel(op.name(), "CompositeImplicitAutograd")


def name_of(function: Any) -> str:
    if isinstance(function, private.Op):
        return function.overloadpacket.__name__
    return getattr(function, "__name__", "")


def condition_of(function: Any) -> Callable[..., str] | None:
    """Return what gives the reason to break at a call of a function or a tensor's method, if any may."""
    name = function if isinstance(function, str) else name_of(function)
    if isinstance(function, private.OpPacket):
        function = getattr(function, function.overloads()[0])
    is_transform = name.startswith("fft_") and name not in _NOT_TRANSFORMS
    is_custom = isinstance(function, private.Op) and function.namespace != "aten" and _is_custom(function)
    if is_transform or is_custom or name.removesuffix("_") in _UNLOWERED:
        return lambda *_, **__: NO_LOWERING
    return _CONDITIONS.get(name)
