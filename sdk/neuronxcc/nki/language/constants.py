from localneuron.frontends.nki.core.dtypes import sizeinbytes
from localneuron.frontends.nki.language.creation import psum_min_align, sbuf_min_align

__all__ = ["psum_min_align", "sbuf_min_align", "sizeinbytes"]
