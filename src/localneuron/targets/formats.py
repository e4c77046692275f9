"""The number formats that the compiler can cast fp32 to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    mantissa_bits: int
    storage: str  # The StableHLO element type that holds it.
    overflows_to_nan: bool = False

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0 ** (2 ** (self.exponent_bits - 1) - 1)


# By their names in `--auto-cast-type`. Neuron's e4m3 ends at 240, where PyTorch's reaches 448.
CAST_FORMATS = {
    "bf16": Format(8, 7, "bf16"),
    "fp16": Format(5, 10, "f16"),
    "tf32": Format(8, 10, "f32"),
    "fp8_e4m3": Format(4, 3, "f8E4M3", overflows_to_nan=True),
}
