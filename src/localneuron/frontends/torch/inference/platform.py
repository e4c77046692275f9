"""`torch_neuronx.utils.get_platform_target`."""

from localneuron.frontends.evaluate import default_options


def get_platform_target() -> str:
    """What `trace` passes as `--target` when it is given none, such as "trn1"."""
    return default_options().target
