import gc

import pytest
import torch

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from support import EXACT


@pytest.fixture(autouse=True)
def clean_device(monkeypatch):
    """Matmuls are exact, nothing is pending from an earlier test, and the counters start at zero."""
    monkeypatch.setenv("NEURON_CC_FLAGS", EXACT)
    gc.collect(1)
    xm.mark_step()
    met.clear_all()
    torch.manual_seed(0)
