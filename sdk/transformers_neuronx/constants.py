from localneuron.libraries.tnx.config import GQA, LAYOUT_BSH, LAYOUT_HSB, LAYOUT_SBH, Layout

__all__ = ["GQA", "LAYOUT_BSH", "LAYOUT_HSB", "LAYOUT_SBH", "Layout"]
