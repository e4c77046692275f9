from localneuron.libraries.tnx.speculation import FusedSpeculativeDecoder

__all__ = ["FusedSpeculativeDecoder"]
