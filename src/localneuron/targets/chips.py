"""The chips and their NeuronCores, from AWS's published figures."""

from dataclasses import dataclass

KiB, MiB, GiB = 2**10, 2**20, 2**30

PARTITIONS = 128  # Rows of SBUF, lanes of the vector and scalar engines, and the tensor engine's side.
# For each physical core. It is set aside even while nobody owns the core, so that taking a core
# never depends on how full its neighbours have made the bank.
FIXED_CODE_BYTES = 96 * MiB


@dataclass(frozen=True)
class Engines:
    """One physical NeuronCore, as the compiler sees it."""

    sbuf_bytes: int
    tensor_hz: float
    vector_hz: float
    scalar_hz: float
    hbm_bytes_per_second: float
    fp8_speedup: int = 1  # Over bf16, on the tensor engine.
    vector_width: int = 1  # Elements of each partition that the vector engine takes in a cycle.


@dataclass(frozen=True)
class Chip:
    name: str
    core_version: int
    physical_cores: int
    memory_bytes: int
    memory_banks: int  # Cores on one bank draw on the same memory.
    lnc_sizes: tuple[int, ...]  # Physical cores in a logical one; the default comes first.
    engines: Engines
    link_bytes_per_second: float  # Of each of its NeuronLinks.

    @property
    def bank_bytes(self) -> int:
        return self.memory_bytes // self.memory_banks

    @property
    def usable_bytes(self) -> int:
        """What is left of a bank for models and tensors."""
        return self.bank_bytes - FIXED_CODE_BYTES * (self.physical_cores // self.memory_banks)

    @property
    def infinities_become_nan(self) -> bool:
        """The compiler transposes on the tensor engine, where an infinity meets the identity's zeros."""
        return self.core_version == 2


# Of the first generation only the 16 TFLOPS and the bandwidth are published. The rest is assumed.
_V1 = Engines(8 * MiB, 16e12 / (2 * PARTITIONS**2), 1e9, 1e9, 50 * GiB)
_V2 = Engines(24 * MiB, 2.8e9, 1.12e9, 1.4e9, 410 * GiB)
_V3 = Engines(28 * MiB, 2.4e9, 0.96e9, 1.2e9, 362.5e9, fp8_speedup=2, vector_width=2)

INFERENTIA = Chip("Inferentia", 1, 4, 8 * GiB, 1, (1,), _V1, 16 * GiB)
INFERENTIA2 = Chip("Inferentia2", 2, 2, 32 * GiB, 2, (1,), _V2, 96 * GiB)
TRAINIUM = Chip("Trainium", 2, 2, 32 * GiB, 2, (1,), _V2, 96 * GiB)
TRAINIUM2 = Chip("Trainium2", 3, 8, 96 * GiB, 4, (2, 1), _V3, 256e9)

# What a NEFF can be compiled for. `neuron-cc` serves the first, and `neuronx-cc --target` takes the others.
INF1 = "inf1"
TARGETS = {INF1: INFERENTIA, "inf2": INFERENTIA2, "trn1": TRAINIUM, "trn1n": TRAINIUM, "trn2": TRAINIUM2}
