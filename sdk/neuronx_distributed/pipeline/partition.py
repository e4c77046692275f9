from localneuron.libraries.nxd.pipeline.partition import analyze_shared_weights_across_stages

__all__ = ["analyze_shared_weights_across_stages"]
