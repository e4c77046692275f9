from localneuron.libraries.tnx.stopping import StoppingCriteria, StoppingCriteriaList

__all__ = ["StoppingCriteria", "StoppingCriteriaList"]
