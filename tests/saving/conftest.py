import pytest
import torch.distributed as dist

from neuronx_distributed.parallel_layers import parallel_state


@pytest.fixture
def alone(monkeypatch):
    """An NxD job of one rank, on the CPU."""
    monkeypatch.setenv("NXD_CPU_MODE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
