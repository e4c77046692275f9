from localneuron.libraries.nxd.vocab_parallel import from_parallel_logits_to_logprobs, parallel_cross_entropy

__all__ = ["from_parallel_logits_to_logprobs", "parallel_cross_entropy"]
