"""NxD checkpoints of format 1 still resume."""

from pathlib import Path

import torch.distributed as dist

import neuronx_distributed as nxd
from golden.make_nxd_checkpoint import known_job, step

CHECKPOINTS = Path(__file__).with_name("nxd_checkpoint_1")


def test_training_goes_on_with_its_momentum():
    try:
        model, optimizer = known_job()
        for tag, found, weight in ((None, "a", 1 - 1 - 1.5 - 1.75), ("b", "b", 1 - 1 - 1.5)):
            assert nxd.load_checkpoint(CHECKPOINTS, tag, model, optimizer) == {"tag": found}
            step(model, optimizer)
            assert model.weight.cpu().unique().item() == weight
    finally:
        nxd.parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
