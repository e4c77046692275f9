"""`torch_neuronx.testing.assert_close`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# PyTorch's documented defaults, as (rtol, atol). Other types must match exactly.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex64: (1.3e-6, 1e-5),
    torch.complex128: (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    msg: str | Callable[[str], str] | None = None,
    **checks: bool,
) -> None:
    """As `torch.testing.assert_close`, but `rtol` scales the largest magnitude in each expected tensor.

    That is, |actual - expected| <= atol + rtol * max(|expected|), where the maximum is over finite values.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError("Both 'rtol' and 'atol' must be either specified or omitted")

    def compare(actual: Any, expected: Any, path: str) -> None:
        __tracebackhide__ = True
        keys = _keys(expected)
        if keys is not None and keys == _keys(actual):
            for key in keys if isinstance(keys, range) else expected:
                compare(actual[key], expected[key], f"{path}[{key!r}]")
            return
        bound, how = _bound(actual, expected, rtol, atol) if keys is None else (0.0, "")

        def message(text: str) -> str:
            text += f"\n{how}" + (f"\nThe failure occurred for item {path}" if path else "")
            return msg(text) if callable(msg) else msg or text

        torch.testing.assert_close(actual, expected, rtol=0, atol=bound, msg=message, **checks)

    compare(actual, expected, "")


def _keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return set(value)
    return range(len(value)) if isinstance(value, Sequence) and not isinstance(value, str) else None


def _bound(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> tuple[float, str]:
    try:
        tensors = [
            torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None) for x in (actual, expected)
        ]
    except (TypeError, ValueError, RuntimeError):
        return 0.0, ""  # PyTorch compares such values, or says that it cannot.
    if rtol is None or atol is None:
        rtol, atol = max(_TOLERANCES.get(x.dtype, (0.0, 0.0)) for x in tensors)
    reference = tensors[1].detach().cpu()
    magnitudes = (reference if reference.is_complex() else reference.double()).abs().nan_to_num(0, 0, 0)
    largest = float(magnitudes.max()) if magnitudes.numel() else 0.0
    return (
        atol + rtol * largest,
        f"Allowed: atol {atol} + rtol {rtol} * the largest expected magnitude, {largest}",
    )
