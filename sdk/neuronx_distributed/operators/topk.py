from localneuron.libraries.nxd.vocab_parallel import topk

__all__ = ["topk"]
