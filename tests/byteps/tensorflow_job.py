"""One of two ranks. Each trains on half of a batch, and compares with plain training on all of it."""

import keras
import numpy as np
import tensorflow as tf

import byteps.keras as bps_keras
import byteps.tensorflow as bps
import byteps.tensorflow.keras as bps_tf_keras

bps.init()
rank, v1 = bps.rank(), tf.compat.v1
X, Y, W = (np.random.default_rng(0).normal(size=size).astype("float32") for size in [(8, 4), (8, 1), (4, 1)])
own = X[rank::2], Y[rank::2]


def assert_close(actual, expected):
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def loss_of(w, x, y):
    return tf.reduce_mean((x @ w - y) ** 2)


value = tf.constant(rank + 1.0)
with tf.GradientTape() as tape:
    tape.watch(value)
    total = bps.push_pull(value * value, op=bps.Sum) + bps.broadcast(value, 1)
assert_close([total, tape.gradient(total, value)], [7, [4, 10][rank]])
assert_close([bps.push_pull(rank), bps.push_pull(value, compression=bps.Compression.fp16)], [0.5, 1.5])
assert_close([bps_keras.push_pull(rank + 1.0), bps_keras.broadcast(rank == 1, 1)], [1.5, True])

w, unused = tf.Variable(W + rank), tf.Variable(1.0)
tf.function(lambda: bps.broadcast_variables([w, unused], 0))()


def gradients(wrap, x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(tf.gather(w, [3, 0, 0, 1]), x, y)  # Its gradient is sparse.
    found, missing = wrap(tape).gradient(loss, [w, unused])
    assert missing is None
    return tf.convert_to_tensor(found)


expected = gradients(lambda tape: tape, X, Y)
assert_close(gradients(bps.DistributedGradientTape, *own), expected)
assert_close(tf.function(gradients)(bps.DistributedGradientTape, *own), expected)


def in_session(wrap, hooks, start, x, y):
    with tf.Graph().as_default():
        w = v1.Variable(start)
        step = wrap(v1.train.MomentumOptimizer(0.1, 0.9)).minimize(loss_of(w, x, y))
        with v1.train.MonitoredSession(hooks=hooks) as session:
            for _ in range(3):
                session.run(step)
            return session.run(w)


assert_close(
    in_session(bps.DistributedOptimizer, [bps.BroadcastGlobalVariablesHook(0)], W + rank, *own),
    in_session(lambda optimizer: optimizer, [], W, X, Y),
)

for package, binding in [(tf.keras, bps_tf_keras), (keras, bps_keras)]:
    model = package.Sequential([package.Input((4,)), package.layers.Dense(1, use_bias=False)])
    model.set_weights([W + rank])
    model.compile(binding.DistributedOptimizer(package.optimizers.SGD(0.1, momentum=0.9)), "mse")
    callbacks = [
        binding.callbacks.BroadcastGlobalVariablesCallback(0),
        binding.callbacks.MetricAverageCallback(),
        binding.callbacks.LearningRateWarmupCallback(4),
        # The first step comes before the broadcast, so it must leave no trace.
        binding.callbacks.LearningRateScheduleCallback(0.0, end_epoch=1),
    ]
    losses = model.fit(*own, epochs=4, verbose=0, callbacks=callbacks).history["loss"]
    model.save(path := f"{package.__name__}{rank}.keras")
    model = binding.load_model(path)
    model.train_on_batch(*own)
    weights, velocity, expected = W, 0, []
    for rate in (0.075, 0.0875, 0.1, 0.1):  # With the correction, the rate multiplies the whole velocity.
        expected.append(loss_of(weights, X, Y))
        velocity = 0.9 * velocity + 2 * X.T @ (X @ weights - Y) / len(X)
        weights = weights - rate * velocity
    assert_close([losses[1:], model.get_weights()], [expected[:3], [weights]])
print("all alike")
