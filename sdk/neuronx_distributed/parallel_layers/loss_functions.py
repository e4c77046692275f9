from localneuron.libraries.nxd.loss import from_parallel_logits_to_logprobs, parallel_cross_entropy

__all__ = ["from_parallel_logits_to_logprobs", "parallel_cross_entropy"]
