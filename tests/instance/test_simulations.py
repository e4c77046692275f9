"""A process has one simulation at a time, and can have several one after the other."""

import pytest
import torch

import torch_neuronx
import torch_xla.core.xla_model as xm
from localneuron.device.instance import Instance
from localneuron.device.simulation import Simulation
from localneuron.simulations import current_simulation, using
from localneuron.targets.instances import INSTANCE_TYPES
from localneuron.targets.releases import RELEASES


def test_two_instances_train_and_serve_one_after_the_other(env):
    kinds, simulations = [], []
    for name in ("inf2.xlarge", "trn2.48xlarge"):
        env(LOCALNEURON_INSTANCE=name)
        traced = torch_neuronx.trace(lambda x: x + 2, torch.zeros(2))
        assert traced(torch.ones(2)).tolist() == [3, 3]
        assert (torch.ones(2).to(xm.xla_device()) * 5).tolist() == [5, 5]
        kinds.append((xm.xla_device_kind(), len(current_simulation().cores.held)))
        simulations.append(current_simulation())
    assert kinds == [("NC_v2", 2), ("NC_v3d", 64)]
    assert simulations[0].cores.held == ()


def test_a_model_moves_on_to_the_next_simulation_if_its_chip_is_there(env):
    env(LOCALNEURON_INSTANCE="inf2.xlarge")
    traced = torch_neuronx.trace(lambda x: x + 2, torch.zeros(2))
    traced(torch.ones(2))
    env(LOCALNEURON_INSTANCE="trn2.48xlarge")
    current_simulation()
    with pytest.raises(RuntimeError, match="NEFF arch: v2, instance arch: v3"):
        traced(torch.ones(2))
    env(LOCALNEURON_INSTANCE="trn1.2xlarge")
    assert traced(torch.ones(2)).tolist() == [3, 3]


def test_a_simulation_for_a_block_leaves_the_processs_own_alone(env):
    own = current_simulation()
    held = own.acquire_cores()
    with using(Simulation(Instance(INSTANCE_TYPES["trn2.3xlarge"]), RELEASES["2.24"])) as other:
        assert xm.xla_device_kind() == "NC_v3d" and other.acquire_cores()
    assert current_simulation() is own and own.cores.held == held and not other.cores.held
