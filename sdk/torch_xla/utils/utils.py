from localneuron.frontends.torch.training.utilities import (
    SampleGenerator,
    as_list,
    eprint,
    for_each_instance,
    for_each_instance_rewrite,
    get_free_tcp_ports,
    getenv_as,
)

__all__ = [
    "SampleGenerator",
    "as_list",
    "eprint",
    "for_each_instance",
    "for_each_instance_rewrite",
    "get_free_tcp_ports",
    "getenv_as",
]
