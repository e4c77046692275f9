import neuronx_distributed as _neuronx_distributed  # noqa: F401
from localneuron.frontends import support as _support
from localneuron.libraries.nxd_training.launcher import main
from localneuron.libraries.nxd_training.optimization import register_optimizer, register_scheduler

__all__ = ["main", "register_optimizer", "register_scheduler"]

_support.note_use("nxd-training")
