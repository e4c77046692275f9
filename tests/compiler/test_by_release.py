"""The compiler's flags and numerics, on both sides of the release that changed them."""

import io
import warnings

import pytest
import torch

import torch_neuronx
import torch_xla
from localneuron.errors import DeviceError, DeviceWarning
from support import relative_error

TRN2, TRN3 = "trn2.48xlarge", "trn3.48xlarge"
X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


def traced(function, *inputs, flags=""):
    return torch_neuronx.trace(function, inputs, compiler_args=flags)(*inputs)


def lazy(function, *inputs):
    return function(*(x.to(torch_xla.device()) for x in inputs)).cpu()


def said(function, *inputs, **keywords):
    """The result of a trace, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = traced(function, *inputs, **keywords)
    return result, "\n".join(str(each.message) for each in caught if each.category is DeviceWarning)


@pytest.mark.parametrize("run", [traced, lazy])
def test_matmuls_are_cast_until_2_27_and_no_cache_mixes_releases(on, run):
    for release, is_cast in [(None, True), ("2.27", False), ("2.26", True), ("2.29", False)]:
        on(release)
        assert (relative_error(run(lambda x: x @ x, X), X @ X) > 1e-4) == is_cast


@pytest.mark.filterwarnings("ignore:An integer does not fit")
@pytest.mark.parametrize("run", [traced, lazy])
def test_narrowing_saturates_under_a_named_release_before_2_33(on, run):
    x = torch.tensor([300, -300, 7], dtype=torch.int32)
    for release, expected in [
        (None, [44, -44, 7]),
        ("2.24", [127, -128, 7]),
        (None, [44, -44, 7]),
        ("2.32", [127, -128, 7]),
        ("2.33", [44, -44, 7]),
    ]:
        on(release)
        assert run(lambda x: x.to(torch.int8), x).tolist() == expected


def test_saturation_is_reported_only_when_it_happens(on):
    on("2.32")
    assert said(lambda x: x.to(torch.uint8), torch.tensor([255, 0]))[1] == ""
    result, text = said(lambda x: x.to(torch.uint8), torch.tensor([256, -1, 3]))
    assert result.tolist() == [255, 0, 3] and "saturates" in text and __file__ in text


def test_with_no_release_named_the_cpus_integers_are_kept_and_the_devices_reported(on):
    on(None)
    assert said(lambda x: x.to(torch.uint8), torch.tensor([255, 0]))[1] == ""
    result, text = said(lambda x: x.to(torch.uint8), torch.tensor([256, -1, 3]))
    assert result.tolist() == [0, 255, 3] and "saturates on the device" in text and __file__ in text
    assert said(lambda x: x @ x, torch.tensor([[4095]]))[1] == ""
    result, text = said(lambda x: x @ x, torch.tensor([[4097]]))
    assert result.item() == 4097**2 and "rounds it to float32" in text


def test_a_saved_model_keeps_the_numerics_of_its_release(on):
    on("2.26")
    torch.jit.save(torch_neuronx.trace(lambda x: x @ x, X), saved := io.BytesIO())
    expected = traced(lambda x: x @ x, X)
    on("2.31")
    assert torch.equal(torch.jit.load(io.BytesIO(saved.getvalue()))(X), expected)
    assert not torch.equal(traced(lambda x: x @ x, X), expected)


def test_mixed_precision_accumulation_is_the_default_from_2_27(on):
    def total(*words):
        return traced(lambda x: x.sum(), X, flags=["--auto-cast=all", *words])

    on("2.26")
    narrow, mixed = total(), total("--enable-mixed-precision-accumulation")
    on("2.27")
    assert narrow != mixed == total()
    assert total("--enable-mixed-precision-accumulation", "--disable-mixed-precision-accumulation") == narrow


@pytest.mark.parametrize(
    ("flag", "before", "first"),
    [
        ("--disable-mixed-precision-accumulation", "2.26", "2.27"),
        ("--native-int64=enabled", "2.31", "2.32"),
        ("--implicit-integer-downcast dot,pow", "2.31", "2.32"),
        ("--activation-funcs-on-gpsimd=sin", "2.33", "2.34"),
    ],
)
def test_a_later_flag_is_refused_with_its_release(on, flag, before, first):
    on(before)
    with pytest.raises(DeviceError, match=f"(?s)unrecognized arguments.*came with Neuron {first}"):
        traced(torch.neg, X, flags=flag)
    on(first)
    assert torch.equal(traced(torch.neg, X, flags=flag), -X)


def test_trn3_needs_2_27_and_a_bad_downcast_is_named(on):
    on("2.26")
    with pytest.raises(DeviceError, match=r"trn3 came with Neuron 2\.27"):
        traced(torch.neg, X, flags="--target=trn3")
    on("2.32")
    with pytest.raises(DeviceError, match="invalid choice: 'dot,sum'"):
        traced(torch.neg, X, flags="--implicit-integer-downcast=dot,sum")


def test_native_int64_is_exact_on_trn2_alone(on):
    x, function, flag = torch.tensor([2**20 + 1]), lambda x: x * x + 2**40, "--native-int64=enabled"
    on("2.32", TRN2)
    assert said(function, x, flags=flag) == (function(x), "")
    assert "is truncated" in said(function, x)[1]
    on("2.32")
    result, text = said(function, x, flags=flag)
    assert result == function(x).int() and "is truncated" in text


def test_the_unconfirmed_defaults_of_2_34_only_warn(on):
    on("2.34")
    result, text = said(lambda x: x @ x, torch.eye(2).long())
    assert result.tolist() == [[1, 0], [0, 1]] and "NCC_EVRF035" in text and "unconfirmed" in text
    assert (
        "unconfirmed"
        not in said(lambda x: x @ x, torch.eye(3).long(), flags="--implicit-integer-downcast=all")[1]
    )


def test_a_downcast_rounds_to_float32_whatever_the_cast(on):
    x, one = torch.tensor([[2**24 + 3], [2**24 - 1]], dtype=torch.int32), torch.ones(1, 1, dtype=torch.int32)
    rounded = x.float().int().tolist()
    on("2.32", TRN2)
    result, text = said(torch.mm, x, one, flags="--auto-cast=all")
    assert result.tolist() == rounded != x.tolist() and "downcasts a matmul of integers" in text
    assert said(lambda x, i: (x * 0).index_add(0, i, x), x, torch.arange(2))[0].tolist() == rounded
    power = said(lambda x: x**2, torch.tensor([2**16 + 1]), flags="--native-int64=enabled")[0]
    assert power == (torch.tensor([2**16 + 1]) ** 2).int()
    on("2.32")
    result, text = said(torch.mm, x, one, flags="--implicit-integer-downcast=none")
    assert (result.tolist(), text) == (x.tolist(), "")


LOWEST = torch.finfo(torch.float32).min
FAULTS = {
    "True + True": ("2.29", "2.30", lambda x: x + x, torch.tensor([True]), torch.tensor([False])),
    "off by one": ("2.29", "2.30", lambda x: x // 3, torch.tensor([2**30]), torch.tensor([2**20])),
    "fully masked": (
        "2.32",
        "2.33",
        lambda mask: torch.nn.functional.scaled_dot_product_attention(*[X + mask.sign()] * 3, mask),
        torch.full((16, 16), -torch.inf).tril(),
        torch.full((16, 16), LOWEST).tril(),
    ),
    "holds an infinity": ("2.32", "2.33", lambda x: x.sum(), torch.tensor([1, torch.inf]), torch.ones(2)),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_of_a_release_is_reported_and_the_values_are_right(on, words):
    before, fixed, function, harmful, harmless = FAULTS[words]
    on(before)
    assert said(function, harmless)[1] == ""
    result, text = said(function, harmful)
    torch.testing.assert_close(result, function(harmful))
    assert words in text
    for release in (fixed, None):
        on(release)
        assert said(function, harmful)[1] == ""


def rotated(x, z):
    pairs = torch.view_as_complex(x.reshape(16, 8, 2))
    return torch.view_as_real(pairs * torch.polar(x[:, :8].abs(), x[:, 8:])).flatten(1)


def arithmetic(x, z):
    w = (z * 2j - z.conj() / (z + 3)).exp() + z**2 + (z**1.5).tanh() + z.sgn() + x
    return (
        torch.cat([torch.where(x > 0, w, z.sqrt()) @ z.T, z.flip(0).log()]),
        z.abs() + z.real * z.imag,
        z == w,
    )


@pytest.mark.parametrize("function", [rotated, arithmetic])
def test_complex64_compiles_from_2_32(on, function):
    z = torch.complex(X.T, X) / 4
    on("2.31")
    with pytest.raises(DeviceError, match="NCC_EVRF004"):
        traced(function, X, z)
    on("2.32")
    torch.testing.assert_close(said(function, X, z)[0], function(X, z), rtol=1e-4, atol=1e-4)
    with pytest.raises(DeviceError, match="NCC_EVRF004"):
        traced(function, X.double(), z.cdouble())


def test_float8_e4m3fn_is_trn3s_own_and_needs_a_flag_before(on):
    x, function = (
        torch.tensor([1.0625, 1.1875, 0.003, 230.0, 300.0]),
        lambda x: x.to(torch.float8_e4m3fn).float(),
    )
    on("2.31", TRN3)
    result, text = said(function, x)
    assert torch.equal(result, function(x)) and not text
    on("2.31", TRN2)
    result = traced(function, x, flags="--experimental-unsafe-fp8e4m3fn-as-fp8e4m3")
    assert torch.equal(result[:4], function(x)[:4]) and result[4].isinf()


def test_torch_xla_hands_a_shift_to_the_compiler_from_2_26(on):
    x = torch.tensor([16, -32], dtype=torch.int16)
    on("2.25")
    assert lazy(torch.bitwise_right_shift, x, x * 0 + 2).tolist() == [4, -8]
    on("2.27")
    with pytest.raises(DeviceError, match="NCC_EVRF022"):
        lazy(torch.bitwise_right_shift, x, x * 0 + 2)


def test_a_strided_and_dilated_convolution_runs_but_cannot_train(on):
    def gradient(x, weight):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(convolved(x, weight).sum(), x)[0]

    def convolved(x, weight):
        return torch.nn.functional.conv2d(x, weight, stride=2, dilation=2)

    on("2.29")
    inputs = X[None, None], X[None, None, :2, :2]
    torch.testing.assert_close(lazy(convolved, *inputs), convolved(*inputs))
    with pytest.raises(DeviceError, match="NCC_EVRF010"):
        lazy(gradient, *inputs)
