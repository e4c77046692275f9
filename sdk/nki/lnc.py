from localneuron.frontends.nki.toplevel.lnc import core_barrier, sendrecv, sendrecv_compute

__all__ = ["core_barrier", "sendrecv", "sendrecv_compute"]
