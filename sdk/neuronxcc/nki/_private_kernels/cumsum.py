from localneuron.frontends.nki.library.scans import cumsum

__all__ = ["cumsum"]
