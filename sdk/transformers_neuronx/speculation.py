from localneuron.libraries.tnx.speculation import (
    DefaultTokenAcceptor,
    DraftModelForSpeculation,
    SpeculativeGenerator,
)

__all__ = ["DefaultTokenAcceptor", "DraftModelForSpeculation", "SpeculativeGenerator"]
