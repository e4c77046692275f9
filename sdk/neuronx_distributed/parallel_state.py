import sys

from neuronx_distributed.parallel_layers import parallel_state

sys.modules[__name__] = parallel_state  # The manual writes both paths.
