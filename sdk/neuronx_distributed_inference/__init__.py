from localneuron.frontends import support as _support
from localneuron.frontends.torch.install import install as _install
from localneuron.targets import releases as _releases

_install()

__all__ = ["__version__"]

__version__ = _releases.selected().nxd_inference

_support.note_use("nxd-inference")
