"""The instance types, from AWS's published figures. A new one is one more row of `INSTANCE_TYPES`."""

from dataclasses import dataclass
from enum import Enum

from localneuron.targets.chips import INF1, TARGETS, Chip, GiB

TORUS_SIDE = 4
_VCPUS_OF_TWO_SOCKETS = 96

_EFA_INTERFACES = {0: 0, 100: 1, 800: 8, 1600: 16}  # From this many Gbps of network on.


class Topology(Enum):
    """How NeuronLink joins the devices of one instance."""

    SINGLE = "single"
    CHAIN = "chain"
    RING = "ring"
    TORUS = "torus"
    SWITCH = "switch"  # Each device reaches every other in one step.


@dataclass(frozen=True)
class UltraServer:
    """Instances whose devices NeuronLink joins too, so that collectives among them need no EFA."""

    name: str  # As the driver's `platform/family` gives it.
    instances: int
    link_bytes_per_second: float  # Of each device, to the other instances.


TRN2_ULTRASERVER = UltraServer("trn2_ultraserver", 4, 256e9)
TRN3_GEN1 = UltraServer("trn3_gen1_ultraserver", 4, 2048 * GiB)
TRN3_GEN2 = UltraServer("trn3_gen2_ultraserver", 36, 2048 * GiB)


@dataclass(frozen=True)
class InstanceType:
    name: str
    target: str | None  # What `neuronx-cc --target` takes. Inf1 has a compiler of its own.
    topology: Topology
    pci_addresses: tuple[str, ...]  # One for each device.
    vcpus: int
    host_memory_gib: int
    network_gbps: int | None  # None where AWS's Neuron pages give no figure.
    ultraserver: UltraServer | None = None  # That it can be a part of.
    is_inferred: bool = False  # Its host's figures are a share of a larger system's.

    @property
    def chip(self) -> Chip:
        return TARGETS[self.target or INF1]

    @property
    def devices(self) -> int:
        return len(self.pci_addresses)

    @property
    def physical_cores(self) -> int:
        return self.devices * self.chip.physical_cores

    @property
    def cores(self) -> int:
        """The number of logical NeuronCores, at the default logical core size."""
        return self.physical_cores // self.chip.lnc_sizes[0]

    @property
    def tensor_parallel_degrees(self) -> tuple[int, ...]:
        """The tensor-parallel degrees at which the runtime is known to serve a model."""
        return tuple(degree for degree in self.chip.serving_degrees if degree <= self.cores)

    @property
    def efa_interfaces(self) -> int:
        return max(count for gbps, count in _EFA_INTERFACES.items() if gbps <= (self.network_gbps or 0))

    @property
    def joins_other_instances(self) -> bool:
        """Whether collectives can span several instances of this type."""
        return self.topology in (Topology.TORUS, Topology.SWITCH)

    @property
    def _numa_nodes(self) -> int:
        return 2 if self.devices > 1 and self.vcpus >= _VCPUS_OF_TWO_SOCKETS else 1

    def numa_node(self, device: int) -> int:
        """The NUMA node of a device. The first node has the lower half of the PCI addresses."""
        place = sorted(self.pci_addresses).index(self.pci_addresses[device])
        return place * self._numa_nodes // self.devices

    def cpu_affinity(self, device: int) -> str:
        """The CPUs of a device's NUMA node. Linux numbers every core's first thread before any second one."""
        if self._numa_nodes == 1:
            return f"0-{self.vcpus - 1}"
        count = self.vcpus // 4
        firsts = (count * (self.numa_node(device) + offset) for offset in (0, 2))
        return ",".join(f"{first}-{first + count - 1}" for first in firsts)

    def connected_devices(self, device: int) -> tuple[int, ...]:
        """The neighbours of a device, in the order that `neuron-ls` prints."""
        if self.topology is Topology.SWITCH:
            return tuple(other for other in range(self.devices) if other != device)
        if self.topology is Topology.TORUS:
            row, column = divmod(device, TORUS_SIDE)
            places = ((row - 1, column), (row, column - 1), (row + 1, column), (row, column + 1))
            return tuple(r % TORUS_SIDE * TORUS_SIDE + c % TORUS_SIDE for r, c in places)
        if self.topology is Topology.RING:
            return (device - 1) % self.devices, (device + 1) % self.devices
        return tuple(other for other in (device - 1, device + 1) if 0 <= other < self.devices)


