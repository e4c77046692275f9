"""A decoder in plain JAX. As a script, it trains on the first two devices and prints its losses."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def parameters(vocabulary, width, layers):
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        return random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    sizes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    blocks = [{name: matrix(*size) for name, size in sizes.items()} for _ in range(layers)]
    return {"embedding": matrix(vocabulary, width), "blocks": blocks}


def loss_of(weights, tokens):
    x = weights["embedding"][tokens[:, :-1]]
    for block in weights["blocks"]:
        heads = (jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 12, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ weights["embedding"].T)
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


def step(weights, tokens, loss=loss_of):
    value, gradients = jax.value_and_grad(loss)(weights, tokens)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), value


def data_parallel_step(devices):
    """The jitted step, and what places the weights for it."""
    mesh, whole = Mesh(np.array(devices), ("data",)), PartitionSpec()

    @partial(jax.shard_map, mesh=mesh, in_specs=(whole, PartitionSpec("data")), out_specs=whole)
    def mean_loss(weights, tokens):
        return jax.lax.pmean(loss_of(weights, tokens), "data")

    place = partial(jax.device_put, device=NamedSharding(mesh, whole))
    return jax.jit(partial(step, loss=mean_loss), donate_argnums=0), place


def train(step, weights, steps=4):
    tokens, losses = np.random.default_rng(1).integers(0, 64, (4, 17), np.int32), []
    for _ in range(steps):
        weights, loss = step(weights, tokens)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    parallel, place = data_parallel_step(jax.devices()[:2])
    losses = train(parallel, place(parameters(64, 32, 1)))
    listing = subprocess.check_output([Path(sys.executable).with_name("neuron-ls"), "-j"])
    print(json.dumps({"losses": losses, "devices": json.loads(listing)}))
