import subprocess
import sys

import pytest

from localneuron import settings
from localneuron.errors import SettingError
from localneuron.simulations import current_simulation
from localneuron.targets.instances import INSTANCE_TYPES


@pytest.mark.parametrize(
    ("name", "target", "devices", "core_count", "device_gib"),
    [
        ("inf1.xlarge", None, 1, 4, 8),
        ("inf1.2xlarge", None, 1, 4, 8),
        ("inf1.6xlarge", None, 4, 16, 32),
        ("inf1.24xlarge", None, 16, 64, 128),
        ("inf2.xlarge", "inf2", 1, 2, 32),
        ("inf2.8xlarge", "inf2", 1, 2, 32),
        ("inf2.24xlarge", "inf2", 6, 12, 192),
        ("inf2.48xlarge", "inf2", 12, 24, 384),
        ("trn1.2xlarge", "trn1", 1, 2, 32),
        ("trn1.32xlarge", "trn1", 16, 32, 512),
        ("trn1n.32xlarge", "trn1n", 16, 32, 512),
        ("trn2.48xlarge", "trn2", 16, 64, 1536),
        ("trn2u.48xlarge", "trn2", 16, 64, 1536),
        ("trn3.3xlarge", "trn3", 1, 4, 144),
        ("trn3.48xlarge", "trn3", 16, 64, 2304),
        ("trn3e.24xlarge", "trn3", 4, 16, 576),
    ],
)
def test_published_sizes(env, home, name, target, devices, core_count, device_gib):
    env(LOCALNEURON_INSTANCE=name, LOCALNEURON_RELEASE="latest" if target == "trn3" else "")
    found = current_simulation().instance.type
    assert (found.target, found.devices, len(current_simulation().instance.visible_cores)) == (
        target,
        devices,
        core_count,
    )
    assert found.devices * found.chip.memory_bytes == device_gib * 2**30
    assert not home.exists()


@pytest.mark.parametrize("row", INSTANCE_TYPES.values(), ids=INSTANCE_TYPES)
def test_links_run_both_ways_and_addresses_differ(row):
    links = {(device, other) for device in range(row.devices) for other in row.connected_devices(device)}
    assert links == {(other, device) for device, other in links if other != device}
    assert len(set(row.pci_addresses)) == row.devices


@pytest.mark.parametrize(
    ("name", "chips", "vcpus", "host_gib", "device_gib", "hbm_tb"),
    [
        ("trn2u.48xlarge", 64, 768, 8192, 6144, 185.6),
        ("trn3.48xlarge", 64, 768, 8192, 9216, 313.6),
        ("trn3e.24xlarge", 144, 2304, 27648, 20736, 705.6),
    ],
)
def test_instances_add_up_to_the_published_ultraservers(name, chips, vcpus, host_gib, device_gib, hbm_tb):
    row = INSTANCE_TYPES[name]
    count, chip = row.ultraserver.instances, row.chip
    assert (count * row.devices, count * row.vcpus, count * row.host_memory_gib) == (chips, vcpus, host_gib)
    assert chips * chip.memory_bytes == device_gib * 2**30
    assert count * row.physical_cores * chip.engines.hbm_bytes_per_second == pytest.approx(hbm_tb * 1e12)


def test_a_core_has_the_published_peaks():
    v3, v4 = (INSTANCE_TYPES[name].chip.engines for name in ("trn2.48xlarge", "trn3.48xlarge"))
    peaks = v3.flops, v3.flops * v3.fp8_speedup, v3.flops * v3.sparse_speedup, v4.flops * v4.mx_speedup
    assert peaks == pytest.approx((79e12, 158e12, 316e12, 315e12), rel=0.01)


def test_the_ends_of_a_ring_meet_and_those_of_a_chain_do_not():
    assert INSTANCE_TYPES["inf2.48xlarge"].connected_devices(0) == (11, 1)
    assert INSTANCE_TYPES["inf2.24xlarge"].connected_devices(0) == (1,)


def test_an_unknown_instance_lists_the_known_ones(env):
    env(LOCALNEURON_INSTANCE="p4d.24xlarge")
    with pytest.raises(SettingError, match=r"(?s)LOCALNEURON_INSTANCE.*inf1\.xlarge.*trn2\.48xlarge"):
        current_simulation()


def test_only_trn2_has_logical_cores(env):
    env(NEURON_LOGICAL_NC_CONFIG=2)
    assert current_simulation().instance.lnc_size == 1
    env(LOCALNEURON_INSTANCE="trn2.48xlarge", NEURON_LOGICAL_NC_CONFIG=1)
    assert len(current_simulation().instance.visible_cores) == 128
    env(NEURON_LOGICAL_NC_CONFIG=3)
    with pytest.raises(SettingError, match="NEURON_LOGICAL_NC_CONFIG to 1 or 2"):
        current_simulation()


def test_each_setting_is_declared_once():
    names = [setting.name for setting in settings.declared()]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_named(env, value):
    env(NEURON_RT_EXEC_TIMEOUT=value)
    with pytest.raises(SettingError, match="NEURON_RT_EXEC_TIMEOUT to a number of seconds"):
        settings.RT_EXEC_TIMEOUT.get()


def test_the_instance_loads_no_numerical_library():
    script = (
        "import sys, localneuron.device.ledger, localneuron.cli.neuron_ls, localneuron.cli.run\n"
        "print(sorted({'numpy', 'torch', 'jax', 'jaxlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
