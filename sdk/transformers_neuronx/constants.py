from localneuron.libraries.tnx.config import GQA, Layout

__all__ = ["GQA", "Layout"]
