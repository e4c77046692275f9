"""Data-parallel replicas under stochastic rounding."""

import pytest
import torch

from distributed.launch import forked, succeeded


def test_they_stay_equal_whatever_else_one_of_them_computes(tmp_path):
    succeeded(forked(2, "rounded_replicas.py", tmp_path, NEURON_RT_STOCHASTIC_ROUNDING_EN="1"))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second) and len(first.unique()) > 2
    assert float(1 - first.float().mean()) == pytest.approx(3 * 2**-10, rel=0.15)
