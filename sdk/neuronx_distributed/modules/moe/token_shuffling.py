from localneuron.libraries.nxd.routing import token_shuffle, token_unshuffle

__all__ = ["token_shuffle", "token_unshuffle"]
