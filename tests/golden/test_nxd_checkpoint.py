"""NxD checkpoints of every format still resume."""

from pathlib import Path

import pytest
import torch.distributed as dist

import neuronx_distributed as nxd
from golden.make_nxd_checkpoint import known_job, step


@pytest.mark.parametrize("version", [1, 2, 3])
def test_training_goes_on_with_its_momentum(version):
    checkpoints = Path(__file__).with_name(f"nxd_checkpoint_{version}")
    try:
        model, optimizer = known_job()
        for tag, found, weight in ((None, "a", 1 - 1 - 1.5 - 1.75), ("b", "b", 1 - 1 - 1.5)):
            assert nxd.load_checkpoint(checkpoints, tag, model, optimizer) == {"tag": found}
            step(model, optimizer)
            assert model.weight.cpu().unique().item() == weight
    finally:
        nxd.parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
