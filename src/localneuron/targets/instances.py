"""The instance types, from AWS's published figures. A new one is one more row of `INSTANCE_TYPES`."""

from dataclasses import dataclass
from enum import Enum

from localneuron.targets.chips import INF1, TARGETS, Chip

TORUS_SIDE = 4

_EFA_INTERFACES = {0: 0, 100: 1, 800: 8, 1600: 16}  # From this many Gbps of network on.


class Topology(Enum):
    """How NeuronLink joins the devices of one instance."""

    SINGLE = "single"
    CHAIN = "chain"
    RING = "ring"
    TORUS = "torus"


@dataclass(frozen=True)
class InstanceType:
    name: str
    target: str | None  # What `neuronx-cc --target` takes. Inf1 has a compiler of its own.
    topology: Topology
    pci_addresses: tuple[str, ...]  # One for each device.
    vcpus: int
    host_memory_gib: int
    network_gbps: int | None  # None, here and below, where AWS's Neuron pages give no figure.
    usd_per_hour: float | None  # The reserved rate in US East (N. Virginia).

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

    def connected_devices(self, device: int) -> tuple[int, ...]:
        """The neighbours of a device, in the order that `neuron-ls` prints."""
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

INSTANCE_TYPES = {
    row.name: row
    for row in (
        InstanceType("inf1.xlarge", None, Topology.SINGLE, _slots(1), 4, 8, 25, 0.110),
        InstanceType("inf1.2xlarge", None, Topology.SINGLE, _slots(1), 8, 16, 25, 0.174),
        InstanceType("inf1.6xlarge", None, Topology.RING, _slots(4), 24, 48, 25, 0.567),
        InstanceType("inf1.24xlarge", None, Topology.RING, _slots(16), 96, 192, 100, 2.269),
        InstanceType("inf2.xlarge", "inf2", Topology.SINGLE, _slots(1), 4, 16, None, 0.328),
        InstanceType("inf2.8xlarge", "inf2", Topology.SINGLE, _slots(1), 32, 128, None, 0.850),
        InstanceType("inf2.24xlarge", "inf2", Topology.CHAIN, _slots(6), 96, 384, None, 2.804),
        InstanceType("inf2.48xlarge", "inf2", Topology.RING, _slots(12), 192, 768, None, 5.608),
        InstanceType("trn1.2xlarge", "trn1", Topology.SINGLE, _slots(1), 8, 32, 25, 0.512),
        InstanceType("trn1.32xlarge", "trn1", Topology.TORUS, _TRN1_PCI, 128, 512, 800, 8.197),
        InstanceType("trn1n.32xlarge", "trn1n", Topology.TORUS, _TRN1_PCI, 128, 512, 1600, None),
        # The manual only names this size. Its figures are a sixteenth of the next one's.
        InstanceType("trn2.3xlarge", "trn2", Topology.SINGLE, _slots(1), 12, 128, None, None),
        InstanceType("trn2.48xlarge", "trn2", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200, None),
        InstanceType("trn2n.48xlarge", "trn2", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200, None),
        InstanceType("trn2u.48xlarge", "trn2", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200, None),
        InstanceType("trn3.48xlarge", "trn3", Topology.TORUS, _TRN2_PCI, 192, 2048, 3200, None),
    )
}


def largest_of(target: str) -> InstanceType:
    """Return the largest instance of a target. A NEFF names only its target, and is assumed to run there."""
    rows = (row for row in INSTANCE_TYPES.values() if (row.target or INF1) == target)
    return max(rows, key=lambda row: row.devices)
