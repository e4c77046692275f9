"""JAX and TensorFlow on the simulated device, against the same programs on their own CPU back ends.

python benchmarks/frameworks.py [jax] [tensorflow]
"""

import os
import sys
import time
from functools import partial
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


def keras_resnet(targets: Targets, folder: Path) -> None:
    import tensorflow as tf

    import tensorflow_neuronx

    model, image = tf.keras.applications.ResNet50(weights=None), tf.random.uniform([1, 224, 224, 3])
    plain = tf.function(model)
    contenders = {"tf.function": lambda: plain(image)}
    for name, flags in {"default cast": "", "no cast": "--auto-cast=none"}.items():
        os.environ["NEURON_CC_FLAGS"], began = flags, time.perf_counter()
        contenders[name] = partial(tensorflow_neuronx.trace(model, image), image)
        contenders[name]()
        print(f"  {name}: {time.perf_counter() - began:.1f} s to trace and call")
    times = race(contenders, rounds=10, calls=5)
    print("  " + ", ".join(f"{name} {min(each) * 1e3:.0f} ms" for name, each in times.items()))
    for name in ("default cast", "no cast"):
        targets.at_most(f"Keras ResNet-50, {name} / tf.function", ratio(times[name], times["tf.function"]), 1)


if __name__ == "__main__":
    sys.exit(harness.main({"jax": jax_step, "tensorflow": keras_resnet}))
