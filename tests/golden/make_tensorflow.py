"""Write a golden SavedModel, which gives `relu(x @ WEIGHT)` for two rows. Run it once for each new format."""

import sys

import numpy as np
import tensorflow as tf

import tensorflow_neuronx

WEIGHT = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)

if __name__ == "__main__":
    tensorflow_neuronx.trace(lambda x: tf.nn.relu(x @ WEIGHT), tf.zeros([2, 3])).save(sys.argv[1])
