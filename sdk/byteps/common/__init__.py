from localneuron.libraries.byteps.worker.basics import BytePSBasics

__all__ = ["BytePSBasics"]
