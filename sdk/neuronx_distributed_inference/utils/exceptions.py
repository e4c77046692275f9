from localneuron.libraries.nxdi.accuracy import LogitMatchingValidationError

__all__ = ["LogitMatchingValidationError"]
