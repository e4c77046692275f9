"""Whether Kubernetes would place a pod on a Neuron instance, worked out with no cluster."""
