"""What `torch_xla` says of TPUs on a Neuron instance, which has none."""


def num_available_chips() -> int:
    return 0
