"""FSDP shards of format 1 still join into their model."""

import shutil
from pathlib import Path

import pytest
import torch

from golden.make_sharded import known_model
from support import command
from torch_xla.distributed.fsdp import consolidate_sharded_model_checkpoints

SHARDS = Path(__file__).with_name("sharded_1")


def test_the_command_joins_them(tmp_path):
    module, path = "torch_xla.distributed.fsdp.consolidate_sharded_ckpts", tmp_path / "whole.pth"
    result = command("python", "-m", module, f"--ckpt_prefix={SHARDS}/rank", f"--save_path={path}")
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(torch.load(path)["model"], known_model().state_dict())


def test_a_missing_rank_is_named(tmp_path):
    shutil.copy(SHARDS / "rank-1.pth", tmp_path)
    with pytest.raises(ValueError, match=r"each of 2 ranks, got the ranks \[1\]"):
        consolidate_sharded_model_checkpoints(f"{tmp_path}/rank")
