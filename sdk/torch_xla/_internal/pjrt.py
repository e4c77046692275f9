from localneuron.frontends.torch.xla.distributed.launching import initialize_multiprocess, run_multiprocess
from localneuron.frontends.torch.xla.distributed.launching import (
    merge_replica_results as _merge_replica_results,
)
from localneuron.frontends.torch.xla.distributed.launching import (
    run_thread_per_device as _run_thread_per_device,
)

__all__ = ["_merge_replica_results", "_run_thread_per_device", "initialize_multiprocess", "run_multiprocess"]
