"""The sizes of a NeuronCore's on-chip memories, SBUF and PSUM, and its tile limits."""

from localneuron.targets.chips import PARTITIONS, Engines, KiB

QUADRANT = 32  # Partitions. A tile starts at a multiple of this.
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2 * KiB  # Of each partition, as are the next two.
PSUM_BYTES = PSUM_BANKS * PSUM_BANK_BYTES
RESERVED_SBUF_BYTES = 16 * KiB  # The compiler's own.
STATIONARY_COLUMNS = 128
MOVING_COLUMNS = 512
DMA_ENGINES = 16
GPSIMD_CORES = 8


def first_partitions(count: int) -> range:
    """Return the partitions at which an engine's operand of `count` partitions may start."""
    return range(
        0, PARTITIONS, QUADRANT if count <= QUADRANT else 2 * QUADRANT if count <= 64 else PARTITIONS
    )


def partition_bytes(engines: Engines) -> int:
    """Return the size of one partition of SBUF."""
    return engines.sbuf_bytes // PARTITIONS
