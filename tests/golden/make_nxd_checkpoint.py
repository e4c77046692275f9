"""Write NxD's checkpoints of a known model: `python make_nxd_checkpoint.py FOLDER`."""

import sys

import torch
import torch.distributed as dist

import neuronx_distributed as nxd


def known_job():
    """One rank, whose weights are all 1."""
    dist.init_process_group("xla", "xla://")
    config = nxd.neuronx_distributed_config(
        optimizer_config={"zero_one_enabled": True, "grad_clipping": False}
    )
    options = {"bias": False, "init_method": torch.nn.init.ones_}
    model = nxd.initialize_parallel_model(config, nxd.parallel_layers.ColumnParallelLinear, 2, 3, **options)
    return model, nxd.initialize_parallel_optimizer(
        config, torch.optim.SGD, model.parameters(), lr=1, momentum=0.5
    )


def step(model, optimizer):
    model.weight.sum().backward()
    optimizer.step()


if __name__ == "__main__":
    job = known_job()
    for tag in "ba":  # So that the newest is not the last by name.
        step(*job)
        nxd.save_checkpoint(sys.argv[1], tag, *job, user_content={"tag": tag}, use_xser=tag == "a")