def _slots(devices: int) -> tuple[str, ...]:
    """Make up PCI addresses for sizes that AWS shows no listing of, counting down from Inf1's."""
    return tuple(f"00:{0x1F - device:02x}.0" for device in range(devices))


_TRN1_PCI = (
    *("10:1c.0", "10:1d.0", "a0:1c.0", "a0:1d.0", "20:1b.0", "20:1c.0", "90:1b.0", "90:1c.0"),
    *("20:1d.0", "20:1e.0", "90:1d.0", "90:1e.0", "10:1e.0", "10:1b.0", "a0:1e.0", "a0:1b.0"),
)
_TRN2_PCI = tuple(
    f"{bus:02x}:00.0" for bus in bytes.fromhex("cc b5 b6 cb 6f 58 59 6e 9b 84 85 9a f8 e1 e2 f7")
)
_3XLARGE_PCI = ("33:00.0",)

INSTANCE_TYPES = {
    row.name: row
    for row in (
        InstanceType("inf1.xlarge", None, Topology.SINGLE, _slots(1), 4, 8, 25),
        InstanceType("inf1.2xlarge", None, Topology.SINGLE, _slots(1), 8, 16, 25),
        InstanceType("inf1.6xlarge", None, Topology.RING, _slots(4), 24, 48, 25),
        InstanceType("inf1.24xlarge", None, Topology.RING, _slots(16), 96, 192, 100),
        InstanceType("inf2.xlarge", "inf2", Topology.SINGLE, _slots(1), 4, 16, None),
        InstanceType("inf2.8xlarge", "inf2", Topology.SINGLE, _slots(1), 32, 128, None),
        InstanceType("inf2.24xlarge", "inf2", Topology.CHAIN, _slots(6), 96, 384, None),
        InstanceType("inf2.48xlarge", "inf2", Topology.RING, _slots(12), 192, 768, None),
        InstanceType("trn1.2xlarge", "trn1", Topology.SINGLE, _slots(1), 8, 32, 25),
        InstanceType("trn1.32xlarge", "trn1", Topology.TORUS, _TRN1_PCI, 128, 512, 800),
        InstanceType("trn1n.32xlarge", "trn1n", Topology.TORUS, _TRN1_PCI, 128, 512, 1600),
        InstanceType("trn2.3xlarge", "trn2", Topology.SINGLE, _3XLARGE_PCI, 12, 128, None, is_inferred=True),
        InstanceType("trn2.48xlarge", "trn2", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200),
        InstanceType("trn2n.48xlarge", "trn2", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200),
        InstanceType("trn2u.48xlarge", "trn2", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200, TRN2_ULTRASERVER),
        # The driver gives the names and devices of these. AWS publishes only whole UltraServers' figures.
        InstanceType("trn3.3xlarge", "trn3", Topology.SINGLE, _3XLARGE_PCI, 12, 128, None, is_inferred=True),
        InstanceType("trn3.48xlarge", "trn3", Topology.SWITCH, _TRN2_PCI, 192, 2048, 3200, TRN3_GEN1, True),
        InstanceType("trn3n.48xlarge", "trn3", Topology.SWITCH, _TRN2_PCI, 192, 2048, 3200, TRN3_GEN1, True),
        InstanceType("trn3e.24xlarge", "trn3", Topology.SWITCH, _slots(4), 64, 768, 800, TRN3_GEN2, True),
        InstanceType("trn3en.24xlarge", "trn3", Topology.SWITCH, _slots(4), 64, 768, 800, TRN3_GEN2, True),
    )
}


def largest_of(target: str) -> InstanceType:
    """Return the largest instance of a target. A NEFF names only its target, and is assumed to run there."""
    rows = (row for row in INSTANCE_TYPES.values() if (row.target or INF1) == target)
    return max(rows, key=lambda row: row.devices)
