from localneuron.libraries.tnx.config import StoppingCriteria, StoppingCriteriaList

__all__ = ["StoppingCriteria", "StoppingCriteriaList"]
