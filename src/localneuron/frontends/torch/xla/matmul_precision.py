"""`torch_xla.backends`: a TPU's choice of matmul precision, which on Neuron the compiler's flags make."""

from localneuron import differences

_WITHOUT_EFFECT = differences.PossibleRefusal(
    "`torch_xla.backends.set_mat_mul_precision` changes no result. AWS documents only `--auto-cast` for "
    "that.",
    fix="Pass --auto-cast=none in NEURON_CC_FLAGS for fp32 matmuls.",
)
_LEVELS = "default", "high", "highest"
_chosen = {"precision": "default"}


def set_mat_mul_precision(precision: str) -> None:
    if precision not in _LEVELS:
        raise ValueError(f"Invalid precision: {precision}. Must be one of {', '.join(_LEVELS)}.")
    if precision != "default":
        _WITHOUT_EFFECT.warn(
            f"The matmul precision {precision!r} has no effect", cause="it is a setting for TPUs"
        )
    _chosen["precision"] = precision


def get_mat_mul_precision() -> str:
    return _chosen["precision"]
