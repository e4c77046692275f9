"""The device's rounding, against eager PyTorch with the rounding written out."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_neuronx
from support import EXACT, python, relative_error


def tf32(x):
    bits = x.view(torch.int32)
    return ((bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF).view(torch.float32)


ROUNDINGS = {
    "bf16": lambda x: x.bfloat16().float(),
    "fp16": lambda x: x.half().float(),
    "tf32": tf32,
    "fp8_e4m3": lambda x: x.to(torch.float8_e4m3fn).float(),
}
PRODUCTS = {
    "matmul": (torch.matmul, (33, 70), (70, 20)),
    "one row": (torch.matmul, (1, 70), (70, 20)),
    "linear": (F.linear, (2, 9, 70), (20, 70)),
    "batched matmul": (torch.bmm, (3, 17, 40), (3, 40, 9)),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), (2, 8, 9, 9), (6, 8, 3, 3)),
    "pointwise convolution": (lambda x, w: F.conv2d(x, w, stride=2), (2, 8, 9, 9), (6, 8, 1, 1)),
    "depthwise convolution": (lambda x, w: F.conv1d(x, w, groups=8, dilation=2), (2, 8, 30), (8, 1, 5)),
    "transposed convolution": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (1, 8, 5, 5), (8, 6, 3, 3)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_product(name, rounding, flags, as_weight):
    product, *shapes = PRODUCTS[name]
    x, y = map(torch.randn, shapes)
    if as_weight:
        actual = torch_neuronx.trace(lambda a: product(a, y), torch.zeros_like(x), compiler_args=flags)(x)
    else:
        actual = torch_neuronx.trace(
            product, (torch.zeros_like(x), torch.zeros_like(y)), compiler_args=flags
        )(x, y)
    assert actual.dtype == torch.float32
    assert relative_error(actual, product(rounding(x), rounding(y))) < 1e-5
    assert relative_error(actual, product(x, y)) > 1e-4


@pytest.mark.parametrize("as_weight", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_by_default_products_read_bf16_and_accumulate_in_fp32(name, as_weight):
    check_product(name, ROUNDINGS["bf16"], None, as_weight)


@pytest.mark.parametrize("native", ["0", "1"])
@pytest.mark.parametrize("name", ["matmul", "one row", "batched matmul"])
def test_values_do_not_depend_on_the_hosts_bf16_instructions(name, native, monkeypatch):
    monkeypatch.setenv("LOCALNEURON_HOST_BF16", native)
    torch.manual_seed(int(native) + 1)
    check_product(name, ROUNDINGS["bf16"], None, as_weight=True)


@pytest.mark.parametrize("name", ["matmul", "convolution"])
@pytest.mark.parametrize("cast_type", ["fp16", "tf32", "fp8_e4m3"])
def test_each_cast_type_rounds_to_its_format(name, cast_type):
    check_product(name, ROUNDINGS[cast_type], ["--auto-cast-type", cast_type], as_weight=True)


def test_without_casts_products_are_fp32():
    x, y = torch.randn(33, 70), torch.randn(70, 20)
    assert relative_error(torch_neuronx.trace(torch.mm, (x, y), compiler_args=EXACT)(x, y), x @ y) < 1e-6


def test_fp8_ends_at_240_and_overflows_to_nan():
    x, one = torch.tensor([[240.0], [247.0], [249.0], [-448.0]]), torch.ones(1, 1)
    actual = torch_neuronx.trace(torch.mm, (x, one), compiler_args="--auto-cast-type fp8_e4m3")(x, one)
    torch.testing.assert_close(
        actual, torch.tensor([[240.0], [240.0], [torch.nan], [torch.nan]]), equal_nan=True
    )


def test_only_cast_all_rounds_elementwise_operators():
    x, y, bf16 = torch.randn(500), torch.randn(500), ROUNDINGS["bf16"]

    def run(flags):
        return torch_neuronx.trace(lambda a, b: (a + b) * b, (x, y), compiler_args=flags)(x, y)

    assert torch.equal(run(""), (x + y) * y)
    assert torch.equal(run("--auto-cast all"), bf16(bf16(bf16(x) + bf16(y)) * bf16(y)))


def test_mixed_precision_accumulation_keeps_sums_in_fp32():
    x, bf16 = torch.rand(8, 300), ROUNDINGS["bf16"]

    def run(flags):
        return torch_neuronx.trace(lambda a: a.sum(1), x, compiler_args=f"--auto-cast all {flags}")(x)

    assert torch.equal(run(""), bf16(bf16(x).sum(1)))
    assert relative_error(run("--enable-mixed-precision-accumulation"), bf16(x).sum(1)) < 1e-6


def test_a_bf16_model_accumulates_in_fp32():
    x = torch.ones(2, 4096, dtype=torch.bfloat16)
    product, total = torch_neuronx.trace(lambda a: (a @ a.T, a.sum(1)), x)(x)
    assert product.dtype == torch.bfloat16
    assert product.eq(4096).all() and total.eq(4096).all()


def test_the_rightmost_flag_wins_and_compiler_args_follow_the_environment(monkeypatch):
    x = torch.randn(20, 20)

    def error(flags):
        return relative_error(torch_neuronx.trace(lambda a: a @ a, x, compiler_args=flags)(x), x @ x)

    assert error("--auto-cast=all --auto-cast none") < 1e-6
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast=None --cache_dir='/some where'")
    assert error(None) < 1e-6
    assert error(["--auto-cast matmult"]) > 1e-4


class TestInfinities:
    weight = torch.eye(3)
    x = torch.tensor([[1.0, torch.inf, 2.0], [1.0, 2.0, 3.0]])

    def test_one_in_an_input_warns_at_the_matmul_once(self):
        traced = torch_neuronx.trace(lambda a: a.relu() @ self.weight.to(a.device), self.x)
        with pytest.warns(
            UserWarning, match=r"(?s)infinity reaches.*a\.relu\(\) @.*saturate-infinity"
        ) as caught:
            traced(self.x), traced(self.x)
        assert len(caught) == 1

    def test_one_from_a_constant_warns_even_if_no_output_shows_it(self):
        traced = torch_neuronx.trace(lambda a: (a.masked_fill(a > 2, -torch.inf) @ a.T).isnan(), self.x)
        with pytest.warns(UserWarning, match="infinity reaches"):
            traced(torch.full((2, 3), 3.0))

    def test_one_made_by_the_cast_warns(self):
        x = torch.full((2, 3), 1e5)
        traced = torch_neuronx.trace(
            lambda a: a @ self.weight.to(a.device), x, compiler_args="--auto-cast-type fp16"
        )
        with pytest.warns(UserWarning, match="infinity reaches"):
            traced(x)

    def test_saturation_makes_it_the_largest_value(self):
        traced = torch_neuronx.trace(
            lambda a: a @ self.weight.to(a.device), self.x, compiler_args="--enable-saturate-infinity"
        )
        with warnings.catch_warnings(action="error"):
            assert traced(self.x).tolist() == [[1, torch.finfo(torch.bfloat16).max, 2], [1, 2, 3]]

    def test_masked_attention_and_plain_nans_give_no_warning(self):
        def attend(a):
            scores = (a @ a.T).masked_fill(torch.ones(2, 2, device=a.device).triu(1).bool(), -torch.inf)
            return scores.softmax(-1) @ a, scores

        traced = torch_neuronx.trace(attend, self.x)
        with warnings.catch_warnings(action="error"):
            assert traced(torch.ones(2, 3))[0].isfinite().all()
            assert traced(torch.full((2, 3), torch.nan))[0].isnan().all()

    def test_trn2_neither_warns_nor_saturates(self):
        code = """
            import torch, torch_neuronx, warnings
            x = torch.tensor([[torch.inf]])
            traced = torch_neuronx.trace(lambda a: a @ a, x, compiler_args="--enable-saturate-infinity")
            warnings.simplefilter("error")
            print(traced(x).item())
        """
        assert python(code, LOCALNEURON_INSTANCE="trn2.48xlarge").split()[-1] == "inf"


class Test64Bits:
    def test_indexing_int64_gives_the_right_values(self):
        fives, positions = torch.full((10,), 5), torch.arange(10)
        with warnings.catch_warnings(action="error"):
            actual = torch_neuronx.trace(lambda x, i: x[i], (fives, positions))(fives, positions)
        assert actual.dtype == torch.int64 and actual.tolist() == [5] * 10

    @pytest.mark.parametrize(
        ("function", "values"),
        [
            (lambda x: x + 1, [2**32 + 7, -3]),
            (lambda x: x * x, [2**20 + 1, 3]),
            (lambda x: x.sum(), [2**30, 2**30, 2**30]),
        ],
    )
    def test_values_past_32_bits_are_truncated_with_a_warning(self, function, values):
        x = torch.tensor(values)
        traced = torch_neuronx.trace(function, x)
        with warnings.catch_warnings(action="error"):
            assert torch.equal(traced(x % 100), function(x % 100))
        with pytest.warns(UserWarning, match="(?s)does not fit in 32 bits.*test_casts.py"):
            assert torch.equal(traced(x), function(x).int().long())

    def test_a_constant_past_32_bits_warns_when_compiling(self):
        with pytest.warns(UserWarning, match="constant does not fit in 32 bits"):
            torch_neuronx.trace(lambda x: x + 2**40, torch.tensor([1]))

    def test_doubles_are_computed_in_fp32(self):
        x = torch.randn(50, dtype=torch.float64)
        actual = torch_neuronx.trace(lambda a: a * a, x)(x)
        assert actual.dtype == torch.float64
        assert torch.equal(actual, (x.float() * x.float()).double())


class TestStochasticRounding:
    def test_it_is_unbiased_where_rounding_to_nearest_sticks(self, monkeypatch):
        big, small = torch.full((20_000,), 1024.0).half(), torch.full((20_000,), 0.25).half()
        assert torch_neuronx.trace(torch.add, (big, small))(big, small).eq(1024).all()
        monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
        traced = torch_neuronx.trace(torch.add, (big, small))
        first, second = traced(big, small), traced(big, small)
        assert set(first.tolist()) == {1024, 1025}
        assert first.double().mean().item() == pytest.approx(1024.25, abs=0.02)
        assert not torch.equal(first, second)

    @pytest.mark.exhaustive
    def test_a_seed_repeats_across_runs_and_thread_counts(self):
        code = """
            import hashlib, os, torch, torch_neuronx
            torch.manual_seed(0)
            x = torch.randn(700, 900)
            for seed in "12":
                os.environ["NEURON_RT_STOCHASTIC_ROUNDING_SEED"] = seed
                result = torch_neuronx.trace(lambda a: a.bfloat16().float(), x)(x)
                print("digest", hashlib.sha256(result.numpy()).hexdigest())
        """
        runs = [python(code, NEURON_RT_STOCHASTIC_ROUNDING_EN="1", LOCALNEURON_THREADS=n) for n in "13"]
        first, second = ([line for line in run.splitlines() if "digest" in line] for run in runs)
        assert first == second
        assert first[0] != first[1]
