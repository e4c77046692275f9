from localneuron.libraries.nxd.utilities import get_batch_on_this_context_parallel_rank

__all__ = ["get_batch_on_this_context_parallel_rank"]
