"""A result that is finite in fp32 alone fails the check, and a NaN is blamed where it is born."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_neuronx
import torch_xla.core.xla_model as xm
from observing import brief, numerics_of, report_on
from support import command

JOBS = Path(__file__).with_name("numerics_jobs.py")


def squares(x):
    y = x @ x.T
    z = y.tanh() @ y
    return z / 1e3


def test_an_overflow_is_found_in_any_execution_and_by_every_journal():
    model = torch_neuronx.trace(squares, torch.ones(3, 5), compiler_args="--auto-cast-type=fp16")

    def serve():
        for number in range(1, 8):
            x = torch.full((3, 5), 200.0 if number == 7 else 1.0)
            assert squares(x).isfinite().all() and model(x).isfinite().all() == (number < 7)

    for _ in range(2):
        report = report_on(serve)
        (finding,) = report["findings"]
        assert brief(finding) == ("overflow", "error", "z = y.tanh() @ y")
        assert "execution 7" in finding["cause"] and "--auto-cast-type=bf16. Confirmed" in finding["fix"]
        assert report["exit_status"] == 1 and report["totals"]["drift"] is None


def test_a_loaded_model_keeps_its_own_types_apart_from_the_casts():
    def half(x):
        y = (x @ x.T).half()
        return y.float()

    def scaled(x):
        return x @ x.T

    fp8 = torch_neuronx.trace(scaled, torch.ones(3, 4), compiler_args="--auto-cast-type=fp8_e4m3")
    own = torch_neuronx.trace(half, torch.ones(3, 4))
    first, second = numerics_of(lambda: [model(torch.full((3, 4), 300.0)) for model in (fp8, own)])
    assert brief(first) == ("overflow", "error", "return x @ x.T") and "--auto-cast-type=bf16" in first["fix"]
    assert brief(second)[2] == "y = (x @ x.T).half()" and second["fix"].startswith("Compute in bfloat16")


@pytest.mark.exhaustive
def test_an_example_that_overflows_fails_only_if_no_real_input_follows():
    def job(is_called):
        model = torch_neuronx.trace(squares, torch.full((3, 6), 200.0), compiler_args="--auto-cast-type=fp16")
        if is_called:
            model(torch.ones(3, 6))

    assert [finding["severity"] for called in (0, 1) for finding in numerics_of(job, called)] == [
        "error",
        "warning",
    ]


def test_an_overflow_is_found_in_a_graph_whose_drift_is_not_measured():
    def job():
        for size in range(3, 6):
            (torch.full((size,), 100.0 * size - 300).to("xla", torch.half).square() * 2).cpu()

    (finding,) = numerics_of(job)
    assert brief(finding)[:2] == ("overflow", "error")


def test_an_overflow_that_only_changes_a_class_is_an_error():
    def classify(x):
        logits = x @ x.T
        return logits.argmax(-1)

    def job():
        x = torch.tensor([[300.0], [400.0], [500.0]], dtype=torch.half)
        assert torch_neuronx.trace(classify, torch.ones_like(x))(x).tolist() != classify(x.float()).tolist()

    (finding,) = numerics_of(job)
    assert brief(finding) == ("overflow", "error", "logits = x @ x.T") and "bfloat16" in finding["fix"]


@pytest.mark.parametrize("low", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_mask_is_no_overflow(low):
    def attend(x, hidden):
        scores = (x @ x.T).masked_fill(hidden, low)
        return scores, scores.softmax(-1)

    def job():
        inputs = torch.randn(4, 4), torch.ones(4, 4).triu(1).bool()
        model = torch_neuronx.trace(attend, inputs, compiler_args="--auto-cast=all --auto-cast-type=fp16")
        assert model(*inputs)[0].isinf().any()

    assert numerics_of(job) == []


def test_a_mask_that_rounds_to_infinity_is_blamed_for_the_nan_of_a_hidden_row(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "1")

    def job():
        scores = torch.randn(4, 4).to("xla")
        masked = scores.masked_fill(torch.ones(4, 4).triu().bool().to("xla"), torch.finfo(torch.float32).min)
        assert masked.softmax(-1).cpu().isnan().any()

    (finding,) = numerics_of(job)
    assert brief(finding)[:2] == ("overflow", "error") and "masked_fill" in finding["source"]["code"]


def test_a_nan_that_fp32_has_too_is_a_warning_where_it_is_born():
    def job():
        for shift in (9, 9, 0):
            x = (torch.randn(4, 4) + shift).to("xla", torch.bfloat16)
            y = x.log()
            (y + 1).sum(0).cpu()

    assert list(map(brief, numerics_of(job))) == [("nan", "warning", "y = x.log()")]


@pytest.mark.parametrize("has_graph_break", [False, True])
def test_a_nan_of_the_backward_pass_is_blamed_on_its_forward_line(has_graph_break):
    def job():
        model = nn.Sequential(nn.Linear(4, 4)).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            energy = (model(torch.ones(2, 4).to("xla")) * torch.tensor([2.0 - step]).to("xla")).square().sum()
            length = energy.sqrt()
            (length * 2).backward()
            if has_graph_break:
                xm.mark_step()
            optimizer.step()
            xm.mark_step()

    (finding,) = numerics_of(job)
    assert brief(finding) == ("nan", "error", "length = energy.sqrt()")
    assert "this line's gradient" in finding["cause"] and "the weight '0." in finding["cause"]


def test_a_nan_in_the_batch_is_named_as_such():
    def job():
        model = nn.Linear(5, 5).to("xla")
        model(torch.full((2, 5), torch.nan).to("xla")).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        xm.mark_step()

    (finding,) = numerics_of(job)
    assert brief(finding)[:2] == ("nan", "error") and finding["cause"].startswith("the batch brings it")


def checked(folder, *words, **variables):
    arguments = "check", "--json", folder / "report.json", "--", sys.executable, *words
    result = command("localneuron", *arguments, cwd=folder, **variables)
    report = json.loads((folder / "report.json").read_text())
    assert report["command_status"] == 0, result.stderr
    findings = (finding for finding in report["findings"] if finding["kind"] not in ("sync", "recompile"))
    return result.returncode, sorted(
        (finding["source"]["code"].rpartition("# ")[2], finding["kind"], finding["severity"])
        for finding in findings
    )


def test_jax_steps_loops_and_shards_are_studied(tmp_path):
    assert checked(tmp_path, JOBS, "jax", JAX_PLATFORMS="neuron") == (
        1,
        [
            ("gradient", "nan", "error"),
            ("in one graph", "lost-updates", "error"),
            ("in two graphs", "lost-updates", "error"),
            ("last shard", "overflow", "error"),
            ("loop", "overflow", "error"),
        ],
    )


@pytest.mark.exhaustive
def test_every_rank_is_studied_through_its_collectives(tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone", "--local-addr=127.0.0.1"
    assert checked(tmp_path, *launcher, JOBS, "ranks") == (
        1,
        [("averaged", "lost-updates", "error"), ("second rank", "overflow", "error")],
    )


def test_the_gradients_drift_is_what_rounding_the_matmuls_inputs_gives(observed):
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(8, 32)
    weight = layer.weight.detach().clone()

    def gradient(rounded):
        return rounded(2 * rounded(x) @ rounded(weight).T).T @ rounded(x)

    def job():
        layer.to("xla")(x.to("xla")).square().sum().backward()
        xm.mark_step()

    exact, narrow = gradient(lambda y: y), gradient(lambda y: y.bfloat16().float())
    expected = ((narrow - exact).norm() / exact.norm()).item()
    assert observed(job, 0.05)["totals"]["gradient_drift"] == pytest.approx(expected, rel=0.02)
