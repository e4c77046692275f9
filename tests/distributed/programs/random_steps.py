"""Seeded random programs of collectives and in-place writes, which each rank checks against eager."""

import random
import sys

import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

TENSORS, STATEMENTS = 4, 14
LOCAL = [
    lambda t, a, b, c: t.__setitem__(a, t[b] * t[c].tanh()),
    lambda t, a, b, c: t.__setitem__(a, t[b].t().clone()),  # On the device, contiguous() would alias.
    lambda t, a, b, c: t.__setitem__(a, t[b].clone()),
    lambda t, a, b, c: t.__setitem__(a, torch.ones_like(t[b])),
    lambda t, a, b, c: t.__setitem__(a, t[b].max(0, keepdim=True)[0].expand(4, 4) - t[c]),
    lambda t, a, b, c: t[a].add_(t[b].sin()),
    lambda t, a, b, c: t[a][1].copy_(t[b][2].clone()),
]


def run(seed, rank, size):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    eager = [[each.clone() for each in tensors] for tensors in torch.randn(size, TENSORS, 4, 4)]
    own = [x.to("xla") for x in eager[rank]]
    for _ in range(STATEMENTS):
        (a, b, c), kind = chance.choices(range(TENSORS), k=3), chance.randrange(12)
        before = [[x.clone() for x in tensors] for tensors in eager]
        total = [sum(column) for column in zip(*before, strict=True)]
        if kind < 5:
            statement = chance.choice(LOCAL)
            for tensors in (own, *eager):
                statement(tensors, a, b, c)
        elif kind < 7:
            scale = chance.choice([1, 0.5])
            xm.all_reduce("sum", [own[i] for i in {a, b}], scale)
            for tensors in eager:
                tensors[a], tensors[b] = total[a] * scale, total[b] * scale
        elif kind == 7:
            own[a] = xm.all_reduce("sum", own[b])
            for tensors in eager:
                tensors[a] = total[b].clone()
        elif kind == 8:
            own[a] = xm.all_gather(xm.reduce_scatter("sum", own[b], 1, 0, size))
            for tensors in eager:
                tensors[a] = total[b].clone()
        elif kind == 9:
            xm.collective_broadcast([own[a]], 1)
            for tensors in eager:
                tensors[a] = before[1][a].clone()
        elif kind == 10:
            own[a].cpu()
        else:
            xm.mark_step()
    xm.mark_step()
    torch.testing.assert_close([x.cpu() for x in own], eager[rank], msg=lambda text: f"seed {seed}: {text}")


def work(index, count):
    for seed in range(count):
        run(seed, xr.global_ordinal(), xr.world_size())
    xm.master_print("checked", count)


if __name__ == "__main__":
    torch_xla.launch(work, (int(sys.argv[1]),), start_method="fork")
