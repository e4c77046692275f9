from localneuron.libraries.nxdi.testing import build_function, build_module, validate_accuracy

__all__ = ["build_function", "build_module", "validate_accuracy"]
