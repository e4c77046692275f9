"""A dry run checks a checkpoint by its headers, and needs none."""

import json
import shutil

import safetensors.torch
import torch

from support import ROOT, command

PROGRAM = """
import sys, torch
sys.path.insert(0, sys.argv[1])
from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear
from neuronx_distributed.trace.model_builder import BaseModelInstance, ModelBuilder
from serving.llm import served

def attempt(name, call):
    try:
        call()
        print(f"{name}: passes")
    except Exception as error:
        print(f"{name}: {error}")

for folder in sys.argv[2:]:
    attempt(folder, lambda: served(folder, f"{folder}/out", tp_degree=2))
instance = BaseModelInstance(lambda: ColumnParallelLinear(4, 6, bias=False), {})
builder = ModelBuilder(None, 2, lambda: print("loader called")).add("main", instance, [(torch.ones(1, 4),)])
model = builder.trace().nxd_model
attempt("own shards", lambda: model.initialize(builder.shard_checkpoint()))
attempt("other shards", lambda: model.initialize([{"weight": torch.ones(2, 4)}] * 3))
attempt("resharded", lambda: served(sys.argv[2], "old", tp_degree=2, save_sharded_checkpoint=True))
"""
MISFIT = "The checkpoint does not fit the model at layers.0.mlp"
CASES = {
    "whole": ({}, "passes"),
    "pointer": ({"intermediate_size": 3}, "passes"),
    "narrower": ({"intermediate_size": 3}, MISFIT),
    "pickled": ({"intermediate_size": 3}, MISFIT),
    "deeper": ({"num_hidden_layers": 2}, "Missing weight tensor with key layers.1"),
}


def test_a_checkpoint_that_is_there_must_fit(checkpoint, tmp_path):
    _, source = checkpoint(num_hidden_layers=1, intermediate_size=501)  # Too large for a dry run to read.
    for name, (changes, _) in CASES.items():
        config = shutil.copytree(source, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    (tmp_path / "pointer/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    replaced = tmp_path / "pickled/model.safetensors"
    torch.save(safetensors.torch.load_file(replaced), replaced.with_name("pytorch_model.bin"))
    replaced.unlink()
    (tmp_path / "old/weights").mkdir(parents=True)  # A real run would replace these shards.
    for rank in range(2):
        shard = tmp_path / f"old/weights/tp{rank}_sharded_checkpoint.safetensors"
        safetensors.torch.save_file({"weight": torch.ones(1)}, shard)
    folders = [tmp_path / name for name in CASES]
    done = command("python", "-c", PROGRAM, ROOT / "tests", *folders, cwd=tmp_path, LOCALNEURON_DRY="1")
    for name, (_, outcome) in CASES.items():
        assert f"{name}: {outcome}" in done.stdout, done.stdout + done.stderr
    assert "own shards: passes" in done.stdout and "for 3 ranks, not 2" in done.stdout
    assert "resharded: passes" in done.stdout and "loader called" not in done.stdout
