"""JAX and TensorFlow on the simulated device, against the same programs on their own CPU back ends.

python benchmarks/frameworks.py [jax]
"""

import os
import sys
from pathlib import Path

import harness
import numpy as np
from harness import Targets, race, ratio

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


def jax_step(targets: Targets, folder: Path) -> None:
    os.environ.update(
        NEURON_CC_FLAGS="--log_level=ERROR --auto-cast=none",
        JAX_PLATFORMS="neuron,cpu",
        JAX_NUM_CPU_DEVICES="2",
    )
    import jax

    from models import jax_transformer

    weights = jax_transformer.parameters(vocabulary=4096, width=256, layers=4)
    tokens = np.random.default_rng(0).integers(0, 4096, (8, 129), np.int32)

    def trainer(platform: str, cores: int):
        devices = jax.devices(platform)[:cores]
        step, place = jax_transformer.data_parallel_step(devices)
        if cores == 1:
            step, place = (
                jax.jit(jax_transformer.step, donate_argnums=0),
                lambda w: jax.device_put(w, devices[0]),
            )
        state = [place(weights)]

        def train() -> None:
            state[0], _ = jax.block_until_ready(step(state[0], tokens))

        return train

    for cores, name in ((1, "one core"), (2, "two cores, shard_map")):
        times = race(
            {platform: trainer(platform, cores) for platform in ("neuron", "cpu")}, rounds=5, calls=3
        )
        print(
            f"  {name}: {min(times['neuron']) * 1e3:.0f} ms, and {min(times['cpu']) * 1e3:.0f} ms on the CPU"
        )
        targets.at_most(f"transformer step, {name} / plain JAX", ratio(times["neuron"], times["cpu"]), 1.1)


if __name__ == "__main__":
    sys.exit(harness.main({"jax": jax_step}))
