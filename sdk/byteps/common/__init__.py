from localneuron.ps.worker.basics import BytePSBasics

__all__ = ["BytePSBasics"]
