from localneuron.libraries.nxd.gradients import (
    allreduce_sequence_parallel_gradients,
    bucket_allreduce_gradients,
    clip_grad_norm,
    get_grad_norm,
    param_is_not_shared,
)

__all__ = [
    "allreduce_sequence_parallel_gradients",
    "bucket_allreduce_gradients",
    "clip_grad_norm",
    "get_grad_norm",
    "param_is_not_shared",
]
