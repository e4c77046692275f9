"""Training that one process and a job can both do. The job's ranks each take a share of every batch."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS, BATCH = 4, 16


class Model(nn.Module):
    """It has a layer that nobody uses, one that only the first rows use, and one that is never called."""

    def __init__(self, seed=0, checkpoints=False):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last, self.checkpoints = nn.Linear(8, 3000), nn.Linear(3000, 1), checkpoints
        self.unused, self.rare, self.uncalled = nn.Linear(2, 2), nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, x, rows):
        hidden = torch.tanh(self.first(x))
        y = checkpoint(self.last, hidden, use_reentrant=True) if self.checkpoints else self.last(hidden)
        y = y + nn.functional.linear(x, self.uncalled.weight, self.uncalled.bias)
        if rows[0] == 0:
            y = y + self.rare(x) * (rows < 2).to(x.device)[:, None]
        return y


def loss_of(model, step, rank=0, size=1, device="cpu"):
    rows = torch.arange(BATCH).chunk(size)[rank]
    x = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))[rows].to(device)
    return (model(x, rows) - x.sum(1, keepdim=True)).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=0.1)


def nesterov(model):
    return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, nesterov=True)


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")


def train(model, optimizer, *share, passes=1, clips=False, closure=False, end_step=lambda: None):
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    for step in range(STEPS):

        def backward(step=step):
            optimizer.zero_grad()
            for each in range(passes):
                with getattr(model, "no_sync", nullcontext)() if each < passes - 1 else nullcontext():
                    loss = loss_of(model, step * passes + each, *share)
                    loss.backward()
            return loss

        if not closure:
            backward()
        if clips:
            getattr(optimizer, "synchronize", list)()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with getattr(optimizer, "skip_synchronize", nullcontext)() if clips else nullcontext():
            optimizer.step(*[backward] * closure)
        schedule.step()
        end_step()
    return torch.cat([value.cpu().flatten() for value in model.state_dict().values()])
