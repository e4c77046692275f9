from localneuron.libraries.nxd.experts import RoutedExpertsMLPOpsConfig

__all__ = ["RoutedExpertsMLPOpsConfig"]
