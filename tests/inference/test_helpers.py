import math

import pytest
import torch

from torch_neuronx.testing import assert_close
from torch_neuronx.utils import get_platform_target

EXPECTED = torch.tensor([-100.0, 0.0])


def test_rtol_scales_the_largest_expected_magnitude():
    assert_close(EXPECTED + 1.4, EXPECTED, rtol=0.01, atol=0.5)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(EXPECTED + 1.6, EXPECTED, rtol=0.01, atol=0.5)


@pytest.mark.parametrize(
    "dtype, passes, fails", [(torch.float32, 1.3e-4, 1.5e-4), (torch.bfloat16, 1.5, 2), (torch.int32, 0, 1)]
)
def test_default_tolerances_follow_the_type(dtype, passes, fails):
    assert_close(torch.tensor([-100, passes], dtype=dtype), EXPECTED.to(dtype))
    with pytest.raises(AssertionError):
        assert_close(torch.tensor([-100, fails], dtype=dtype), EXPECTED.to(dtype))


def test_each_tensor_has_its_own_scale():
    with pytest.raises(AssertionError, match=r"item \['a'\]\[1\]"):
        assert_close(
            {"a": (EXPECTED, torch.tensor(1.5))}, {"a": (EXPECTED, torch.tensor(1.0))}, rtol=0.1, atol=0
        )


@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_a_special_value_does_not_widen_the_tolerance(special):
    assert_close(torch.tensor([special, 1]), torch.tensor([special, 1]), equal_nan=True)
    with pytest.raises(AssertionError, match=r"^differs$"):
        assert_close(torch.tensor([special, 2]), torch.tensor([special, 1]), equal_nan=True, msg="differs")


@pytest.mark.parametrize("actual", [[EXPECTED.double()], [EXPECTED[:1]], [EXPECTED, EXPECTED]])
def test_types_shapes_and_lengths_are_checked(actual):
    with pytest.raises(AssertionError):
        assert_close(actual, [EXPECTED])


@pytest.mark.parametrize("name", ["inf2.xlarge", "trn1.2xlarge", "trn2.48xlarge"])
def test_the_platform_target_is_the_instances(name, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_INSTANCE", name)
    assert get_platform_target() == name.partition(".")[0]
