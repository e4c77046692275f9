"""Write the shards of a known model: `NEURONCORE_NUM_DEVICES=2 python make_sharded.py FOLDER`."""

import sys

import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel


def known_model():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    for number, parameter in enumerate(model.parameters()):
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) + 100.0 * number
    return model


def work(rank, folder):
    model = known_model()
    model[0] = XlaFullyShardedDataParallel(model[0], flatten_parameters=True, _shard_size_multiple=4)
    model = XlaFullyShardedDataParallel(model, shard_param_on_dim_0=True)
    saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(saved, f"{folder}/rank-{rank}.pth", master_only=False)


if __name__ == "__main__":
    torch_xla.launch(work, (sys.argv[1],))
