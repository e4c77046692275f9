"""The chips, their NeuronCores and what each can do, from AWS's published figures.

A new chip is one more `Chip` in `CHIPS`. Code elsewhere asks a chip for a capability, and never compares its
name or version.
"""

from dataclasses import dataclass, replace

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
    mx_speedup: int = 1  # Of MXFP8 and MXFP4 over bf16, on a chip that has them.
    sparse_speedup: int = 1  # At best, with structured sparsity.

    @property
    def flops(self) -> float:
        """The tensor engine's peak for dense bf16, in operations per second."""
        return 2 * PARTITIONS**2 * self.tensor_hz


@dataclass(frozen=True, kw_only=True)
class Chip:
    name: str
    targets: tuple[str, ...]  # What the compiler calls it. The first is also its instances' family.
    core_version: int  # These three are what the tools print.
    device_version: int
    driver_name: str
    physical_cores: int
    memory_bytes: int
    memory_banks: int  # Cores on one bank draw on the same memory.
    engines: Engines
    link_bytes_per_second: float  # Of each of its NeuronLinks.
    lnc_sizes: tuple[int, ...] = (1,)  # Physical cores in a logical one; the default comes first.
    exec_timeout_seconds: int = 600  # For one execution, when `NEURON_RT_EXEC_TIMEOUT` is unset.
    serving_degrees: tuple[int, ...] = ()  # Tensor-parallel degrees at which the runtime is known to serve.
    training_degrees: tuple[int, ...] = ()  # Likewise for training. Without any, the chip does not train.
    uses_neuron_cc: bool = False  # The first compiler, with its own frameworks, in place of neuronx-cc.
    # The compiler transposes on the tensor engine, where an infinity meets the identity's zeros.
    infinities_become_nan: bool = False
    keeps_numerical_errors: bool = False  # After one NaN, a core's later executions fail too.
    runs_custom_operators: bool = False  # Those written in C++.
    interleaves_groups_of_four: bool = False  # NxD spreads 4 tensor-parallel ranks over the instance.
    replicates_kv_heads_adjacently: bool = False  # In NxD: K0 K0 K1 K1, not K0 K1 K0 K1.
    has_gen3_instructions: bool = False  # Those that NKI allows from `nc_version.gen3` on.
    has_variable_size_collectives: bool = False  # In the releases that have them.
    has_mx: bool = False  # The microscaling formats, and the rest that NKI allows from `nc_version.gen4` on.
    runs_native_torch: bool = False  # In the releases that have that stack.
    has_documented_layouts: bool = True  # The manual gives the worker counts and device sets of every size.
    has_published_rates: bool = True  # Of its engines.

    def runs_neffs_of(self, other: "Chip") -> bool:
        return self.core_version == other.core_version

    @property
    def bank_bytes(self) -> int:
        return self.memory_bytes // self.memory_banks

    @property
    def usable_bytes(self) -> int:
        """What is left of a bank for models and tensors."""
        return self.bank_bytes - FIXED_CODE_BYTES * (self.physical_cores // self.memory_banks)


INFERENTIA = Chip(
    name="Inferentia",
    targets=("inf1",),
    core_version=1,
    device_version=1,
    driver_name="Inferentia",
    physical_cores=4,
    memory_bytes=8 * GiB,
    memory_banks=1,
    # Only the 16 TFLOPS and the bandwidth are published. The rest is assumed.
    engines=Engines(8 * MiB, 16e12 / (2 * PARTITIONS**2), 1e9, 1e9, 50 * GiB),
    link_bytes_per_second=16 * GiB,
    exec_timeout_seconds=30,
    uses_neuron_cc=True,
    has_published_rates=False,
)
TRAINIUM = Chip(
    name="Trainium",
    targets=("trn1", "trn1n"),
    core_version=2,
    device_version=2,
    driver_name="Trainium1",
    physical_cores=2,
    memory_bytes=32 * GiB,
    memory_banks=2,
    engines=Engines(24 * MiB, 2.8e9, 1.12e9, 1.4e9, 410 * GiB),
    link_bytes_per_second=96 * GiB,
    serving_degrees=(1, 2, 8, 16, 32),
    training_degrees=(1, 2, 8, 32),
    interleaves_groups_of_four=True,
    infinities_become_nan=True,
    keeps_numerical_errors=True,
    runs_custom_operators=True,
)
INFERENTIA2 = replace(
    TRAINIUM,
    name="Inferentia2",
    targets=("inf2",),
    device_version=3,
    driver_name="Inferentia2",
    serving_degrees=(1, 2, 4, 8, 12, 16, 24),
    training_degrees=(),
)
TRAINIUM2 = Chip(
    name="Trainium2",
    targets=("trn2",),
    core_version=3,
    device_version=4,
    driver_name="Trainium2",
    physical_cores=8,
    memory_bytes=96 * GiB,
    memory_banks=4,
    engines=Engines(28 * MiB, 2.4e9, 0.96e9, 1.2e9, 362.5e9, fp8_speedup=2, vector_width=2, sparse_speedup=4),
    link_bytes_per_second=256e9,
    lnc_sizes=(2, 1),
    serving_degrees=(1, 2, 4, 8, 16, 32, 64),
    training_degrees=(1, 2, 4, 8, 16, 32, 64),
    replicates_kv_heads_adjacently=True,
    has_gen3_instructions=True,
    has_variable_size_collectives=True,
    runs_native_torch=True,
    has_documented_layouts=False,
)
TRAINIUM3 = replace(
    TRAINIUM2,
    name="Trainium3",
    targets=("trn3",),
    core_version=4,
    device_version=5,  # Inferred: no page shows what the tools print for it.
    driver_name="Trainium3",
    memory_bytes=144 * GiB,
    engines=replace(
        TRAINIUM2.engines, sbuf_bytes=32 * MiB, vector_hz=1.2e9, hbm_bytes_per_second=612.5e9, mx_speedup=4
    ),
    link_bytes_per_second=512 * GiB,  # A quarter of what a chip has to its switch.
    has_mx=True,
)

CHIPS = (INFERENTIA, INFERENTIA2, TRAINIUM, TRAINIUM2, TRAINIUM3)
TARGETS = {target: chip for chip in CHIPS for target in chip.targets}
INF1 = INFERENTIA.targets[0]  # The one target of `neuron-cc`.
INF1_STAND_IN = INFERENTIA2.targets[0]  # Where `neuronx-cc`'s code serves Inf1, it takes this target.
