from localneuron.frontends.torch.training.utilities import SampleGenerator, get_free_tcp_ports, getenv_as

__all__ = ["SampleGenerator", "get_free_tcp_ports", "getenv_as"]
