import gc

import pytest
import torch

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met


@pytest.fixture(autouse=True)
def clean_device():
    """Nothing is pending from an earlier test, and the counters start at zero."""
    gc.collect()
    xm.mark_step()
    met.clear_all()
    torch.manual_seed(0)
