from localneuron.frontends.nki.dtypes import sizeinbytes
from localneuron.frontends.nki.language.limits import psum_min_align, sbuf_min_align

__all__ = ["psum_min_align", "sbuf_min_align", "sizeinbytes"]
