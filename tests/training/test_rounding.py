"""Stochastic rounding, and the variables that hold fp32 tensors as bf16."""

import pytest
import torch

import torch_xla.core.xla_model as xm
from support import counted, python

pytestmark = pytest.mark.filterwarnings("ignore:XLA_.*_BF16 will be deprecated")

SMALL_STEPS = """
    import os, torch, torch_xla.core.xla_model as xm, torch_xla.debug.metrics as met
    for enabled, seed in ("00", "10", "17"):
        os.environ.update(NEURON_RT_STOCHASTIC_ROUNDING_EN=enabled, NEURON_RT_STOCHASTIC_ROUNDING_SEED=seed)
        total = torch.tensor(1024.0).half().to(xm.xla_device())
        for _ in range(2048):
            total = total + 0.5
            xm.mark_step()
        print("total", total.item(), met.metric_data("CompileTime")[0])
"""


@pytest.mark.exhaustive
def test_small_steps_add_up_only_when_rounded_stochastically():
    first, second = (
        [line.split()[1:] for line in python(SMALL_STEPS).splitlines() if line.startswith("total")]
        for _ in range(2)
    )
    assert first == second
    (nearest, *stochastic), compiles = zip(*((float(total), n) for total, n in first), strict=True)
    assert nearest == 1024
    assert stochastic == pytest.approx([2048, 2048], abs=100)
    assert stochastic[0] != stochastic[1]
    assert compiles == ("1", "1", "1")


@pytest.mark.parametrize(
    ("dtype", "spacing"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10), (torch.float8_e5m2, 2**-2)]
)
def test_each_format_rounds_without_bias_and_keeps_special_values(dtype, spacing, monkeypatch):
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
    all_bits_set = torch.tensor([-1, 2**31 - 1], dtype=torch.int32).view(torch.float32)
    special = torch.cat([torch.tensor([torch.inf, -torch.inf, 0, -1.5]), all_bits_set])
    values = torch.cat([special, torch.full((40_000,), -1 - 0.3 * spacing)])
    rounded = values.to("xla").to(dtype).float().cpu()
    torch.testing.assert_close(rounded[:6], special, rtol=0, atol=0, equal_nan=True)
    went_up = (-1 - rounded[6:]) / spacing
    assert went_up.unique().tolist() == [0, 1]
    assert went_up.mean().item() == pytest.approx(0.3, abs=0.01)
    assert (went_up[1:] * went_up[:-1]).mean().item() == pytest.approx(0.09, abs=0.01)


@pytest.mark.parametrize(
    ("variable", "double_as"), [("XLA_USE_BF16", torch.bfloat16), ("XLA_DOWNCAST_BF16", torch.float32)]
)
def test_tensors_keep_their_dtype_and_are_held_narrower(variable, double_as, monkeypatch):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "0")
    for dtype, held in ((torch.float32, torch.bfloat16), (torch.float64, double_as)):
        x, y = torch.randn(2, 1000, dtype=dtype)
        before = xm.get_memory_info()["bytes_used"]
        on_device = x.to("xla")
        assert xm.get_memory_info()["bytes_used"] - before == 1000 * held.itemsize
        result = (on_device + y.to("xla")) * on_device
        assert result.dtype == dtype
        assert torch.equal(result.cpu(), ((x.to(held) + y.to(held)) * x.to(held)).to(dtype))
        del on_device, result


def test_holding_bf16_turns_stochastic_rounding_on_for_the_same_neff(monkeypatch):
    def mean_after_a_small_step():
        return (torch.full((30_000,), 256.0).to("xla") + 0.5).cpu().mean().item()

    monkeypatch.setenv("XLA_USE_BF16", "1")
    assert mean_after_a_small_step() == pytest.approx(256.5, abs=0.03)
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "0")
    assert mean_after_a_small_step() == 256
    assert counted("CompileTime") == 1
