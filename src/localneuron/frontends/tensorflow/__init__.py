"""TensorFlow on NeuronCores: `tensorflow_neuronx`, and `tensorflow.neuron` for Inf1."""
