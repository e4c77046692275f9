"""Two ranks save into a folder and a bucket, and load again. In a real run, one then finds its disk full."""

import os
import resource
import sys

import torch
import torch.distributed as dist

import neuronx_distributed as nxd
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend


def main(rank):
    dist.init_process_group("xla", init_method="xla://")
    nxd.parallel_state.initialize_model_parallel(2)
    is_dry, state = os.getenv("LOCALNEURON_DRY") == "1", {"w": torch.full((1000,), rank + 1.0).to("xla") * 2}
    expected = 0 if is_dry else 2 * (rank + 1)
    for place in sys.argv[1:]:
        nxd.save_checkpoint(place, "dry" if is_dry else "real", state, num_kept_ckpts=1)
        nxd.load_checkpoint(place, model=(loaded := {}))
        assert loaded["w"][0] == expected
    xm.save(state, "master.pt")
    xm.rendezvous("saved")
    assert torch.load("master.pt")["w"][0] == (0 if is_dry else 2)
    if not is_dry:
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            nxd.save_checkpoint(sys.argv[1], "real", {"w": torch.zeros(1000)})
        except RuntimeError as error:
            assert "the disk is full" in str(error)
        nxd.load_checkpoint(sys.argv[1], model=(loaded := {}))
        assert loaded["w"][0] == expected
    print(f"rank {rank} ended", flush=True)


if __name__ == "__main__":
    torch_xla.launch(main)
