"""NeuronPerf. Its usual columns are measured on this host, and those named `predicted_*` are the device's."""

VERSION = "1.8.93.0+localneuron"
