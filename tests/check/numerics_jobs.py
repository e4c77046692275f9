"""Jobs that need a process of their own. A comment names the line that each fault is on."""

import sys


def jax_jobs():
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    random = np.random.default_rng(0)
    batch = random.normal(size=(8, 16)).astype(jnp.bfloat16)
    start = random.uniform(0.1, 0.2, (16, 16)).astype(jnp.bfloat16)

    def loss(w, x):
        return jnp.square(x @ w.astype(x.dtype)).mean()

    @jax.jit
    def lost(w, velocity, x):
        velocity = 0.5 * velocity + jax.grad(loss)(w, x) + 0.01 * w
        return velocity, w - 1e-5 * velocity  # in one graph

    @jax.jit
    def healthy(w, average, x):
        gradient = jax.grad(loss)(w, x)
        return w - 1e-5 * gradient, average + (1e-5 * gradient).astype(average.dtype)

    @jax.jit
    def apply(w, gradient):
        return w - 1e-5 * gradient  # in two graphs

    gradient_of = jax.jit(jax.grad(loss))
    w, velocity, master, average, other = start, np.zeros_like(start), start.astype(np.float32), start, -start
    for _ in range(4):
        velocity, w = lost(w, velocity, batch)
        master, average = healthy(master, average, batch)
        other = apply(other, gradient_of(other, batch))

    def length(w):
        root = jnp.sqrt(jnp.sum(w * w))  # gradient
        return 2 * root

    jax.jit(lambda w: w - 0.1 * jax.grad(length)(w))(np.zeros(5, np.float32))

    @jax.jit
    def grown(x):
        return jax.lax.fori_loop(0, 6, lambda _, x: x * 10, x) / 1e3  # loop

    grown(np.ones(4, np.float16))

    @jax.jit
    def squared(x):
        return x * x  # last shard

    rows = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("rows",)), PartitionSpec("rows"))
    squared(jax.device_put(np.array([1, 2, 3, 300], np.float16), rows))


def ranks_jobs():
    import torch

    import torch_xla.core.xla_model as xm
    from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

    torch.distributed.init_process_group("xla")
    torch.manual_seed(0)
    for has_master_weights in (True, False):
        model = torch.nn.Linear(16, 16, bias=False, dtype=torch.bfloat16).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        if has_master_weights:
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-6)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 16).to("xla", torch.bfloat16)).square().mean().backward()
            if has_master_weights:
                optimizer.step()
            else:
                xm.optimizer_step(optimizer)  # averaged
            xm.mark_step()
    for step in range(3):
        x = (
            torch.full((4,), 300.0 if (step, torch.distributed.get_rank()) == (2, 1) else 1.0)
            .half()
            .to("xla")
        )
        y = x.square()  # second rank
        total = xm.all_reduce("sum", y / 100)
        del y
        xm.mark_step()
    assert total.cpu().isinf().all()


globals()[f"{sys.argv[1]}_jobs"]()
