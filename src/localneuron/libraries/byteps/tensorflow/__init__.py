"""The binding of BytePS for TensorFlow and Keras."""
