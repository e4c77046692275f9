"""Jobs to check: `jobs.py faulty|clean NAME...`. A comment names the line that each fault is on."""

import os
import signal
import sys

import torch
from torch import nn

import torch_neuronx
import torch_xla.core.xla_model as xm

FAULTY = sys.argv[1] == "faulty"


def train(model, loss_of, steps=5, optimizer=torch.optim.AdamW):
    updater = optimizer(model.to("xla").parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(updater, 2)
    for step in range(steps):
        updater.zero_grad()
        loss = loss_of(step)
        loss.backward()
        xm.optimizer_step(updater)
        schedule.step()
        xm.mark_step()
        loss.item()


def length():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 4))

    def loss_of(step):
        ids = torch.randint(50, (4, 8 + step if FAULTY else 16)).to("xla")
        return model(ids).square().mean()  # length

    train(model, loss_of)
    with torch.no_grad():
        for _ in range(2):
            right = (model(torch.randint(50, (2, 16)).to("xla")).argmax(-1) == 1).sum()
            xm.mark_step()
            right.item()


def value():
    model = nn.Linear(16, 16)

    def loss_of(step):
        y = model(torch.randn(4, 16).to("xla")) * (step + 0.5)
        best = y.topk(step + 2 if FAULTY else 2).values  # value
        return best.mean()

    train(model, loss_of)


def branch():
    model = nn.Linear(12, 12)

    def loss_of(step):
        y = model(torch.randn(4, 12).to("xla"))
        if FAULTY and step % 2:
            y = y.tanh()  # branch
        return y.square().mean()

    train(model, loss_of, optimizer=torch.optim.SGD)


def stray():
    model = nn.Linear(10, 10)

    def loss_of(step):
        loss = model(torch.randn(4, 10).to("xla")).square().mean()
        if FAULTY:
            print(loss)  # sync
            (torch.randn(6).to("xla") > 9).nonzero()  # fallback
        return loss

    train(model, loss_of, optimizer=torch.optim.SGD)


def sort():
    def rank(x):
        order = x.argsort(descending=True) if FAULTY else x.topk(8).indices  # sort
        return x.gather(-1, order)

    x = torch.randn(2, 8)
    assert torch.equal(torch_neuronx.trace(rank, torch.zeros(2, 8))(x), x.sort(descending=True).values)


def others():
    def spectrum(x):
        power = torch.fft.rfft(x).abs()  # fft
        return power.sum() + x.masked_select(x > 0).sum()  # dynamic

    torch_neuronx.trace(spectrum, torch.randn(16))
    torch.randn(8).to("xla").sort().values.cpu()  # lazy sort


def large():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(32768, 32768) for _ in range(9 if FAULTY else 2)))
    torch_neuronx.trace(model, torch.empty(1, 32768, device="meta"))  # large


def large_step():
    model = nn.Sequential(*(nn.Linear(16384, 16384, device="meta") for _ in range(5))).to_empty(device="xla")
    train(model, lambda step: model(torch.randn(8, 16384).to("xla")).sum())


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = (self.first(x) * 400).square()
        x = self.second(x)  # overflow
        return self.third(x / 1e5)


def overflow():
    flags = "--auto-cast-type=fp16" if FAULTY else "--auto-cast-type=bf16"
    torch_neuronx.trace(Energy().eval(), torch.zeros(8, 32), compiler_args=flags)(torch.randn(8, 32))


def half():
    model = nn.Linear(32, 32).to(torch.float16 if FAULTY else torch.bfloat16)

    def loss_of(step):
        y = model(torch.randn(8, 32).to("xla", model.weight.dtype))
        y = (y * 400).square()  # half
        return y.float().mean() / 1e3

    train(model, loss_of, steps=2, optimizer=torch.optim.SGD)


class Offset(nn.Module):
    """Its second layer must see small differences between large numbers."""

    def __init__(self):
        super().__init__()
        self.first, self.centre, self.last = (
            nn.Linear(32, 32),
            nn.Linear(32, 32, bias=False),
            nn.Linear(32, 8),
        )
        self.centre.weight.data = torch.eye(32) - 1 / 32

    def forward(self, x):
        x = self.first(x) + 200
        x = self.centre(x)  # sensitive
        return self.last(x.tanh())


def sensitive(flags=None):
    flags = ("" if FAULTY else "--auto-cast=none") if flags is None else flags
    model, x = Offset().eval(), torch.randn(8, 32)
    error = (torch_neuronx.trace(model, x, compiler_args=flags)(x) - model(x)).norm() / model(x).norm()
    print(f"measured error {error.item()}")


def markup():
    model = nn.Sequential()
    model.add_module("<img src=x onerror=alert(1)>\x1b[2J", nn.Linear(8, 8))

    def rank(x):
        return model(x).sort().values  # </pre><script>alert(2)</script>

    torch_neuronx.trace(rank, torch.randn(2, 8))


def crash():
    raise KeyError("no such column")  # crash


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def wrong_shape():
    torch_neuronx.trace(nn.Linear(3, 3), torch.zeros(2, 3))(torch.zeros(4, 3))  # wrong shape


def ranks():
    torch.distributed.init_process_group("xla")
    model = nn.Linear(16, 16)
    train(model, lambda step: model(torch.randn(4, 3 + step, 16).to("xla")).mean(), steps=3)  # ranks


for name in sys.argv[2:]:
    torch.manual_seed(0)
    globals()[name]()
