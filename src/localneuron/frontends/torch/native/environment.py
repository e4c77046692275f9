"""What `torch_neuronx.numa` and `torch_neuronx.collect_env` tell of the machine."""

import platform
from typing import Any

import torch

from localneuron import differences, system
from localneuron.frontends.torch.native import runtime
from localneuron.settings import native_torch as settings

differences.Harmless("`NEURON_NUMA_PIN` pins no thread, since this machine is not the instance.", "manual")


def get_numa_status() -> dict[str, Any]:
    return {
        "numa_pin_enabled": settings.NUMA_PIN.get(),
        "numa_pinned": False,
        "current_affinity": sorted(system.cpus()),
        "topology_available": True,
        "num_devices": len(runtime.current().simulation.instance.visible_devices),
    }


def main() -> None:
    """Print the versions and the simulated instance, for a bug report."""
    state = runtime.current()
    release, instance = state.simulation.release, state.simulation.instance
    facts = {
        "Python version": platform.python_version(),
        "PyTorch version": torch.__version__,
        "torch-neuronx version": release.native_torch_neuronx,
        "neuronx-cc version": release.neuronx_cc,
        "Neuron runtime version": release.runtime,
        "Neuron driver version": release.driver,
        "Instance type": f"{instance.type.name} (simulated by localneuron)",
        "Logical NeuronCores": f"{state.device_count()}, of {instance.lnc_size} physical cores each",
    }
    print("\n".join(f"{name}: {value}" for name, value in facts.items()))
