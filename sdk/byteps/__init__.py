from localneuron.targets import releases as _releases

__all__ = ["__version__"]

__version__ = _releases.selected().byteps
