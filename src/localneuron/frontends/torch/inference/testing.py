"""`torch_neuronx.testing`: `assert_close` and `logit_validation`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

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
    """Like `torch.testing.assert_close`, but `rtol` scales the largest magnitude in each expected tensor.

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


DEFAULT_DIVERGENCE_DIFFERENCE_TOLERANCE = 0.001
# For the k highest logits, or for all, the absolute and the relative tolerance.
DEFAULT_TOLERANCE_MAP: dict[int | None, tuple[float, float]] = {
    None: (1e-5, 0.05),
    1000: (1e-5, 0.03),
    50: (1e-5, 0.02),
    5: (1e-5, 0.01),
}
_MOST_LISTED = 20


def _compared(
    expected: Tensor, actual: Tensor, tolerances: Mapping[Any, Any], max_gap: float
) -> dict[str, Any]:
    """Compare one token's logits. Errors are relative to the largest expected one, as in `assert_close`."""
    gap = float(actual.max() - actual[expected.argmax()])
    errors, passed = {}, gap <= max_gap
    for count, (absolute, relative) in tolerances.items():
        top = expected.topk(min(count or len(expected), int(expected.isfinite().sum())))
        error, peak = float((actual[top.indices] - top.values).abs().max()), float(top.values.abs().max())
        errors[count], passed = error / (peak or 1), passed and error <= absolute + relative * peak
    return {"passed": passed, "divergence": gap > 0, "divergence_difference": gap, "error_map": errors}


def logit_validation(
    input_ids: Any,
    generate_fn: Callable[[list[list[int]]], Tensor],
    expected_logits: Tensor,
    tol_map: Mapping[int | None, tuple[float, float]] | None = None,
    divergence_difference_tol: float = DEFAULT_DIVERGENCE_DIFFERENCE_TOLERANCE,
    suppress_passing: bool = True,
    colorize: bool = True,
) -> tuple[bool, list[list[dict[str, Any]]], str]:
    """Compare generated logits with expected ones. Returns (passed, each token's result, a report).

    Logits are [tokens, batch, vocabulary]. Where a greedy token differs, generation starts again from the
    expected ones, so that one near tie does not spoil the rest.
    """
    prompts, expected = torch.as_tensor(input_ids), expected_logits.float()
    tokens, tolerances = expected.argmax(2), DEFAULT_TOLERANCE_MAP | dict(tol_map or {})
    results: list[list[dict[str, Any]]] = [[] for _ in prompts]
    while (done := len(results[0])) < len(expected):
        actual = generate_fn(torch.cat([prompts, tokens[:done].T], 1).tolist()).float()[
            : len(expected) - done
        ]
        if not len(actual) or actual.shape[1:] != expected.shape[1:]:
            raise ValueError(
                f"generate_fn gave logits of {list(actual.shape)}, for {list(expected.shape)} expected"
            )
        for step, logits in enumerate(actual, done):
            for own, wanted, got in zip(results, expected[step], logits, strict=True):
                own.append(_compared(wanted, got, tolerances, divergence_difference_tol))
            if not torch.equal(logits.argmax(1), tokens[step]):
                break
    listed = [
        f"Sequence {row}, token {index}: {'passed' if each['passed'] else 'FAILED'}, with a divergence "
        f"difference of {each['divergence_difference']:.4g} and top-k errors of "
        + ", ".join(f"{count or 'all'}: {error:.4g}" for count, error in each["error_map"].items())
        for row, own in enumerate(results)
        for index, each in enumerate(own)
        if not (suppress_passing and each["passed"])
    ]
    failed = sum(not each["passed"] for own in results for each in own)
    summary = f"{failed} of {tokens.numel()} tokens are outside the tolerances"
    return not failed, results, "\n".join([*listed[: _MOST_LISTED if suppress_passing else None], summary])
