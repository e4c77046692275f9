from localneuron.libraries.nxd.platform import NXD_LAYOUT_TRANSFORMATION_OPTIONS

__all__ = ["NXD_LAYOUT_TRANSFORMATION_OPTIONS"]
