"""The variables of NKI kernels and custom operators."""

from localneuron.settings.declare import ignored

ignored("NEURON_RT_GPSIMD_STDOUT_QUEUE_SIZE_BYTES", "custom C++ operators are not built")
