"""The rates and overheads by which a kernel's instructions are timed, for each generation of cores.

`python -m calibration.kernels` fits those that AWS does not publish.
"""

from dataclasses import dataclass, replace

from localneuron.targets.chips import Chip


@dataclass(frozen=True)
class KernelRates:
    """The defaults are the fit's priors."""

    dma_bytes_per_second: float  # Of one DMA engine. Published.
    launch_seconds: float = 10e-6  # To start and drain the engines of a kernel that runs by itself.
    descriptor_seconds: float = 600e-9  # To generate one transfer's descriptors. Published for Trn2.
    run_seconds: float = 20e-9  # The least that a DMA engine takes for one contiguous run of bytes.
    start_cycles: float = 60  # For the vector or scalar engine to reach an operand. Published for Trn1.
    # The least share of HBM's channels that rows reach if they lie a large power of two apart.
    channel_share: float = 1
    transposing_dma: float = 1 / 0.9  # Times a plain transfer. Published for Trn2.
    has_fast_vector_modes: bool = True  # For copies and for 16-bit floats.
    has_fast_scalar_mode: bool = False


_TRN2 = KernelRates(23e9)
RATES = {
    2: KernelRates(
        17e9,
        launch_seconds=6.2e-6,
        descriptor_seconds=800e-9,
        run_seconds=20e-9,
        start_cycles=86,
        channel_share=0.25,
        transposing_dma=3,  # Inferred: the manual says only that it is slower.
        has_fast_vector_modes=False,
    ),
    3: _TRN2,
    4: replace(_TRN2, dma_bytes_per_second=33e9, has_fast_scalar_mode=True),
}


def rates_of(chip: Chip) -> KernelRates:
    return RATES[chip.core_version]
