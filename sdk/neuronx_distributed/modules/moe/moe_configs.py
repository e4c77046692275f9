from localneuron.libraries.nxd.unbuilt import RoutedExpertsMLPOpsConfig

__all__ = ["RoutedExpertsMLPOpsConfig"]
