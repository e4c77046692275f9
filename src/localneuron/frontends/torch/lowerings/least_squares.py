"""The pseudo-inverse and least squares, from the singular value decomposition."""

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.lowerings.matrices import product
from localneuron.frontends.torch.lowerings.registry import aten, decomposes


def _times(x: Tensor, y: Tensor) -> Tensor:
    return wrap(product(read(x), read(y)))


def _default_tolerance(a: Tensor) -> float:
    return torch.finfo(a.dtype).eps * max(a.shape[-2:])


def _reciprocals(values: Tensor, atol: Tensor | float, rtol: Tensor | float) -> Tensor:
    """Zero for the values that count as zero."""
    if not values.shape[-1]:
        return values
    cutoff = (values.abs().amax(-1) * rtol).clamp_min(atol).unsqueeze(-1)
    return torch.where(values.abs() <= cutoff, 0, 1 / values)


@decomposes(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if hermitian:
        values, left = torch.linalg.eigh(a)
        right = left.mT
    else:
        left, values, right = torch.linalg.svd(a, full_matrices=False)
    atol = a.new_zeros(()) if atol is None else atol
    rtol = torch.where(atol > 0, 0, _default_tolerance(a)) if rtol is None else rtol
    return _times(right.mT * _reciprocals(values, atol, rtol).unsqueeze(-2), left.mT)


@decomposes(aten.linalg_lstsq)
def lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    """Every driver gets the solution of least norm. They differ in which other results they fill."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)"
        )
    left, values, right = torch.linalg.svd(a, full_matrices=False)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    if b.dim() != a.dim() or b.shape[-2] != a.shape[-2] or b.dtype != a.dtype:
        raise RuntimeError("torch.linalg.lstsq: input and other must match in dtype, dimensions and size(-2)")
    has_residuals = a.shape[-2] > a.shape[-1] and driver != "gelsy"
    if has_residuals and driver != "gels":
        raise NeedsValuesError  # These give residuals only if every matrix has full rank.
    tolerance = 0 if driver == "gels" else _default_tolerance(a) if rcond is None else rcond
    reciprocals = _reciprocals(values, 0, tolerance)
    solution = _times(right.mT * reciprocals.unsqueeze(-2), _times(left.mT, b))
    return (
        solution.squeeze(-1) if is_vector else solution,
        (_times(a, solution) - b).square().sum(-2) if has_residuals else a.new_empty(0),
        a.new_empty(0, dtype=torch.int64) if driver == "gels" else (reciprocals != 0).sum(-1),
        values if driver in ("gelsd", "gelss") else a.new_empty(0),
    )
