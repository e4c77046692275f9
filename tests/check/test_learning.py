"""Training that cannot learn fails the check, and training that can gets no finding."""

import re

import pytest
import torch
from torch import nn

import torch_xla.core.xla_model as xm
from observing import brief, numerics_of, report_on
from torch_xla.amp import GradScaler, syncfree

BF16, FP16 = torch.bfloat16, torch.float16
STEP = "optimizer.step()"


def seldom(value):
    return pytest.param(value, marks=pytest.mark.exhaustive)


def layer(dtype=BF16, size=32):
    """Its weights lie where bf16 numbers are 2 ** -10 apart."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(size, size, bias=False, dtype=dtype))
    nn.init.uniform_(model[0].weight, 0.13, 0.24)
    return model.to("xla")


def loss_of(model, scale=1.0):
    weight = model[0].weight
    y = model(torch.randn(8, len(weight)).to(weight.dtype).to("xla"))
    return y.float().square().mean() * scale


def train(
    dtype=BF16, kind=torch.optim.SGD, steps=3, parts=1, schedule=None, scale=1.0, moved=None, **options
):
    model = layer(dtype)
    before, optimizer = model[0].weight.cpu(), kind(model.parameters(), **options)
    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for _ in range(steps):
        for _ in range(parts):
            loss_of(model, scale).backward()
            if parts > 1:
                xm.mark_step()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        xm.mark_step()
    if moved is not None:
        moved.append((model[0].weight.cpu() != before).float().mean().item())


@pytest.mark.parametrize("parts", [seldom(1), 2])
def test_updates_that_are_all_lost_fail_with_two_confirmed_fixes(parts):
    (finding,) = numerics_of(train, lr=1e-4, parts=parts, moved=(moved := []))
    assert (
        moved == [0] and brief(finding) == ("lost-updates", "error", STEP) and "0.weight" in finding["cause"]
    )
    stochastic, master = finding["fix"].splitlines()
    assert "NEURON_RT_STOCHASTIC_ROUNDING_EN=1" in stochastic and "master weights" in master
    assert 80 < int(re.search(r"(\d+)% of the update", stochastic)[1]) < 120


def test_a_partial_loss_is_a_warning_with_the_share_that_pytorch_loses():
    (finding,) = numerics_of(train, lr=3e-2, steps=1)
    model = layer()
    weight, x = model[0].weight.detach().cpu().requires_grad_(), torch.randn(8, 32).bfloat16()
    (x @ weight.T).float().square().mean().backward()
    update = 3e-2 * weight.grad.float()
    share = (update.abs() * ((weight - update).bfloat16() == weight)).sum() / update.abs().sum()
    assert brief(finding) == ("lost-updates", "warning", STEP)
    assert float(re.search(r"([\d.]+)%", finding["title"])[1]) == pytest.approx(100 * share.item(), abs=2)


def test_the_fixes_leave_no_finding(monkeypatch):
    def with_master_weights():
        model = layer()
        master = model[0].weight.detach().float()
        optimizer = torch.optim.SGD([master], lr=1e-4)
        for _ in range(3):
            loss_of(model).backward()
            master.grad, model[0].weight.grad = model[0].weight.grad.float(), None
            optimizer.step()
            model[0].weight.data.copy_(master)
            xm.mark_step()

    assert numerics_of(with_master_weights) == []
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
    assert numerics_of(train, lr=1e-4, moved=(moved := [])) == [] and moved[0] > 0


@pytest.mark.exhaustive
def test_a_cast_of_everything_needs_another_flag(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast=all")
    (finding,) = numerics_of(train, torch.float32, lr=1e-4)
    assert brief(finding) == ("lost-updates", "error", STEP) and "--auto-cast=matmult" in finding["fix"]


def test_a_warm_up_is_judged_at_its_peak_and_adams_state_is_no_weight():
    def warm_up(step):
        return step / 1000

    assert numerics_of(train, kind=torch.optim.AdamW, lr=1e-2, schedule=warm_up) == []
    (finding,) = numerics_of(train, kind=torch.optim.AdamW, lr=1e-4, schedule=warm_up)
    assert brief(finding) == ("lost-updates", "error", STEP) and "peak" in finding["cause"]


def test_each_optimizer_is_judged_by_itself():
    def job():
        models = layer(size=8), layer(size=8), layer(size=8).requires_grad_(False)
        fast, slow = (
            torch.optim.SGD(m.parameters(), lr=lr) for m, lr in zip(models, (1, 1e-6), strict=False)
        )
        sum(map(loss_of, models)).backward()
        fast.step()
        slow.step()
        xm.mark_step()

    assert list(map(brief, numerics_of(job))) == [("lost-updates", "error", "slow.step()")]


@pytest.mark.parametrize("way", [seldom("plain"), "cut", "compensated", seldom("warming")])
def test_a_hand_written_update_is_measured(way):
    def job():
        weight = layer()[0].weight.detach().requires_grad_()
        carried = torch.zeros_like(weight)
        for step in range(4):
            (torch.randn(8, 32).to(BF16).to("xla") @ weight).square().mean().backward()
            if way == "cut":
                xm.mark_step()
            with torch.no_grad():
                change, old = (
                    carried - (1e-5 * (step + 1) if way == "warming" else 1e-5) * weight.grad,
                    +weight,
                )
                old = old.clone()
                weight += change
                if way == "compensated":
                    carried = change + (old - weight)
            weight.grad = old = None
            xm.mark_step()

    severities = {"plain": ["error"], "cut": ["error"], "compensated": [], "warming": ["warning"]}[way]
    assert list(map(brief, numerics_of(job))) == [("lost-updates", s, "weight += change") for s in severities]


def test_gradients_that_underflow_fail_although_weight_decay_moves_the_weights(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast-type=fp16")
    (finding,) = numerics_of(train, torch.float32, torch.optim.AdamW, steps=1, scale=1e-7)
    assert brief(finding)[:2] == ("underflow", "error") and "y = model(" in finding["source"]["code"]
    assert finding["fix"].startswith("Compile with --auto-cast-type=bf16. Confirmed")


def test_adam_in_fp16_spoils_the_weights():
    (finding,) = numerics_of(train, FP16, torch.optim.Adam, steps=2, scale=1e-2)
    assert brief(finding) == ("overflow", "error", STEP) and "the weight '0.weight'" in finding["cause"]
    assert finding["fix"].startswith("Compute in bfloat16")


@pytest.mark.parametrize("kind", [torch.optim.SGD, seldom(syncfree.SGD), None])
def test_gradients_may_overflow_only_under_a_loss_scaler(kind):
    def job():
        model, scaler = layer(torch.float32, 8), GradScaler(init_scale=2.0**22, backoff_factor=2.0**-4)
        optimizer = kind and kind(model.parameters(), lr=0.1)
        for _ in range(4 if kind else 1):
            model.zero_grad()
            x = torch.randn(8, 8).to("xla")
            loss = (x.half() @ model[0].weight.half()).float().square().mean()
            scaler.scale(loss).backward()
            if kind is torch.optim.SGD:
                xm.mark_step()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if kind:
                scaler.step(optimizer)
                scaler.update()
            xm.mark_step()
        assert not kind or scaler.get_scale() < 2.0**22

    assert [brief(finding)[:2] for finding in numerics_of(job)] == ([] if kind else [("overflow", "error")])


@pytest.mark.exhaustive
def test_a_loss_scaler_that_skips_every_step_fails():
    def job():
        model, scaler = layer(torch.float32, 8), GradScaler()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            model.zero_grad()
            root = loss_of(model, 0.0).sqrt()
            scaler.scale(root).backward()
            scaler.step(optimizer)
            scaler.update()

    assert list(map(brief, numerics_of(job))) == [("nan", "error", "root = loss_of(model, 0.0).sqrt()")]


def test_weights_that_never_move_fail_in_fp32_too():
    assert numerics_of(train, torch.float32, lr=0.1) == []
    assert list(map(brief, numerics_of(train, torch.float32, lr=0.1, scale=1e-20))) == [
        ("lost-updates", "error", STEP)
    ]
    assert list(map(brief, numerics_of(train, torch.float32, lr=0.0))) == [("lost-updates", "warning", STEP)]


def test_tensors_are_named_by_their_roles():
    graphs = report_on(train, kind=torch.optim.AdamW, lr=1e-2)["graphs"]
    steady = max(graphs, key=lambda graph: graph["executions"])
    assert {"weight", "optimizer state"} <= {tensor["role"] for tensor in steady["profile"]["largest"]}
